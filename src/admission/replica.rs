//! What every replica keeps in order to serve: the steps, read consistently every second; namespaces; and certificates.

use std::{
    collections::{HashMap, VecDeque},
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::core::v1 as core;
use keelson_api::AdmissionStep;
use kube::api::ObjectMeta;
use tokio::{sync::watch, time::Instant};

use super::{NAME, client::StepClient, matching::LabelMap, metrics::AdmissionMetrics, plan::AdmissionPlan};
use crate::cluster::{
    ApiError, Cluster, ResourceRef,
    backoff::Backoff,
    cache::{Cache, Cached, ChangeSignal, lock},
    events::Recorder,
    meta::slim_metadata,
    metrics::ControllerMetrics,
    webhook::identity::WebhookIdentity,
};

const READ_EVERY: Duration = Duration::from_secs(1);
const READ_WITHIN: Duration = Duration::from_secs(2);
pub const STALE_AFTER: Duration = Duration::from_secs(5);
const REVISIONS_REMEMBERED: usize = 16;

#[derive(Clone, Debug, PartialEq, serde::Deserialize, kube::Resource)]
#[resource(inherit = core::Namespace)]
pub struct NamespaceMeta {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
}

impl Cached for NamespaceMeta {}
impl Cached for AdmissionStep {}

#[derive(Default)]
struct StepReads {
    /// When the last good read was sent.
    latest: Option<Instant>,
    /// Revisions that this replica's steps are known to be at least as new as.
    seen_revisions: VecDeque<String>,
    errors: Backoff,
}

pub struct AdmissionReplica {
    pub(super) cluster: Cluster,
    pub(super) namespace: String,
    pub(super) identity: Arc<WebhookIdentity>,
    pub(super) recorder: Recorder,
    pub(super) metrics: AdmissionMetrics,
    pub(super) controller_metrics: ControllerMetrics,
    /// Signalled by every cache.
    pub(super) signal: ChangeSignal,
    pub(super) plans: watch::Sender<Arc<AdmissionPlan>>,
    pub(super) client: StepClient,
    pub(super) namespaces: Cache<NamespaceMeta>,
    /// By step: when its failure was last an Event.
    pub(super) last_failure_events: Mutex<HashMap<String, Instant>>,
    reads: Mutex<StepReads>,
    reading: tokio::sync::Mutex<()>,
}

impl AdmissionReplica {
    pub fn start(
        cluster: &Cluster,
        namespace: &str,
        url: Option<String>,
        recorder: &Recorder,
        metrics: (&AdmissionMetrics, &ControllerMetrics),
    ) -> Self {
        let signal = ChangeSignal::default();
        Self {
            cluster: cluster.clone(),
            namespace: namespace.into(),
            identity: WebhookIdentity::start(cluster, NAME, namespace, url, &signal),
            recorder: recorder.clone(),
            metrics: metrics.0.clone(),
            controller_metrics: metrics.1.clone(),
            plans: watch::Sender::default(),
            client: StepClient::start(cluster, namespace, &signal),
            namespaces: Cache::watch(cluster, &ResourceRef::all::<NamespaceMeta>(), &signal),
            last_failure_events: Mutex::default(),
            reads: Mutex::default(),
            reading: tokio::sync::Mutex::default(),
            signal,
        }
    }

    pub(super) fn plan(&self) -> Arc<AdmissionPlan> {
        self.plans.borrow().clone()
    }

    pub(super) fn is_fresh(&self) -> bool {
        lock(&self.reads).latest.is_some_and(|sent| sent.elapsed() < STALE_AFTER)
    }

    pub fn is_ready(&self) -> bool {
        self.is_fresh() && self.identity.can_serve() && self.client.services.has_listed()
    }

    pub async fn run(&self) -> Infallible {
        let read_steps = async {
            loop {
                let began = Instant::now();
                self.refresh(began).await;
                tokio::time::sleep_until(began + READ_EVERY).await;
            }
        };
        tokio::select! {
            never = read_steps => never,
            never = self.identity.follow_secret() => never,
        }
    }

    /// Whether the steps have been read, with a call that was sent at `since` or later.
    pub(super) async fn refresh(&self, since: Instant) -> bool {
        let read = async {
            let _guard = self.reading.lock().await;
            if lock(&self.reads).latest.is_some_and(|sent| sent >= since) {
                return Ok(());
            }
            let sent = Instant::now();
            self.set_steps(&self.cluster.list(&ResourceRef::all::<AdmissionStep>()).await?, sent);
            Ok::<_, ApiError>(())
        };
        let message = match tokio::time::timeout(READ_WITHIN, read).await {
            Ok(Ok(())) => return true,
            Ok(Err(error)) => error.to_string(),
            Err(_) => "cannot list AdmissionSteps: the API server does not answer; requests that match a step with failurePolicy Fail are refused if this lasts".into(),
        };
        if lock(&self.reads).errors.is_new_error(&message) {
            tracing::warn!("{message}");
        }
        false
    }

    fn set_steps(&self, steps: &[Arc<AdmissionStep>], sent: Instant) {
        let (mut reads, old) = (lock(&self.reads), self.plan());
        (reads.latest, reads.errors) = (Some(sent), Backoff::default());
        if AdmissionPlan::revision_of(steps) != old.revision {
            let plan = AdmissionPlan::new(steps);
            self.client.follow(&plan);
            lock(&self.last_failure_events).retain(|step, _| plan.step(step).is_some());
            old.steps
                .iter()
                .filter(|step| plan.step(step.name()).is_none())
                .for_each(|step| self.metrics.forget_step(step.name()));
            self.plans.send_replace(Arc::new(plan));
        }
    }

    /// Whether this replica's steps are fresh, and no older than those that the registration was made from.
    /// Its path names their revision, so a replica that does not know that one reads before it serves.
    pub(super) async fn catch_up_with(&self, revision: &str) -> bool {
        if self.plan().revision == revision || lock(&self.reads).seen_revisions.iter().any(|seen| seen == revision) {
            return self.is_fresh();
        }
        let has_read = self.is_fresh() && self.refresh(Instant::now()).await;
        let mut reads = lock(&self.reads);
        reads.seen_revisions.extend(has_read.then(|| revision.to_owned()));
        if reads.seen_revisions.len() > REVISIONS_REMEMBERED {
            reads.seen_revisions.pop_front();
        }
        has_read
    }

    /// `None` if they cannot be read. `is_live` bypasses the cache.
    pub(super) async fn labels_of(&self, namespace: &str, is_live: bool) -> Option<LabelMap> {
        let labels = |namespace: &NamespaceMeta| namespace.metadata.labels.clone().unwrap_or_default();
        let cached = self.namespaces.get(namespace).map(|namespace| labels(&namespace));
        if (cached.is_some() && self.namespaces.is_current() && !is_live) || !self.is_fresh() {
            return cached;
        }
        match tokio::time::timeout(
            READ_WITHIN,
            self.cluster.get::<NamespaceMeta>(&ResourceRef::all::<NamespaceMeta>().named(namespace)),
        )
        .await
        {
            Ok(Ok(live)) => Some(live.as_ref().map(labels).unwrap_or_default()),
            _ => cached.filter(|_| !is_live),
        }
    }
}
