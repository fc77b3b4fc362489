//! What every replica keeps in order to answer.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::{apps::v1::Deployment, core::v1::Node};
use keelson_api::marks;
use tokio::time::Instant;

use super::{
    NAME,
    answer::{self, EvictionAnswer},
    metrics::SurgeMetrics,
    step::SurgeView,
    summaries::{self, DeploymentSummary, DrainingNode, ExhaustedPdb, PodSummary},
};
use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, ChangeSignal, lock, summaries::Summaries},
        discovery::DiscoveryCache,
        events::Recorder,
        metrics::ControllerMetrics,
        webhook::identity::WebhookIdentity,
    },
    disruption::{deployment::DeploymentPods, owner_kind::OwnerKind, pdb::Pdb, pod::Pod, surge},
};

/// For this long a pod whose eviction was let through stands in for no other, whatever a watch or a list still shows.
const LEAVES_WITHIN: Duration = Duration::from_secs(5);
/// Each call takes a connection.
const CALLS_AT_ONCE: usize = 24;

pub struct SurgeOptions {
    pub namespace: String,
    /// Where the API server reaches it, if not by Service.
    pub url: Option<String>,
    pub timeout: Duration,
}

pub struct SurgeReplica {
    pub identity: Arc<WebhookIdentity>,
    pub(super) cluster: Cluster,
    pub(super) discovery: DiscoveryCache,
    pub(super) namespace: String,
    pub(super) timeout: Duration,
    pub(super) recorder: Recorder,
    pub(super) metrics: SurgeMetrics,
    pub(super) controller_metrics: ControllerMetrics,
    /// Signalled by the Secret and the registration.
    pub(super) registration_signal: ChangeSignal,
    /// Signalled by every watch below.
    pub(super) signal: ChangeSignal,
    /// The pods that have the label of a request.
    pub(super) requested: Cache<Pod>,
    pods: Summaries<PodSummary>,
    nodes: Summaries<DrainingNode>,
    pub(super) deployments: Summaries<DeploymentSummary>,
    pdbs: Summaries<ExhaustedPdb>,
    /// By namespace and name.
    let_through: Mutex<HashMap<(String, String), Instant>>,
}

impl SurgeReplica {
    pub fn start(
        cluster: &Cluster,
        SurgeOptions { namespace, url, timeout }: SurgeOptions,
        recorder: &Recorder,
        (metrics, controller_metrics): (&SurgeMetrics, &ControllerMetrics),
    ) -> Self {
        let (signal, registration_signal) = (ChangeSignal::default(), ChangeSignal::default());
        Self {
            identity: WebhookIdentity::start(cluster, NAME, &namespace, url, &registration_signal),
            cluster: cluster.limited_to(CALLS_AT_ONCE),
            discovery: DiscoveryCache::new(cluster),
            namespace,
            timeout,
            recorder: recorder.clone(),
            metrics: metrics.clone(),
            controller_metrics: controller_metrics.clone(),
            requested: Cache::watch(cluster, &ResourceRef::all::<Pod>().labelled(marks::SURGE_REQUESTED), &signal),
            pods: Summaries::watch(cluster, ResourceRef::all::<Pod>(), &signal),
            nodes: Summaries::watch(cluster, ResourceRef::all::<Node>(), &signal),
            deployments: Summaries::watch(cluster, ResourceRef::all::<Deployment>(), &signal),
            pdbs: Summaries::watch(cluster, ResourceRef::all::<Pdb>(), &signal),
            let_through: Mutex::default(),
            registration_signal,
            signal,
        }
    }

    pub(super) fn is_current(&self) -> bool {
        self.pods.is_current() && self.nodes.is_current() && self.deployments.is_current() && self.pdbs.is_current()
    }

    pub fn is_ready(&self) -> bool {
        self.identity.can_serve() && self.is_current()
    }

    pub fn update_metrics(&self) {
        let waiting = self.requested.all().into_iter().filter(|pod| surge::is_requested(pod) && pod.is_active());
        self.metrics.pods_waiting.set(waiting.count() as i64);
        if self.controller_metrics.leader.get() == 0 {
            self.metrics.webhook_reachable.set(0);
        }
    }

    pub(super) fn note_leaving(&self, namespace: &str, name: &str) {
        let mut let_through = lock(&self.let_through);
        let_through.retain(|_, at| at.elapsed() < LEAVES_WITHIN);
        let_through.insert((namespace.into(), name.into()), Instant::now());
    }

    fn is_leaving(&self, namespace: &str, name: &str, node: &str) -> bool {
        self.nodes.get("", node).is_some()
            || lock(&self.let_through)
                .get(&(namespace.into(), name.into()))
                .is_some_and(|at| at.elapsed() < LEAVES_WITHIN)
    }

    pub(super) fn exhausted_pdbs(&self, namespace: &str) -> Vec<Arc<Pdb>> {
        self.pdbs.find(namespace, "", |_| true).into_iter().map(|(_, pdb)| pdb.0).collect()
    }

    pub(super) fn pods_of(&self, namespace: &str, kind: OwnerKind, owner: &str) -> Vec<(Box<str>, PodSummary)> {
        self.pods.find(namespace, &summaries::name_prefix(owner), |pod| pod.kind == kind && *pod.owner == *owner)
    }

    pub(super) fn view<'a>(
        &'a self,
        namespace: &'a str,
        pods: &'a DeploymentPods,
        exhausted: &'a [Arc<Pdb>],
    ) -> SurgeView<'a, impl Fn(&str, &str) -> bool> {
        let is_leaving = move |name: &str, node: &str| self.is_leaving(namespace, name, node);
        SurgeView { pods, exhausted, is_leaving, timeout: self.timeout, now: Timestamp::now() }
    }

    /// Whether the summaries are current, and show that the pod's Deployment stays available without it.
    pub(super) fn has_stand_in(&self, namespace: &str, name: &str) -> bool {
        self.pods.get(namespace, name).filter(|_| self.is_current()).is_some_and(|pod| {
            let min_ready = self.deployments.get(namespace, &pod.owner).unwrap_or_default().min_ready;
            let is_leaving = |name: &str, node: &str| self.is_leaving(namespace, name, node);
            answer::has_stand_in(
                &pod,
                &self.pods_of(namespace, pod.kind, &pod.owner),
                min_ready,
                is_leaving,
                Timestamp::now(),
            )
        })
    }

    /// `None` if it takes live reads to tell.
    pub(super) fn answer_from_summaries(&self, namespace: &str, name: &str) -> Option<EvictionAnswer> {
        if !self.is_current() {
            return None;
        }
        let Some(pod) = self.pods.get(namespace, name) else { return Some(EvictionAnswer::Allowed) };
        pod.mark.and_then(|mark| EvictionAnswer::for_mark(*mark, self.timeout, Timestamp::now())).or_else(|| {
            (self.has_stand_in(namespace, name) && self.exhausted_pdbs(namespace).is_empty())
                .then_some(EvictionAnswer::Allowed)
        })
    }
}
