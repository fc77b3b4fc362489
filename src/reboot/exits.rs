//! How and when each pod that must go leaves its node. Pure, and shared by the turn and by `keelson plan`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{
    eviction::Attempts,
    objects::Pod,
    pods::{Fate, Sorter, covering},
    surge::{self, Detachment, Family, Progress},
    turn::{Clock, Tenants},
};
use crate::{api::marks, cluster::stored::Stored};

/// The priority of `system-cluster-critical`.
const CRITICAL: i64 = 2_000_000_000;

/// The pods behind one admission webhook's Service.
#[derive(Clone, Debug)]
pub struct Backends {
    /// `namespace/name`.
    pub service: String,
    pub pods: Vec<Arc<Pod>>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Exit {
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

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Wave {
    Ordinary,
    Critical,
    LastBackend,
}

pub struct Exits<'a> {
    pub sorter: Sorter<'a>,
    pub tenants: &'a Tenants,
    /// The nodes whose turn it is. What runs there is no safe stand-in.
    pub busy: BTreeSet<&'a str>,
    pub has_other_node: bool,
    pub may_surge: bool,
    /// UIDs of Deployments for whose replacements there was no room in this turn.
    pub given_up: &'a [String],
    pub attempts: &'a Attempts,
    pub clock: &'a Clock,
    /// How long a pod that is refused holds back the later waves. Its budget may be waiting for one of them.
    pub wave_patience: Duration,
}

impl<'a> Exits<'a> {
    pub fn family(&self, pod: &Pod) -> Option<&'a Family> {
        self.tenants.families.get(&self.tenants.deployment(pod)?.uid)
    }

    /// `None` for a pod that is not detached.
    pub fn progress(&self, pod: &Pod) -> Option<Progress> {
        let detachment = Detachment::of(pod)?;
        Some(self.family(pod).map_or(Progress::Starting, |family| family.progress(pod, &detachment, self.clock.now)))
    }

    pub fn has_given_up_on(&self, pod: &Pod) -> bool {
        self.tenants.deployment(pod).is_some_and(|deployment| self.given_up.contains(&deployment.uid))
    }

    fn is_safe(&self, pod: &Pod) -> bool {
        pod.is_serving() && !self.busy.contains(pod.spec.node_name.as_str())
    }

    /// Whether eviction would leave its Deployment no available pod, or its budget refuses it.
    pub fn needs_surge(&self, pod: &Pod, is_refused: bool) -> bool {
        let is_alone = |family: &Family| {
            !family.serving().any(|sibling| {
                self.is_safe(sibling) && family.can_stand_in_after(sibling, self.clock.now) == Some(Duration::ZERO)
            })
        };
        pod.is_serving()
            && surge::hash_of(pod).is_some()
            && self.family(pod).is_some_and(|family| is_refused || is_alone(family))
    }

    /// Why it is not surged, as far as can be told without reading its neighbours.
    pub fn own_veto(&self, pod: &Pod) -> Option<&'static str> {
        let selects_hash = |budget: &super::objects::Budget| {
            budget.spec.selector.as_ref().is_some_and(|selector| selector.to_string().contains(marks::TEMPLATE_HASH))
        };
        let vetoes = [
            (!self.may_surge, "drain.surge is Never"),
            (!self.has_other_node, "no other node is available"),
            (surge::has_opted_out(pod), "it is annotated not to"),
            (
                !self.family(pod).is_some_and(|family| family.allows_extra_pod),
                "its Deployment's strategy allows no extra pod",
            ),
            (self.sorter.returns(pod), "its replacement could land on this node"),
            (covering(pod, &self.tenants.budgets).any(selects_hash), "its budget selects its hash"),
            (self.has_given_up_on(pod), "there was no room for its replacement"),
            (
                self.attempts.undetachable.contains(pod.id()),
                "the API server refused the patch; the operator's log says why",
            ),
        ];
        vetoes.into_iter().find(|(applies, _)| *applies).map(|(_, why)| why)
    }

    pub fn veto(&self, pod: &Pod) -> Option<String> {
        self.own_veto(pod).map(Into::into).or_else(|| self.tenants.vetoes.get(pod.id()).cloned())
    }

    /// The webhook of which it is the last ready backend. Of several on busy nodes, the first by name that is
    /// not detached stays.
    pub fn last_backend_of(&self, pod: &Pod) -> Option<&'a Backends> {
        // This node's own pods are known more freshly than the webhook's.
        let is_leaving =
            |backend: &Pod| self.tenants.pods.iter().any(|here| here.id() == backend.id() && here.is_terminating());
        self.tenants.webhooks.iter().find(|backends| {
            let serving = backends.pods.iter().filter(|backend| backend.is_serving() && !is_leaving(backend));
            serving.clone().all(|backend| !self.is_safe(backend))
                && serving
                    .min_by_key(|backend| Detachment::of(backend).is_some())
                    .is_some_and(|first| first.id() == pod.id())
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
        Some(self.wave_patience.saturating_sub(refused))
    }

    /// For a pod whose fate is to be evicted. `is_refused`: its budget, as it is now, has said no.
    pub fn exit(&self, pod: &Pod, is_refused: bool) -> Exit {
        if self.progress(pod) == Some(Progress::Starting) && !self.has_given_up_on(pod) {
            return Exit::AwaitReplacement;
        }
        if self.needs_surge(pod, is_refused) && self.veto(pod).is_none() {
            return if self.family(pod).and_then(Family::detached).is_some() {
                Exit::AwaitSibling
            } else {
                Exit::Surge
            };
        }
        let wave = self.wave(pod);
        let goes_first = |other: &Arc<Pod>| {
            !other.is_finished()
                && self.sorter.fate(other) != Fate::Stays
                && self.wave(other) < wave
                && self.holds_waves_for(other) != Some(Duration::ZERO)
        };
        let is_needed_here = !pod.is_finished() && (self.progress(pod).is_none() || wave == Wave::LastBackend);
        if wave != Wave::Ordinary && is_needed_here && self.tenants.pods.iter().any(goes_first) {
            return Exit::AwaitOthers;
        }
        self.awaited_webhook(pod).map_or(Exit::Evict, |backends| Exit::AwaitBackend(backends.service.clone()))
    }

    /// The webhook for which it stays until another backend is ready. A lone pod gets no replacement until it has gone.
    pub fn awaited_webhook(&self, pod: &Pod) -> Option<&'a Backends> {
        let workload = self.sorter.owner(pod).and_then(|owner| owner.workload.as_ref());
        let is_sibling = |other: &Arc<Pod>| other.id() != pod.id() && !other.is_finished() && !other.is_terminating();
        let expects_another = |backends: &&Backends| {
            workload.is_some_and(|workload| workload.ready > 1) || backends.pods.iter().any(is_sibling)
        };
        self.last_backend_of(pod).filter(expects_another).filter(|_| self.has_other_node && !self.has_given_up_on(pod))
    }
}
