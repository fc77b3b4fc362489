//! A snapshot of everything that decides who goes next.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::de::DeserializeOwned;

use super::{
    census::Census,
    gates::Reading,
    objects::{Node, Pod},
    policy::Policies,
    quorum::{self, ControlPlane},
    rivals::{self, Sightings},
    roster::Rest,
    surge::surged_by,
};
use crate::{
    api::{
        NodeAgent, NodeReboot, RebootLedger, RebootPolicy,
        reboot_ledger::{self, Failure, Slot},
    },
    cluster::{
        ApiError, Cluster, Target,
        cache::{Raw, Unreadable},
        stored::Stored,
    },
};

/// The ledger, which is as good as empty until the first slot is given.
#[derive(Clone, Debug, Default)]
pub struct Ledger(pub Option<Arc<RebootLedger>>);

impl Ledger {
    pub fn target() -> Target {
        Target::all::<RebootLedger>().named(reboot_ledger::NAME)
    }

    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        Ok(Self(cluster.get(&Self::target()).await?))
    }

    /// With the UID of each slot's Node.
    pub fn slots(&self) -> impl Iterator<Item = (&String, &Slot)> {
        self.0.iter().flat_map(|ledger| &ledger.spec.slots)
    }

    pub fn slot_of(&self, turn: &str) -> Option<(&String, &Slot)> {
        self.slots().find(|(_, slot)| slot.turn == turn)
    }

    /// With the id of each failed turn.
    pub fn failures(&self) -> impl Iterator<Item = (&String, &Failure)> {
        self.0.iter().flat_map(|ledger| &ledger.spec.failures)
    }

    /// The nodes whose slot has been given, freed or marked.
    pub fn nodes_changed_since<'a>(&'a self, earlier: &'a Self) -> Vec<&'a str> {
        let lacks = |ledger: &Self, (uid, slot): &(&String, &Slot)| {
            ledger.0.as_ref().is_none_or(|ledger| ledger.spec.slots.get(*uid) != Some(slot))
        };
        let (new, old) = (self.slots().filter(|it| lacks(earlier, it)), earlier.slots().filter(|it| lacks(self, it)));
        new.chain(old).map(|(_, slot)| slot.node_name.as_str()).collect()
    }

    /// Slots that were decided on `seen` are then still within every budget.
    pub fn has_only_freed_since(&self, seen: &Self) -> bool {
        self.0.as_ref().zip(seen.0.as_ref()).is_some_and(|(now, seen)| {
            now.id() == seen.id()
                && now.spec.failures == seen.spec.failures
                && now.spec.slots.iter().all(|(node, slot)| seen.spec.slots.get(node) == Some(slot))
        })
    }

    pub fn failures_under(&self, policy_uid: &str) -> impl Iterator<Item = &Failure> {
        self.failures().map(|(_, failure)| failure).filter(move |failure| failure.policy_uid == policy_uid)
    }
}

/// By policy UID and the gate's name. A gate that has not been read is absent.
pub type GateReadings = BTreeMap<(String, String), Reading>;

/// The operator's readings, as its policies' statuses show them. A command may have no way to Prometheus.
fn published_gates(policies: &Policies) -> GateReadings {
    let gates = policies.declared.iter().flat_map(|policy| {
        policy.source.status.iter().flat_map(|status| &status.gates).map(move |gate| (policy, gate))
    });
    let reading = |open: bool, why: &str| {
        if open { Reading::Open(jiff::Timestamp::UNIX_EPOCH) } else { Reading::Closed(why.into()) }
    };
    gates
        .filter_map(|(policy, gate)| {
            Some(((policy.uid().into(), gate.name.clone()), reading(gate.open?, &gate.message)))
        })
        .collect()
}

pub struct Fleet {
    /// What is known of the nodes that are left out below, with their agents and requests.
    pub rest: Rest,
    pub nodes: BTreeMap<String, Arc<Node>>,
    pub agents: BTreeMap<String, Arc<NodeAgent>>,
    /// Oldest first.
    pub requests: Vec<Arc<NodeReboot>>,
    pub policies: Policies,
    pub ledger: Ledger,
    /// Set while the operator lacks a right that a turn would need.
    pub missing_rights: Option<String>,
    pub surged: Vec<Arc<Pod>>,
    /// Those of etcd and the API servers.
    pub static_pods: Vec<Arc<Pod>>,
    pub gates: GateReadings,
    pub rivals: Sightings,
    /// By node.
    pub censuses: BTreeMap<String, Arc<Census>>,
}

