//! Everything that one node's next step is decided from.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    NodeAgent, NodePower, NodeReboot,
    node_power::PowerCycle,
    node_reboot::{Action, Turn},
    reboot_policy::{Automatic, DrainMode, UnmanagedPods},
};

use crate::{
    cluster::meta::Meta,
    disruption::{eviction::Attempts, pod::Pod},
    reboot::{
        compat::other_tools::OtherTool,
        drain::{filter::PodFilter, strategy::StrategyPicker, workloads::NodeWorkloads},
        model::{
            balancers::Balancers,
            clock::Clock,
            job::TurnJobs,
            ledger::Ledger,
            objects::Node,
            policy::{Policies, Policy},
            quorum::ControlPlane,
            upgrade::Upgrades,
            verify::VerifyResults,
        },
        schedule::{blockers::NodeState, health::FleetHealth},
    },
};

/// How long a pod that is refused holds back the later waves.
const WAVE_DELAY: Duration = Duration::from_secs(25);

/// The stored objects that concern one node name.
#[derive(Clone, Debug, Default)]
pub struct NodeObjects {
    pub name: String,
    pub node: Option<Arc<Node>>,
    pub agent: Option<Arc<NodeAgent>>,
    /// In a live view, read after the NodeAgent.
    pub power: Option<Arc<NodePower>>,
    pub ledger: Ledger,
    /// Oldest first.
    pub requests: Vec<Arc<NodeReboot>>,
    /// The node's pods that carry a surge's marks.
    pub surged: Vec<Arc<Pod>>,
    pub jobs: TurnJobs,
    /// In a live view, of the Node that was read.
    pub verify_results: Option<Arc<VerifyResults>>,
}

pub struct NodeView<'a> {
    pub objects: NodeObjects,
    pub policies: Policies,
    pub upgrades: Upgrades,
    pub control_plane: ControlPlane,
    pub health: FleetHealth,
    /// Another tool's upgrade of this node. One that runs as a DaemonSet is found among the pods.
    pub other_tool: Option<Arc<OtherTool>>,
    pub only_node: bool,
    pub other_node_available: bool,
    pub operator_namespace: &'a str,
    /// While this is an error the turn only waits, times out or steps back.
    pub workloads: Result<NodeWorkloads, ViewError>,
    pub balancers: Balancers,
    pub attempts: &'a Attempts,
    pub mark_history: MarkHistory,
    pub clock: Clock,
}

/// What this worker has seen happen to the node's marks. Losing it costs only a few more writes.
#[derive(Clone, Debug, Default)]
pub struct MarkHistory {
    /// Something keeps removing them, so only those that safety needs are put back.
    pub is_contested: bool,
    /// The failed check that was last written to the node.
    pub failed_check: Option<String>,
}

#[derive(Clone, Debug)]
pub enum ViewError {
    Loading,
    Failed(String),
}

impl NodeObjects {
    /// The request whose turn it is, or is about to be, or which waits for pods to go.
    pub fn current(&self) -> Option<&Arc<NodeReboot>> {
        let find = |test: &dyn Fn(&NodeReboot) -> bool| self.requests.iter().find(|request| test(request));
        (find(&|request| request.turn().is_some()))
            .or_else(|| find(&|request| self.grant_for(request).is_some()))
            .or_else(|| find(&NodeReboot::is_obstructed))
    }

    pub fn cycle_of(&self, turn: &str) -> Option<&PowerCycle> {
        self.power.as_ref()?.cycle().filter(|cycle| cycle.turn == turn)
    }

    /// Whether a step could rest on the NodePower. Other turns spare its read.
    pub fn involves_power(&self) -> bool {
        let is_down = self.power.is_some() && self.node.as_ref().is_some_and(|node| !node.status.ready);
        is_down
            || self.agent.as_ref().is_some_and(|agent| agent.spec.power_order.is_some())
            || self.power.as_ref().and_then(|power| power.cycle()).is_some_and(|cycle| !cycle.stage.is_finished())
            || self
                .open_requests()
                .any(|it| it.spec.action == Action::PowerCycle || it.turn().is_some_and(|it| it.power.is_some()))
    }

    pub fn open_requests(&self) -> impl Iterator<Item = &Arc<NodeReboot>> {
        self.requests.iter().filter(|request| !request.is_history())
    }

    /// The ids of the turns that have Jobs on record.
    pub fn turns_with_jobs(&self) -> Vec<&str> {
        let turns = self.requests.iter().filter_map(|request| request.turn());
        turns.filter(|turn| !turn.jobs.is_empty()).map(|turn| turn.id.as_str()).collect()
    }

    pub fn has_same_turns_as(&self, other: &Self) -> bool {
        self.requests.iter().filter_map(|it| it.turn()).eq(other.requests.iter().filter_map(|it| it.turn()))
    }

