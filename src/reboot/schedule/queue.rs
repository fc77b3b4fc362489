//! Who goes next. Pure: a fleet and a time in; slots to give, and a reason for everyone else, out.

use std::{collections::BTreeSet, sync::Arc};

use keelson_api::{NodeReboot, node_reboot::Action, values::show_duration};

use super::{
    blockers::{Blocker, NodeState},
    pass::Pass,
};
use crate::{
    cluster::meta::Meta,
    reboot::{
        model::{policy::Policy, reasons::Reason},
        schedule::limits::TurnLimits,
    },
};

/// A count of pods is soon out of date, so only the very front of the queue is counted.
const COUNTED_AT_ONCE: usize = 16;

pub enum QueueState {
    Starts,
    /// It would start, but a gate or its pods must be read first.
    Undecided,
    Held(Blocker),
    /// An attempt was undone or could not begin, and the request's status already says why.
    SetBack,
}

impl QueueState {
    pub fn is_at_the_front(&self) -> bool {
        matches!(self, Self::Starts | Self::Undecided)
    }
}

pub struct QueueEntry<'a> {
    pub request: &'a Arc<NodeReboot>,
    pub node_state: NodeState<'a>,
    pub state: QueueState,
}

impl<'a> Pass<'a> {
    /// Every waiting request that still stands, in the order in which they would go.
    pub fn queue(&self) -> Vec<QueueEntry<'_>> {
        let granted: BTreeSet<_> = self.fleet.ledger.slots().map(|(_, slot)| slot.request_uid.as_str()).collect();
        let waiting =
            self.fleet.requests.iter().filter(|request| request.is_waiting() && !granted.contains(request.uid()));
        let mut waiting: Vec<_> = waiting
            .filter_map(|request| Some((request, self.node_state(self.fleet.node_of(request)?))))
            .filter(|(request, node_state)| node_state.withdrawal(request).is_none())
            .collect();
        waiting.sort_by_cached_key(|(request, node_state)| self.rank(request, node_state));

