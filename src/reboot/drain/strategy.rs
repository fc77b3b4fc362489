//! How and when each pod that must go leaves its node. Pure, and shared by the turn and by `keelson plan`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    filter::{PodAction, PodFilter},
    workloads::WebhookBackends,
};
use crate::{
    cluster::meta::Meta,
    disruption::{
        deployment::{DeploymentPods, SurgeState},
        eviction::Attempts,
        pod::Pod,
        surge::Detachment,
    },
    reboot::{drain::workloads::NodeWorkloads, model::clock::Clock},
};

/// The priority of `system-cluster-critical`.
const CRITICAL: i64 = 2_000_000_000;

#[derive(Clone, Debug, PartialEq)]
pub enum Strategy {
    Evict,
    /// Start its replacement first.
    Surge,
    /// It is detached, and its replacement is not ready.
    AwaitReplacement,
    /// Another pod of its Deployment is being surged.
    AwaitSibling,
    /// Pods that may depend on it go first.
    AwaitOthers,
    /// It is the last ready backend of this webhook's Service, and another is expected.
    AwaitBackend(String),
}

/// What a drain does about one pod now.
#[derive(Clone, Debug, PartialEq)]
pub enum PodDecision {
    Stays,
    /// The policy lets it finish under the cordon.
    Awaited,
    Terminating,
    /// No amount of waiting would get it off the node.
    Blocked(String),
    Leaves(Strategy),
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Wave {
    Ordinary,
    Critical,
    LastBackend,
}

pub struct StrategyPicker<'a> {
    pub filter: PodFilter<'a>,
    pub workloads: &'a NodeWorkloads,
    /// The nodes whose turn it is. What runs there is no safe stand-in.
    pub busy: BTreeSet<&'a str>,
    pub has_other_node: bool,
    pub may_surge: bool,
    /// UIDs of Deployments for whose replacements there was no room in this turn.
    pub given_up: &'a [String],
    pub attempts: &'a Attempts,
    pub clock: &'a Clock,
    /// How long a pod that is refused holds back the later waves. Its budget may be waiting for one of them.
    pub wave_delay: Duration,
}

