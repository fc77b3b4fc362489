//! Out of the load balancers before the first eviction, and back in before the slot is freed.
//!
//! Keelson's own cloud controller answers on the node. Any other is given `drain.loadBalancerDelay`.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{Ongoing, Step, Tenants};
use crate::{
    api::{
        marks,
        node_reboot::{Stage, Stamp},
        values::{show_duration, whole_seconds},
    },
    cluster::stored::Stored,
    reboot::{
        exits::Exit,
        marking,
        objects::{BalancedService, Node, Pod},
        pods::Fate,
        reasons,
    },
    text::some_of,
};

/// Who sends traffic to nodes.
#[derive(Clone, Debug, Default)]
pub struct Balancers {
    providers: BTreeSet<String>,
    has_foreign: bool,
    /// The Services with `externalTrafficPolicy: Local`.
    local: Vec<Arc<BalancedService>>,
}

impl Balancers {
    pub fn of(services: &[Arc<BalancedService>]) -> Self {
        let mut balancers = Self::default();
        for service in services.iter().filter(|service| service.has_address()) {
            balancers.local.extend((service.spec.external_traffic_policy == "Local").then(|| service.clone()));
            match service.spec.load_balancer_class.strip_prefix(marks::PREFIX) {
                Some(provider) => drop(balancers.providers.insert(provider.into())),
                None => balancers.has_foreign = true,
            }
        }
        balancers
    }
}

/// What is waited for, and how soon time alone ends the wait.
pub type Wait = (String, Option<Duration>);

impl Ongoing<'_> {
    /// The pods that must leave, and that a balancer reaches only through this node.
    pub(super) fn local_pods<'t>(&self, tenants: &'t Tenants) -> Vec<&'t Arc<Pod>> {
        let sorter = self.view.sorter(tenants, Some(self.turn));
        let is_local = |pod: &Pod| self.view.balancers.local.iter().any(|service| service.routes_locally_to(pod));
        let leaves = |pod: &Pod| self.view.evicts_for(self.request) && sorter.fate(pod) == Fate::Evicted;
        tenants.pods.iter().filter(|pod| pod.is_serving() && is_local(pod) && leaves(pod)).collect()
    }

    /// The node stays in while such a pod's replacement starts, or the Service would have no node to go to.
    pub(super) fn may_leave_balancers(&self, node: &Node) -> bool {
        if self.turn.closed_since.is_some() || marking::has_our_exclusion(node) {
            return true;
        }
        let Ok(tenants) = &self.view.tenants else { return false };
        let exits = self.view.exits(tenants, Some(self.turn));
        let is_needed = |pod: &&Arc<Pod>| match exits.exit(pod, false) {
            // Its Deployment is read only once the drain has begun.
            _ if self.turn.stage == Stage::Starting || tenants.unread.contains_key(pod.id()) => true,
            Exit::Surge | Exit::AwaitReplacement | Exit::AwaitSibling => true,
            _ => false,
        };
        !self.local_pods(tenants).iter().any(is_needed)
    }

    /// For a turn that is being undone. It cannot fail any more, so the wait simply ends with `recovery.timeout`.
    pub(super) fn await_rejoining(&self) -> Option<Step> {
        let node = self
            .view
            .records
            .node
            .as_deref()
            .filter(|node| self.request.means(node.id()) && self.turn.closed_since.is_some())?;
        let (clock, since) = (&self.view.clock, self.turn.reopened_since.as_ref());
        let (message, delay) = self.await_balancers(node, false, Some(since.unwrap_or(&clock.served)))?;
        let Some(since) = since else {
            return Some(self.report(self.amended(|_, turn| turn.reopened_since = Some(clock.served.clone()))));
        };
        let left = self.policy.recovery_timeout.checked_sub(clock.since(since)).filter(|left| !left.is_zero())?;
        Some(self.wait(reasons::WAITING_FOR_BALANCERS, message, Some(delay.unwrap_or(left).min(left))))
    }

    /// `is_leaving`, or else rejoining. `since` is when the label changed.
    pub(super) fn await_balancers(&self, node: &Node, is_leaving: bool, since: Option<&Stamp>) -> Option<Wait> {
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
            true => self.fitted(self.policy.balancer_delay, since),
            false => self.policy.balancer_delay.min(self.policy.recovery_timeout * 3 / 4),
        };
        let applies = balancers.has_foreign && (!is_leaving || marking::has_our_exclusion(node));
        let left = delay.checked_sub(self.view.clock.since(since)).filter(|left| applies && !left.is_zero())?;
        Some((
            format!("giving {name} {} to {moves} the load balancers", show_duration(whole_seconds(delay))),
            Some(left),
        ))
    }
}
