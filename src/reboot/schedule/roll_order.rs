//! What a policy's `after` and `canary` hold back, in one pass. Pure. Drains change no node, and pass both.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use keelson_api::{
    NodeReboot,
    node_reboot::{Action, Phase},
    roll::{CanaryStatus, RollWait},
};

use super::{
    blockers::{self, Blocker, NodeState},
    canary::{self, wait_ends},
    fleet::NodeCounts,
    pass::Pass,
};
use crate::{
    reboot::model::{policy::Policy, reasons::Reason},
    text::some_of,
};

/// A blocker, and when time alone ends it.
pub type TimedBlocker = (Blocker, Option<Timestamp>);

#[derive(Default)]
struct PolicyOrder {
    after: Option<TimedBlocker>,
    rolls: Vec<CanaryStatus>,
    /// One of its nodes has a slot for anything but to stay drained.
    has_turn: bool,
}

/// By policy UID. Policies that have neither field are absent.
pub struct RollOrder<'a>(BTreeMap<&'a str, PolicyOrder>);

/// The policies' UIDs, for the requests that pass the test.
fn policies_with<'a>(pass: &'a Pass, test: impl Fn(&NodeReboot) -> bool) -> Vec<&'a str> {
    let nodes = pass.fleet.requests.iter().filter(|it| test(it)).filter_map(|request| pass.fleet.node_of(request));
    nodes.map(|node| pass.fleet.policies.governing(Some(node)).policy.uid()).collect()
}

fn after_blocker(pass: &Pass, policy: &Policy, first: &Policy, wait: Duration, has_work: bool) -> Option<TimedBlocker> {
    let blocker = |why: String| {
        let message = format!(
            "{} comes after {}, {why}; `keelson reboot NODE --ignore after` does not wait",
            policy.label(),
            first.label()
        );
        Blocker::fleet(policy, Reason::WaitingForPolicy, message)
    };
    if blockers::halt(first, &pass.fleet.ledger, None).is_some() {
        return Some((blocker("which is halted".into()), None));
    }
    if has_work {
        return Some((blocker("which has nodes left to reboot or upgrade".into()), None));
    }
    let end = Some(wait_ends(pass.last_change(first)?, wait)).filter(|end| *end > pass.now && !wait.is_zero())?;
    Some((blocker(format!("and waits until {end}")), Some(end)))
}

impl<'a> RollOrder<'a> {
    pub fn new(pass: &'a Pass) -> Self {
        let fleet = pass.fleet;
        let ordered = fleet.policies.declared.iter().filter(|it| !it.after.is_empty() || it.canary.is_some());
        let ordered = Vec::from_iter(ordered);
        if ordered.is_empty() {
            return Self(BTreeMap::new());
        }
        let is_open = |it: &NodeReboot| {
            it.spec.action != Action::Drain && it.spec.fault.is_none() && (it.turn().is_some() || it.is_waiting())
        };
        let (pools, with_requests) = (pass.pools(), policies_with(pass, is_open));
        let has_work = |policy: &Policy| {
            let NodeCounts { need_reboot, need_upgrade, .. } =
                pools.get(policy.uid()).map(|it| it.counts).unwrap_or_default();
            need_reboot + need_upgrade > 0 || with_requests.contains(&policy.uid())
        };
        let held = fleet.requests.iter().filter(|it| it.phase() == Phase::Drained).map(|it| &*it.spec.node_name);
        let held = Vec::from_iter(held);
        let order = |policy: &Policy| {
            let after = policy.after.iter().filter_map(|(name, wait)| {
                let first = fleet.policies.named(name)?;
                after_blocker(pass, policy, first, *wait, has_work(first))
            });
            PolicyOrder {
                after: after.max_by_key(|(_, end)| end.unwrap_or(Timestamp::MAX)),
                rolls: canary::rolls(pass, policy),
                has_turn: pools.get(policy.uid()).is_some_and(|pool| pool.in_turn.iter().any(|it| !held.contains(it))),
            }
        };
        Self(ordered.into_iter().map(|policy| (policy.uid(), order(policy))).collect())
    }

    pub fn rolls(&self, policy: &Policy) -> &[CanaryStatus] {
        self.0.get(policy.uid()).map_or(&[], |order| &order.rolls)
    }

    pub fn canary_nodes(&self) -> impl Iterator<Item = &str> {
        self.0.values().flat_map(|order| &order.rolls).flat_map(|roll| &roll.nodes).map(String::as_str)
    }

    /// The next moment at which time alone changes an answer.
    pub fn next_change(&self, pass: &Pass) -> Option<Timestamp> {
        let soaks = pass.fleet.policies.declared.iter().flat_map(|policy| {
            self.rolls(policy).iter().filter_map(|roll| Some(wait_ends(roll.finished_at.as_ref()?.0, policy.canary?.1)))
        });
        self.0.values().filter_map(|order| order.after.as_ref()?.1).chain(soaks).filter(|at| *at > pass.now).min()
    }

    /// A node of the policy is about to be given a slot.
    pub fn note_turn(&mut self, policy: &Policy) {
        self.0.get_mut(policy.uid()).into_iter().for_each(|order| order.has_turn = true);
    }

