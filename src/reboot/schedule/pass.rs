//! The fleet at one moment, arranged for one pass of the scheduler. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use keelson_api::{
    node_agent::Need,
    reboot_gates::{Gate, GateStatus},
    reboot_ledger::Failure,
};

use super::{
    blockers::{self, Blocker, NodeState},
    fleet::{FinishedTurn, Fleet, NodeCounts},
    gates::GateState,
    health::FleetHealth,
};
use crate::{
    cluster::meta::Meta,
    reboot::model::{objects::Node, policy::Policy, quorum::ControlPlane},
};

/// A node's latest record is kept this long even with no history, so that `--wait` sees how it ended.
pub const RESULT_KEPT_FOR: jiff::SignedDuration = jiff::SignedDuration::from_secs(5);

/// The nodes that share a policy's limits.
#[derive(Default)]
pub struct Pool<'a> {
    pub counts: NodeCounts,
    pub in_turn: BTreeSet<&'a str>,
    /// Down or cordoned, and not in a turn or drained with its slot freed.
    pub out: BTreeSet<&'a str>,
    /// Those of them that have the slot for a node that is not Ready.
    pub undrained: usize,
}

/// The fleet, arranged for deciding.
pub struct Pass<'a> {
    pub fleet: &'a Fleet,
    pub now: Timestamp,
    pub busy: BTreeMap<&'a str, Option<&'a str>>,
    /// Those of them that count against `maxUnavailable` alone: the undrained, and those that have freed their slots.
    pub without_slot: BTreeSet<&'a str>,
    /// Those of them that were not Ready.
    pub undrained: BTreeSet<&'a str>,
    pub health: FleetHealth,
    control_plane: ControlPlane,
    /// By policy name: the median of its reboots that are still on record.
    typical_turns: BTreeMap<String, Duration>,
    /// By policy UID: what blocks its own requests. A calendar is too slow to ask for each of thousands.
    pub policy_blockers: BTreeMap<&'a str, Option<Blocker>>,
}

impl<'a> Pass<'a> {
    pub fn new(fleet: &'a Fleet, now: Timestamp) -> Self {
        let slots = fleet.ledger.slots().filter(|(_, slot)| slot.is_undrained).map(|(_, slot)| &*slot.node_name);
        let turns = fleet.requests.iter().filter(|request| request.turn().is_some_and(|turn| turn.is_undrained));
        let undrained = BTreeSet::from_iter(slots.chain(turns.map(|request| &*request.spec.node_name)));
        let freed = Vec::from_iter(fleet.requests.iter().filter(|request| request.has_freed_slot()));
        let mut without_slot = undrained.clone();
        without_slot.extend(freed.iter().map(|request| &*request.spec.node_name));
        // The ledger decides, since a request in the cache may still show the node's last turn.
        for (_, slot) in fleet.ledger.slots().filter(|(_, slot)| !slot.is_undrained) {
            if freed.iter().all(|request| request.uid() != slot.request_uid) {
                without_slot.remove(&*slot.node_name);
            }
        }
        Self {
            fleet,
            now,
            busy: fleet.busy_nodes(),
            without_slot,
            undrained,
            health: FleetHealth::of(fleet),
            control_plane: fleet.control_plane(),
            typical_turns: typical_turns(fleet),
            policy_blockers: (fleet.policies.declared.iter())
                .map(|policy| (policy.uid(), blockers::on_policy(policy, &fleet.ledger, None, now)))
                .collect(),
        }
    }

    pub fn typical_turn(&self, policy: &Policy) -> Option<Duration> {
        self.typical_turns.get(policy.name().unwrap_or_default()).copied()
    }

    pub fn node_state<'s>(&'s self, node: &'s Node) -> NodeState<'s> {
        NodeState {
            node,
            agent: self.fleet.agent_of(node),
            policy_match: self.fleet.policies.governing(Some(node)),
            other_tool: self.fleet.other_tools.get(node.name()).map(AsRef::as_ref),
            ledger: &self.fleet.ledger,
            control_plane: &self.control_plane,
            upgrades: &self.fleet.upgrades,
            verify_results: self.fleet.verify_results.get(node.name()).map(AsRef::as_ref),
            power: self.fleet.powers.get(node.name()).map(AsRef::as_ref),
            health: &self.health,
            now: self.now,
        }
    }

