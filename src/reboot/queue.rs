//! Who goes next. Pure: a fleet and a time in; slots to give, and a reason for everyone else, out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::{
    fleet::Fleet,
    gates::Reading,
    holds::{self, Hold, Standing},
    objects::Node,
    policy::Policy,
    quorum::ControlPlane,
    reasons,
    roster::{Headcount, Past},
    tally::Tally,
};
use crate::{
    api::{
        NodeReboot,
        node_agent::Need,
        node_reboot::Action,
        reboot_gates::{Gate, GateStatus},
        reboot_ledger::Failure,
        values::show_duration,
    },
    cluster::stored::Stored,
};

/// A node's latest record is kept this long even with no history, so that `--wait` sees how it ended.
pub const NEWS_LASTS: jiff::SignedDuration = jiff::SignedDuration::from_secs(5);

/// A census does not keep, so only the very front of the queue gets one.
const COUNTED_AT_ONCE: usize = 16;

pub enum Place {
    Starts,
    /// It would start, but a gate or its pods must be read first.
    Undecided,
    Held(Hold),
    /// An attempt was undone or could not begin, and the request's status already says why.
    SetBack,
}

impl Place {
    pub fn is_at_the_front(&self) -> bool {
        matches!(self, Self::Starts | Self::Undecided)
    }
}

pub struct Entry<'a> {
    pub request: &'a Arc<NodeReboot>,
    pub standing: Standing<'a>,
    pub place: Place,
}

/// The nodes that share a policy's budget.
#[derive(Default)]
pub struct Pool<'a> {
    pub headcount: Headcount,
    pub in_turn: BTreeSet<&'a str>,
    /// Down or cordoned, and not in a turn.
    pub(super) out: BTreeSet<&'a str>,
}

/// The fleet, arranged for deciding.
pub struct Survey<'a> {
    pub fleet: &'a Fleet,
    pub now: Timestamp,
    pub busy: BTreeMap<&'a str, Option<&'a str>>,
    control_plane: ControlPlane,
    /// By policy name: the median of its reboots that are still on record.
    typical_turns: BTreeMap<String, Duration>,
    /// By policy UID: what holds its own requests. A calendar is too slow to ask for each of thousands.
    policy_holds: BTreeMap<&'a str, Option<Hold>>,
}

impl<'a> Survey<'a> {
    pub fn new(fleet: &'a Fleet, now: Timestamp) -> Self {
        Self {
            fleet,
            now,
            busy: fleet.busy_nodes(),
            control_plane: fleet.control_plane(),
            typical_turns: typical_turns(fleet),
            policy_holds: (fleet.policies.declared.iter())
                .map(|policy| (policy.uid(), holds::on_policy(policy, &fleet.ledger, None, now)))
                .collect(),
        }
    }

    pub fn typical_turn(&self, policy: &Policy) -> Option<Duration> {
        self.typical_turns.get(policy.name().unwrap_or_default()).copied()
    }

    pub fn standing<'s>(&'s self, node: &'s Node) -> Standing<'s> {
        Standing {
            node,
            agent: self.fleet.agent_of(node),
            governor: self.fleet.policies.governing(Some(node)),
            rival: self.fleet.rivals.get(node.title()).map(AsRef::as_ref),
            ledger: &self.fleet.ledger,
            control_plane: &self.control_plane,
            now: self.now,
        }
    }

