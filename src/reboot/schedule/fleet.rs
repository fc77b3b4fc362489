//! A snapshot of everything that decides who goes next.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use keelson_api::{NodeAgent, NodePower, NodeReboot, node_reboot::Action};

use super::{gates::GateState, pdb_usage::PdbUsage};
use crate::{
    cluster::meta::Meta,
    disruption::{pod::Pod, surge::surged_by},
    reboot::{
        compat::other_tools::OtherToolsByNode,
        model::{
            ledger::Ledger, objects::Node, policy::Policies, quorum::ControlPlane, reasons::Reason, repair::ApiContact,
            upgrade::Upgrades, verify::VerifyResults,
        },
    },
};

/// By policy UID and the gate's name. A gate that has not been read is absent.
pub type GateStates = BTreeMap<(String, String), GateState>;

pub struct Fleet {
    /// What is known of the nodes that are left out below, with their agents and requests.
    pub idle_summary: IdleSummary,
    pub nodes: BTreeMap<String, Arc<Node>>,
    pub agents: BTreeMap<String, Arc<NodeAgent>>,
    pub powers: BTreeMap<String, Arc<NodePower>>,
    pub contact: ApiContact,
    /// Oldest first.
    pub requests: Vec<Arc<NodeReboot>>,
    pub policies: Policies,
    pub upgrades: Upgrades,
    /// By node.
    pub verify_results: BTreeMap<String, Arc<VerifyResults>>,
    pub ledger: Ledger,
    /// Set while the operator lacks a right that a turn would need.
    pub missing_rights: Option<String>,
    pub surged: Vec<Arc<Pod>>,
    /// Those of etcd and the API servers.
    pub static_pods: Vec<Arc<Pod>>,
    pub gates: GateStates,
    pub other_tools: OtherToolsByNode,
    /// By node.
    pub pdb_usages: BTreeMap<String, Arc<PdbUsage>>,
}

pub fn by_name<K: Meta>(objects: Vec<Arc<K>>) -> BTreeMap<String, Arc<K>> {
    objects.into_iter().map(|object| (object.name().to_owned(), object)).collect()
}

pub fn oldest_first(mut requests: Vec<Arc<NodeReboot>>) -> Vec<Arc<NodeReboot>> {
    requests
        .sort_by(|a, b| (&a.metadata.creation_timestamp, a.name()).cmp(&(&b.metadata.creation_timestamp, b.name())));
    requests
}

impl Fleet {
    pub fn new(
        nodes: Vec<Arc<Node>>,
        agents: Vec<Arc<NodeAgent>>,
        requests: Vec<Arc<NodeReboot>>,
        policies: Policies,
        ledger: Ledger,
    ) -> Self {
        let (nodes, agents, requests) = (by_name(nodes), by_name(agents), oldest_first(requests));
        let (idle_summary, missing_rights, surged, static_pods, gates, other_tools, pdb_usages) = Default::default();
        Self {
            idle_summary,
            nodes,
            agents,
            powers: BTreeMap::new(),
            contact: ApiContact::default(),
            requests,
            policies,
            upgrades: Upgrades::default(),
            verify_results: BTreeMap::new(),
            ledger,
            missing_rights,
            surged,
            static_pods,
            gates,
            other_tools,
            pdb_usages,
        }
    }

    /// Every name that has a Node, a NodeAgent or a request.
    pub fn names(&self) -> BTreeSet<String> {
        let asked_for = self.requests.iter().map(|request| &request.spec.node_name);
        self.nodes.keys().chain(self.agents.keys()).chain(asked_for).cloned().collect()
    }

    /// Not the NodeAgent of an earlier Node of the same name.
    pub fn agent_of(&self, node: &Node) -> Option<&NodeAgent> {
        self.agents.get(node.name()).map(Arc::as_ref).filter(|agent| agent.spec.node_uid == node.uid())
    }

    pub fn node_of(&self, request: &NodeReboot) -> Option<&Node> {
        self.nodes.get(&request.spec.node_name).map(Arc::as_ref).filter(|node| request.is_for_node(node.uid()))
    }

