//! Who goes next. Pure: a fleet and a time in; slots to give, and a reason for everyone else, out.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use keelson_api::{
    NodeReboot,
    node_reboot::{Action, Ignore},
    reboot_gates::GateStatus,
    values::show_duration,
};

use super::{
    blockers::{Blocker, NodeState},
    notice::{self, NoticeState},
    pass::Pass,
    roll_order::RollOrder,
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
    pub notice: Option<NoticeState>,
}

fn is_plain_reboot(request: &NodeReboot) -> bool {
    request.spec.ignore.is_empty() && request.spec.action == Action::Reboot && request.spec.fault.is_none()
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

        let (mut limits, mut order) = (TurnLimits::new(self), RollOrder::new(self));
        let are_busy_nodes_counted = self.unknown_busy_nodes().next().is_none();
        let entries = waiting.into_iter().map(|(request, node_state)| {
            if node_state.is_undrained(request) && !request.is_obstructed() {
                let slot =
                    self.blocker(request, &node_state).map_or_else(|| limits.take_undrained_slot(node_state.node), Err);
                let state = slot.map_or_else(QueueState::Held, |()| QueueState::Starts);
                return QueueEntry { request, node_state, state, notice: None };
            }
            let state = if self.is_set_back(request) {
                QueueState::SetBack
            } else {
                self.queue_state(request, &node_state, &mut limits, &mut order, are_busy_nodes_counted)
            };
            let policy = node_state.policy_match.policy;
            let notice =
                notice::state(request, policy, || self.earliest_start(request, policy, &state, &order), self.now);
            QueueEntry { request, node_state, state, notice }
        });
        entries.collect()
    }

    /// Lowest first. A node whose pods are not counted yet ranks as harmless, and they are counted when it reaches the front.
    fn rank(&self, request: &NodeReboot, node_state: &NodeState) -> impl Ord + use<> {
        let usage = self.fleet.pdb_usages.get(node_state.node.name());
        let needed_since =
            node_state.needs().and_then(|needs| needs.since().cloned()).filter(|_| request.is_automatic());
        (
            (!node_state.is_undrained(request), request.spec.fault.is_none()),
            // The nodes that wait at a gate keep their places, which this one needs.
            request.spec.ignore_gates.is_empty(),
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
        order: &mut RollOrder,
        are_busy_nodes_counted: bool,
    ) -> QueueState {
        let (policy, usage) =
            (node_state.policy_match.policy, self.fleet.pdb_usages.get(node_state.node.name()).map(Arc::as_ref));
        let blocker = (self.blocker(request, node_state))
            .or_else(|| order.after(request, policy).map(|(blocker, _)| blocker))
            .or_else(|| notice::blocker(request, policy, self.now))
            .or_else(|| order.canary(request, node_state))
            .or_else(|| limits.blocker(node_state, usage));
        let mut gates = self.gates(policy);
        gates.retain(|gate| !request.spec.ignore_gates.contains(&gate.name));
        let closed = |gate: &GateStatus| {
            let message = format!("gate {} of {} is closed: {}", gate.name, policy.label(), gate.message);
            (gate.open == Some(false)).then(|| Blocker::fleet(policy, Reason::GateClosed, message))
        };
        match blocker {
            // It waits for the nodes before it, and they for the gate.
            Some(blocker) if blocker.reason == Reason::Queued && limits.has_reserved(policy) => {
                return QueueState::Held(gates.iter().find_map(closed).unwrap_or(blocker));
            }
            Some(blocker) => return QueueState::Held(blocker),
            None => {}
        }
        if let Some(blocker) = gates.iter().find_map(closed) {
            limits.reserve(node_state);
            return QueueState::Held(blocker);
        }
        order.note_turn(policy);
        limits.take_slot(node_state, usage);
        let is_known = are_busy_nodes_counted
            && gates.iter().all(|gate| gate.open.is_some())
            && usage.is_some_and(|usage| usage.is_fresh(self.now));
        if is_known { QueueState::Starts } else { QueueState::Undecided }
    }

    /// But for its notice. `None` while that waits for a person, or for another policy's work.
    fn earliest_start(
        &self,
        request: &NodeReboot,
        policy: &Policy,
        state: &QueueState,
        order: &RollOrder,
    ) -> Option<Timestamp> {
        let by_time = [Reason::Frozen, Reason::OutsideWindow, Reason::WaitingForPolicy, Reason::GivingNotice];
        if matches!(state, QueueState::Held(blocker) if !by_time.contains(&blocker.reason)) {
            return None;
        }
        let retry_at = request.status.as_ref().and_then(|status| status.retry_at.as_ref()).map(|time| time.0);
        let after = order.after(request, policy).map_or(Some(self.now), |(_, end)| end)?;
        let heeds = |part| !request.spec.ignore.contains(&part);
        policy
            .calendar
            .heeding(heeds(Ignore::Window), heeds(Ignore::Freeze))
            .next_open(retry_at.map_or(after, |at| at.max(after)))
    }

    /// The next moment at which time alone changes the queue.
    pub fn next_change_of(&self, queue: &[QueueEntry]) -> Option<Timestamp> {
        let notices = queue.iter().filter_map(|entry| match entry.notice? {
            NoticeState::NothingUntil(time) => Some(time).filter(|time| *time > self.now),
            NoticeState::Due(_) => None,
        });
        notices.chain(RollOrder::new(self).next_change(self)).chain(self.next_change()).min()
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
        let needed = self.typical_turn(policy).filter(|_| is_plain_reboot(request))?;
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
        let known = self.policy_blockers.get(node_state.policy_match.policy.uid()).filter(|_| is_plain_reboot(request));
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
            fixtures::{self, fleet, node, policy, states},
            model::objects::Node,
            schedule::gates::GateState,
        },
        testing::NOW,
    };

    #[test]
    fn a_cordoned_node_uses_up_max_unavailable_but_may_go_itself() {
        let mut cordoned = node("b");
        cordoned.spec.unschedulable = true;
        let fleet = fleet(vec![node("a"), cordoned, node("c")], vec![policy("p", json!({}))]);
        assert_eq!(states(&fleet), ["TooManyUnavailable", "Starts", "Queued"]);
    }

    #[test]
    fn a_closed_gate_is_named_for_all_behind_it_and_lets_through_who_ignores_it() {
        let gate = json!({"name": "alerts", "prometheus": {"url": "http://p", "blockIf": "x"}});
        let mut fleet = fleet(["a", "b", "c"].map(node).into(), vec![policy("p", json!({"gates": [gate]}))]);
        fleet.gates.insert(("uid-p".into(), "alerts".into()), GateState::Closed("firing".into()));
        assert_eq!(states(&fleet), ["GateClosed"; 3]);
        Arc::make_mut(&mut fleet.requests[2]).spec.ignore_gates = vec!["alerts".into()];
        assert_eq!(states(&fleet), ["Starts", "Queued", "Queued"]);
    }

    #[test]
    fn a_node_that_is_drained_with_its_slot_freed_counts_against_max_unavailable_alone() {
        for (free_slot, unavailable, expected) in
            [(false, 2, "Queued"), (true, 2, "Starts"), (true, 1, "TooManyUnavailable")]
        {
            let mut fleet =
                fleet(["a", "b"].map(node).into(), vec![policy("p", json!({"maxUnavailable": unavailable}))]);
            fixtures::give_slots(&mut fleet, &["a".into()]);
            let drain = Arc::make_mut(&mut fleet.requests[0]);
            drain.spec.free_slot = free_slot;
            drain.status = serde_json::from_value(json!({"phase": "Drained", "turn": {"id": "a"}})).unwrap();
            assert_eq!(states(&fleet), [expected]);
        }
    }

    #[test]
    fn a_slot_counts_although_the_cache_still_shows_an_earlier_turn_of_its_node_that_did_not() {
        for (free_slot, is_undrained) in [(true, false), (false, true)] {
            let mut fleet = fleet(["a", "b"].map(node).into(), vec![policy("p", json!({"maxUnavailable": 2}))]);
            fixtures::give_slots(&mut fleet, &["a".into()]);
            let earlier = json!({
                "metadata": {"name": "earlier", "uid": "earlier"}, "spec": {"nodeName": "a", "freeSlot": free_slot},
                "status": {"phase": "Drained", "turn": {"id": "earlier", "isUndrained": is_undrained}},
            });
            fleet.requests[0] = serde_json::from_value(earlier).unwrap();
            assert!(fleet.requests[0].has_freed_slot() || fleet.requests[0].turn().unwrap().is_undrained);
            assert_eq!(states(&fleet), ["Queued"]);
        }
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
