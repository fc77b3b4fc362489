//! The leader's loop: the Secret, then the registration, then a probe of it, then the steps' statuses.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret, rbac::v1::ClusterRole,
};
use keelson_api::{AdmissionStep, marks};
use kube::Resource;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    NAME,
    chain::probe_answer,
    error::StepProblem,
    handshakes::Handshakes,
    plan::{AdmissionPlan, PlannedStep},
    platform_edits, reaper,
    reason::{ActiveReason, AdmissionEventReason},
    registration::{PROBE, Registration, registration_target},
    replica::AdmissionReplica,
    status::{self, ProbeState},
};
use crate::{
    cluster::{
        ApiError, ResourceRef,
        backoff::Backoff,
        cache::{Cache, Cached},
        client::Apply,
        events::{PendingEvent, about},
        lease::ServiceClock,
        meta::Meta,
    },
    http::ca::{CaSet, SECRET},
};

/// For this long a probe that fails only means that the API server's cache is behind.
const PROPAGATES_WITHIN: Duration = Duration::from_secs(5);

impl Cached for MutatingWebhookConfiguration {}

struct AdmissionLeader<'a> {
    replica: &'a AdmissionReplica,
    rotate_after: Duration,
    steps: Cache<AdmissionStep>,
    registered: Cache<MutatingWebhookConfiguration>,
    written: Option<WrittenRegistration>,
    probe: Option<RegistrationProbe>,
    probes: Backoff,
    handshakes: Handshakes,
}

struct WrittenRegistration {
    /// The webhooks that Keelson last asked for, without a platform's edits.
    wanted: Value,
    /// What the API server made of them, also without.
    stored: Value,
    uid: String,
}

struct RegistrationProbe {
    /// The answer that shows that the API server uses the present registration.
    expected: String,
    since: Instant,
    has_succeeded: bool,
}

pub async fn run(replica: &AdmissionReplica, rotate_after: Duration, clock: ServiceClock) -> Infallible {
    let (cluster, signal) = (&replica.cluster, &replica.signal);
    let (steps, registered) = (
        Cache::watch(cluster, &ResourceRef::all::<AdmissionStep>(), signal),
        Cache::watch(cluster, &registration_target(), signal),
    );
    let mut leader = AdmissionLeader {
        replica,
        rotate_after,
        steps,
        registered,
        written: None,
        probe: None,
        probes: Backoff::default(),
        handshakes: Handshakes::default(),
    };
    let lead = async {
        let (mut changes, mut plans, mut backoff) = (signal.subscribe(), replica.plans.subscribe(), Backoff::default());
        loop {
            changes.mark_unchanged();
            match leader.pass().await {
                Ok(wait) => {
                    backoff.reset();
                    tokio::select! {
                        _ = changes.changed() => {}
                        _ = plans.changed() => {}
                        () = tokio::time::sleep(wait) => {}
                    }
                }
                Err(error) => {
                    if !error.is_conflict() {
                        replica.controller_metrics.count_error(&error);
                        backoff.is_new_error(&error.to_string()).then(|| tracing::warn!("{error}"));
                    }
                    tokio::time::sleep(backoff.next_wait()).await;
                }
            }
        }
    };
    tokio::select! {
        never = lead => never,
        never = reaper::run(replica, &clock) => never,
    }
}

