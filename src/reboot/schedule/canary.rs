//! Which nodes have tried a change, and how long the others wait. Pure.
//!
//! Plain reboots are one roll, and each version of a NodeUpgrade is another. A roll lasts until its soak is over and
//! none of its work is left, so that needs which come in one by one do not each start a new one.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use keelson_api::{
    NodeReboot,
    node_reboot::{Action, Phase},
    roll::CanaryStatus,
    values::{stored_deadline, stored_time},
};

use super::{blockers::NodeState, pass::Pass};
use crate::reboot::model::policy::Policy;

/// The `upgrade` of the roll that the request belongs to.
pub fn roll_of<'a>(request: &'a NodeReboot, node_state: &NodeState<'a>) -> &'a str {
    let upgrade = match request.is_waiting() {
        true => node_state.upgrade_for(request).map(|(upgrade, _)| &upgrade.reference),
        false => request.upgrade(),
    };
    upgrade.map_or("", |upgrade| &upgrade.digest)
}

/// A stored time was cut to the second, so the wait is counted from the next.
pub fn wait_ends(ended: Timestamp, wait: Duration) -> Timestamp {
    if wait.is_zero() { ended } else { stored_deadline(ended, wait + Duration::from_secs(1)).0 }
}

/// Those on record, with what has happened since.
pub fn rolls(pass: &Pass, policy: &Policy) -> Vec<CanaryStatus> {
    let Some((wanted, soak)) = policy.canary else { return Vec::new() };
    let mut rolls = policy.source.status.as_ref().map(|status| status.canaries.clone()).unwrap_or_default();
    let (mut open, mut succeeded) = (BTreeSet::new(), Vec::new());
    for request in pass
        .fleet
        .requests
        .iter()
        .filter(|request| request.spec.action != Action::Drain && request.spec.fault.is_none())
    {
        let Some(node_state) = pass.fleet.node_of(request).map(|node| pass.node_state(node)) else { continue };
        if node_state.policy_match.policy.uid() != policy.uid() {
            continue;
        }
        match (request.phase(), &request.status) {
            (Phase::Succeeded, Some(status)) => succeeded.push((roll_of(request, &node_state), request, status)),
            (Phase::Failed, _) => {}
            _ => {
                let upgrade = roll_of(request, &node_state);
                open.insert(upgrade);
                // A canary that is due again begins the next roll, although some node is left from the last.
                let is_due_again = |roll: &CanaryStatus| {
                    roll.upgrade == upgrade && request.is_automatic() && roll.nodes.contains(&request.spec.node_name)
                };
                rolls.retain(|roll| !is_due_again(roll));
            }
        }
        // Between two of a node's turns, its next request has not been made yet.
        open.extend(node_state.due_upgrades().map(|upgrade| upgrade.reference.digest.as_str()));
    }
    for upgrade in open.iter().filter(|it| rolls.iter().all(|roll| roll.upgrade != **it)).collect::<Vec<_>>() {
        let since = stored_time(pass.now);
        rolls.push(CanaryStatus { upgrade: (*upgrade).into(), since, nodes: Vec::new(), finished_at: None });
    }
    for (upgrade, request, status) in succeeded {
        let Some(roll) = rolls.iter_mut().find(|roll| roll.upgrade == upgrade) else { continue };
        let is_of_roll = status.started_at.as_ref().is_some_and(|started| *started >= roll.since);
        if is_of_roll && roll.nodes.len() < wanted && !roll.nodes.contains(&request.spec.node_name) {
            roll.nodes.push(request.spec.node_name.clone());
            roll.finished_at = roll.finished_at.clone().max(status.finished_at.clone());
        }
    }
    let is_soaking = |roll: &CanaryStatus| roll.finished_at.as_ref().is_some_and(|at| wait_ends(at.0, soak) > pass.now);
    rolls.retain(|roll| open.contains(roll.upgrade.as_str()) || is_soaking(roll));
    rolls
}
