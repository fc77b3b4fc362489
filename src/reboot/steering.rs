//! While a roll is under way, nodes that still wait carry a soft taint. Evicted pods then prefer nodes that are done,
//! and so move about once. Pure.

use std::{collections::BTreeMap, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{
    intake::Chore,
    marking,
    objects::Node,
    policy::Policy,
    queue::{Entry, Place, Survey},
    reasons,
};
use crate::{
    api::{node_reboot::Phase, reboot_policy::Automatic},
    cluster::stored::Stored,
};

/// A gate that closes after each turn should not take the taints off the whole fleet each time.
const ROLL_PAUSES_FOR: SignedDuration = SignedDuration::from_hours(1);

/// One policy's.
#[derive(Clone, Copy, Default)]
struct Roll {
    is_moving: bool,
    is_between_turns: bool,
    /// A node is held drained, perhaps for days.
    is_parked: bool,
}

pub fn chores(survey: &Survey, queue: &[Entry]) -> Vec<Chore> {
    let is_recent = |ended: Timestamp| survey.now.duration_since(ended) < ROLL_PAUSES_FOR;
    let mut rolls: BTreeMap<&str, Roll> = BTreeMap::new();
    for (policy, ended) in &survey.fleet.rest.last_ends {
        rolls.entry(policy).or_default().is_between_turns = is_recent(*ended);
    }
    for request in &survey.fleet.requests {
        let Some(status) = &request.status else { continue };
        let roll = rolls.entry(status.policy.as_deref().unwrap_or_default()).or_default();
        roll.is_moving |= status.turn.is_some() && status.phase != Phase::Drained;
        roll.is_parked |= status.phase == Phase::Drained;
        roll.is_between_turns |= status.finished_at.as_ref().is_some_and(|at| is_recent(at.0));
    }
    for entry in queue.iter().filter(|entry| entry.place.is_at_the_front()) {
        let roll = rolls.entry(entry.standing.governor.policy.name().unwrap_or_default()).or_default();
        roll.is_moving |= matches!(entry.place, Place::Starts);
        roll.is_between_turns = true;
    }
    let has_slot = |policy: &Policy| survey.fleet.ledger.slots().any(|(_, slot)| slot.policy_uid == policy.uid());
    let mut waiting = BTreeMap::new();
    for Entry { standing, place, .. } in
        queue.iter().filter(|entry| entry.standing.governor.policy.spec().drain.steering == Automatic::Auto)
    {
        let policy = standing.governor.policy;
        let roll = rolls.get(policy.name().unwrap_or_default()).copied().unwrap_or_default();
        let is_queued =
            matches!(place, Place::Held(hold) if [reasons::QUEUED, reasons::GATE_CLOSED].contains(&hold.reason));
        if is_queued && roll.is_moving {
            waiting.insert(standing.node.title(), true);
        } else if place.is_at_the_front()
            || (is_queued && (roll.is_between_turns || (has_slot(policy) && !roll.is_parked)))
        {
            waiting.insert(standing.node.title(), marking::is_steered_from(standing.node));
        }
    }
    // A turn's own patch takes the taint off its node.
    let others = survey.fleet.nodes.values().filter(|node| !survey.busy.contains_key(node.title()));
    let chore = |node: &Arc<Node>| {
        let steers = waiting.get(node.title()) == Some(&true);
        (steers != marking::is_steered_from(node)).then(|| Chore::Steer { node: node.clone(), steers })
    };
    others.filter_map(chore).collect()
}
