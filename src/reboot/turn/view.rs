//! Everything that one node's next step is decided from.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;

use super::balancers::Balancers;
use crate::{
    api::{
        NodeAgent, NodeReboot,
        node_reboot::{Action, Stamp, Turn},
        reboot_policy::{Automatic, DrainMode, UnmanagedPods},
    },
    cluster::{ApiError, stored::Stored},
    reboot::{
        eviction::Attempts,
        exits::{Backends, Exits},
        fleet::Ledger,
        holds::Standing,
        objects::{Budget, Node, Pod},
        owners::{Owner, Reading},
        pods::{Arrivals, Sorter},
        policy::{Policies, Policy},
        quorum::ControlPlane,
        rivals::Sighting,
        surge::{Detachment, Family, Named},
    },
};

/// How long a pod that is refused holds back the later waves.
const WAVE_PATIENCE: Duration = Duration::from_secs(25);

/// The stored objects that concern one node name.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub name: String,
    pub node: Option<Arc<Node>>,
    pub agent: Option<Arc<NodeAgent>>,
    pub ledger: Ledger,
    /// Oldest first.
    pub requests: Vec<Arc<NodeReboot>>,
    /// The node's pods that carry a surge's marks.
    pub surged: Vec<Arc<Pod>>,
}

/// What runs on the node, and on its behalf elsewhere.
#[derive(Clone, Debug, Default)]
pub struct Tenants {
    pub pods: Vec<Arc<Pod>>,
    /// The pods were listed for this view, after its node was read.
    pub are_pods_live: bool,
    /// By pod UID: a read that failed, without which the pod cannot safely leave.
    pub unread: BTreeMap<String, ApiError>,
    /// By the UID of each budget that has refused an eviction: the pods that it covers.
    pub covered: BTreeMap<String, Vec<Arc<Pod>>>,
    pub budgets: Vec<Arc<Budget>>,
    /// By the UID of the pods' controller.
    pub owners: BTreeMap<String, Owner>,
    pub arrivals: Arrivals,
    /// Attached volumes, by PersistentVolume.
    pub attached: Vec<String>,
    /// The PersistentVolume behind each claim of a pod that stays, by namespace and claim.
    pub volumes: BTreeMap<(String, String), String>,
    /// By workload UID.
    pub readings: BTreeMap<String, Reading>,
    /// By Deployment UID.
    pub families: BTreeMap<String, Family>,
    /// By the UID of each pod that needs a surge: what in the cluster forbids one.
    pub vetoes: BTreeMap<String, String>,
    /// Those with a backend on the node.
    pub webhooks: Vec<Backends>,
    /// The namespaces in which `drain.force` applies.
    pub forcible: BTreeSet<String>,
}

impl Tenants {
    pub fn deployment(&self, pod: &Pod) -> Option<Named> {
        let of_owner = || self.owners.get(&pod.controller()?.uid)?.deployment.clone();
        Detachment::of(pod).map(|detachment| detachment.deployment).or_else(of_owner)
    }
}

pub struct View<'a> {
    pub records: Records,
    pub policies: Policies,
    pub control_plane: ControlPlane,
    /// Another tool's upgrade of this node. One that runs as a DaemonSet is found among the pods.
    pub upgrade: Option<Arc<Sighting>>,
    pub only_node: bool,
    pub other_node_available: bool,
    pub operator_namespace: &'a str,
    /// While this is an error the turn only waits, times out or steps back.
    pub tenants: Result<Tenants, Blindness>,
    pub balancers: Balancers,
    pub attempts: &'a Attempts,
    pub clock: Clock,
}

#[derive(Clone, Debug)]
pub enum Blindness {
    Loading,
    Failed(String),
}

#[derive(Clone, Debug)]
pub struct Clock {
    pub now: Timestamp,
    /// The clock that runs only while some operator leads.
    pub served: Stamp,
    /// On that clock, when this operator first saw the current stage. It stands in for stamps of another Lease.
    pub stage_seen: i64,
}

impl Clock {
    pub(super) fn since(&self, stamp: &Stamp) -> Duration {
        let start = if stamp.lease == self.served.lease { stamp.millis } else { self.stage_seen };
        Duration::from_millis((self.served.millis - start).max(0) as u64)
    }
}