        let mut limits = TurnLimits::new(self);
        let are_busy_nodes_counted = self.unknown_busy_nodes().next().is_none();
        let entries = waiting.into_iter().map(|(request, node_state)| {
            let state = if self.is_set_back(request) {
                QueueState::SetBack
            } else {
                self.queue_state(request, &node_state, &mut limits, are_busy_nodes_counted)
            };
            QueueEntry { request, node_state, state }
        });
        entries.collect()
    }

    /// Lowest first. A node whose pods are not counted yet ranks as harmless, and they are counted when it reaches the front.
    fn rank(&self, request: &NodeReboot, node_state: &NodeState) -> impl Ord + use<> {
        let usage = self.fleet.pdb_usages.get(node_state.node.name());
        let needed_since =
            node_state.needs().and_then(|needs| needs.since().cloned()).filter(|_| request.is_automatic());
        (
            request.status.as_ref().map_or(0, |status| status.setbacks),
            node_state.node.is_control_plane(),
            request.is_automatic(),
            usage.is_some_and(|usage| usage.hosts_leader),
            usage.is_some_and(|usage| usage.may_block()),
            needed_since.into_iter().chain(request.metadata.creation_timestamp.clone()).min(),
        )
    }

    fn queue_state<'s>(
        &'s self,
        request: &NodeReboot,
        node_state: &NodeState<'s>,
        limits: &mut TurnLimits<'s>,
        are_busy_nodes_counted: bool,
    ) -> QueueState {
        let usage = self.fleet.pdb_usages.get(node_state.node.name()).map(Arc::as_ref);
        if let Some(blocker) = self.blocker(request, node_state).or_else(|| limits.blocker(node_state, usage)) {
            return QueueState::Held(blocker);
        }
        let policy = node_state.policy_match.policy;
        let gates = self.gates(policy);
        // Only those at the front are told, so that a gate which closes at each turn does not rewrite the queue.
        if let Some(gate) = gates.iter().find(|gate| gate.open == Some(false)) {
            limits.reserve(node_state);
            let message = format!("gate {} of {} is closed: {}", gate.name, policy.label(), gate.message);
            return QueueState::Held(Blocker::fleet(policy, Reason::GateClosed, message));
        }
        limits.take_slot(node_state, usage);
        let is_known = are_busy_nodes_counted
            && gates.iter().all(|gate| gate.open.is_some())
            && usage.is_some_and(|usage| usage.is_fresh(self.now));
        if is_known { QueueState::Starts } else { QueueState::Undecided }
    }

    fn unknown_busy_nodes(&self) -> impl Iterator<Item = &'a str> {
        self.busy.keys().copied().filter(|node| !self.fleet.pdb_usages.contains_key(*node))
    }

    /// The nodes whose pods must be counted before the queue can go on.
    pub fn to_count<'s>(&'s self, queue: &[QueueEntry<'s>]) -> Vec<&'s str> {
        let undecided: Vec<_> = queue
            .iter()
            .filter(|entry| entry.state.is_at_the_front())
            .take(COUNTED_AT_ONCE)
            .filter(|entry| matches!(entry.state, QueueState::Undecided))
            .map(|entry| entry.node_state.node.name())
            .collect();
        let is_due = |node: &&str| !self.fleet.pdb_usages.get(*node).is_some_and(|usage| usage.is_fresh(self.now));
        self.unknown_busy_nodes()
            .filter(|_| !undecided.is_empty())
            .chain(undecided.iter().copied().filter(is_due))
            .collect()
    }

    fn window_too_short(&self, request: &NodeReboot, policy: &Policy) -> Option<Blocker> {
        let needed = self
            .typical_turn(policy)
            .filter(|_| request.spec.ignore.is_empty() && request.spec.action == Action::Reboot)?;
        let closes = policy.calendar.closes_too_soon(self.now, needed)?;
        let message = format!(
            "{} closes at {closes}, and its turns take about {}; `keelson reboot NODE --ignore window` does not wait",
            policy.label(),
            show_duration(needed),
        );
        Some(Blocker::fleet(policy, Reason::WindowTooShort, message))
    }

    fn is_set_back(&self, request: &NodeReboot) -> bool {
        let retry_at = request.status.as_ref().and_then(|status| status.retry_at.as_ref());
        request.is_obstructed() || retry_at.is_some_and(|retry_at| retry_at.0 > self.now)
    }

    fn blocker(&self, request: &NodeReboot, node_state: &NodeState) -> Option<Blocker> {
        let lacking = self.fleet.missing_rights.clone();
        let is_plain = request.spec.ignore.is_empty() && request.spec.action == Action::Reboot;
        let known = self.policy_blockers.get(node_state.policy_match.policy.uid()).filter(|_| is_plain);
        (known.map_or_else(|| node_state.blocker(request), |known| node_state.blocker_under(|| known.clone())))
            .or_else(|| self.window_too_short(request, node_state.policy_match.policy))
            .or_else(|| Some(Blocker::fleet(node_state.policy_match.policy, Reason::MissingRights, lacking?)))
            .or_else(|| {
                node_state.blocker_at_start(request).filter(|_| !self.busy.contains_key(node_state.node.name()))
            })
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::*;
    use crate::{
        reboot::{
            fixtures::{self, fleet, node, policy},
            model::objects::Node,
            schedule::fleet::Fleet,
        },
        testing::NOW,
    };

    fn states(fleet: &Fleet) -> Vec<&'static str> {
        let reason = |entry: &QueueEntry| match &entry.state {
            QueueState::Starts => "Starts",
            QueueState::Held(blocker) => blocker.reason.into(),
            QueueState::SetBack => "SetBack",
            QueueState::Undecided => "Undecided",
        };
        Pass::new(fleet, NOW).queue().iter().map(reason).collect()
    }

    #[test]
    fn a_cordoned_node_uses_up_max_unavailable_but_may_go_itself() {
        let mut cordoned = node("b");
        cordoned.spec.unschedulable = true;
        let fleet = fleet(vec![node("a"), cordoned, node("c")], vec![policy("p", json!({}))]);
        assert_eq!(states(&fleet), ["TooManyUnavailable", "Starts", "Queued"]);
    }

    #[test]
    fn two_control_plane_nodes_cannot_keep_quorum_but_one_needs_none() {
        let members = |names: &[&str]| names.iter().map(|name| fixtures::control_plane(node(name))).collect();
        assert_eq!(states(&fleet(members(&["a"]), vec![])), ["Starts"]);
        assert_eq!(states(&fleet(members(&["a", "b"]), vec![])), ["ControlPlaneQuorum"; 2]);
        let permissive = policy("p", json!({"allowControlPlaneOutage": true, "maxConcurrent": 2}));
        assert_eq!(states(&fleet(members(&["a", "b"]), vec![permissive])), ["Starts", "Queued"]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_budget_is_exceeded_and_no_slot_is_wasted(
            states in vec((prop::bool::weighted(0.85), prop::bool::weighted(0.1), prop::bool::weighted(0.15), prop::bool::weighted(0.25)), 1..14),
            concurrent in 1usize..5,
            unavailable in 0usize..=100,
        ) {
            let nodes = states.iter().enumerate().map(|(index, (ready, cordoned, _, member))| {
                let mut node = node(&format!("n{index:02}"));
                (node.status.ready, node.spec.unschedulable) = (*ready, *cordoned);
                if *member { fixtures::control_plane(node) } else { node }
            });
            let spec = json!({"maxConcurrent": concurrent, "maxUnavailable": format!("{unavailable}%")});
            let mut fleet = fleet(nodes.collect(), vec![policy("p", spec)]);
            let had_slots: Vec<_> = fleet.nodes.keys().zip(&states).filter(|(_, state)| state.2).map(|(name, _)| name.clone()).collect();
            fixtures::give_slots(&mut fleet, &had_slots);

            let pass = Pass::new(&fleet, NOW);
            let queue = pass.queue();
            let started: Vec<_> = queue.iter().filter(|entry| matches!(entry.state, QueueState::Starts)).map(|entry| entry.node_state.node).collect();
            let in_turn = |node: &Node| started.contains(&node) || had_slots.iter().any(|name| name == node.name());
            let count = |test: &dyn Fn(&Node) -> bool| fleet.nodes.values().filter(|node| test(node)).count();
            let (turns, out) = (count(&in_turn), count(&|node| in_turn(node) || !node.is_available()));
            let limit = (states.len() * unavailable).div_ceil(100).max(concurrent);

            prop_assert!(started.is_empty() || (turns <= concurrent && out <= limit));
            if started.iter().any(|node| node.is_control_plane()) {
                let members = count(&Node::is_control_plane);
                prop_assert_eq!(count(&|node| node.is_control_plane() && in_turn(node)), 1);
                prop_assert!(members == 1 || 2 * count(&|node| node.is_control_plane() && node.status.ready && !in_turn(node)) > members);
            }
            let worker_waits = count(&|node| !node.is_control_plane() && !in_turn(node)) > 0;
            prop_assert!(!worker_waits || turns >= concurrent || out >= limit);
        }
    }
}