impl AdmissionLeader<'_> {
    /// Returns how long nothing is due.
    async fn pass(&mut self) -> Result<Duration, ApiError> {
        let (replica, soon) = (self.replica, Duration::from_secs(1));
        let caches = [
            self.steps.is_current(),
            self.registered.is_current(),
            replica.secret.is_current(),
            replica.namespaces.is_current(),
            replica.client.services.is_current(),
        ];
        if caches.contains(&false) {
            return Ok(soon);
        }
        // The watch only says when to read. Everything is made from a consistent read.
        if AdmissionPlan::revision_of(&self.steps.all()) != replica.plan().revision
            && !replica.refresh(Instant::now()).await
        {
            return Ok(soon);
        }
        let Some(ca_set) = self.ensure_secret().await? else { return Ok(soon) };
        let plan = replica.plan();
        let is_paused = replica
            .stored_secret()
            .is_some_and(|secret| marks::is_on(marks::annotation(&secret.metadata, marks::PAUSED)));
        let probe_state = match is_paused {
            true => self.unregister().await?,
            false => match self.register(&plan, &ca_set).await {
                Ok(()) => self.probe(&plan, &ca_set).await,
                Err(error) if error.status().is_some() && !error.is_conflict() => {
                    // The API server may quote the path that it refuses.
                    let message = error.to_string().replace(&ca_set.token(), "[redacted]");
                    ProbeState::Failed(StepProblem::RegistrationRefused(message))
                }
                Err(error) => return Err(error),
            },
        };
        self.write_statuses(&plan, &probe_state).await?;
        Ok(match probe_state {
            ProbeState::Succeeded => {
                ca_set.until_due(self.rotate_after, Timestamp::now()).min(Duration::from_secs(3600))
            }
            _ => self.probes.next_wait_between(Duration::from_millis(10), Duration::from_secs(2)),
        })
    }

    /// Creates or rotates the Secret. Returns its authorities once this replica serves with them.
    async fn ensure_secret(&mut self) -> Result<Option<CaSet>, ApiError> {
        let (replica, now) = (self.replica, Timestamp::now());
        let (secret, serving) =
            (replica.stored_secret(), replica.credentials().map(|credentials| credentials.ca_set.clone()));
        // The next authority may sign only once the API server is known to trust it.
        let is_trusted = |ca_set: &CaSet| {
            self.probe.as_ref().is_some_and(|probe| {
                probe.has_succeeded && probe.expected == probe_answer(&ca_set.token(), &replica.plan().revision)
            })
        };
        let new = match (secret.as_deref().and_then(CaSet::read), serving) {
            (Some(stored), serving) if serving.as_ref() != Some(&stored) => return Ok(None),
            (Some(stored), _) if !is_trusted(&stored) || !stored.until_due(self.rotate_after, now).is_zero() => {
                return Ok(Some(stored));
            }
            (_, Some(serving)) if is_trusted(&serving) => serving.rotated(now),
            (_, Some(serving)) => Ok(serving),
            (_, None) => CaSet::new(now),
        };
        let Ok(new) = new.inspect_err(|error| tracing::error!("cannot make a key: {error}")) else { return Ok(None) };
        let written: Secret = match &secret {
            Some(secret) => replica.cluster.patch_if_unchanged(&**secret, new.secret()).await?,
            None => {
                replica.cluster.create(&ResourceRef::all::<Secret>().within(&replica.namespace), &new.secret()).await?
            }
        };
        tracing::info!("wrote the Secret {SECRET}");
        replica.secret.remember(written);
        Ok(None)
    }

    async fn register(&mut self, plan: &AdmissionPlan, ca_set: &CaSet) -> Result<(), ApiError> {
        let replica = self.replica;
        let lists_namespaces =
            plan.steps.iter().any(|step| step.fails_closed() && !step.namespaces.requirements.is_empty());
        let namespaces = if lists_namespaces { replica.namespaces.all() } else { Vec::new() };
        let namespaces: Vec<_> = namespaces
            .iter()
            .map(|namespace| (namespace.name().into(), namespace.metadata.labels.clone().unwrap_or_default()))
            .collect();
        let (token, ca_bundle, url) = (&ca_set.token(), &ca_set.bundle(), replica.url.as_deref());
        let webhooks =
            Registration { plan, namespaces: &namespaces, own_namespace: &replica.namespace, url, token, ca_bundle }
                .webhooks();
        let stored = self.registered.get(NAME);
        let stored_webhooks = json!(stored.as_ref().map(|stored| &stored.webhooks));
        let to_write = match (&stored, &self.written) {
            (Some(stored), Some(written)) if stored.uid() == written.uid => {
                if webhooks == written.wanted && platform_edits::without(stored_webhooks.clone()) == written.stored {
                    return Ok(());
                }
                platform_edits::kept(webhooks.clone(), &stored_webhooks, &written.wanted)
            }
            // A new leader cannot tell a platform's expressions from a former step's. The platform adds its own again.
            _ => webhooks.clone(),
        };
        let written: MutatingWebhookConfiguration = match stored {
            // A merge patch replaces the whole list, and so also what somebody has added to it.
            Some(stored) => replica.cluster.patch_if_unchanged(&*stored, json!({"webhooks": to_write})).await?,
            None => self.create_registration(&to_write).await?,
        };
        let stored = platform_edits::without(json!(written.webhooks));
        self.written = Some(WrittenRegistration { wanted: webhooks, stored, uid: written.uid().into() });
        self.registered.remember(written);
        self.probe.take_if(|probe| probe.has_succeeded);
        Ok(())
    }

    /// It belongs to the controller's ClusterRole, so that removing the component cannot leave it behind to lock the cluster.
    async fn create_registration(&self, webhooks: &Value) -> Result<MutatingWebhookConfiguration, ApiError> {
        let (cluster, target) = (&self.replica.cluster, registration_target());
        let role = cluster.get::<ClusterRole>(&ResourceRef::all::<ClusterRole>().named(NAME)).await?;
        let metadata =
            json!({"name": NAME, "ownerReferences": Vec::from_iter(role.and_then(|role| role.owner_ref(&())))});
        let object = json!({"apiVersion": target.api_version(), "kind": "MutatingWebhookConfiguration", "metadata": metadata, "webhooks": webhooks});
        // Unlike a create, an apply can be granted for one name.
        let applied = cluster.apply(&target, object, Apply { manager: "keelson", force: true, dry_run: false }).await?;
        Ok(serde_json::from_value(applied).unwrap_or_default())
    }

    async fn unregister(&mut self) -> Result<ProbeState, ApiError> {
        if self.registered.get(NAME).is_some() {
            self.replica.cluster.delete(&registration_target(), json!({})).await?;
        }
        self.probe = None;
        Ok(ProbeState::Failed(StepProblem::Paused { namespace: self.replica.namespace.clone() }))
    }

    /// A dry run that only Keelson's own registration matches, and that the chain denies with a message that identifies the registration.
    async fn probe(&mut self, plan: &AdmissionPlan, ca_set: &CaSet) -> ProbeState {
        let expected = probe_answer(&ca_set.token(), &plan.revision);
        if self.probe.as_ref().is_none_or(|probe| probe.expected != expected) {
            self.probes.reset();
            self.probe = None;
        }
        let RegistrationProbe { expected, since, has_succeeded } =
            self.probe.get_or_insert(RegistrationProbe { expected, since: Instant::now(), has_succeeded: false });
        if !*has_succeeded {
            let rule =
                json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
            let spec = json!({"rules": [rule], "failurePolicy": "Ignore", "initializer": {}});
            let object = json!({"apiVersion": AdmissionStep::api_version(&()), "kind": "AdmissionStep", "metadata": {"name": PROBE}, "spec": spec});
            let how = Apply { manager: "keelson", force: true, dry_run: true };
            let refusal =
                self.replica.cluster.apply(&ResourceRef::all::<AdmissionStep>().named(PROBE), object, how).await.err();
            *has_succeeded = refusal.is_some_and(|refusal| refusal.to_string().ends_with(expected.as_str()));
        }
        let address =
            self.replica.url.clone().unwrap_or_else(|| format!("the Service {}/{NAME}", self.replica.namespace));
        match *has_succeeded {
            true => ProbeState::Succeeded,
            false if since.elapsed() < PROPAGATES_WITHIN => ProbeState::Pending,
            false => ProbeState::Failed(StepProblem::ProbeFailed { address }),
        }
    }

    fn problem_of(&mut self, step: &PlannedStep) -> Option<StepProblem> {
        match self.replica.client.locate(step) {
            Ok(Some(endpoint)) => self.handshakes.check(step.name(), endpoint, &self.replica.signal).err(),
            nowhere => {
                self.handshakes.stop(step.name());
                nowhere.err()
            }
        }
    }

    async fn write_statuses(&mut self, plan: &AdmissionPlan, probe_state: &ProbeState) -> Result<(), ApiError> {
        self.handshakes.keep_only(plan);
        for step in &plan.steps {
            let is_same = |stored: &std::sync::Arc<AdmissionStep>| {
                (stored.uid(), stored.metadata.generation) == (step.source.uid(), step.source.metadata.generation)
            };
            let Some(stored) = self.steps.get(step.name()).filter(is_same) else { continue };
            let status = status::status(
                plan,
                step,
                &stored,
                self.problem_of(step),
                self.replica.client.ca_bundles.lost_right(step),
                probe_state,
                Timestamp::now(),
            );
            if stored.status.as_ref() == Some(&status) {
                continue;
            }
            let version = stored.metadata.resource_version.as_deref();
            self.steps.remember(
                self.replica.cluster.replace_status_if_unchanged(&ResourceRef::of(&*stored), version, &status).await?,
            );
            let (active, before) =
                (&status.conditions[0], stored.status.iter().flat_map(|status| &status.conditions).next());
            if active.status == "False"
                && active.reason != ActiveReason::Registering.as_str()
                && before.is_none_or(|before| before.message != active.message)
            {
                self.replica.recorder.record(
                    PendingEvent::warning(
                        about(&*stored),
                        AdmissionEventReason::StepInactive.as_str(),
                        &active.message,
                    )
                    .merged(),
                );
            }
        }
        Ok(())
    }
}
