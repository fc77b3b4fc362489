//! One node's turn. Pure: a view of the node in, its next write out.
//!
//! Nothing is remembered between steps, so any operator can take the next one. Every step carries the objects as they
//! were seen, and is written only if they are still so.
//!
//! ```text
//! slot > Starting > Evicting > Ordered > Booted > Returning > Soaking > ending: teardown, then the last status
//!                           `> Drained ---^
//! ```

pub(super) mod balancers;
mod drain;
mod evict;
mod hooks;
mod order;
pub(super) mod recovery;
mod start;
mod surges;
pub mod teardown;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use self::balancers::Balancers;
use super::{
    eviction::{Attempts, Circumstances},
    exits::{Backends, Exits},
    fleet::Ledger,
    holds::Standing,
    marking::{self, Marks},
    objects::{Budget, Node, Pod},
    owners::{Owner, Reading},
    pods::{Arrivals, Sorter},
    policy::{Policies, Policy},
    quorum::ControlPlane,
    reasons,
    rivals::Sighting,
    surge::{Detachment, Family, Named},
};
use crate::{
    api::{
        NodeAgent, NodeReboot, marks,
        node_agent::Order,
        node_reboot::{Action, Ending, NodeRebootStatus, Outcome, Phase, Stage, Stamp, Turn, Workload},
        reboot_ledger::Failure,
        reboot_policy::{Automatic, DrainMode, UnmanagedPods},
    },
    cluster::{ApiError, events::Notice, stored::Stored},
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
    fn since(&self, stamp: &Stamp) -> Duration {
        let start = if stamp.lease == self.served.lease { stamp.millis } else { self.stage_seen };
        Duration::from_millis((self.served.millis - start).max(0) as u64)
    }
}

#[derive(Clone, Debug)]
pub enum Step {
    Finalizer {
        request: Arc<NodeReboot>,
        present: bool,
    },
    Report {
        request: Arc<NodeReboot>,
        status: Box<NodeRebootStatus>,
        /// Besides those that the change of status implies.
        notices: Vec<Notice>,
    },
    Fence {
        agent: Arc<NodeAgent>,
        turn: String,
    },
    Mark {
        node: Arc<Node>,
        patch: serde_json::Value,
    },
    Detach {
        pod: Arc<Pod>,
        detachment: Box<Detachment>,
        notice: Notice,
    },
    /// Evicts a detached pod that is no longer needed, or else gives it back to its ReplicaSet.
    Unsurge(Arc<Pod>),
    Force {
        pod: Arc<Pod>,
        notice: Notice,
    },
    Evict(Vec<(Arc<Pod>, Circumstances)>),
    Order {
        agent: Arc<NodeAgent>,
        order: Order,
    },
    /// Takes back an order that the agent has not claimed, and keeps the fence.
    Withdraw(Arc<NodeAgent>),
    Unfence {
        agent: Arc<NodeAgent>,
        quarantine: Option<String>,
        snooze: Option<Time>,
    },
    Unmark {
        node: Arc<Node>,
        /// With this, the node stays cordoned.
        failed_check: Option<String>,
    },
    /// Takes a slot from a request that has not used it. It is freed only if a later look finds it still unused,
    /// since another operator may be starting the turn.
    Revoke {
        node_uid: String,
        turn: String,
    },
    /// Records the failure, if any, and frees the slot unless told to keep it. One write.
    Settle {
        node_uid: String,
        turn: String,
        failure: Option<Failure>,
        keep_slot: bool,
    },
    /// Until something changes, or for this long.
    Wait(Option<Duration>),
    Idle,
}