impl<'a> StrategyPicker<'a> {
    pub fn deployment_pods(&self, pod: &Pod) -> Option<&'a DeploymentPods> {
        self.workloads.deployments.get(&self.workloads.deployment(pod)?.uid)
    }

    /// `None` for a pod that is not detached.
    pub fn surge_state(&self, pod: &Pod) -> Option<SurgeState> {
        let detachment = Detachment::of(pod)?;
        Some(self.deployment_pods(pod).map_or(SurgeState::Starting, |deployment_pods| {
            deployment_pods.surge_state(pod, &detachment, self.clock.now)
        }))
    }

    pub fn has_given_up_on(&self, pod: &Pod) -> bool {
        self.workloads.deployment(pod).is_some_and(|deployment| self.given_up.contains(&deployment.uid))
    }

    fn is_safe(&self, pod: &Pod) -> bool {
        pod.is_serving() && !self.busy.contains(pod.spec.node_name.as_str())
    }

    /// Whether eviction would leave its Deployment no available pod, or its budget refuses it.
    pub fn needs_surge(&self, pod: &Pod, is_refused: bool) -> bool {
        let is_safe = |other: &Pod| self.is_safe(other);
        self.deployment_pods(pod).is_some_and(|it| it.needs_surge(pod, is_refused, is_safe, self.clock.now))
    }

    /// Why it is not surged, as far as can be told without reading its namespace.
    pub fn own_veto(&self, pod: &Pod) -> Option<String> {
        let Some(deployment_pods) = self.deployment_pods(pod) else { return Some("it has no Deployment".into()) };
        let shared = deployment_pods.veto(pod, &self.workloads.pdbs).map(|veto| veto.to_string());
        let vetoes = [
            (!self.may_surge, "drain.surge is Never"),
            (!self.has_other_node, "no other node is available"),
            (shared.is_some(), shared.as_deref().unwrap_or_default()),
            (self.filter.returns(pod), "its replacement could land on this node"),
            (self.has_given_up_on(pod), "its surge was given up, as its SurgeAborted Event says"),
            (
                self.attempts.undetachable.contains(pod.uid()),
                "the API server refused the patch; the operator's log says why",
            ),
        ];
        vetoes.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why.into())
    }

    pub fn veto(&self, pod: &Pod) -> Option<String> {
        self.own_veto(pod).or_else(|| self.workloads.vetoes.get(pod.uid()).cloned())
    }

    /// The webhook of which it is the last ready backend. Of several on busy nodes, the first by name that is
    /// not detached stays.
    pub fn last_backend_of(&self, pod: &Pod) -> Option<&'a WebhookBackends> {
        // This node's own pods are known more freshly than the webhook's.
        let is_leaving =
            |backend: &Pod| self.workloads.pods.iter().any(|here| here.uid() == backend.uid() && here.is_terminating());
        self.workloads.webhooks.iter().find(|backends| {
            let serving = backends.pods.iter().filter(|backend| backend.is_serving() && !is_leaving(backend));
            serving.clone().all(|backend| !self.is_safe(backend))
                && serving
                    .min_by_key(|backend| Detachment::of(backend).is_some())
                    .is_some_and(|first| first.uid() == pod.uid())
        })
    }

    fn wave(&self, pod: &Pod) -> Wave {
        match self.last_backend_of(pod) {
            Some(_) => Wave::LastBackend,
            None if pod.spec.priority >= CRITICAL => Wave::Critical,
            None => Wave::Ordinary,
        }
    }

    /// How much longer a pod that is being refused holds back the later waves.
    pub fn holds_waves_for(&self, pod: &Pod) -> Option<Duration> {
        let refused = self.attempts.refused_for(pod, self.clock.served.millis).filter(|_| !pod.is_terminating())?;
        Some(self.wave_delay.saturating_sub(refused))
    }

    /// `is_refused`: its PodDisruptionBudget, as it is now, refuses its eviction.
    pub fn decide(&self, pod: &Pod, is_refused: bool) -> PodDecision {
        match self.filter.action(pod) {
            PodAction::Stays => PodDecision::Stays,
            PodAction::Awaited => PodDecision::Awaited,
            PodAction::Terminating => PodDecision::Terminating,
            PodAction::Evicted | PodAction::Protected => match self.filter.obstacle(pod, &self.workloads.pdbs) {
                Some(obstacle) => PodDecision::Blocked(obstacle),
                None => PodDecision::Leaves(self.strategy(pod, is_refused)),
            },
        }
    }

    /// For a pod that is to be evicted.
    pub fn strategy(&self, pod: &Pod, is_refused: bool) -> Strategy {
        if self.surge_state(pod) == Some(SurgeState::Starting) && !self.has_given_up_on(pod) {
            return Strategy::AwaitReplacement;
        }
        if self.needs_surge(pod, is_refused) && self.veto(pod).is_none() {
            return if self.deployment_pods(pod).and_then(DeploymentPods::detached).is_some() {
                Strategy::AwaitSibling
            } else {
                Strategy::Surge
            };
        }
        let wave = self.wave(pod);
        let goes_first = |other: &Arc<Pod>| {
            !other.is_finished()
                && self.filter.action(other) != PodAction::Stays
                && self.wave(other) < wave
                && self.holds_waves_for(other) != Some(Duration::ZERO)
        };
        let is_needed_here = !pod.is_finished() && (self.surge_state(pod).is_none() || wave == Wave::LastBackend);
        if wave != Wave::Ordinary && is_needed_here && self.workloads.pods.iter().any(goes_first) {
            return Strategy::AwaitOthers;
        }
        self.awaited_webhook(pod).map_or(Strategy::Evict, |backends| Strategy::AwaitBackend(backends.service.clone()))
    }

    /// The webhook for which it stays until another backend is ready. A lone pod gets no replacement until it has gone.
    pub fn awaited_webhook(&self, pod: &Pod) -> Option<&'a WebhookBackends> {
        let workload = self.filter.owner(pod).and_then(|owner| owner.workload.as_ref());
        let is_sibling = |other: &Arc<Pod>| other.uid() != pod.uid() && !other.is_finished() && !other.is_terminating();
        let expects_another = |backends: &&WebhookBackends| {
            workload.is_some_and(|workload| workload.ready > 1) || backends.pods.iter().any(is_sibling)
        };
        self.last_backend_of(pod).filter(expects_another).filter(|_| self.has_other_node && !self.has_given_up_on(pod))
    }
}
