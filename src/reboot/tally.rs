//! The limits on who may be in a turn at once, as slots are given out in one pass. Pure.

use std::collections::BTreeMap;

use super::{
    census::Census,
    holds::{Hold, Standing},
    objects::Node,
    policy::Policy,
    queue::{Pool, Survey},
    reasons,
};
use crate::{
    api::{marks, node_reboot::Phase},
    cluster::stored::Stored,
    text::{counted, some_of},
};

pub struct Tally<'a> {
    pools: BTreeMap<&'a str, Pool<'a>>,
    /// With the node, unless it is gone, and its policy's topologyKey.
    busy: BTreeMap<&'a str, Option<(&'a Node, Option<&'a str>)>>,
    /// By budget UID: its pods on the nodes whose turn it is.
    shares: BTreeMap<&'a str, i64>,
}

fn topology_key<'a>(standing: &Standing<'a>) -> Option<&'a str> {
    standing.governor.policy.spec().topology_key.as_deref()
}

impl<'a> Tally<'a> {
    pub fn new(survey: &'a Survey<'a>) -> Self {
        let fleet = survey.fleet;
        let place = |name: &str| fleet.nodes.get(name).map(|node| (&**node, topology_key(&survey.standing(node))));
        let mut tally = Self {
            pools: survey.pools(),
            busy: survey.busy.keys().map(|name| (*name, place(name))).collect(),
            shares: BTreeMap::new(),
        };
        // A node that is held drained has long since handed its pods on.
        let parked: Vec<_> = fleet
            .requests
            .iter()
            .filter(|request| request.phase() == Phase::Drained)
            .map(|request| &request.spec.node_name)
            .collect();
        for (_, census) in
            fleet.censuses.iter().filter(|(name, _)| survey.busy.contains_key(name.as_str()) && !parked.contains(name))
        {
            tally.add_shares(census);
        }
        tally
    }

    fn add_shares(&mut self, census: &'a Census) {
        census.shares.iter().for_each(|(budget, pods)| *self.shares.entry(budget.id()).or_default() += pods);
    }

    /// These messages name no other node, so that a long queue is not rewritten at every turn.
    pub fn objection(&mut self, standing: &Standing<'a>, census: Option<&Census>) -> Option<Hold> {
        let (node, policy) = (standing.node, standing.governor.policy);
        let queued = |message: String| Some(Hold::node(reasons::QUEUED, message));
        let pool = self.pools.entry(policy.uid()).or_default();
        let (max_concurrent, max_unavailable) = policy.limits(pool.headcount.nodes);
        let others_out = pool.out.len() - usize::from(pool.out.contains(node.title()));
        if others_out >= max_unavailable {
            return Some(too_many_out(policy, pool, max_unavailable));
        }
        if self.busy.contains_key(node.title()) {
            return queued("waits for the turn that the node is in; see `keelson status`".into());
        }
        if pool.in_turn.len() >= max_concurrent || pool.in_turn.len() + others_out >= max_unavailable {
            return queued(format!("waits for a slot under {}; `keelson status` shows who has them", policy.label()));
        }
        let busy = || self.busy.values().flatten();
        if node.is_control_plane() && busy().any(|(other, _)| other.is_control_plane()) {
            return queued("waits for another control-plane node's turn to end".into());
        }
        let differs =
            |other: &Node, key: &&str| marks::label(&other.metadata, key) != marks::label(&node.metadata, key);
        if let Some(key) = busy().find_map(|(other, theirs)| {
            topology_key(standing).into_iter().chain(*theirs).find(|key| differs(other, key))
        }) {
            return queued(format!("waits for the turns in another {key} to end"));
        }
        let (budget, _) = census?.shares.iter().find(|(budget, here)| {
            self.shares
                .get(budget.id())
                .is_some_and(|there| here + there > budget.status.expected_pods - budget.status.desired_healthy)
        })?;
        queued(format!(
            "waits for a node with which it shares PodDisruptionBudget {}/{}, which cannot bear both",
            budget.home(),
            budget.title()
        ))
    }

    /// Takes a place under the node's own policy, without standing in any other policy's way.
    pub fn reserve(&mut self, standing: &Standing<'a>) {
        let pool = self.pools.entry(standing.governor.policy.uid()).or_default();
        pool.out.remove(standing.node.title());
        pool.in_turn.insert(standing.node.title());
    }

    pub fn take_slot(&mut self, standing: &Standing<'a>, census: Option<&'a Census>) {
        self.reserve(standing);
        self.busy.insert(standing.node.title(), Some((standing.node, topology_key(standing))));
        census.into_iter().for_each(|census| self.add_shares(census));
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
