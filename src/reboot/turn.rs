//! One node's turn. Pure: a view of the node in, its next write out.
//!
//! Nothing is remembered between steps, so any operator can take the next one. Every step carries the objects as they
//! were seen, and is written only if they are still so.
//!
//! ```text
//! slot > Starting > Evicting > Ordered > Booted > Returning > Soaking > ending: teardown, then the last status
//!                           `> Drained ---^
//! ```

mod drain;
mod order;
pub(super) mod recovery;
mod start;
pub mod teardown;

use crate::cluster::stored::Stored;
use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{
    eviction::{Attempts, Circumstances},
    fleet::Ledger,
    holds::Standing,
    objects::{Budget, Node, Pod},
    owners::{Owner, Reading},
    pods::{Arrivals, Sorter},
    policy::{Policies, Policy},
    reasons,
};
use crate::api::{
    NodeAgent, NodeReboot, marks,
    node_agent::Order,
    node_reboot::{Action, Ending, NodeRebootStatus, Outcome, Phase, Stage, Stamp, Turn},
    reboot_ledger::Failure,
    reboot_policy::{DrainMode, UnmanagedPods},
};

/// The stored objects that concern one node name.
#[derive(Clone, Debug, Default)]
pub struct Records {
    pub name: String,
    pub node: Option<Arc<Node>>,
    pub agent: Option<Arc<NodeAgent>>,
    pub ledger: Ledger,
    /// Oldest first.
    pub requests: Vec<Arc<NodeReboot>>,
}

/// What runs on the node, and on its behalf elsewhere.
#[derive(Clone, Debug, Default)]
pub struct Tenants {
    pub pods: Vec<Arc<Pod>>,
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
}

pub struct View<'a> {
    pub records: Records,
    pub policies: Policies,
    pub control_plane: Vec<Arc<Node>>,
    pub only_node: bool,
    pub other_node_available: bool,
    pub operator_namespace: &'a str,
    /// While this is an error the turn only waits, times out or steps back.
    pub tenants: Result<Tenants, Blindness>,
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
    },
    Fence {
        agent: Arc<NodeAgent>,
        turn: String,
    },
    Cordon {
        node: Arc<Node>,
        turn: String,
    },
    Evict(Vec<(Arc<Pod>, Circumstances)>),
    Order {
        agent: Arc<NodeAgent>,
        order: Order,
    },
    Unfence {
        agent: Arc<NodeAgent>,
        quarantine: Option<String>,
        snooze: Option<Time>,
    },
    Unmark(Arc<Node>),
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
            Self::Order { .. } | Self::Unfence { .. } | Self::Unmark(_) | Self::Settle { .. } => true,
            Self::Report { request, status } => {
                let ending = |turn: Option<&Turn>| turn.map(|turn| turn.ending.is_some());
                let drained = status.phase == Phase::Drained && request.phase() != Phase::Drained;
                drained || ending(request.turn()) != ending(status.turn.as_ref())
            }
            _ => false,
        }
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

    /// The id of the turn that this waiting request has just been given.
    fn grant_for(&self, request: &NodeReboot) -> Option<&str> {
        let node = self.node.as_ref().filter(|node| request.means(node.id()))?;
        let (_, slot) =
            self.ledger.slots().find(|(uid, slot)| *uid == node.id() && slot.request_uid == request.id())?;
        (request.is_waiting() && !request.is_obstructed()).then_some(&slot.turn)
    }
}

impl View<'_> {
    fn policy(&self) -> &Policy {
        self.policies.governing(self.records.node.as_deref()).policy
    }

    fn standing<'s>(&'s self, node: &'s Node) -> Standing<'s> {
        Standing {
            node,
            agent: self.records.agent.as_deref().filter(|agent| agent.spec.node_uid == node.id()),
            governor: self.policies.governing(Some(node)),
            ledger: &self.records.ledger,
            control_plane: &self.control_plane,
            now: self.clock.now,
        }
    }

    /// A person who asks for a drain gets one, whatever the policy does before its reboots.
    fn evicts_for(&self, request: &NodeReboot) -> bool {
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
            spare_operator_in: (!self.other_node_available).then_some(self.operator_namespace),
            evict_once: turn.filter(|turn| turn.stage != Stage::Starting).map(|turn| turn.evict_once.as_slice()),
        }
    }
}

pub fn next(view: &View) -> Step {
    let records = &view.records;
    let strays = teardown::strays(records);
    if let Some(step) =
        strays.iter().find_map(|turn| teardown::undo(records, turn, &teardown::Parting::default()).step())
    {
        return step;
    }
    let is_done = |request: &NodeReboot| request.turn().is_none() && records.grant_for(request).is_none();
    let guarded = |request: &NodeReboot| marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER);
    if let Some(request) = records.requests.iter().find(|request| is_done(request) && guarded(request)) {
        return Step::Finalizer { request: request.clone(), present: false };
    }
    match records.current() {
        Some(request) => match request.status.as_ref().and_then(|status| Some((status, status.turn.as_ref()?))) {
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
            return self.wind_up(ending);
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
        if self.request.is_cancelled() && !self.may_still_reboot() {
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

    fn amended(&self, amend: impl FnOnce(&mut NodeRebootStatus, &mut Turn)) -> NodeRebootStatus {
        let (mut status, mut turn) = (self.status.clone(), self.turn.clone());
        amend(&mut status, &mut turn);
        NodeRebootStatus { turn: Some(turn), ..status }
    }

    fn report(&self, status: NodeRebootStatus) -> Step {
        Step::Report { request: self.request.clone(), status: Box::new(status) }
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
        let ending = Ending { outcome, reason: reason.into(), message: message.into() };
        self.report(self.amended(|_, turn| turn.ending = Some(ending)))
    }

    fn cordon(&self, node: &Arc<Node>) -> Option<Step> {
        let in_place = node.spec.unschedulable && node.marked_by() == Some(&self.turn.id);
        (!in_place).then(|| Step::Cordon { node: node.clone(), turn: self.turn.id.clone() })
    }
}
