//! Out of the load balancers before the first eviction, and back in before the slot is freed.
//!
//! Keelson's own cloud controller answers on the node. Any other is given `drain.loadBalancerDelay`.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    marks,
    node_reboot::Stage,
    values::{Stamp, show_duration, whole_seconds},
};

use super::{active::ActiveTurn, step::Step};
use crate::{
    cluster::meta::Meta,
    disruption::pod::Pod,
    reboot::{
        drain::{filter::PodAction, strategy::Strategy, workloads::NodeWorkloads},
        model::{node_marks, objects::Node, reasons::Reason},
    },
    text::some_of,
};

/// What is waited for, and how soon time alone ends the wait.
pub type Wait = (String, Option<Duration>);

impl ActiveTurn<'_> {
    /// The pods that must leave, and that a balancer reaches only through this node.
    pub fn local_pods<'t>(&self, workloads: &'t NodeWorkloads) -> Vec<&'t Arc<Pod>> {
        self.local_pods_where(workloads, Pod::is_serving)
    }

    /// Such pods that are still starting go first. If one became ready once the node is out, a rollout would take it
    /// for a replacement that no balancer reaches.
    pub fn starting_local_pods<'t>(&self, workloads: &'t NodeWorkloads) -> Vec<&'t Arc<Pod>> {
        let picker = self.view.picker(workloads, Some(self.turn));
        self.local_pods_where(workloads, |pod| {
            let is_evictable =
                || !workloads.unread.contains_key(pod.uid()) && picker.strategy(pod, false) == Strategy::Evict;
            !pod.status.ready && pod.is_active() && is_evictable()
        })
    }

    fn local_pods_where<'t>(&self, workloads: &'t NodeWorkloads, test: impl Fn(&Pod) -> bool) -> Vec<&'t Arc<Pod>> {
        let filter = self.view.filter(workloads, Some(self.turn));
        let is_local = |pod: &Pod| self.view.balancers.route_locally_to(pod);
        let leaves = |pod: &Pod| self.view.evicts_for(self.request) && filter.action(pod) == PodAction::Evicted;
        workloads.pods.iter().filter(|pod| is_local(pod) && leaves(pod) && test(pod)).collect()
    }

    /// The node stays in while such a pod's replacement starts, or the Service would have no node to go to.
    pub fn may_leave_balancers(&self, node: &Node) -> bool {
        if self.turn.left_balancers_at.is_some() || node_marks::has_our_exclusion(node) {
            return true;
        }
        let Ok(workloads) = &self.view.workloads else { return false };
        let picker = self.view.picker(workloads, Some(self.turn));
        let is_needed = |pod: &&Arc<Pod>| match picker.strategy(pod, false) {
            // Its Deployment is read only once the drain has begun.
            _ if self.turn.stage == Stage::Starting || workloads.unread.contains_key(pod.uid()) => true,
            Strategy::Surge | Strategy::AwaitReplacement | Strategy::AwaitSibling => true,
            _ => false,
        };
        !self.local_pods(workloads).iter().any(is_needed)
            && !self.has_unseen_local_pod(workloads)
            && self.starting_local_pods(workloads).is_empty()
    }

    /// A surged Deployment's watch can show a pod ready on this node before the node's own watch does. That pod then
    /// counts as a replacement, and is not yet seen to need one itself.
    fn has_unseen_local_pod(&self, workloads: &NodeWorkloads) -> bool {
        let is_seen = |pod: &Pod| workloads.pods.iter().any(|seen| seen.uid() == pod.uid() && seen.is_serving());
        let surged = workloads.deployments.values().filter(|deployment| deployment.detached().is_some());
        surged
            .flat_map(|deployment| deployment.serving())
            .any(|pod| pod.spec.node_name == self.name() && self.view.balancers.route_locally_to(pod) && !is_seen(pod))
    }

    /// For a turn that is being undone. It cannot fail any more, so the wait simply ends with `recovery.timeout`.
    pub fn await_rejoining(&self) -> Option<Step> {
        let node = self
            .view
            .objects
            .node
            .as_deref()
            .filter(|node| self.request.is_for_node(node.uid()) && self.turn.left_balancers_at.is_some())?;
        let (clock, since) = (&self.view.clock, self.turn.rejoined_balancers_at.as_ref());
        let (message, delay) = self.await_balancers(node, false, Some(since.unwrap_or(&clock.served)))?;
        let Some(since) = since else {
            return Some(self.report(self.amended(|_, turn| turn.rejoined_balancers_at = Some(clock.served.clone()))));
        };
        let left = self.policy.recovery_timeout.checked_sub(clock.since(since)).filter(|left| !left.is_zero())?;
        Some(self.wait(Reason::WaitingForLoadBalancers, message, Some(delay.unwrap_or(left).min(left))))
    }

    /// `is_leaving`, or else rejoining. `since` is when the label changed.
    pub fn await_balancers(&self, node: &Node, is_leaving: bool, since: Option<&Stamp>) -> Option<Wait> {
        let (since, name) = (since.filter(|_| !self.view.only_node)?, self.name());
        // A node that was excluded before its turn has had its time, and is not coming back.
        if !is_leaving && marks::is_excluded_from_balancers(&node.metadata) {
            return None;
        }
        let balancers = &self.view.balancers;
        let moves = if is_leaving { "leave" } else { "rejoin" };
        let has_left =
            |provider: &str| marks::annotation(&node.metadata, &marks::balancer_mark(provider)) == Some(&self.turn.id);
        let slow = some_of(balancers.providers.iter().filter(|provider| has_left(provider) != is_leaving));
        if !slow.is_empty() {
            return Some((
                format!("waiting for {name} to {moves} the load balancers of {slow}; see `kubectl get cloudproviders`"),
                None,
            ));
        }
        let delay = match is_leaving {
            true => self.capped_to_drain(self.policy.balancer_delay, since),
            false => self.policy.balancer_delay.min(self.policy.recovery_timeout * 3 / 4),
        };
        let applies = balancers.has_foreign && (!is_leaving || node_marks::has_our_exclusion(node));
        let left = delay.checked_sub(self.view.clock.since(since)).filter(|left| applies && !left.is_zero())?;
        Some((
            format!("giving {name} {} to {moves} the load balancers", show_duration(whole_seconds(delay))),
            Some(left),
        ))
    }
}