fn by_name<K: Stored>(objects: Vec<Arc<K>>) -> BTreeMap<String, Arc<K>> {
    objects.into_iter().map(|object| (object.title().to_owned(), object)).collect()
}

pub fn oldest_first(mut requests: Vec<Arc<NodeReboot>>) -> Vec<Arc<NodeReboot>> {
    requests
        .sort_by(|a, b| (&a.metadata.creation_timestamp, a.title()).cmp(&(&b.metadata.creation_timestamp, b.title())));
    requests
}

/// Lists a kind, setting aside what cannot be read.
async fn list_leniently<K>(cluster: &Cluster, quickly: bool) -> Result<(Vec<Arc<K>>, Vec<Unreadable>), ApiError>
where
    K: kube::Resource<DynamicType = ()> + DeserializeOwned,
{
    let (mut readable, mut unreadable) = (Vec::new(), Vec::new());
    let all = Target::all::<K>();
    for object in if quickly { cluster.list_quickly::<Raw>(&all).await? } else { cluster.list(&all).await? } {
        match object.parse() {
            Ok(object) => readable.push(object),
            Err(object) => unreadable.push(object),
        }
    }
    Ok((readable, unreadable))
}

pub async fn read_policies(cluster: &Cluster) -> Result<Policies, ApiError> {
    let (readable, unreadable) = list_leniently::<RebootPolicy>(cluster, false).await?;
    Ok(Policies::parse(readable, &unreadable))
}

impl Fleet {
    /// Reads it live, for commands that write.
    pub async fn read(cluster: &Cluster) -> Result<Self, ApiError> {
        Self::list(cluster, false).await
    }

    /// For commands that only show it.
    pub async fn glance(cluster: &Cluster) -> Result<Self, ApiError> {
        Self::list(cluster, true).await
    }

    async fn list(cluster: &Cluster, quickly: bool) -> Result<Self, ApiError> {
        let all_nodes = Target::all::<Node>();
        let nodes =
            async { if quickly { cluster.list_quickly(&all_nodes).await } else { cluster.list(&all_nodes).await } };
        let (policies, nodes, (agents, _), (requests, _), ledger, rivals, static_pods) = futures::try_join!(
            read_policies(cluster),
            nodes,
            list_leniently(cluster, quickly),
            list_leniently(cluster, quickly),
            Ledger::read(cluster),
            // A caller may lack the right to look for them.
            async { Ok(rivals::read(cluster).await.unwrap_or_default()) },
            async { Ok(cluster.list(&quorum::static_pods()).await.unwrap_or_default()) },
        )?;
        Ok(Self {
            gates: published_gates(&policies),
            rivals,
            static_pods,
            ..Self::new(nodes, agents, requests, policies, ledger)
        })
    }

    pub fn new(
        nodes: Vec<Arc<Node>>,
        agents: Vec<Arc<NodeAgent>>,
        requests: Vec<Arc<NodeReboot>>,
        policies: Policies,
        ledger: Ledger,
    ) -> Self {
        let (nodes, agents, requests) = (by_name(nodes), by_name(agents), oldest_first(requests));
        let (rest, missing_rights, surged, static_pods, gates, rivals, censuses) = Default::default();
        Self {
            rest,
            nodes,
            agents,
            requests,
            policies,
            ledger,
            missing_rights,
            surged,
            static_pods,
            gates,
            rivals,
            censuses,
        }
    }

    /// Every name that has a Node, a NodeAgent or a request.
    pub fn names(&self) -> BTreeSet<String> {
        let asked_for = self.requests.iter().map(|request| &request.spec.node_name);
        self.nodes.keys().chain(self.agents.keys()).chain(asked_for).cloned().collect()
    }

    /// Not the NodeAgent of an earlier Node of the same name.
    pub fn agent_of(&self, node: &Node) -> Option<&NodeAgent> {
        self.agents.get(node.title()).map(Arc::as_ref).filter(|agent| agent.spec.node_uid == node.id())
    }

    pub fn node_of(&self, request: &NodeReboot) -> Option<&Node> {
        self.nodes.get(&request.spec.node_name).map(Arc::as_ref).filter(|node| request.means(node.id()))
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