    /// The id of the turn that this waiting request has just been given.
    pub fn grant_for(&self, request: &NodeReboot) -> Option<&str> {
        let node = self.node.as_ref().filter(|node| request.is_for_node(node.uid()))?;
        let (_, slot) =
            self.ledger.slots().find(|(uid, slot)| *uid == node.uid() && slot.request_uid == request.uid())?;
        (request.is_waiting() && !request.is_obstructed()).then_some(&slot.turn)
    }
}

impl<'a> NodeView<'a> {
    /// With its workloads still to be read.
    pub fn new(
        objects: NodeObjects,
        policies: Policies,
        nodes: &[Arc<Node>],
        static_pods: &[Arc<Pod>],
        operator_namespace: &'a str,
        attempts: &'a Attempts,
        clock: Clock,
    ) -> Self {
        Self {
            control_plane: ControlPlane::of(nodes.iter(), static_pods),
            health: FleetHealth::default(),
            other_tool: None,
            upgrades: Upgrades::default(),
            only_node: nodes.len() == 1,
            other_node_available: nodes.iter().any(|node| node.name() != objects.name && node.is_available()),
            workloads: Err(ViewError::Loading),
            balancers: Balancers::default(),
            mark_history: MarkHistory::default(),
            objects,
            policies,
            operator_namespace,
            attempts,
            clock,
        }
    }

    /// Whether the turn is about to record which pods were on the node at its cordon. A cache could miss one.
    pub fn needs_live_pods(&self) -> bool {
        let is_due = |turn: &Turn| turn.is_draining() && !turn.pods_listed && turn.hook.is_none();
        self.objects.current().and_then(|request| request.turn()).is_some_and(is_due)
            && self.objects.node.as_ref().is_some_and(|node| node.spec.unschedulable)
    }

    /// A deleted Node has no labels to be selected by, so its turn ends under the policy that it had.
    pub fn policy(&self) -> &Policy {
        let node = self.objects.node.as_deref();
        let last = || self.policies.named(self.objects.current()?.status.as_ref()?.policy.as_deref()?);
        node.is_none().then(last).flatten().unwrap_or_else(|| self.policies.governing(node).policy)
    }

    pub fn node_state<'s>(&'s self, node: &'s Node) -> NodeState<'s> {
        NodeState {
            node,
            agent: self.objects.agent.as_deref().filter(|agent| agent.spec.node_uid == node.uid()),
            policy_match: self.policies.governing(Some(node)),
            other_tool: self.other_tool.as_deref(),
            ledger: &self.objects.ledger,
            control_plane: &self.control_plane,
            upgrades: &self.upgrades,
            verify_results: self.objects.verify_results.as_deref(),
            power: self.objects.power.as_deref(),
            health: &self.health,
            now: self.clock.now,
        }
    }

    pub fn is_undrained(&self, request: &NodeReboot) -> bool {
        self.objects.node.as_ref().is_some_and(|node| self.node_state(node).is_undrained(request))
    }

    /// A person who asks for a drain gets one, whatever the policy does before its reboots.
    pub fn evicts_for(&self, request: &NodeReboot) -> bool {
        match self.policy().spec().drain.mode {
            _ if request.spec.action == Action::Drain => true,
            _ if self.is_undrained(request) => false,
            DrainMode::Auto => !self.only_node,
            DrainMode::Evict => true,
            DrainMode::Skip => false,
        }
    }

    pub fn filter<'s>(&'s self, workloads: &'s NodeWorkloads, turn: Option<&'s Turn>) -> PodFilter<'s> {
        PodFilter {
            owners: &workloads.owners,
            arrivals: &workloads.arrivals,
            turn: turn.map(|turn| turn.id.as_str()),
            protect_unmanaged: self.policy().spec().drain.unmanaged_pods == UnmanagedPods::Block,
            wait_for: self.policy().wait_for_pods.as_ref(),
            spare_operator_in: (!self.other_node_available).then_some(self.operator_namespace),
            at_cordon: turn.filter(|turn| turn.pods_listed).map(|turn| turn.pods_at_cordon.as_slice()),
        }
    }

    pub fn picker<'s>(&'s self, workloads: &'s NodeWorkloads, turn: Option<&'s Turn>) -> StrategyPicker<'s> {
        let with_slots = self.objects.ledger.slots().map(|(_, slot)| slot.node_name.as_str());
        StrategyPicker {
            filter: self.filter(workloads, turn),
            workloads,
            busy: with_slots.chain([self.objects.name.as_str()]).collect(),
            has_other_node: self.other_node_available,
            may_surge: self.policy().spec().drain.surge == Automatic::Auto,
            attempts: self.attempts,
            clock: &self.clock,
            wave_delay: WAVE_DELAY.min(self.policy().drain_timeout / 2),
            given_up: turn.map_or(&[], |turn| &turn.surges_given_up),
        }
    }
}
