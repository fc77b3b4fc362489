//! Everything that one pass over the fleet leads to. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use keelson_api::{marks, reboot_ledger::Slot};

use super::{
    fleet::Fleet,
    health::FleetHealth,
    housekeeping,
    pass::Pass,
    policy_status,
    queue::{QueueEntry, QueueState},
    soft_taint,
    tasks::Housekeeping,
    upgrade_status,
};
use crate::{
    cluster::meta::Meta,
    reboot::{
        model::{objects::Node, policy::Policy, upgrade::Upgrades},
        schedule::pdb_usage::PdbUsage,
    },
};

/// Turns wait for the housekeeping that should come first only if that is done in a moment.
const HEAD_START: usize = 64;

pub struct Actions {
    /// The nodes that need a worker.
    pub workers: BTreeSet<String>,
    /// The most urgent first.
    pub housekeeping: Vec<Housekeeping>,
    /// To be given, by Node UID.
    pub slots: BTreeMap<String, Slot>,
    /// The turns whose failures can be forgotten.
    pub forgotten: Vec<String>,
}

impl Actions {
    /// Slots are given for as long as `new_turn` has ids.
    pub fn of(
        pass: &Pass,
        queue: &[QueueEntry],
        is_failing: impl Fn(&Housekeeping) -> bool,
        mut new_turn: impl FnMut() -> Option<String>,
    ) -> Self {
        let mut housekeeping = policy_status::housekeeping(pass, queue);
        housekeeping.extend(upgrade_status::housekeeping(pass, queue));
        housekeeping
            .extend(housekeeping::housekeeping(pass, queue).into_iter().chain(soft_taint::housekeeping(pass, queue)));
        housekeeping.sort_by_key(|task| (task.node().is_some(), !task.comes_before_turns()));
        let early = housekeeping.iter().filter(|task| task.comes_before_turns() && !is_failing(task));
        let is_early = (1..=HEAD_START).contains(&early.take(HEAD_START + 1).count());
        let slot = |QueueEntry { request, node_state, .. }: &QueueEntry| {
            let slot = Slot {
                turn: new_turn()?,
                node_name: node_state.node.name().into(),
                request_uid: request.uid().into(),
                policy_uid: node_state.policy_match.policy.uid().into(),
                upgrade: super::canary::roll_of(request, node_state).into(),
                is_undrained: node_state.is_undrained(request),
                failed: false,
            };
            Some((node_state.node.uid().into(), slot))
        };
        let starting = queue.iter().filter(|entry| matches!(entry.state, QueueState::Starts) && !is_early);
        let slots = starting.map_while(slot).collect();

        let unfinished = pass.fleet.requests.iter().filter(|request| {
            request.is_obstructed() || marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER)
        });
        let others = unfinished.map(|request| &*request.spec.node_name).chain(pass.fleet.nodes_with_surges());
        let workers = pass.busy.keys().copied().chain(others).map(Into::into).collect();
        Self { workers, housekeeping, slots, forgotten: pass.obsolete_failures() }
    }
}

/// What every turn needs to know of the fleet. Workers are woken when it changes.
#[derive(Clone, Debug, Default)]
pub struct FleetContext {
    /// The control plane, and enough other nodes to show whether there are any.
    pub nodes: Vec<Arc<Node>>,
    pub upgrades: Upgrades,
    pub health: FleetHealth,
    /// Of each policy and upgrade: its UID and generation, and whether it is paused or stalled.
    policies: Vec<(String, Option<i64>, bool)>,
    failed_turns: Vec<String>,
}

impl FleetContext {
    pub fn of(fleet: &Fleet) -> Self {
        let (members, workers): (Vec<_>, Vec<_>) = fleet.nodes.values().partition(|node| node.is_control_plane());
        let some = |is_available| workers.iter().filter(move |node| node.is_available() == is_available).take(2);
        let nodes = members.iter().chain(some(true).chain(some(false)).take(2)).map(|node| Arc::clone(node)).collect();
        let version = |policy: &Policy| {
            (policy.uid().into(), policy.source.metadata.generation, policy.is_paused() || !policy.errors.is_empty())
        };
        let upgrades = fleet
            .upgrades
            .declared
            .iter()
            .map(|it| (it.source.uid().into(), it.source.metadata.generation, it.is_active()));
        let failed_turns = fleet.ledger.failures().map(|(turn, _)| turn.clone()).collect();
        let policies = fleet.policies.declared.iter().map(version).chain(upgrades).collect();
        Self { nodes, upgrades: fleet.upgrades.clone(), health: FleetHealth::of(fleet), policies, failed_turns }
    }

    /// While two workers are available, it matters to no turn which they are.
    pub fn differs_for_turns(&self, earlier: &Self) -> bool {
        fn summary(nodes: &[Arc<Node>]) -> Vec<(&str, bool, bool)> {
            let has_two_workers =
                nodes.iter().filter(|node| !node.is_control_plane() && node.is_available()).count() == 2;
            let named = nodes.iter().filter(|node| node.is_control_plane() || !has_two_workers);
            let summary = named.map(|node| (node.uid(), node.status.ready, node.is_available()));
            summary.chain(has_two_workers.then_some(("", true, true))).collect()
        }
        (&self.policies, &self.failed_turns, &self.health)
            != (&earlier.policies, &earlier.failed_turns, &earlier.health)
            || summary(&self.nodes) != summary(&earlier.nodes)
    }
}

/// A count of pods lasts while its node waits, and through its turn.
pub fn forget_old(
    pdb_usages: &mut BTreeMap<String, Arc<PdbUsage>>,
    fleet: &Fleet,
    busy: &BTreeSet<String>,
    was_busy: &BTreeSet<String>,
) {
    let waiting = fleet.requests.iter().filter(|request| request.is_waiting());
    let waiting: BTreeSet<_> = waiting.map(|it| &it.spec.node_name).filter(|it| pdb_usages.contains_key(*it)).collect();
    pdb_usages.retain(|node, _| busy.contains(node) || (waiting.contains(node) && !was_busy.contains(node)));
}