    /// By policy UID. A turn counts against the policy that gave its slot and the one that governs its node now.
    pub fn pools(&self) -> BTreeMap<&str, Pool<'_>> {
        let idle = self.fleet.idle_summary.counts.iter();
        let mut pools: BTreeMap<&str, Pool> =
            idle.map(|(uid, counts)| (uid.as_str(), Pool { counts: *counts, ..Pool::default() })).collect();
        for (name, node) in &self.fleet.nodes {
            let node_state = self.node_state(node);
            let pool = pools.entry(node_state.policy_match.policy.uid()).or_default();
            pool.counts.nodes += 1;
            pool.counts.need_reboot += usize::from(node_state.need() == Some(Need::Required));
            pool.counts.need_upgrade += usize::from(node_state.due_upgrades().next().is_some());
            pool.undrained += usize::from(self.undrained.contains(name.as_str()));
            if self.without_slot.contains(name.as_str()) {
                pool.out.insert(name);
            } else if self.busy.contains_key(name.as_str()) {
                pool.in_turn.insert(name);
            } else if !node.is_available() {
                pool.out.insert(name);
            }
        }
        for (name, giver) in &self.busy {
            if let Some(giver) = giver.filter(|_| !self.without_slot.contains(name)) {
                pools.entry(giver).or_default().in_turn.insert(name);
            }
        }
        pools
    }

    pub fn gates(&self, policy: &Policy) -> Vec<GateStatus> {
        let status = |(gate, open_for): &(Gate, Duration)| {
            let blocker = self.gate_state(policy, gate).map(|state| state.blocker(*open_for, self.now));
            GateStatus {
                name: gate.name.clone(),
                open: blocker.as_ref().map(Option::is_none),
                message: blocker.flatten().unwrap_or_default(),
            }
        };
        policy.gates.iter().map(status).collect()
    }

    fn gate_state(&self, policy: &Policy, gate: &Gate) -> Option<&GateState> {
        self.fleet.gates.get(&(policy.uid().into(), gate.name.clone()))
    }

    /// When the policy's latest reboot or upgrade ended, to the second.
    pub fn last_change(&self, policy: &Policy) -> Option<Timestamp> {
        let (name, stored) =
            (policy.name()?, policy.source.status.as_ref().and_then(|it| it.last_turn_ended_at.as_ref()));
        let finished = self.fleet.requests.iter().filter_map(|request| FinishedTurn::of(request));
        (finished.filter(|turn| turn.is_change && turn.policy == name).map(|turn| turn.ended))
            .chain(self.fleet.idle_summary.last_changes.get(name).copied())
            .chain(stored.map(|time| time.0))
            .max()
    }

    /// The turns whose failure blocks nothing any more: its policy is gone, or, under the defaults, its queue.
    pub fn obsolete_failures(&self) -> Vec<String> {
        let fleet = self.fleet;
        let is_obsolete = |failure: &Failure| {
            // A cache that is behind must not make a fresh failure look obsolete.
            let settled = self.now.duration_since(failure.at.0) > jiff::SignedDuration::from_mins(10);
            settled
                && match failure.policy_uid.as_str() {
                    "" => fleet.requests.iter().all(|request| request.phase().is_finished()),
                    uid => fleet.policies.declared.iter().all(|policy| policy.uid() != uid),
                }
        };
        fleet.ledger.failures().filter(|(_, failure)| is_obsolete(failure)).map(|(turn, _)| turn.clone()).collect()
    }

    /// The next moment at which time alone changes an answer.
    pub fn next_change(&self) -> Option<Timestamp> {
        let retries = self.fleet.requests.iter().filter_map(|request| request.status.as_ref()?.retry_at.as_ref());
        let snoozes = self.fleet.agents.values().filter_map(|agent| agent.spec.snoozed_until.as_ref());
        let ends = self.fleet.requests.iter().filter_map(|request| request.status.as_ref()?.finished_at.as_ref());
        let result_expiries = ends.filter_map(|end| end.0.checked_add(RESULT_KEPT_FOR).ok());
        let node_states = self.fleet.nodes.values().map(|node| self.node_state(node));
        let needs = node_states.flat_map(|it| [it.next_due(), it.next_repair_change()]).flatten();
        let times = retries
            .chain(snoozes)
            .map(|time| time.0)
            .chain(result_expiries)
            .chain(needs)
            .filter(|time| *time > self.now);
        let gates = self.fleet.policies.declared.iter().flat_map(|policy| {
            policy.gates.iter().filter_map(|(gate, open_for)| self.gate_state(policy, gate)?.passable_at(*open_for))
        });
        times.chain(gates.filter(|time| *time > self.now)).chain(self.fleet.policies.next_change(self.now)).min()
    }
}

pub fn typical_turns(fleet: &Fleet) -> BTreeMap<String, Duration> {
    let mut turns = fleet.idle_summary.turns.clone();
    for FinishedTurn { policy, took, .. } in fleet.requests.iter().filter_map(|request| FinishedTurn::of(request)) {
        took.inspect(|took| turns.entry(policy).or_default().change(*took, 1));
    }
    turns.into_iter().filter_map(|(policy, times)| Some((policy, times.median()?))).collect()
}