    /// By policy UID. A turn counts against the policy that gave its slot and the one that governs its node now.
    pub fn pools(&self) -> BTreeMap<&str, Pool<'_>> {
        let at_rest = self.fleet.rest.headcounts.iter();
        let mut pools: BTreeMap<&str, Pool> =
            at_rest.map(|(uid, headcount)| (uid.as_str(), Pool { headcount: *headcount, ..Pool::default() })).collect();
        for (name, node) in &self.fleet.nodes {
            let standing = self.standing(node);
            let pool = pools.entry(standing.governor.policy.uid()).or_default();
            pool.headcount.nodes += 1;
            pool.headcount.need_reboot += usize::from(standing.need() == Some(Need::Required));
            if self.busy.contains_key(name.as_str()) {
                pool.in_turn.insert(name);
            } else if !node.is_available() {
                pool.out.insert(name);
            }
        }
        for (name, giver) in &self.busy {
            if let Some(giver) = giver {
                pools.entry(giver).or_default().in_turn.insert(name);
            }
        }
        pools
    }

    /// Every waiting request that still stands, in the order in which they would go.
    pub fn queue(&self) -> Vec<Entry<'_>> {
        let granted: BTreeSet<_> = self.fleet.ledger.slots().map(|(_, slot)| slot.request_uid.as_str()).collect();
        let waiting =
            self.fleet.requests.iter().filter(|request| request.is_waiting() && !granted.contains(request.id()));
        let mut waiting: Vec<_> = waiting
            .filter_map(|request| Some((request, self.standing(self.fleet.node_of(request)?))))
            .filter(|(request, standing)| standing.withdrawal(request).is_none())
            .collect();
        waiting.sort_by_cached_key(|(request, standing)| self.rank(request, standing));

        let mut tally = Tally::new(self);
        let knows_the_busy = self.unknown_busy_nodes().next().is_none();
        let entries = waiting.into_iter().map(|(request, standing)| {
            let place = if self.is_set_back(request) {
                Place::SetBack
            } else {
                self.place(request, &standing, &mut tally, knows_the_busy)
            };
            Entry { request, standing, place }
        });
        entries.collect()
    }

    /// Lowest first. A node with no census yet ranks as harmless, and gets one when it reaches the front.
    fn rank(&self, request: &NodeReboot, standing: &Standing) -> impl Ord + use<> {
        let census = self.fleet.censuses.get(standing.node.title());
        let report = standing.agent.and_then(|agent| agent.report_for(standing.node.boot_id()));
        let needed_since = report.and_then(|report| report.need_since.clone()).filter(|_| request.is_automatic());
        (
            request.status.as_ref().map_or(0, |status| status.setbacks),
            standing.node.is_control_plane(),
            request.is_automatic(),
            census.is_some_and(|census| census.hosts_leader),
            census.is_some_and(|census| census.may_block()),
            needed_since.into_iter().chain(request.metadata.creation_timestamp.clone()).min(),
        )
    }

    fn place<'s>(
        &'s self,
        request: &NodeReboot,
        standing: &Standing<'s>,
        tally: &mut Tally<'s>,
        knows_the_busy: bool,
    ) -> Place {
        let census = self.fleet.censuses.get(standing.node.title()).map(Arc::as_ref);
        if let Some(hold) = self.hold(request, standing).or_else(|| tally.objection(standing, census)) {
            return Place::Held(hold);
        }
        let policy = standing.governor.policy;
        let gates = self.gates(policy);
        // Only those at the front are told, so that a gate which closes at each turn does not rewrite the queue.
        if let Some(gate) = gates.iter().find(|gate| gate.open == Some(false)) {
            tally.reserve(standing);
            let message = format!("gate {} of {} is closed: {}", gate.name, policy.label(), gate.message);
            return Place::Held(Hold::fleet(policy, reasons::GATE_CLOSED, message));
        }
        tally.take_slot(standing, census);
        let is_known = knows_the_busy
            && gates.iter().all(|gate| gate.open.is_some())
            && census.is_some_and(|census| census.is_fresh(self.now));
        if is_known { Place::Starts } else { Place::Undecided }
    }

    pub fn gates(&self, policy: &Policy) -> Vec<GateStatus> {
        let status = |(gate, open_for): &(Gate, Duration)| {
            let objection = self.reading(policy, gate).map(|reading| reading.objection(*open_for, self.now));
            GateStatus {
                name: gate.name.clone(),
                open: objection.as_ref().map(Option::is_none),
                message: objection.flatten().unwrap_or_default(),
            }
        };
        policy.gates.iter().map(status).collect()
    }

    fn reading(&self, policy: &Policy, gate: &Gate) -> Option<&Reading> {
        self.fleet.gates.get(&(policy.uid().into(), gate.name.clone()))
    }

    fn unknown_busy_nodes(&self) -> impl Iterator<Item = &'a str> {
        self.busy.keys().copied().filter(|node| !self.fleet.censuses.contains_key(*node))
    }

    /// The nodes whose pods must be counted before the queue can go on.
    pub fn to_count<'s>(&'s self, queue: &[Entry<'s>]) -> Vec<&'s str> {
        let undecided: Vec<_> = queue
            .iter()
            .filter(|entry| entry.place.is_at_the_front())
            .take(COUNTED_AT_ONCE)
            .filter(|entry| matches!(entry.place, Place::Undecided))
            .map(|entry| entry.standing.node.title())
            .collect();
        let is_due = |node: &&str| !self.fleet.censuses.get(*node).is_some_and(|census| census.is_fresh(self.now));
        self.unknown_busy_nodes()
            .filter(|_| !undecided.is_empty())
            .chain(undecided.iter().copied().filter(is_due))
            .collect()
    }

    fn misfit(&self, request: &NodeReboot, policy: &Policy) -> Option<Hold> {
        let needed = self
            .typical_turn(policy)
            .filter(|_| request.spec.ignore.is_empty() && request.spec.action == Action::Reboot)?;
        let closes = policy.calendar.closes_too_soon(self.now, needed)?;
        let message = format!(
            "{} closes at {closes}, and its turns take about {}; `keelson reboot NODE --ignore window` does not wait",
            policy.label(),
            show_duration(needed),
        );
        Some(Hold::fleet(policy, reasons::WINDOW_TOO_SHORT, message))
    }

    fn is_set_back(&self, request: &NodeReboot) -> bool {
        let retry_at = request.status.as_ref().and_then(|status| status.retry_at.as_ref());
        request.is_obstructed() || retry_at.is_some_and(|retry_at| retry_at.0 > self.now)
    }

    fn hold(&self, request: &NodeReboot, standing: &Standing) -> Option<Hold> {
        let lacking = self.fleet.missing_rights.clone();
        let is_plain = request.spec.ignore.is_empty() && request.spec.action == Action::Reboot;
        let known = self.policy_holds.get(standing.governor.policy.uid()).filter(|_| is_plain);
        (known.map_or_else(|| standing.hold(request), |known| standing.hold_under(|| known.clone())))
            .or_else(|| self.misfit(request, standing.governor.policy))
            .or_else(|| Some(Hold::fleet(standing.governor.policy, reasons::MISSING_RIGHTS, lacking?)))
            .or_else(|| standing.hold_at_start(request).filter(|_| !self.busy.contains_key(standing.node.title())))
    }

    /// The turns whose failure holds nothing any more: its policy is gone, or, under the defaults, its queue.
    pub fn moot_failures(&self) -> Vec<String> {
        let fleet = self.fleet;
        let is_moot = |failure: &Failure| {
            // A cache that is behind must not make a fresh failure look moot.
            let settled = self.now.duration_since(failure.at.0) > jiff::SignedDuration::from_mins(10);
            settled
                && match failure.policy_uid.as_str() {
                    "" => fleet.requests.iter().all(|request| request.phase().is_finished()),
                    uid => fleet.policies.declared.iter().all(|policy| policy.uid() != uid),
                }
        };
        fleet.ledger.failures().filter(|(_, failure)| is_moot(failure)).map(|(turn, _)| turn.clone()).collect()
    }

    /// The next moment at which time alone changes an answer.
    pub fn next_change(&self) -> Option<Timestamp> {
        let retries = self.fleet.requests.iter().filter_map(|request| request.status.as_ref()?.retry_at.as_ref());
        let snoozes = self.fleet.agents.values().filter_map(|agent| agent.spec.snoozed_until.as_ref());
        let ends = self.fleet.requests.iter().filter_map(|request| request.status.as_ref()?.finished_at.as_ref());
        let old_news = ends.filter_map(|end| end.0.checked_add(NEWS_LASTS).ok());
        let times = retries.chain(snoozes).map(|time| time.0).chain(old_news).filter(|time| *time > self.now);
        let gates = self.fleet.policies.declared.iter().flat_map(|policy| {
            policy.gates.iter().filter_map(|(gate, open_for)| self.reading(policy, gate)?.passable_at(*open_for))
        });
        times.chain(gates.filter(|time| *time > self.now)).chain(self.fleet.policies.next_change(self.now)).min()
    }
}

