//! Everything that one survey of the fleet leads to. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{
    fleet::Fleet,
    intake::{self, Chore},
    objects::Node,
    policy::Policy,
    queue::{Entry, Place, Survey},
    steering, summary,
};
use crate::{
    api::{marks, reboot_ledger::Slot},
    cluster::stored::Stored,
};

/// Turns wait for the chores that should come first only if those are done in a moment.
const HEAD_START: usize = 64;

pub struct Agenda {
    /// The nodes that need a worker.
    pub workers: BTreeSet<String>,
    /// The most urgent first.
    pub chores: Vec<Chore>,
    /// To be given, by Node UID.
    pub slots: BTreeMap<String, Slot>,
    /// The turns whose failures can be forgotten.
    pub forgotten: Vec<String>,
}

impl Agenda {
    /// Slots are given for as long as `new_turn` has ids.
    pub fn of(
        survey: &Survey,
        queue: &[Entry],
        is_failing: impl Fn(&Chore) -> bool,
        mut new_turn: impl FnMut() -> Option<String>,
    ) -> Self {
        let mut chores = summary::chores(survey, queue);
        chores.extend(intake::chores(survey, queue).into_iter().chain(steering::chores(survey, queue)));
        chores.sort_by_key(|chore| (chore.node().is_some(), !chore.comes_before_turns()));
        let early = chores.iter().filter(|chore| chore.comes_before_turns() && !is_failing(chore));
        let is_early = (1..=HEAD_START).contains(&early.take(HEAD_START + 1).count());
        let slot = |Entry { request, standing, .. }: &Entry| {
            let slot = Slot {
                turn: new_turn()?,
                node_name: standing.node.title().into(),
                request_uid: request.id().into(),
                policy_uid: standing.governor.policy.uid().into(),
                failed: false,
            };
            Some((standing.node.id().into(), slot))
        };
        let starting = queue.iter().filter(|entry| matches!(entry.place, Place::Starts) && !is_early);
        let slots = starting.map_while(slot).collect();

        let unfinished = survey.fleet.requests.iter().filter(|request| {
            request.is_obstructed() || marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER)
        });
        let others = unfinished.map(|request| &*request.spec.node_name).chain(survey.fleet.nodes_with_surges());
        let workers = survey.busy.keys().copied().chain(others).map(Into::into).collect();
        Self { workers, chores, slots, forgotten: survey.moot_failures() }
    }
}

/// What every turn needs to know of the fleet. Workers are woken when it changes.
#[derive(Clone, Debug, Default)]
pub struct Surroundings {
    /// The control plane, and enough other nodes to show whether there are any.
    pub nodes: Vec<Arc<Node>>,
    /// Each one's UID and generation, and whether it is paused.
    policies: Vec<(String, Option<i64>, bool)>,
    failed_turns: Vec<String>,
}

impl Surroundings {
    pub fn of(fleet: &Fleet) -> Self {
        let (members, workers): (Vec<_>, Vec<_>) = fleet.nodes.values().partition(|node| node.is_control_plane());
        let some = |is_available| workers.iter().filter(move |node| node.is_available() == is_available).take(2);
        let nodes = members.iter().chain(some(true).chain(some(false)).take(2)).map(|node| Arc::clone(node)).collect();
        let edition = |policy: &Policy| (policy.uid().into(), policy.source.metadata.generation, policy.is_paused());
        let failed_turns = fleet.ledger.failures().map(|(turn, _)| turn.clone()).collect();
        Self { nodes, policies: fleet.policies.declared.iter().map(edition).collect(), failed_turns }
    }

    /// While two workers are available, it matters to no turn which they are.
    pub fn matters_beside(&self, earlier: &Self) -> bool {
        fn gist(nodes: &[Arc<Node>]) -> Vec<(&str, bool, bool)> {
            let has_plenty = nodes.iter().filter(|node| !node.is_control_plane() && node.is_available()).count() == 2;
            let named = nodes.iter().filter(|node| node.is_control_plane() || !has_plenty);
            let gist = named.map(|node| (node.id(), node.status.ready, node.is_available()));
            gist.chain(has_plenty.then_some(("", true, true))).collect()
        }
        (&self.policies, &self.failed_turns) != (&earlier.policies, &earlier.failed_turns)
            || gist(&self.nodes) != gist(&earlier.nodes)
    }
}
