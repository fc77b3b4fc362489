use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use crate::turn_record::Phase;
use crate::{
    marks,
    node_upgrade::{FailedJob, RebootAfterUpgrade},
    reboot_gates::HookStage,
    repair::Fault,
    roll::RollWait,
    turn_record::{NodeVersions, PhaseChange, UpgradeRef},
    values::Stamp,
    workload::Workload,
};

/// What is asked of which node.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "NodeReboot", selectable = ".spec.nodeName")]
#[kube(status = "NodeRebootStatus", shortname = "nrb", category = "keelson", derive = "PartialEq")]
#[kube(
    doc = "One node's turn: a request to drain, upgrade, reboot or power-cycle it, and the record of what happened. Delete it to cancel."
)]
#[kube(printcolumn(name = "Node", type_ = "string", json_path = ".spec.nodeName"))]
#[kube(printcolumn(name = "Action", type_ = "string", json_path = ".spec.action"))]
#[kube(printcolumn(name = "Phase", type_ = "string", json_path = ".status.phase"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.reason"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1"))]
#[kube(printcolumn(name = "Upgrade", type_ = "string", json_path = ".status.upgrade.name", priority = "1"))]
#[serde(rename_all = "camelCase")]
pub struct NodeRebootSpec {
    /// The node's name.
    #[schemars(length(min = 1, max = 253), regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed; make a new NodeReboot"}]))]
    pub node_name: String,
    /// Reboot, which includes any NodeUpgrade that is due; Drain, which lasts until `keelson release`; or PowerCycle.
    #[serde(default)]
    #[schemars(extend("x-kubernetes-validations" = [{"rule": "self == oldSelf", "message": "cannot be changed; make a new NodeReboot"}]))]
    pub action: Action,
    /// Why, in your words. It appears in the Events.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 512))]
    pub reason: String,
    /// The parts of the policy's calendar to pass over: window, freeze.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub ignore: Vec<Ignore>,
    /// The names of the policy's gates to pass over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32), inner(length(min = 1, max = 63)))]
    pub ignore_gates: Vec<String>,
    /// The policy's other waits to pass over.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 8))]
    pub ignore_waits: Vec<RollWait>,
    /// For a Drain: once the node is drained, it counts against maxUnavailable alone.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub free_slot: bool,
    /// The user who asked. An admission policy refuses any name but the writer's own.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 1024))]
    pub requested_by: String,
    /// For a repair: the Node condition that the operator asked for it over.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fault: Option<Box<Fault>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Action {
    #[default]
    Reboot,
    Drain,
    PowerCycle,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(extend("enum" = ["window", "freeze", "Window", "Freeze"]))]
pub enum Ignore {
    #[serde(alias = "Window")]
    Window,
    #[serde(alias = "Freeze")]
    Freeze,
}

