//! Steering: while a roll is under way, nodes that still wait carry a soft taint, so that evicted pods prefer nodes
//! that are done. Pure.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use keelson_api::{node_reboot::Phase, reboot_policy::Automatic};

use super::{
    pass::Pass,
    queue::{QueueEntry, QueueState},
    tasks::Housekeeping,
};
use crate::{
    cluster::meta::Meta,
    reboot::model::{node_marks, objects::Node, policy::Policy, reasons::Reason},
};

/// A gate that closes after each turn should not take the taints off the whole fleet each time.
const ROLL_PAUSES_FOR: SignedDuration = SignedDuration::from_hours(1);

/// One policy's.
#[derive(Clone, Copy, Default)]
struct Roll {
    is_moving: bool,
    is_between_turns: bool,
    /// A node is held drained, perhaps for days.
    has_drained_node: bool,
}

pub fn housekeeping(pass: &Pass, queue: &[QueueEntry]) -> Vec<Housekeeping> {
    let is_recent = |ended: Timestamp| pass.now.duration_since(ended) < ROLL_PAUSES_FOR;
    let mut rolls: BTreeMap<&str, Roll> = BTreeMap::new();
    for (policy, ended) in &pass.fleet.idle_summary.last_ends {
        rolls.entry(policy).or_default().is_between_turns = is_recent(*ended);
    }
    for request in &pass.fleet.requests {
        let Some(status) = &request.status else { continue };
        let roll = rolls.entry(status.policy.as_deref().unwrap_or_default()).or_default();
        roll.is_moving |= status.turn.is_some() && status.phase != Phase::Drained;
        roll.has_drained_node |= status.phase == Phase::Drained;
        roll.is_between_turns |= status.finished_at.as_ref().is_some_and(|at| is_recent(at.0));
    }
    for entry in queue.iter().filter(|entry| entry.state.is_at_the_front()) {
        let roll = rolls.entry(entry.node_state.policy_match.policy.name().unwrap_or_default()).or_default();
        roll.is_moving |= matches!(entry.state, QueueState::Starts);
        roll.is_between_turns = true;
    }
    let has_slot = |policy: &Policy| pass.fleet.ledger.slots().any(|(_, slot)| slot.policy_uid == policy.uid());
    let mut waiting = BTreeMap::new();
    for QueueEntry { node_state, state, .. } in
        queue.iter().filter(|entry| entry.node_state.policy_match.policy.spec().drain.steering == Automatic::Auto)
    {
        let policy = node_state.policy_match.policy;
        let roll = rolls.get(policy.name().unwrap_or_default()).copied().unwrap_or_default();
        let is_queued = matches!(state, QueueState::Held(blocker) if [Reason::Queued, Reason::GateClosed].contains(&blocker.reason));
        if is_queued && roll.is_moving {
            waiting.insert(node_state.node.name(), true);
        } else if state.is_at_the_front()
            || (is_queued && (roll.is_between_turns || (has_slot(policy) && !roll.has_drained_node)))
        {
            waiting.insert(node_state.node.name(), node_marks::has_soft_taint(node_state.node));
        }
    }
    // A turn's own patch takes the taint off its node.
    let others = pass.fleet.nodes.values().filter(|node| !pass.busy.contains_key(node.name()));
    let task = |node: &Arc<Node>| {
        let tainted = waiting.get(node.name()) == Some(&true);
        (tainted != node_marks::has_soft_taint(node)).then(|| Housekeeping::SoftTaint { node: node.clone(), tainted })
    };
    others.filter_map(task).collect()
}
