//! While a roll is under way, nodes that still wait carry a soft taint. Evicted pods then prefer nodes that are done,
//! and so move about once. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    intake::Chore,
    marking,
    objects::Node,
    queue::{Entry, Place, Survey},
    reasons,
};
use crate::{api::reboot_policy::Automatic, cluster::stored::Stored};

pub fn chores(survey: &Survey, queue: &[Entry]) -> Vec<Chore> {
    let starting =
        queue.iter().filter(|entry| matches!(entry.place, Place::Starts)).map(|entry| entry.standing.node.title());
    let turns: BTreeSet<_> = starting.chain(survey.busy.keys().copied()).collect();
    // With whether it is as good as started.
    let mut waiting = BTreeMap::new();
    for entry in queue.iter().filter(|entry| entry.standing.governor.policy.spec().drain.steering == Automatic::Auto) {
        match &entry.place {
            Place::Starts | Place::Undecided => waiting.insert(entry.standing.node.title(), true),
            Place::Held(hold) if [reasons::QUEUED, reasons::GATE_CLOSED].contains(&hold.reason) => {
                waiting.insert(entry.standing.node.title(), false)
            }
            _ => None,
        };
    }
    // A turn's own patch takes the taint off its node.
    let others = survey.fleet.nodes.values().filter(|node| !survey.busy.contains_key(node.title()));
    let chore = |node: &Arc<Node>| {
        let steers = match (waiting.get(node.title()), marking::is_steered_from(node)) {
            (Some(false), false) if !turns.is_empty() => true,
            (None, true) => false,
            _ => return None,
        };
        Some(Chore::Steer { node: node.clone(), steers })
    };
    others.filter_map(chore).collect()
}
