//! The limits on who may be in a turn at once, as slots are given out in one pass. Pure.

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{marks, node_reboot::Phase};

use super::{
    blockers::{Blocker, NodeState},
    pass::{Pass, Pool},
    pdb_usage::PdbUsage,
};
use crate::{
    cluster::meta::Meta,
    reboot::model::{objects::Node, policy::Policy, reasons::Reason},
    text::{counted, some_of},
};

pub struct TurnLimits<'a> {
    pools: BTreeMap<&'a str, Pool<'a>>,
    /// With the node, unless it is gone, and its policy's topologyKey.
    busy: BTreeMap<&'a str, Option<(&'a Node, Option<&'a str>)>>,
    /// By budget UID: its pods on the nodes whose turn it is.
    shares: BTreeMap<&'a str, i64>,
    without_slot: &'a BTreeSet<&'a str>,
    has_undrained_turn: bool,
    /// The UIDs of the policies for whose nodes a place is only kept.
    reserved: BTreeSet<&'a str>,
}

fn topology_key<'a>(node_state: &NodeState<'a>) -> Option<&'a str> {
    node_state.policy_match.policy.spec().topology_key.as_deref()
}

impl<'a> TurnLimits<'a> {
    pub fn new(pass: &'a Pass<'a>) -> Self {
        let fleet = pass.fleet;
        let place = |name: &str| fleet.nodes.get(name).map(|node| (&**node, topology_key(&pass.node_state(node))));
        let mut limits = Self {
            pools: pass.pools(),
            busy: pass.busy.keys().map(|name| (*name, place(name))).collect(),
            shares: BTreeMap::new(),
            without_slot: &pass.without_slot,
            has_undrained_turn: !pass.undrained.is_empty(),
            reserved: BTreeSet::new(),
        };
        // A node that is held drained has long since handed its pods on.
        let held_drained: Vec<_> = fleet
            .requests
            .iter()
            .filter(|request| request.phase() == Phase::Drained)
            .map(|request| &request.spec.node_name)
            .collect();
        for (_, usage) in fleet
            .pdb_usages
            .iter()
            .filter(|(name, _)| pass.busy.contains_key(name.as_str()) && !held_drained.contains(name))
        {
            limits.add_shares(usage);
        }
        limits
    }

    fn add_shares(&mut self, usage: &'a PdbUsage) {
        usage.shares.iter().for_each(|(pdb, pods)| *self.shares.entry(pdb.uid()).or_default() += pods);
    }

    /// These messages name no other node, so that a long queue is not rewritten at every turn.
    pub fn blocker(&mut self, node_state: &NodeState<'a>, usage: Option<&PdbUsage>) -> Option<Blocker> {
        let (node, policy) = (node_state.node, node_state.policy_match.policy);
        let queued = |message: String| Some(Blocker::node(Reason::Queued, message));
        let pool = self.pools.entry(policy.uid()).or_default();
        let (max_concurrent, max_unavailable) = policy.limits(pool.counts.nodes);
        let (in_turn, others_out) = (pool.in_turn.len(), pool.out.len() - usize::from(pool.out.contains(node.name())));
        if others_out >= max_unavailable {
            return Some(too_many_out(policy, pool, max_unavailable));
        }
        if let Some(blocker) = self.own_turn(node) {
            return Some(blocker);
        }
        if in_turn >= max_concurrent || in_turn + others_out >= max_unavailable {
            return queued(format!(
                "waits for other nodes to finish, because {} allows no more at once; `keelson status` shows which",
                policy.label()
            ));
        }
        let busy = || self.busy.values().flatten();
        if let Some(blocker) = self.other_member(node) {
            return Some(blocker);
        }
        let differs =
            |other: &Node, key: &&str| marks::label(&other.metadata, key) != marks::label(&node.metadata, key);
        if let Some(key) =
            busy().filter(|(other, _)| !self.without_slot.contains(other.name())).find_map(|(other, theirs)| {
                topology_key(node_state).into_iter().chain(*theirs).find(|key| differs(other, key))
            })
        {
            return queued(format!("waits for nodes with another value of {key} to finish"));
        }
        let (pdb, _) = usage?.shares.iter().find(|(pdb, here)| {
            self.shares
                .get(pdb.uid())
                .is_some_and(|there| here + there > pdb.status.expected_pods - pdb.status.desired_healthy)
        })?;
        queued(format!(
            "waits for a node with which it shares PodDisruptionBudget {}/{}, which does not allow draining both at once",
            pdb.namespace(),
            pdb.name()
        ))
    }

    fn own_turn(&self, node: &Node) -> Option<Blocker> {
        let message = "waits for the node's present drain or reboot to end; see `keelson status`";
        self.busy.contains_key(node.name()).then(|| Blocker::node(Reason::Queued, message))
    }

    fn other_member(&self, node: &Node) -> Option<Blocker> {
        (node.is_control_plane() && self.busy.values().flatten().any(|(other, _)| other.is_control_plane()))
            .then(|| Blocker::node(Reason::Queued, "waits for another control-plane node's turn to end"))
    }

    /// For a node that is not Ready. It is unavailable already, so any other limit would only keep it so.
    pub fn take_undrained_slot(&mut self, node: &'a Node) -> Result<(), Blocker> {
        let message = "waits for the repair of another node that is not Ready; `keelson status` shows which";
        let other_repair = || self.has_undrained_turn.then(|| Blocker::node(Reason::Queued, message));
        self.own_turn(node).or_else(other_repair).or_else(|| self.other_member(node)).map_or(Ok(()), Err)?;
        self.has_undrained_turn = true;
        self.busy.insert(node.name(), Some((node, None)));
        Ok(())
    }

    /// Takes a place under the node's own policy, without standing in any other policy's way.
    pub fn reserve(&mut self, node_state: &NodeState<'a>) {
        self.reserved.insert(node_state.policy_match.policy.uid());
        self.take_place(node_state);
    }

    pub fn has_reserved(&self, policy: &Policy) -> bool {
        self.reserved.contains(policy.uid())
    }

    fn take_place(&mut self, node_state: &NodeState<'a>) {
        let pool = self.pools.entry(node_state.policy_match.policy.uid()).or_default();
        pool.out.remove(node_state.node.name());
        pool.in_turn.insert(node_state.node.name());
    }

    pub fn take_slot(&mut self, node_state: &NodeState<'a>, usage: Option<&'a PdbUsage>) {
        self.take_place(node_state);
        self.busy.insert(node_state.node.name(), Some((node_state.node, topology_key(node_state))));
        usage.into_iter().for_each(|usage| self.add_shares(usage));
    }
}

fn too_many_out(policy: &Policy, pool: &Pool, limit: usize) -> Blocker {
    let message = format!(
        "{} allows {} at once, and these are already down or cordoned: {}. Bring them back, or raise maxUnavailable",
        policy.label(),
        counted(limit, "unavailable node"),
        some_of(&pool.out),
    );
    Blocker::fleet(policy, Reason::TooManyUnavailable, message)
}
