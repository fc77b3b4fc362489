//! The leader's loop: the Secret, then the registration, then a probe of it, then the steps' statuses.

use std::{convert::Infallible, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration, core::v1::Secret, rbac::v1::ClusterRole,
};
use kube::Resource;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    NAME,
    authority::{Ring, SECRET},
    chain::probe_answer,
    plan::{Plan, Problem},
    reaper,
    registration::{PROBE, Registration},
    replica::Replica,
    statuses::{self, Reach},
};
use crate::{
    api::{AdmissionStep, marks},
    cluster::{
        ApiError, Target,
        backoff::Backoff,
        cache::{Cache, Cached},
        client::Apply,
        events::{Notice, about},
        lease::ServiceClock,
        stored::Stored,
    },
};

/// For this long a probe that misses only means that the API server's cache is behind.
const TAKEN_UP_WITHIN: Duration = Duration::from_secs(5);

impl Cached for MutatingWebhookConfiguration {}

pub fn registration_target() -> Target {
    Target::all::<MutatingWebhookConfiguration>().named(NAME)
}

struct Leader<'a> {
    replica: &'a Replica,
    rotate_after: Duration,
    steps: Cache<AdmissionStep>,
    registered: Cache<MutatingWebhookConfiguration>,
    /// What was last written, and the generation that it became.
    written: Option<(Value, String, Option<i64>)>,
    /// The answer that a probe must get, since when, and whether one has.
    probe: Option<(String, Instant, bool)>,
    probes: Backoff,
}