/// How far the turn has come, and what it waits for.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeRebootStatus {
    /// Pending, Draining, Upgrading, Rebooting, Recovering, then Succeeded or Failed. A Drain waits in Drained.
    pub phase: Phase,
    /// What the turn waits for or why it ended, in one word.
    pub reason: String,
    /// The same in a sentence, with what a person can do.
    pub message: String,
    /// The Node that was meant. A later Node of the same name is another machine.
    #[serde(rename = "nodeUID", skip_serializing_if = "Option::is_none")]
    pub node_uid: Option<String>,
    /// The policy that governed the latest attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// When the latest attempt began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// When the turn succeeded or failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
    /// Attempts that timed out and were undone.
    pub setbacks: i32,
    /// No new attempt starts before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_at: Option<Time>,
    /// Pods that cannot leave the node; the first 20.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub blocked_pods: Vec<BlockedPod>,
    /// With drain.force: since when a budget or a failed surge has kept each pod.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub refusals: Vec<Refusal>,
    /// When the node's workloads were told of the turn.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub announced_at: Option<Time>,
    /// When a pod that is marked do-not-disrupt first put the turn off.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deferred_since: Option<Time>,
    /// The NodeUpgrade of the latest attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<Box<UpgradeRef>>,
    /// The Job that failed in the latest attempt. `keelson why` shows its log.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed_job: Option<Box<FailedJob>>,
    /// What the node ran when the latest attempt began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub before: Option<Box<NodeVersions>>,
    /// What it ran when its checks ended.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub after: Option<Box<NodeVersions>>,
    /// Its machine was switched off and on, which a reboot that hangs can lead to as well.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub was_power_cycled: bool,
    /// When each phase began; the last 16.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub phases: Vec<PhaseChange>,
    /// Ready (it has succeeded, or holds the node drained), Reconciling and Stalled (it has failed).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// The attempt under way: all that another operator needs to carry it on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turn: Option<Box<Turn>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BlockedPod {
    /// The pod's namespace.
    pub namespace: String,
    /// The pod's name.
    pub name: String,
    /// The pod's UID.
    pub uid: String,
    /// The PodDisruptionBudgets that refuse it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub budgets: Vec<BudgetRef>,
    /// Why it cannot leave.
    pub message: String,
    /// When it was first refused.
    pub since: Time,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Refusal {
    /// The pod's UID.
    pub uid: String,
    /// Its first refusal.
    pub since: Stamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct HookWait {
    /// Whose hooks.
    pub stage: HookStage,
    /// When the wait began.
    pub since: Stamp,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct BudgetRef {
    /// The budget's name.
    pub name: String,
    /// The budget's UID.
    pub uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Turn {
    /// Names this attempt in the ledger, on the NodeAgent and on the Node.
    pub id: String,
    /// The step within the phase.
    pub stage: Stage,
    /// When the running timeout began.
    pub since: Stamp,
    /// When the soak began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub soak_since: Option<Stamp>,
    /// When the node was told to leave its load balancers.
    #[serde(rename = "closedSince", skip_serializing_if = "Option::is_none")]
    pub left_balancers_at: Option<Stamp>,
    /// When it was told to rejoin them.
    #[serde(rename = "reopenedSince", skip_serializing_if = "Option::is_none")]
    pub rejoined_balancers_at: Option<Stamp>,
    /// The hooks that the turn waits for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hook: Option<HookWait>,
    /// The stages whose hooks have answered.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub hooks_passed: Vec<HookStage>,
    /// UIDs of the Deployments whose pods are evicted without a replacement.
    #[serde(rename = "unsurged", skip_serializing_if = "Vec::is_empty")]
    pub surges_given_up: Vec<String>,
    /// The boot that the order ends, or in which an upgrade's Job is about to start.
    #[serde(rename = "bootID", skip_serializing_if = "Option::is_none")]
    pub boot_id: Option<String>,
    /// The triggers that asked for the reboot, and must stop asking after it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub triggers: Vec<String>,
    /// One of them still asked after the reboot.
    pub need_survived: bool,
    /// The owners of the pods that leave, as they were before the first eviction.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<Workload>,
    /// The DaemonSets that had a ready pod on the node.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub daemons: Vec<Workload>,
    /// The static pods that were ready on the node, as NAMESPACE/NAME.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub static_pods: Vec<String>,
    /// UIDs of the pods that were on the node when it was cordoned. These must go; a later one may have to stay.
    #[serde(rename = "evictOnce", skip_serializing_if = "Vec::is_empty")]
    pub pods_at_cordon: Vec<String>,
    /// evictOnce is from a live list, made after the latest cordon.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pods_listed: bool,
    /// The turn has failed on rebootTimeout, and the node has booted since.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub returned_late: bool,
    /// The NodeUpgrade, as it was when the attempt began.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<TurnUpgrade>,
    /// The Jobs that the attempt has made, or is about to.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<TurnJob>,
    /// The node was not Ready, so it has a slot of its own and is not drained.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_undrained: bool,
    /// A power cycle has been ordered.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power: Option<TurnPower>,
    /// How the attempt ends, once its marks are undone.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TurnPower {
    /// The NodePower has shown a claim on it.
    pub is_claimed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TurnUpgrade {
    /// Whether the node reboots after the run Job.
    pub reboot: RebootAfterUpgrade,
    /// What must be true of the Node afterwards.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub verify: Option<String>,
    /// The boot in which the run Job was started. With this, the turn does not step back.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_in_boot: Option<String>,
    /// The run Job is over, and the turn goes on.
    pub has_run: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct TurnJob {
    /// Its name.
    pub name: String,
    /// The PodTemplate that it is made from.
    pub pod_template: String,
    /// How long it may take.
    pub timeout_seconds: u64,
    /// When that time began.
    pub since: Stamp,
    /// Its UID, which is stored before it starts. A Job that is gone by then may have run.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uid: Option<String>,
    /// It has succeeded.
    pub has_succeeded: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Stage {
    #[default]
    Starting,
    Evicting,
    Drained,
    Ordered,
    Booted,
    Returning,
    Soaking,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Ending {
    /// Only Failed counts toward maxFailures.
    pub outcome: Outcome,
    /// Becomes status.reason.
    pub reason: String,
    /// Becomes status.message.
    pub message: String,
    /// The node failed its own checks, and stays cordoned until it is released.
    #[serde(rename = "keepsCordon", default, skip_serializing_if = "std::ops::Not::not")]
    pub keeps_cordon: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Outcome {
    Succeeded,
    Failed,
    Lost,
    TimedOut,
    Held,
    Cancelled,
}

impl Action {
    /// The `keelson` command that asks for it.
    pub fn command(self) -> &'static str {
        match self {
            Self::Reboot => "reboot",
            Self::Drain => "drain",
            Self::PowerCycle => "reboot --power-cycle",
        }
    }
}

impl Turn {
    /// Its upgrade's run Job has been started, so the node may have changed.
    pub fn has_started_upgrade(&self) -> bool {
        self.upgrade.as_ref().is_some_and(|upgrade| upgrade.started_in_boot.is_some())
    }

    /// It has given no order, and its node is not released.
    pub fn is_draining(&self) -> bool {
        matches!(self.stage, Stage::Starting | Stage::Evicting | Stage::Drained)
    }
}

impl NodeReboot {
    pub fn phase(&self) -> Phase {
        self.status.as_ref().map_or(Phase::Pending, |status| status.phase)
    }

    pub fn turn(&self) -> Option<&Turn> {
        self.status.as_ref()?.turn.as_deref()
    }

    /// The NodeUpgrade of its latest attempt.
    pub fn upgrade(&self) -> Option<&UpgradeRef> {
        self.status.as_ref()?.upgrade.as_deref()
    }

    pub fn heeds(&self, wait: RollWait) -> bool {
        !self.spec.ignore_waits.contains(&wait)
    }

    /// Drained with `freeSlot`, and not released.
    pub fn has_freed_slot(&self) -> bool {
        self.spec.free_slot && self.phase() == Phase::Drained && !self.is_released() && !self.is_cancelled()
    }

    /// When its present phase began.
    pub fn phase_since(&self) -> Option<&Time> {
        match self.status.as_ref().and_then(|status| status.phases.last()).filter(|last| last.phase == self.phase()) {
            Some(last) => Some(&last.at),
            None => self.metadata.creation_timestamp.as_ref().filter(|_| self.phase() == Phase::Pending),
        }
    }

    pub fn is_automatic(&self) -> bool {
        marks::is_on(marks::label(&self.metadata, marks::AUTOMATIC))
    }

    /// The operator asks for it over a fault, and withdraws it when that clears.
    pub fn is_repair(&self) -> bool {
        self.spec.fault.is_some() && self.is_automatic()
    }

    pub fn is_cancelled(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn is_released(&self) -> bool {
        marks::is_on(marks::annotation(&self.metadata, marks::RELEASED))
    }

    /// Not begun, not finished and not cancelled.
    pub fn is_waiting(&self) -> bool {
        self.turn().is_none() && !self.phase().is_finished() && !self.is_cancelled()
    }

    /// Finished, with nothing left to undo.
    pub fn is_history(&self) -> bool {
        self.phase().is_finished()
            && self.turn().is_none()
            && !marks::has_finalizer(&self.metadata, marks::TURN_FINALIZER)
    }

    /// Waiting because of pods that could never be evicted.
    pub fn is_obstructed(&self) -> bool {
        self.is_waiting() && self.status.as_ref().is_some_and(|status| !status.blocked_pods.is_empty())
    }

    /// Whether this is the Node that the request was made for.
    pub fn is_for_node(&self, node_uid: &str) -> bool {
        self.status.as_ref().and_then(|status| status.node_uid.as_deref()).is_none_or(|uid| uid == node_uid)
    }
}