impl Step {
    /// A cache may be behind, and these steps rest on more than the one object that they write.
    /// They are taken only if live reads lead to them too.
    pub fn needs_live_view(&self) -> bool {
        match self {
            Self::Order { .. } | Self::Unfence { .. } | Self::Unmark { .. } | Self::Settle { .. } => true,
            Self::Withdraw(_) | Self::Unsurge(_) | Self::Force { .. } | Self::Revoke { .. } => true,
            Self::Report { request, status, .. } => {
                let ending = |turn: Option<&Turn>| turn.map(|turn| turn.ending.is_some());
                let drained = status.phase == Phase::Drained && request.phase() != Phase::Drained;
                // A cache that is behind shows another boot id too: an older one.
                let stage = |turn: Option<&Turn>| turn.map(|turn| turn.stage);
                let (from, to) = (stage(request.turn()), stage(status.turn.as_deref()));
                let trusts_boot = matches!(from, Some(Stage::Ordered | Stage::Booted)) && from != to;
                drained
                    || trusts_boot
                    || gives_up_a_surge(request, status)
                    || ending(request.turn()) != ending(status.turn.as_deref())
            }
            _ => false,
        }
    }

    /// The Deployments whose pods this step counts on. It is taken only if a live list of them leads to it too.
    pub fn counts_on(&self, view: &View) -> Vec<Workload> {
        let Ok(tenants) = &view.tenants else { return Vec::new() };
        let exits = view.exits(tenants, view.records.current().and_then(|request| request.turn()));
        let is_detached = |pod: &Pod| Detachment::of(pod).is_some() && pod.is_active();
        let pods: Vec<&Arc<Pod>> = match self {
            Self::Evict(pods) => {
                let could_be_surged = |pod: &Pod| pod.is_serving() && exits.own_veto(pod).is_none();
                pods.iter().map(|(pod, _)| pod).filter(|pod| is_detached(pod) || could_be_surged(pod)).collect()
            }
            Self::Report { .. } if self.needs_live_view() => {
                tenants.pods.iter().filter(|pod| is_detached(pod)).collect()
            }
            _ => Vec::new(),
        };
        pods.into_iter().filter_map(|pod| Some(tenants.deployment(pod)?.as_deployment_in(pod.home()))).collect()
    }
}

/// At most an hour, since any tenant can set it and none may hold a slot for days.
fn longest_min_ready(workloads: &[Workload]) -> Duration {
    workloads.iter().map(Workload::min_ready).max().unwrap_or_default().min(Duration::from_secs(3600))
}

fn gives_up_a_surge(request: &NodeReboot, after: &NodeRebootStatus) -> bool {
    request.turn().zip(after.turn.as_deref()).is_some_and(|(before, after)| before.unsurged != after.unsurged)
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
    fn grant_for(&self, request: &NodeReboot) -> Option<&str> {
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

    pub(super) fn policy(&self) -> &Policy {
        self.policies.governing(self.records.node.as_deref()).policy
    }

    fn standing<'s>(&'s self, node: &'s Node) -> Standing<'s> {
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
    pub(super) fn evicts_for(&self, request: &NodeReboot) -> bool {
        match self.policy().spec().drain.mode {
            _ if request.spec.action == Action::Drain => true,
            DrainMode::Auto => !self.only_node,
            DrainMode::Evict => true,
            DrainMode::Skip => false,
        }
    }

    pub(super) fn sorter<'s>(&'s self, tenants: &'s Tenants, turn: Option<&'s Turn>) -> Sorter<'s> {
        Sorter {
            owners: &tenants.owners,
            arrivals: &tenants.arrivals,
            protect_unmanaged: self.policy().spec().drain.unmanaged_pods == UnmanagedPods::Block,
            wait_for: self.policy().wait_for_pods.as_ref(),
            spare_operator_in: (!self.other_node_available).then_some(self.operator_namespace),
            at_cordon: turn.filter(|turn| turn.pods_listed).map(|turn| turn.evict_once.as_slice()),
        }
    }

    pub(super) fn exits<'s>(&'s self, tenants: &'s Tenants, turn: Option<&'s Turn>) -> Exits<'s> {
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

