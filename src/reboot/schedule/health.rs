//! How many nodes of each policy are unhealthy. Pure.

use std::{collections::BTreeMap, sync::Arc};

use keelson_api::NodeReboot;

use super::fleet::Fleet;
use crate::{
    cluster::meta::Meta,
    reboot::model::{policy::Policy, repair::ApiContact},
};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Unhealthy {
    pub nodes: usize,
    pub limit: usize,
    /// There are too many if those in turns of their own are counted.
    pub is_over_with_turns: bool,
}

/// What every repair needs to know of the fleet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FleetHealth {
    pub contact: ApiContact,
    /// By the UID of each policy that repairs.
    unhealthy: BTreeMap<String, Unhealthy>,
}

impl FleetHealth {
    pub fn of(fleet: &Fleet) -> Self {
        let mut health = Self { contact: fleet.contact, ..Self::default() };
        // A node that is down for a turn of its own is no fault.
        let is_planned = |request: &&Arc<NodeReboot>| {
            let is_drained = request.turn().is_some_and(|turn| !turn.is_undrained);
            is_drained && request.spec.fault.is_none() && !request.phase().is_finished()
        };
        let in_turn = Vec::from_iter(fleet.requests.iter().filter(is_planned).map(|it| it.spec.node_name.as_str()));
        for (policy, repair) in fleet.policies.declared.iter().filter_map(|it| Some((it, it.repair.as_ref()?))) {
            let is_its = |node: &&_| fleet.policies.governing(Some(Arc::as_ref(node))).policy.uid() == policy.uid();
            let nodes = Vec::from_iter(fleet.nodes.values().filter(is_its));
            let unhealthy = Vec::from_iter(nodes.iter().filter(|node| repair.is_unhealthy(node)));
            let all = nodes.len() + fleet.idle_summary.counts.get(policy.uid()).map_or(0, |counts| counts.nodes);
            let limit = repair.max_unhealthy.rounded_up(all);
            let nodes = unhealthy.iter().filter(|node| !in_turn.contains(&node.name())).count();
            let unhealthy = Unhealthy { nodes, limit, is_over_with_turns: unhealthy.len() > limit };
            health.unhealthy.insert(policy.uid().into(), unhealthy);
        }
        health
    }

    pub fn unhealthy(&self, policy: &Policy) -> Unhealthy {
        self.unhealthy.get(policy.uid()).copied().unwrap_or_default()
    }
}
