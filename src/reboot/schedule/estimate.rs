//! When a roll should end, if nothing blocks it. Pure.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use keelson_api::{
    NodeReboot, marks,
    node_reboot::{Action, Ignore, Phase},
    roll::RollWait,
    values::{show_duration, stored_time},
};

use super::{canary, pass::Pass, roll_order::RollOrder};
use crate::{
    reboot::model::{objects::Node, policy::Policy},
    text::counted,
};

/// For a policy with no finished reboot on record.
const ASSUMED_TURN: Duration = Duration::from_secs(300);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Estimate {
    /// `None` if no window will open.
    pub end: Option<Timestamp>,
    /// What it rests on.
    pub basis: String,
}

/// Turns that run together.
#[derive(Clone, Copy)]
struct Wave<'a> {
    first: &'a NodeReboot,
    /// The wait after it.
    soak: Duration,
}

type Turns<'a> = Vec<(&'a NodeReboot, &'a Node)>;

/// That of the policy which ends last. The requests are those in their turns or waiting, in the queue's order.
pub fn of<'a>(pass: &'a Pass, requests: impl Iterator<Item = &'a NodeReboot>) -> Estimate {
    let mut by_policy: BTreeMap<&str, (&Policy, Turns)> = BTreeMap::new();
    for request in requests.filter(|request| !matches!(request.phase(), Phase::Drained | Phase::Failed)) {
        let Some(node) = pass.fleet.node_of(request) else { continue };
        let policy = pass.fleet.policies.governing(Some(node)).policy;
        by_policy.entry(policy.uid()).or_insert((policy, Vec::new())).1.push((request, node));
    }
    let (order, mut ends) = (RollOrder::new(pass), BTreeMap::<&str, Estimate>::new());
    // Each round settles the policies one step further along a chain of `after`.
    let has_chain = by_policy.values().any(|(policy, _)| !policy.after.is_empty());
    for _ in 0..if has_chain { by_policy.len() } else { 1 } {
        for (uid, (policy, turns)) in &by_policy {
            let after = policy.after.iter().filter(|_| policy.errors.is_empty()).filter_map(|(name, wait)| {
                let first = pass.fleet.policies.named(name)?;
                Some(ends.get(first.uid()).map_or_else(|| pass.last_change(first), |it| it.end)? + *wait)
            });
            let estimate = of_policy(pass, &order, policy, turns, after.max());
            ends.insert(uid, estimate);
        }
    }
    ends.into_values().max_by_key(|estimate| estimate.end.unwrap_or(Timestamp::MAX)).unwrap_or_default()
}

fn of_policy(pass: &Pass, order: &RollOrder, policy: &Policy, turns: &Turns, after: Option<Timestamp>) -> Estimate {
    let (each, source) = pass.typical_turn(policy).map_or((ASSUMED_TURN, "assumed"), |it| (it, "the median on record"));
    let pool = pass.pools().remove(policy.uid()).unwrap_or_default();
    let (concurrent, unavailable) = policy.limits(pool.counts.nodes);
    let is_here = |name: &&&str| turns.iter().any(|(request, _)| request.spec.node_name == **name);
    let [out, parked] = [&pool.out, &pool.in_turn].map(|nodes| nodes.len() - nodes.iter().filter(is_here).count());
    let at_once = concurrent.min(unavailable.saturating_sub(out)).saturating_sub(parked).max(1);
    let (waves, now) = (waves(pass, order, policy, turns, at_once), stored_time(pass.now).0);
    let soaking = order.rolls(policy).iter().filter_map(|roll| {
        policy
            .canary
            .filter(|(nodes, _)| roll.nodes.len() >= *nodes)
            .and_then(|(_, soak)| Some(roll.finished_at.as_ref()?.0 + soak))
    });
    let soaked = soaking.max();
    let end = waves.iter().try_fold(now, |time, Wave { first, soak }| {
        let status = first.status.as_ref();
        if let Some(started) = status.and_then(|status| status.started_at.as_ref()).filter(|_| first.turn().is_some()) {
            return Some(time.max(started.0 + each) + *soak);
        }
        let announced = status.and_then(|status| status.announced_at.as_ref()).map_or(now, |at| at.0);
        let waits = [
            (RollWait::After, after),
            (RollWait::Canary, soaked),
            (RollWait::Notice, policy.notice.map(|it| announced + it)),
        ];
        let applies = |wait| first.heeds(wait) && (first.spec.action != Action::Drain || wait == RollWait::Notice);
        let time =
            waits.into_iter().filter(|(wait, _)| applies(*wait)).filter_map(|(_, end)| end).fold(time, Timestamp::max);
        let heeds = |part| !first.spec.ignore.contains(&part);
        let calendar = policy.calendar.heeding(heeds(Ignore::Window), heeds(Ignore::Freeze));
        let start = calendar.next_open(time)?;
        let start = calendar.closes_too_soon(start, each).map_or(Some(start), |closes| calendar.next_open(closes))?;
        start.checked_add(each + *soak).ok()
    });
    let (turns, waves, each) = (counted(turns.len(), "turn"), counted(waves.len(), "wave"), show_duration(each));
    Estimate { end, basis: format!("{turns} of {each} each ({source}), {at_once} at a time, in {waves}") }
}

