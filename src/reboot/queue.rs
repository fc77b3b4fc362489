//! Who goes next. Pure: a fleet and a time in; slots to give, and a reason for everyone else, out.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    fleet::Fleet,
    holds::{Hold, Standing},
    objects::Node,
    policy::Policy,
    reasons,
};
use crate::{
    api::{NodeReboot, reboot_ledger::Failure},
    cluster::stored::Stored,
    text::{counted, some_of},
};

/// A node's latest record is kept this long even with no history, so that `--wait` sees how it ended.
pub const NEWS_LASTS: jiff::SignedDuration = jiff::SignedDuration::from_secs(5);

pub enum Place {
    Starts,
    Held(Hold),
    /// An attempt was undone or could not begin, and the request's status already says why.
    SetBack,
}

pub struct Entry<'a> {
    pub request: &'a Arc<NodeReboot>,
    pub standing: Standing<'a>,
    pub place: Place,
}

/// The nodes that share a policy's budget.
#[derive(Default)]
pub struct Pool<'a> {
    pub nodes: Vec<&'a Node>,
    pub in_turn: BTreeSet<&'a str>,
    /// Down or cordoned, and not in a turn.
    out: BTreeSet<&'a str>,
}

/// The fleet, arranged for deciding.
pub struct Survey<'a> {
    pub fleet: &'a Fleet,
    pub now: Timestamp,
    pub busy: BTreeMap<&'a str, Option<&'a str>>,
    control_plane: Vec<Arc<Node>>,
}

impl<'a> Survey<'a> {
    pub fn new(fleet: &'a Fleet, now: Timestamp) -> Self {
        Self { fleet, now, busy: fleet.busy_nodes(), control_plane: fleet.control_plane() }
    }

    pub fn standing<'s>(&'s self, node: &'s Node) -> Standing<'s> {
        Standing {
            node,
            agent: self.fleet.agent_of(node),
            governor: self.fleet.policies.governing(Some(node)),
            ledger: &self.fleet.ledger,
            control_plane: &self.control_plane,
            now: self.now,
        }
    }

    /// By policy UID. A turn counts against the policy that gave its slot and the one that governs its node now.
    pub fn pools(&self) -> BTreeMap<&'a str, Pool<'a>> {
        let mut pools: BTreeMap<&str, Pool> = BTreeMap::new();
        for (name, node) in &self.fleet.nodes {
            let pool = pools.entry(self.fleet.policies.governing(Some(node)).policy.uid()).or_default();
            pool.nodes.push(node);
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
        // Stable, so the oldest still goes first among equals. A node that timed out lets the others pass.
        let setbacks = |request: &NodeReboot| request.status.as_ref().map_or(0, |status| status.setbacks);
        waiting.sort_by_key(|(request, standing)| {
            (setbacks(request), standing.node.is_control_plane(), request.is_automatic())
        });

        let mut tally = Tally {
            pools: self.pools(),
            busy: self.busy.keys().copied().collect(),
            control_plane_busy: self.control_plane.iter().any(|node| self.busy.contains_key(node.title())),
        };
        let entries = waiting.into_iter().map(|(request, standing)| {
            let place = if self.is_set_back(request) {
                Place::SetBack
            } else {
                self.hold(request, &standing)
                    .or_else(|| tally.take_slot(&standing).err())
                    .map_or(Place::Starts, Place::Held)
            };
            Entry { request, standing, place }
        });
        entries.collect()
    }

    fn is_set_back(&self, request: &NodeReboot) -> bool {
        let retry_at = request.status.as_ref().and_then(|status| status.retry_at.as_ref());
        request.is_obstructed() || retry_at.is_some_and(|retry_at| retry_at.0 > self.now)
    }

    fn hold(&self, request: &NodeReboot, standing: &Standing) -> Option<Hold> {
        let lacking = self.fleet.missing_rights.clone();
        (standing.hold(request))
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
        times.chain(self.fleet.policies.next_change(self.now)).min()
    }
}

/// The budgets, as slots are given out in one pass.
struct Tally<'a> {
    pools: BTreeMap<&'a str, Pool<'a>>,
    busy: BTreeSet<&'a str>,
    control_plane_busy: bool,
}

impl<'a> Tally<'a> {
    fn take_slot(&mut self, standing: &Standing<'a>) -> Result<(), Hold> {
        let (node, policy) = (standing.node, standing.governor.policy);
        // These messages name no other node, so that a long queue is not rewritten at every turn.
        let queued = |message: String| Err(Hold::node(reasons::QUEUED, message));
        let pool = self.pools.entry(policy.uid()).or_default();
        let (max_concurrent, max_unavailable) = policy.limits(pool.nodes.len());
        let others_out = pool.out.len() - usize::from(pool.out.contains(node.title()));
        if others_out >= max_unavailable {
            return Err(too_many_out(policy, pool, max_unavailable));
        }
        if self.busy.contains(node.title()) {
            return queued("waits for the turn that the node is in; see `keelson status`".into());
        }
        if pool.in_turn.len() >= max_concurrent || pool.in_turn.len() + others_out >= max_unavailable {
            return queued(format!("waits for a slot under {}; `keelson status` shows who has them", policy.label()));
        }
        if node.is_control_plane() && self.control_plane_busy {
            return queued("waits for another control-plane node's turn to end".into());
        }
        pool.out.remove(node.title());
        pool.in_turn.insert(node.title());
        self.busy.insert(node.title());
        self.control_plane_busy |= node.is_control_plane();
        Ok(())
    }
}

fn too_many_out(policy: &Policy, pool: &Pool, limit: usize) -> Hold {
    let message = format!(
        "{} allows {} at once, and these are already down or cordoned: {}. Bring them back, or raise maxUnavailable",
        policy.label(),
        counted(limit, "unavailable node"),
        some_of(&pool.out),
    );
    Hold::fleet(policy, reasons::TOO_MANY_UNAVAILABLE, message)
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