pub fn next(view: &View) -> Step {
    let records = &view.records;
    let strays = teardown::strays(records);
    let postponed = teardown::postponed(view);
    if let Some(step) = strays.iter().find_map(|turn| teardown::sweep(records, turn, &postponed)) {
        return step;
    }
    let is_done = |request: &NodeReboot| request.turn().is_none() && records.grant_for(request).is_none();
    let guarded = |request: &NodeReboot| marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER);
    if let Some(request) = records.requests.iter().find(|request| is_done(request) && guarded(request)) {
        return Step::Finalizer { request: request.clone(), present: false };
    }
    match records.current() {
        Some(request) => match request.status.as_ref().and_then(|status| Some((status, status.turn.as_deref()?))) {
            Some((status, turn)) => Ongoing { view, request, status, turn, policy: view.policy() }.next(),
            None => start::next(view, request),
        },
        None if strays.is_empty() => Step::Idle,
        None => Step::Wait(None),
    }
}

/// A request with a turn under way.
#[derive(Clone, Copy)]
struct Ongoing<'a> {
    view: &'a View<'a>,
    request: &'a Arc<NodeReboot>,
    status: &'a NodeRebootStatus,
    turn: &'a Turn,
    policy: &'a Policy,
}

impl<'a> Ongoing<'a> {
    fn next(self) -> Step {
        let records = &self.view.records;
        if let Some(step) = self.catch_up_with_order() {
            return step;
        }
        if let Some(ending) = &self.turn.ending {
            return self.check_late_return(ending).unwrap_or_else(|| self.wind_up(ending));
        }
        let Some(node) = records.node.as_ref().filter(|node| self.request.means(node.id())) else {
            return self.end(
                Outcome::Lost,
                reasons::NODE_DELETED,
                format!("node {} was deleted during its turn", records.name),
            );
        };
        if teardown::is_abandoned(records, &self.turn.id) {
            let message = format!("a person gave up on {} with `keelson release --abandon`", records.name);
            return self.end(Outcome::Lost, reasons::ABANDONED, message);
        }
        if self.request.is_cancelled() && !self.may_still_reboot() && !self.owes_checks(node) {
            return self.end(Outcome::Cancelled, reasons::CANCELLED, "the NodeReboot was deleted");
        }
        match self.turn.stage {
            Stage::Starting | Stage::Evicting => self.drain(node),
            Stage::Drained => self.stay_drained(node),
            Stage::Ordered => self.await_boot(node),
            Stage::Booted => self.await_node(node),
            Stage::Returning | Stage::Soaking => self.await_workloads(node),
        }
    }

