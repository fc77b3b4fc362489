//! The part of a drain that comes before the node leaves its load balancers.

use super::{
    active::ActiveTurn,
    drain_state::{DrainState, DrainWait},
};
use crate::{
    cluster::meta::Meta,
    reboot::{
        drain::{strategy::Strategy, workloads::NodeWorkloads},
        model::reasons::Reason,
    },
    text::some_of,
};

impl ActiveTurn<'_> {
    /// While the node is still in its load balancers, only these surges go on, and the eviction of pods that take no traffic yet.
    pub fn surge_local_pods(&self, workloads: &NodeWorkloads) -> DrainState {
        let (picker, local) = (self.view.picker(workloads, Some(self.turn)), self.local_pods(workloads));
        let mut readable =
            Vec::from_iter(local.iter().copied().filter(|pod| !workloads.unread.contains_key(pod.uid())));
        let waiting = readable.iter().filter(|pod| picker.strategy(pod, false) == Strategy::AwaitSibling);
        let awaited_uids =
            Vec::from_iter(waiting.filter_map(|pod| Some(picker.deployment_pods(pod)?.detached()?.uid())));
        let awaited = Vec::from_iter(workloads.pods.iter().filter(|pod| awaited_uids.contains(&pod.uid())));
        readable.extend(awaited.iter().filter(|pod| !local.contains(pod)));
        let unstarted = readable.iter().copied().filter(|pod| picker.strategy(pod, false) == Strategy::Surge);
        if let Some(step) = self.end_surges(&picker, &readable).or_else(|| self.start_surge(&picker, unstarted)) {
            return DrainState::Act(step);
        }
        // A rollout can replace a detached pod with one on this very node, whose own surge waits for it to go.
        let replaced = Vec::from_iter(awaited.into_iter().filter(|pod| picker.strategy(pod, false) == Strategy::Evict));
        let going = [replaced, self.starting_local_pods(workloads)].concat();
        if !going.is_empty() {
            return self.evict(workloads, &going);
        }
        let error = local.iter().find_map(|pod| self.error_about(workloads, pod));
        let message = format!(
            "{} stays in its load balancers until the replacement of {} is ready, as externalTrafficPolicy is Local{}",
            self.name(),
            some_of(local.iter().map(|pod| pod.path())),
            error.map(|error| format!("; {error}")).unwrap_or_default()
        );
        let retry = readable.iter().filter_map(|pod| self.surge_timer(&picker, pod)).min();
        DrainState::Waiting(DrainWait { retry, ..DrainWait::new(Reason::Surging, message) })
    }
}