pub async fn run(replica: &Replica, rotate_after: Duration, clock: ServiceClock) -> Infallible {
    let (cluster, bell) = (&replica.cluster, &replica.bell);
    let (steps, registered) = (
        Cache::watch(cluster, &Target::all::<AdmissionStep>(), bell),
        Cache::watch(cluster, &registration_target(), bell),
    );
    let mut leader =
        Leader { replica, rotate_after, steps, registered, written: None, probe: None, probes: Backoff::default() };
    let lead = async {
        let (mut changes, mut plans, mut backoff) = (bell.subscribe(), replica.plans.subscribe(), Backoff::default());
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
                    if !error.is_race() {
                        replica.controller_metrics.count_error(&error);
                        backoff.is_news(&error.to_string()).then(|| tracing::warn!("{error}"));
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

impl Leader<'_> {
    /// Returns how long nothing is due.
    async fn pass(&mut self) -> Result<Duration, ApiError> {
        let (replica, soon) = (self.replica, Duration::from_secs(1));
        let caches = [
            self.steps.is_current(),
            self.registered.is_current(),
            replica.secret.is_current(),
            replica.namespaces.is_current(),
            replica.caller.services.is_current(),
        ];
        if caches.contains(&false) {
            return Ok(soon);
        }
        // The watch only says when to read. Everything is made from a consistent read.
        if Plan::revision_of(&self.steps.all()) != replica.plan().revision && !replica.refresh(Instant::now()).await {
            return Ok(soon);
        }
        let Some(ring) = self.keep_secret().await? else { return Ok(soon) };
        let plan = replica.plan();
        let is_paused = replica
            .stored_secret()
            .is_some_and(|secret| marks::is_on(marks::annotation(&secret.metadata, marks::PAUSED)));
        let reach = match is_paused {
            true => self.unregister().await?,
            false => match self.register(&plan, &ring).await {
                Ok(()) => self.probe(&plan, &ring).await,
                Err(error) if error.status().is_some() && !error.is_race() => {
                    Reach::Broken(Problem("RegistrationRefused", error.to_string()))
                }
                Err(error) => return Err(error),
            },
        };
        self.report(&plan, &reach).await?;
        Ok(match reach {
            Reach::Proved => ring.until_due(self.rotate_after, Timestamp::now()).min(Duration::from_secs(3600)),
            _ => self.probes.next_wait_between(Duration::from_millis(10), Duration::from_secs(2)),
        })
    }

    /// The ring, once this replica serves with the stored one.
    async fn keep_secret(&mut self) -> Result<Option<Ring>, ApiError> {
        let (replica, now) = (self.replica, Timestamp::now());
        let (secret, serving) =
            (replica.stored_secret(), replica.credentials().map(|credentials| credentials.ring.clone()));
        // The next authority may sign only once the API server is known to trust it.
        let is_proved = |ring: &Ring| matches!(&self.probe, Some((answer, _, true)) if *answer == probe_answer(&ring.token(), &replica.plan().revision));
        let new = match (secret.as_deref().and_then(Ring::read), serving) {
            (Some(stored), serving) if serving.as_ref() != Some(&stored) => return Ok(None),
            (Some(stored), _) if !is_proved(&stored) || !stored.until_due(self.rotate_after, now).is_zero() => {
                return Ok(Some(stored));
            }
            (_, Some(serving)) if is_proved(&serving) => serving.rotated(now),
            (_, Some(serving)) => Ok(serving),
            (_, None) => Ring::new(now),
        };
        let Ok(new) = new.inspect_err(|error| tracing::error!("cannot make a key: {error}")) else { return Ok(None) };
        let written: Secret = match &secret {
            Some(secret) => replica.cluster.swap(&**secret, new.secret()).await?,
            None => replica.cluster.create(&Target::all::<Secret>().within(&replica.namespace), &new.secret()).await?,
        };
        tracing::info!("wrote the Secret {SECRET}");
        replica.secret.remember(written);
        Ok(None)
    }

    async fn register(&mut self, plan: &Plan, ring: &Ring) -> Result<(), ApiError> {
        let replica = self.replica;
        let lists_namespaces =
            plan.steps.iter().any(|step| step.fails_closed() && !step.namespaces.requirements.is_empty());
        let namespaces = if lists_namespaces { replica.namespaces.all() } else { Vec::new() };
        let namespaces: Vec<_> = namespaces
            .iter()
            .map(|namespace| (namespace.title().into(), namespace.metadata.labels.clone().unwrap_or_default()))
            .collect();
        let (token, ca_bundle, url) = (&ring.token(), &ring.bundle(), replica.url.as_deref());
        let webhooks =
            Registration { plan, namespaces: &namespaces, own_namespace: &replica.namespace, url, token, ca_bundle }
                .webhooks();
        let stored = self.registered.get(NAME);
        if stored.as_ref().is_some_and(|stored| {
            self.written == Some((webhooks.clone(), stored.id().into(), stored.metadata.generation))
        }) {
            return Ok(());
        }
        let written: MutatingWebhookConfiguration = match stored {
            // A merge patch replaces the whole list, and so also what somebody has added to it.
            Some(stored) => replica.cluster.swap(&*stored, json!({"webhooks": webhooks})).await?,
            None => self.create_registration(&webhooks).await?,
        };
        self.written = Some((webhooks, written.id().into(), written.metadata.generation));
        self.registered.remember(written);
        self.probe.take_if(|(_, _, is_proved)| *is_proved);
        Ok(())
    }

    /// It belongs to the controller's ClusterRole, so that removing the component cannot leave it behind to lock the cluster.
    async fn create_registration(&self, webhooks: &Value) -> Result<MutatingWebhookConfiguration, ApiError> {
        let (cluster, target) = (&self.replica.cluster, registration_target());
        let role = cluster.get::<ClusterRole>(&Target::all::<ClusterRole>().named(NAME)).await?;
        let metadata =
            json!({"name": NAME, "ownerReferences": Vec::from_iter(role.and_then(|role| role.owner_ref(&())))});
        let object = json!({"apiVersion": target.api_version(), "kind": "MutatingWebhookConfiguration", "metadata": metadata, "webhooks": webhooks});
        // Unlike a create, an apply can be granted for one name.
        let applied = cluster.apply(&target, object, Apply { manager: "keelson", force: true, dry_run: false }).await?;
        Ok(serde_json::from_value(applied).unwrap_or_default())
    }

    async fn unregister(&mut self) -> Result<Reach, ApiError> {
        if self.registered.get(NAME).is_some() {
            self.replica.cluster.delete(&registration_target(), json!({})).await?;
        }
        self.probe = None;
        let resume = format!("kubectl -n {} annotate secret {SECRET} {}-", self.replica.namespace, marks::PAUSED);
        Ok(Reach::Broken(Problem("Paused", format!("admission is paused, so no step runs; `{resume}` lets it go on"))))
    }

    /// A dry run that only Keelson's own registration matches, and that the chain refuses in words which name it.
    async fn probe(&mut self, plan: &Plan, ring: &Ring) -> Reach {
        let expected = probe_answer(&ring.token(), &plan.revision);
        if self.probe.as_ref().is_none_or(|(answer, ..)| *answer != expected) {
            self.probes.reset();
            self.probe = None;
        }
        let (expected, since, is_proved) = self.probe.get_or_insert((expected, Instant::now(), false));
        if !*is_proved {
            let rule =
                json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]});
            let spec = json!({"rules": [rule], "failurePolicy": "Ignore", "initializer": {}});
            let object = json!({"apiVersion": AdmissionStep::api_version(&()), "kind": "AdmissionStep", "metadata": {"name": PROBE}, "spec": spec});
            let how = Apply { manager: "keelson", force: true, dry_run: true };
            let refusal =
                self.replica.cluster.apply(&Target::all::<AdmissionStep>().named(PROBE), object, how).await.err();
            *is_proved = refusal.is_some_and(|refusal| refusal.to_string().ends_with(expected.as_str()));
        }
        let place =
            self.replica.url.clone().unwrap_or_else(|| format!("the Service {}/{NAME}", self.replica.namespace));
        match *is_proved {
            true => Reach::Proved,
            false if since.elapsed() < TAKEN_UP_WITHIN => Reach::Awaited,
            false => Reach::Broken(Problem(
                "ProbeFailed",
                format!("the API server does not reach Keelson at {place}; check its pods, and firewalls between them"),
            )),
        }
    }

    async fn report(&self, plan: &Plan, reach: &Reach) -> Result<(), ApiError> {
        for step in &plan.steps {
            let is_same = |stored: &std::sync::Arc<AdmissionStep>| {
                (stored.id(), stored.metadata.generation) == (step.source.id(), step.source.metadata.generation)
            };
            let Some(stored) = self.steps.get(step.name()).filter(is_same) else { continue };
            let status =
                statuses::status(plan, step, &stored, self.replica.caller.locate(step).err(), reach, Timestamp::now());
            if stored.status.as_ref() == Some(&status) {
                continue;
            }
            let version = stored.metadata.resource_version.as_deref();
            self.steps.remember(self.replica.cluster.swap_status(&Target::of(&*stored), version, &status).await?);
            let (active, before) =
                (&status.conditions[0], stored.status.iter().flat_map(|status| &status.conditions).next());
            if active.status == "False"
                && active.reason != "Registering"
                && before.is_none_or(|before| before.message != active.message)
            {
                self.replica
                    .recorder
                    .record(Notice::warning(about(&*stored), "StepInactive", &active.message).merged());
            }
        }
        Ok(())
    }
}