    fn name(&self) -> &'a str {
        &self.view.records.name
    }

    /// The NodeAgent, if it carries this turn.
    fn fenced_agent(&self) -> Option<&'a Arc<NodeAgent>> {
        self.view.records.agent.as_ref().filter(|agent| agent.spec.turn.as_ref() == Some(&self.turn.id))
    }

    fn elapsed(&self) -> Duration {
        self.view.clock.since(&self.turn.since)
    }

    /// `None` once the limit has passed.
    fn time_left(&self, limit: Duration) -> Option<Duration> {
        limit.checked_sub(self.elapsed()).filter(|left| !left.is_zero())
    }

    /// A replacement's `minReadySeconds` are no part of `drain.timeout`.
    fn drain_limit(&self) -> Duration {
        self.policy.drain_timeout + longest_min_ready(&self.turn.displaced)
    }

    /// A timeout within the drain, cut so that the drain has time to act on its end.
    fn fitted(&self, limit: Duration, since: &Stamp) -> Duration {
        if self.turn.stage == Stage::Drained {
            return limit;
        }
        let spent_before = self.elapsed().saturating_sub(self.view.clock.since(since));
        limit.min(self.drain_limit().saturating_sub(spent_before) * 3 / 4)
    }

    fn amended(&self, amend: impl FnOnce(&mut NodeRebootStatus, &mut Turn)) -> NodeRebootStatus {
        let (mut status, mut turn) = (self.status.clone(), self.turn.clone());
        amend(&mut status, &mut turn);
        NodeRebootStatus { turn: Some(turn.into()), ..status }
    }

    fn report(&self, status: NodeRebootStatus) -> Step {
        Step::Report { request: self.request.clone(), status: Box::new(status), notices: Vec::new() }
    }

    /// Writes the status if it changed, and otherwise waits.
    fn report_or_wait(&self, status: NodeRebootStatus, longest: Option<Duration>) -> Step {
        if status == *self.status { Step::Wait(longest) } else { self.report(status) }
    }

    fn wait(&self, reason: &str, message: String, longest: Option<Duration>) -> Step {
        self.report_or_wait(
            self.amended(|status, _| (status.reason, status.message) = (reason.into(), message)),
            longest,
        )
    }

    fn wait_blind(&self, blindness: &Blindness, longest: Option<Duration>) -> Step {
        match blindness {
            Blindness::Loading => Step::Wait(longest),
            Blindness::Failed(error) => self.wait(reasons::CANNOT_OBSERVE, error.clone(), longest),
        }
    }

    /// Moves to a stage whose timeout starts now.
    fn entering(&self, phase: Phase, stage: Stage, reason: &str, message: String) -> NodeRebootStatus {
        self.amended(|status, turn| {
            (status.phase, status.reason, status.message) = (phase, reason.into(), message);
            status.blocked_pods.clear();
            (turn.stage, turn.since) = (stage, self.view.clock.served.clone());
        })
    }

    /// Decides how the attempt ends. The decision is stored first, so that the teardown survives a crash.
    fn end(&self, outcome: Outcome, reason: &str, message: impl Into<String>) -> Step {
        let ending = Ending { outcome, reason: reason.into(), message: message.into(), keeps_cordon: false };
        self.report(self.amended(|_, turn| turn.ending = Some(ending)))
    }

    /// Ends a turn whose node failed its own checks. A cluster's only node must take pods whatever its state.
    fn fail_node(&self, reason: &str, message: String) -> Step {
        let ending =
            Ending { outcome: Outcome::Failed, reason: reason.into(), message, keeps_cordon: !self.view.only_node };
        self.report(self.amended(|_, turn| turn.ending = Some(ending)))
    }

    /// Puts on the node the marks of the present stage, unless it has them.
    fn mark(&self, node: &Arc<Node>) -> Option<Step> {
        // The cache of requests is behind that of nodes. Taking the marks over would get the other's cordon lifted.
        if node.marked_by().is_some_and(|turn| turn != self.turn.id) {
            return Some(Step::Wait(None));
        }
        let hook = self.turn.hook.as_ref().map(|wait| wait.stage);
        let is_cordoned = match self.turn.stage {
            Stage::Starting => hook.is_none(),
            Stage::Evicting | Stage::Drained | Stage::Ordered => true,
            // A graceful shutdown ends pods for good, and the only node's DaemonSets may need their replacements.
            Stage::Booted => !(self.view.only_node && node.status.ready),
            Stage::Returning | Stage::Soaking => false,
        };
        // Somebody lifted the cordon, so the record of the pods that were there at it is out of date.
        if self.turn.is_draining() && self.turn.pods_listed && !node.spec.unschedulable {
            return Some(self.report(self.amended(|_, turn| turn.pods_listed = false)));
        }
        let answers =
            |stage| self.policy.hooks_at(stage).map(|hook| (hook.annotation.as_str(), hook.fail_on.as_deref()));
        let hooks = hook.map(|stage| (stage, answers(stage).collect()));
        // Excluding the only node would empty every pool.
        let marks = Marks {
            turn: &self.turn.id,
            is_cordoned,
            is_out_of_balancers: is_cordoned && !self.view.only_node && self.may_leave_balancers(node),
            hooks,
            interfaces: &self.policy.spec().interfaces,
        };
        let patch = marking::patch(node, Some(&marks))?;
        (!self.view.attempts.marks_are_contested || marking::is_essential(&patch))
            .then(|| Step::Mark { node: node.clone(), patch })
    }
}
