//! The leader's loop: the Secret, then the registration, then a probe of it, then the steps' statuses.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration;
use keelson_api::AdmissionStep;
use kube::Resource;
use serde_json::json;
use tokio::time::Instant;

use super::{
    NAME,
    chain::probe_answer,
    error::StepProblem,
    handshakes::Handshakes,
    plan::{AdmissionPlan, PlannedStep},
    reaper,
    reason::{ActiveReason, AdmissionEventReason},
    registration::{PROBE, Registration},
    replica::AdmissionReplica,
    status::{self, ProbeState},
};
use crate::{
    cluster::{
        ApiError, ResourceRef,
        backoff::Backoff,
        cache::Cache,
        client::Apply,
        events::{PendingEvent, about},
        lease::ServiceClock,
        meta::Meta,
        webhook::registrar::Registrar,
    },
    http::ca::CaSet,
};

/// For this long a probe that fails only means that the API server's cache is behind.
const PROPAGATES_WITHIN: Duration = Duration::from_secs(5);

struct AdmissionLeader<'a> {
    replica: &'a AdmissionReplica,
    rotate_after: Duration,
    steps: Cache<AdmissionStep>,
    registrar: Registrar,
    probe: Option<RegistrationProbe>,
    probes: Backoff,
    handshakes: Handshakes,
}

struct RegistrationProbe {
    /// The answer that shows that the API server uses the present registration.
    expected: String,
    since: Instant,
    has_succeeded: bool,
}

pub async fn run(replica: &AdmissionReplica, rotate_after: Duration, clock: ServiceClock) -> Infallible {
    let (cluster, signal) = (&replica.cluster, &replica.signal);
    let mut leader = AdmissionLeader {
        replica,
        rotate_after,
        steps: Cache::watch(cluster, &ResourceRef::all::<AdmissionStep>(), signal),
        registrar: Registrar::start::<MutatingWebhookConfiguration>(cluster, NAME, signal),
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
            self.registrar.is_current(),
            replica.identity.is_current(),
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
        let is_trusted = |ca_set: &CaSet| {
            self.probe.as_ref().is_some_and(|probe| {
                probe.has_succeeded && probe.expected == probe_answer(&ca_set.token(), &replica.plan().revision)
            })
        };
        let Some(ca_set) = replica.identity.ensure_secret(self.rotate_after, is_trusted).await? else {
            return Ok(soon);
        };
        let plan = replica.plan();
        let probe_state = match replica.identity.is_paused() {
            true => self.unregister().await?,
            false => match self.register(&plan, &ca_set).await {
                Ok(()) => self.probe(&plan, &ca_set).await,
                Err(error) if error.status().is_some() && !error.is_conflict() => {
                    // The API server may quote the path that it refuses.
                    let message = error.without(&ca_set.token()).to_string();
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

    async fn register(&mut self, plan: &AdmissionPlan, ca_set: &CaSet) -> Result<(), ApiError> {
        let replica = self.replica;
        let lists_namespaces =
            plan.steps.iter().any(|step| step.fails_closed() && !step.namespaces.requirements.is_empty());
        let namespaces = if lists_namespaces { replica.namespaces.all() } else { Vec::new() };
        let namespaces: Vec<_> = namespaces
            .iter()
            .map(|namespace| (namespace.name().into(), namespace.metadata.labels.clone().unwrap_or_default()))
            .collect();
        let (token, ca_bundle, url) = (&ca_set.token(), &ca_set.bundle(), replica.identity.url.as_deref());
        let webhooks =
            Registration { plan, namespaces: &namespaces, own_namespace: &replica.namespace, url, token, ca_bundle }
                .webhooks();
        if self.registrar.register(webhooks).await? {
            self.probe.take_if(|probe| probe.has_succeeded);
        }
        Ok(())
    }

    async fn unregister(&mut self) -> Result<ProbeState, ApiError> {
        self.registrar.unregister().await?;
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
        let address = self.replica.identity.address();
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
