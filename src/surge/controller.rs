//! The leader: it keeps the Secret and the registration, and runs a worker for each workload with a request.

use std::{collections::BTreeSet, convert::Infallible, time::Duration};

use futures::{StreamExt, stream::FuturesUnordered};
use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use tokio::time::Instant;

use super::{
    NAME,
    registration::{self, probe_answer},
    replica::SurgeReplica,
    request::SurgeRequest,
    worker,
};
use crate::{
    cluster::{ApiError, backoff::Backoff, meta::Meta, webhook::registrar::Registrar},
    http::ca::CaSet,
};

/// For this long a probe that fails only means that the pods are starting.
const REACHABLE_WITHIN: Duration = Duration::from_secs(30);

pub async fn run(replica: &SurgeReplica, rotate_after: Duration) -> Infallible {
    tokio::select! {
        never = keep_registration(replica, rotate_after) => never,
        never = run_workers(replica) => never,
    }
}

async fn run_workers(replica: &SurgeReplica) -> Infallible {
    let (mut changes, mut running, mut workers) =
        (replica.signal.subscribe(), BTreeSet::new(), FuturesUnordered::new());
    loop {
        for pod in replica.requested.all().iter().filter(|pod| !pod.is_terminating()) {
            let Some(SurgeRequest { kind, owner, .. }) = SurgeRequest::of(pod) else { continue };
            let (key, workload) =
                ((pod.namespace().to_owned(), owner.uid.clone()), owner.as_workload(kind, pod.namespace()));
            if running.insert(key.clone()) {
                workers.push(async move {
                    worker::run(replica, kind, workload).await;
                    key
                });
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            Some(key) = workers.next() => drop(running.remove(&key)),
        }
    }
}

struct SurgeRegistration<'a> {
    replica: &'a SurgeReplica,
    rotate_after: Duration,
    registrar: Registrar,
    /// The webhook's answer to the last probe since the registration was written.
    probed: Option<String>,
    written_at: Instant,
    probes: Backoff,
}

async fn keep_registration(replica: &SurgeReplica, rotate_after: Duration) -> Infallible {
    let signal = &replica.registration_signal;
    let registrar = Registrar::start::<ValidatingWebhookConfiguration>(&replica.cluster, NAME, signal);
    let (written_at, probes) = (Instant::now(), Backoff::default());
    let mut registration = SurgeRegistration { replica, rotate_after, registrar, probed: None, written_at, probes };
    let (mut changes, mut errors) = (signal.subscribe(), Backoff::default());
    loop {
        changes.mark_unchanged();
        let result = registration.pass().await;
        replica.metrics.webhook_reachable.set(registration.probed.is_some().into());
        match result {
            Ok(wait) => {
                errors.reset();
                let _ = tokio::time::timeout(wait, changes.changed()).await;
            }
            Err(error) => {
                if !error.is_conflict() {
                    replica.controller_metrics.count_error(&error);
                    errors.is_new_error(&error.to_string()).then(|| tracing::warn!("{error}"));
                }
                tokio::time::sleep(errors.next_wait()).await;
            }
        }
    }
}

impl SurgeRegistration<'_> {
    fn is_trusted(&self, ca_set: &CaSet) -> bool {
        self.probed.as_ref().is_some_and(|answer| answer.ends_with(&probe_answer(&ca_set.token())))
    }

    /// Returns how long nothing is due.
    async fn pass(&mut self) -> Result<Duration, ApiError> {
        let (replica, identity, soon) = (self.replica, &self.replica.identity, Duration::from_secs(1));
        if !identity.is_current() || !self.registrar.is_current() {
            return Ok(soon);
        }
        let Some(ca_set) = identity.ensure_secret(self.rotate_after, |ca_set| self.is_trusted(ca_set)).await? else {
            return Ok(soon);
        };
        if identity.is_paused() {
            self.probed = None;
            return self.registrar.unregister().await.map(|()| Duration::from_secs(3600));
        }
        let webhooks = registration::webhooks(&replica.namespace, identity.url.as_deref(), &ca_set);
        if self.registrar.register(webhooks).await.map_err(|error| error.without(&ca_set.token()))? {
            (self.probed, self.written_at, self.probes) = (None, Instant::now(), Backoff::default());
        }
        if !self.is_trusted(&ca_set) {
            self.probed = registration::probe(&replica.cluster).await?;
        }
        if self.is_trusted(&ca_set) {
            return Ok(ca_set.until_due(self.rotate_after, Timestamp::now()).min(Duration::from_secs(3600)));
        }
        if self.written_at.elapsed() > REACHABLE_WITHIN && self.probes.is_new_error("unreachable") {
            tracing::warn!(
                "the API server does not reach {}, so no eviction is surged; run `keelson doctor`",
                identity.address()
            );
        }
        Ok(self.probes.next_wait_between(Duration::from_millis(50), REACHABLE_WITHIN))
    }
}