    pub fn requests_by_node(&self) -> BTreeMap<&str, Vec<&Arc<NodeReboot>>> {
        let mut by_node: BTreeMap<&str, Vec<_>> = BTreeMap::new();
        self.requests.iter().for_each(|request| by_node.entry(&request.spec.node_name).or_default().push(request));
        by_node
    }

    pub fn nodes_with_surges(&self) -> impl Iterator<Item = &str> {
        self.surged
            .iter()
            .filter(|pod| surged_by(pod).is_some())
            .map(|pod| pod.spec.node_name.as_str())
            .filter(|node| !node.is_empty())
    }

    pub fn control_plane(&self) -> ControlPlane {
        ControlPlane::of(self.nodes.values(), &self.static_pods)
    }

    /// The nodes that a turn has touched or may touch, with the UID of the policy that gave the slot.
    /// Every trace counts, so that a lost ledger frees no node that is still down.
    pub fn busy_nodes(&self) -> BTreeMap<&str, Option<&str>> {
        let requests =
            self.requests.iter().filter(|request| request.turn().is_some()).map(|request| &request.spec.node_name);
        let fenced = self.agents.iter().filter(|(_, agent)| agent.spec.turn.is_some()).map(|(name, _)| name);
        let marked = self.nodes.iter().filter(|(_, node)| node.marked_by().is_some()).map(|(name, _)| name);
        let slots = self.ledger.slots().map(|(_, slot)| (slot.node_name.as_str(), Some(slot.policy_uid.as_str())));
        requests.chain(fenced).chain(marked).map(|name| (name.as_str(), None)).chain(slots).collect()
    }
}

/// Values that may repeat, in order.
#[derive(Clone, Debug)]
pub struct Multiset<T>(BTreeMap<T, usize>);

impl<T> Default for Multiset<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Ord + Copy> Multiset<T> {
    pub fn change(&mut self, value: T, by: isize) {
        let count = self.0.remove(&value).unwrap_or(0).saturating_add_signed(by);
        self.0.extend((count > 0).then_some((value, count)));
    }

    pub fn max(&self) -> Option<T> {
        self.0.last_key_value().map(|(value, _)| *value)
    }

    pub fn median(&self) -> Option<T> {
        let (half, mut passed) = (self.0.values().sum::<usize>() / 2, 0);
        let is_middle = |(_, count): &(&T, &usize)| {
            passed += **count;
            passed > half
        };
        self.0.iter().find(is_middle).map(|(value, _)| *value)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct NodeCounts {
    pub nodes: usize,
    pub need_reboot: usize,
    pub need_upgrade: usize,
}

/// The nodes that one upgrade selects.
#[derive(Clone, Copy, Debug, Default)]
pub struct UpgradeCounts {
    pub done: usize,
    pub waiting: usize,
}

/// The idle nodes, summed up.
#[derive(Clone, Debug, Default)]
pub struct IdleSummary {
    /// By policy UID.
    pub counts: BTreeMap<String, NodeCounts>,
    /// In the order of the declared upgrades.
    pub upgrades: Vec<UpgradeCounts>,
    /// By policy name: how long its reboots took.
    pub turns: BTreeMap<String, Multiset<Duration>>,
    /// By policy name: when its latest turn ended.
    pub last_ends: BTreeMap<String, Timestamp>,
    /// The same, without drains.
    pub last_changes: BTreeMap<String, Timestamp>,
}

/// A finished request.
pub struct FinishedTurn {
    pub policy: String,
    pub ended: Timestamp,
    /// It may have rebooted or upgraded its node, and was no repair.
    pub is_change: bool,
    /// Of a reboot or an upgrade that succeeded.
    pub took: Option<Duration>,
}

impl FinishedTurn {
    pub fn of(request: &NodeReboot) -> Option<Self> {
        let status = request.status.as_ref()?;
        let ended = status.finished_at.as_ref()?.0;
        let started = status
            .started_at
            .as_ref()
            .filter(|_| matches!(Reason::of(&status.reason), Some(Reason::Rebooted | Reason::Upgraded)));
        let took = started.map(|started| ended.duration_since(started.0).unsigned_abs());
        let is_change =
            request.spec.action != Action::Drain && request.spec.fault.is_none() && status.started_at.is_some();
        Some(Self { policy: status.policy.clone().unwrap_or_default(), ended, is_change, took })
    }
}