impl Records {
    /// The request whose turn it is, or is about to be, or which waits for pods to go.
    pub fn current(&self) -> Option<&Arc<NodeReboot>> {
        let find = |test: &dyn Fn(&NodeReboot) -> bool| self.requests.iter().find(|request| test(request));
        (find(&|request| request.turn().is_some()))
            .or_else(|| find(&|request| self.grant_for(request).is_some()))
            .or_else(|| find(&NodeReboot::is_obstructed))
    }

    pub fn has_same_turns_as(&self, other: &Self) -> bool {
        self.requests.iter().filter_map(|it| it.turn()).eq(other.requests.iter().filter_map(|it| it.turn()))
    }

    /// The id of the turn that this waiting request has just been given.
    pub(super) fn grant_for(&self, request: &NodeReboot) -> Option<&str> {
        let node = self.node.as_ref().filter(|node| request.means(node.id()))?;
        let (_, slot) =
            self.ledger.slots().find(|(uid, slot)| *uid == node.id() && slot.request_uid == request.id())?;
        (request.is_waiting() && !request.is_obstructed()).then_some(&slot.turn)
    }
}

impl<'a> View<'a> {
    /// With its tenants still to be read.
    pub fn new(
        records: Records,
        policies: Policies,
        nodes: &[Arc<Node>],
        static_pods: &[Arc<Pod>],
        operator_namespace: &'a str,
        attempts: &'a Attempts,
        clock: Clock,
    ) -> Self {
        Self {
            control_plane: ControlPlane::of(nodes.iter(), static_pods),
            upgrade: None,
            only_node: nodes.len() == 1,
            other_node_available: nodes.iter().any(|node| node.title() != records.name && node.is_available()),
            tenants: Err(Blindness::Loading),
            balancers: Balancers::default(),
            records,
            policies,
            operator_namespace,
            attempts,
            clock,
        }
    }

    /// Whether the turn is about to record which pods were on the node at its cordon. A cache could miss one.
    pub fn needs_live_pods(&self) -> bool {
        let is_due = |turn: &Turn| turn.is_draining() && !turn.pods_listed && turn.hook.is_none();
        self.records.current().and_then(|request| request.turn()).is_some_and(is_due)
            && self.records.node.as_ref().is_some_and(|node| node.spec.unschedulable)
    }

    pub(in crate::reboot) fn policy(&self) -> &Policy {
        self.policies.governing(self.records.node.as_deref()).policy
    }

    pub(super) fn standing<'s>(&'s self, node: &'s Node) -> Standing<'s> {
        Standing {
            node,
            agent: self.records.agent.as_deref().filter(|agent| agent.spec.node_uid == node.id()),
            governor: self.policies.governing(Some(node)),
            rival: self.upgrade.as_deref(),
            ledger: &self.records.ledger,
            control_plane: &self.control_plane,
            now: self.clock.now,
        }
    }

    /// A person who asks for a drain gets one, whatever the policy does before its reboots.
    pub(in crate::reboot) fn evicts_for(&self, request: &NodeReboot) -> bool {
        match self.policy().spec().drain.mode {
            _ if request.spec.action == Action::Drain => true,
            DrainMode::Auto => !self.only_node,
            DrainMode::Evict => true,
            DrainMode::Skip => false,
        }
    }

    pub(in crate::reboot) fn sorter<'s>(&'s self, tenants: &'s Tenants, turn: Option<&'s Turn>) -> Sorter<'s> {
        Sorter {
            owners: &tenants.owners,
            arrivals: &tenants.arrivals,
            protect_unmanaged: self.policy().spec().drain.unmanaged_pods == UnmanagedPods::Block,
            wait_for: self.policy().wait_for_pods.as_ref(),
            spare_operator_in: (!self.other_node_available).then_some(self.operator_namespace),
            at_cordon: turn.filter(|turn| turn.pods_listed).map(|turn| turn.evict_once.as_slice()),
        }
    }

    pub(in crate::reboot) fn exits<'s>(&'s self, tenants: &'s Tenants, turn: Option<&'s Turn>) -> Exits<'s> {
        let with_slots = self.records.ledger.slots().map(|(_, slot)| slot.node_name.as_str());
        Exits {
            sorter: self.sorter(tenants, turn),
            tenants,
            busy: with_slots.chain([self.records.name.as_str()]).collect(),
            has_other_node: self.other_node_available,
            may_surge: self.policy().spec().drain.surge == Automatic::Auto,
            attempts: self.attempts,
            clock: &self.clock,
            wave_patience: WAVE_PATIENCE.min(self.policy().drain_timeout / 2),
            given_up: turn.map_or(&[], |turn| &turn.unsurged),
        }
    }
}