fn typical_turns(fleet: &Fleet) -> BTreeMap<String, Duration> {
    let mut turns = fleet.rest.turns.clone();
    for Past { policy, took, .. } in fleet.requests.iter().filter_map(|request| Past::of(request)) {
        took.inspect(|took| turns.entry(policy).or_default().change(*took, 1));
    }
    turns.into_iter().filter_map(|(policy, times)| Some((policy, times.median()?))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::json;

    use super::*;
    use crate::reboot::fixtures::{self, NOW, fleet, node, policy};

    fn places(fleet: &Fleet) -> Vec<&'static str> {
        let reason = |entry: &Entry| match &entry.place {
            Place::Starts => "Starts",
            Place::Held(hold) => hold.reason,
            Place::SetBack => "SetBack",
            Place::Undecided => "Undecided",
        };
        Survey::new(fleet, NOW).queue().iter().map(reason).collect()
    }

    #[test]
    fn a_cordoned_node_uses_up_the_budget_but_may_go_itself() {
        let mut cordoned = node("b");
        cordoned.spec.unschedulable = true;
        let fleet = fleet(vec![node("a"), cordoned, node("c")], vec![policy("p", json!({}))]);
        assert_eq!(places(&fleet), [reasons::TOO_MANY_UNAVAILABLE, "Starts", reasons::QUEUED]);
    }

    #[test]
    fn two_control_plane_nodes_cannot_keep_quorum_but_one_needs_none() {
        let members = |names: &[&str]| names.iter().map(|name| fixtures::control_plane(node(name))).collect();
        assert_eq!(places(&fleet(members(&["a"]), vec![])), ["Starts"]);
        assert_eq!(places(&fleet(members(&["a", "b"]), vec![])), [reasons::QUORUM; 2]);
        let permissive = policy("p", json!({"allowControlPlaneOutage": true, "maxConcurrent": 2}));
        assert_eq!(places(&fleet(members(&["a", "b"]), vec![permissive])), ["Starts", reasons::QUEUED]);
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

            let survey = Survey::new(&fleet, NOW);
            let queue = survey.queue();
            let started: Vec<_> = queue.iter().filter(|entry| matches!(entry.place, Place::Starts)).map(|entry| entry.standing.node).collect();
            let in_turn = |node: &Node| started.contains(&node) || had_slots.iter().any(|name| name == node.title());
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