    pub fn after(&self, request: &NodeReboot, policy: &Policy) -> Option<TimedBlocker> {
        self.0
            .get(policy.uid())?
            .after
            .clone()
            .filter(|_| request.spec.action != Action::Drain && request.heeds(RollWait::After))
    }

    pub fn canary(&self, request: &NodeReboot, node_state: &NodeState) -> Option<Blocker> {
        let policy = node_state.policy_match.policy;
        let (wanted, soak) =
            policy.canary.filter(|_| request.spec.action != Action::Drain && request.heeds(RollWait::Canary))?;
        let (order, label) = (self.0.get(policy.uid())?, policy.label());
        let roll = order.rolls.iter().find(|roll| roll.upgrade == canary::roll_of(request, node_state))?;
        let blocker = |message| Some(Blocker::fleet(policy, Reason::WaitingForCanary, message));
        if let Some(ended) = roll.finished_at.as_ref().filter(|_| roll.nodes.len() >= wanted) {
            let end = Some(wait_ends(ended.0, soak)).filter(|end| *end > node_state.now && !soak.is_zero())?;
            let way_out = "`keelson reboot NODE --ignore canary` does not wait";
            return blocker(format!(
                "{label} waits until {end}, to see how its canary {} does; {way_out}",
                some_of(&roll.nodes)
            ));
        }
        let failed = some_of(node_state.ledger.failures_under(policy.uid()).map(|failure| &failure.node_name));
        if !failed.is_empty() {
            let resume = policy.resume_command();
            return blocker(format!(
                "{label} starts no other node, since its canary {failed} failed. Find the cause, then run {resume}"
            ));
        }
        order
            .has_turn
            .then(|| Blocker::node(Reason::Queued, format!("waits for the canary of {label}, which goes alone")))
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};

    use super::*;
    use crate::{
        reboot::{
            fixtures::{fleet, node, policy, states},
            schedule::fleet::Fleet,
        },
        testing::NOW,
    };

    fn ago(seconds: u64) -> Timestamp {
        NOW - Duration::from_secs(seconds)
    }

    fn finish_first(fleet: &mut Fleet, policy: &str, phase: &str, seconds_ago: u64) {
        let status =
            json!({"phase": phase, "policy": policy, "startedAt": ago(seconds_ago), "finishedAt": ago(seconds_ago)});
        Arc::make_mut(&mut fleet.requests[0]).status = serde_json::from_value(status).unwrap();
    }

    #[test]
    fn a_policy_waits_for_the_work_of_the_one_before_it_and_then_for_its_time() {
        let mut staging = node("a");
        staging.metadata.labels = Some([("stage".into(), "s".into())].into());
        let first = policy("s", json!({"priority": 1, "nodeSelector": {"matchLabels": {"stage": "s"}}}));
        let second = policy("p", json!({"after": [{"policy": "s", "for": "1h"}]}));
        let mut fleet = fleet(vec![staging, node("b")], vec![first, second]);
        assert_eq!(states(&fleet), ["Starts", "WaitingForPolicy"]);
        for (seconds_ago, expected) in [(3600, "WaitingForPolicy"), (3601, "Starts")] {
            finish_first(&mut fleet, "s", "Succeeded", seconds_ago);
            assert_eq!(states(&fleet), [expected]);
        }
    }

    #[test]
    fn the_others_go_only_after_a_canary_of_this_roll_has_succeeded_and_soaked() {
        let states_with = |canaries: Value, first: Option<(&str, u64)>| {
            let spec = json!({"maxConcurrent": 3, "canary": {"soak": "1h"}});
            let mut policy = Arc::unwrap_or_clone(policy("p", spec));
            policy.status = serde_json::from_value(json!({"canaries": canaries})).unwrap();
            let mut fleet = fleet(["a", "b", "c"].map(node).into(), vec![policy.into()]);
            first.inspect(|(phase, seconds_ago)| finish_first(&mut fleet, "p", phase, *seconds_ago));
            states(&fleet)
        };
        let begun = || json!([{"since": ago(9000)}]);
        assert_eq!(states_with(json!([]), None), ["Starts", "Queued", "Queued"]);
        assert_eq!(states_with(begun(), Some(("Succeeded", 3600))), ["WaitingForCanary"; 2]);
        assert_eq!(states_with(begun(), Some(("Succeeded", 3601))), ["Starts"; 2]);
        assert_eq!(states_with(begun(), Some(("Failed", 3601))), ["Starts", "Queued"]);
        assert_eq!(states_with(begun(), Some(("Succeeded", 9001))), ["Starts", "Queued"]);
        let done = || json!([{"since": ago(9000), "nodes": ["a"], "finishedAt": ago(8000)}]);
        assert_eq!(states_with(done(), None), ["Starts"; 3]);
        let of_an_upgrade = json!([{"upgrade": "u", "since": ago(9000), "nodes": ["a"], "finishedAt": ago(8000)}]);
        assert_eq!(states_with(of_an_upgrade, None), ["Starts", "Queued", "Queued"]);
    }
}