/// A wave has one value of the topologyKey, and one control-plane node or canary at most.
fn waves<'a>(pass: &'a Pass, order: &RollOrder, policy: &Policy, turns: &Turns<'a>, at_once: usize) -> Vec<Wave<'a>> {
    let (mut waves, mut room) = (Vec::new(), BTreeMap::new());
    let mut tried =
        BTreeMap::from_iter(order.rolls(policy).iter().map(|roll| (roll.upgrade.as_str(), roll.nodes.len())));
    for (index, (request, node)) in turns.iter().enumerate() {
        if let Some((wanted, soak)) = policy.canary.filter(|_| request.spec.action != Action::Drain) {
            let tried = tried.entry(canary::roll_of(request, &pass.node_state(node))).or_default();
            if *tried < wanted && request.heeds(RollWait::Canary) {
                *tried += 1;
                let is_waited_for = *tried == wanted && index + 1 < turns.len();
                waves.push(Wave { first: request, soak: if is_waited_for { soak } else { Duration::ZERO } });
                continue;
            }
        }
        let zone = policy.spec().topology_key.as_ref().and_then(|key| marks::label(&node.metadata, key));
        let ignored = [Ignore::Window, Ignore::Freeze].map(|part| request.spec.ignore.contains(&part));
        let left = room.entry((zone, ignored, node.is_control_plane(), request.turn().is_some())).or_insert(0);
        if *left == 0 {
            *left = if node.is_control_plane() { 1 } else { at_once };
            waves.push(Wave { first: request, soak: Duration::ZERO });
        }
        *left -= 1;
    }
    waves
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use serde_json::{Value, json};

    use super::*;
    use crate::{
        reboot::fixtures::{fleet, node, policy},
        testing::NOW,
    };

    /// For six nodes in three zones. It is 08:00, and a turn takes five minutes.
    fn minutes(specs: &[(&str, Value)], ignore: &[Ignore]) -> i64 {
        let in_zone = |number: usize| {
            let mut node = node(&format!("n{number}"));
            node.metadata.labels = Some([("zone".into(), (number % 3).to_string())].into());
            node
        };
        let policies = specs.iter().map(|(name, spec)| policy(name, spec.clone())).collect();
        let mut fleet = fleet((0..6).map(in_zone).collect(), policies);
        fleet.requests.iter_mut().for_each(|request| Arc::make_mut(request).spec.ignore = ignore.into());
        let end = of(&Pass::new(&fleet, NOW), fleet.requests.iter().map(AsRef::as_ref)).end.unwrap();
        end.duration_since(NOW).as_mins()
    }

    #[test]
    fn zones_canaries_windows_and_earlier_policies_all_count() {
        let window = json!({"maxConcurrent": 2, "windows": [{"start": "09:00", "duration": "12m"}]});
        for (spec, expected) in [
            (json!({}), 30),
            (json!({"maxConcurrent": 6}), 5),
            (json!({"maxConcurrent": 6, "topologyKey": "zone"}), 15),
            (json!({"maxConcurrent": 6, "canary": {"nodes": 2, "soak": "1h"}}), 75),
            (json!({"maxConcurrent": 6, "notice": "1h"}), 65),
            (window.clone(), 25 * 60 + 5),
        ] {
            assert_eq!(minutes(&[("p", spec.clone())], &[]), expected, "{spec}");
        }
        assert_eq!(minutes(&[("p", window)], &[Ignore::Window]), 15);
        let first = json!({"priority": 1, "nodeSelector": {"matchLabels": {"zone": "0"}}});
        assert_eq!(minutes(&[("s", first), ("p", json!({"after": [{"policy": "s", "for": "1h"}]}))], &[]), 90);
    }
}
