use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::values::DurationText;

/// Where PodTemplates are read and their Jobs run. `deploy/components/jobs` makes it.
pub const JOBS_NAMESPACE: &str = "keelson-jobs";

/// What runs on which nodes, and what proves that it worked.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "NodeUpgrade")]
#[kube(status = "NodeUpgradeStatus", shortname = "nup", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Runs a Job on each drained node, in a turn under that node's RebootPolicy.")]
#[kube(printcolumn(name = "Nodes", type_ = "integer", json_path = ".status.nodes"))]
#[kube(printcolumn(name = "Done", type_ = "integer", json_path = ".status.done"))]
#[kube(printcolumn(name = "In Turn", type_ = "integer", json_path = ".status.inTurn"))]
#[kube(printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waiting"))]
#[kube(printcolumn(name = "Failed", type_ = "integer", json_path = ".status.failed"))]
#[kube(printcolumn(name = "State", type_ = "string", json_path = ".status.state"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[kube(printcolumn(name = "Message", type_ = "string", json_path = ".status.message", priority = "1"))]
#[serde(rename_all = "camelCase")]
pub struct NodeUpgradeSpec {
    /// The nodes to upgrade. Absent: every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// A Job before the cordon, such as a download. If it fails, the turn steps back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prepare: Option<UpgradeJob>,
    /// The Job on the drained node. Once it has started, the turn does not step back.
    pub run: UpgradeJob,
    /// Whether the node reboots after that Job. IfRequired: if its agent then reports the need.
    #[serde(default)]
    pub reboot: RebootAfterUpgrade,
    /// In CEL, with the Node as `self`. A node for which it is true is done, and it must be true after the turn.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub verify: Option<String>,
    /// Without verify, each node runs once for each value of this.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 128))]
    pub revision: String,
    /// Without verify, each node runs again this long after its last run began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub every: Option<DurationText>,
    /// Starts no more Jobs. Turns whose run Job has started finish.
    #[serde(default)]
    pub suspend: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeJob {
    /// The name of a PodTemplate in the namespace keelson-jobs.
    #[schemars(length(min = 1, max = 253))]
    pub pod_template: String,
    /// How long the Job may take.
    #[serde(default = "half_an_hour")]
    pub timeout: DurationText,
}

fn half_an_hour() -> DurationText {
    "30m".into()
}

impl Default for UpgradeJob {
    fn default() -> Self {
        Self { pod_template: String::new(), timeout: half_an_hour() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum RebootAfterUpgrade {
    #[default]
    IfRequired,
    Always,
    Never,
}

/// How far the upgrade has come. Each selected node is counted as done, in its turn, waiting or failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeUpgradeStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Done, Rolling, Waiting, Failed, Suspended or Stalled.
    pub state: String,
    /// The state in words, with what a person can do.
    pub message: String,
    /// Nodes that it selects.
    pub nodes: i32,
    /// Of those, the ones that need no run.
    pub done: i32,
    /// The ones whose turn it is.
    pub in_turn: i32,
    /// The ones that wait for a turn.
    pub waiting: i32,
    /// The ones whose last attempt failed.
    pub failed: i32,
    /// The first 10 of those.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<UpgradeFailure>,
    /// Ready (every node is done), Reconciling and Stalled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct UpgradeFailure {
    /// The node's name.
    pub node_name: String,
    /// The status.reason of its NodeReboot.
    pub reason: String,
    /// The same in a sentence.
    pub message: String,
    /// The Job that failed, if one did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub job: Option<FailedJob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct FailedJob {
    /// Its name, in the namespace keelson-jobs.
    pub name: String,
    /// Its container's reason, or else its pod's or its own, such as Error, OOMKilled or DeadlineExceeded.
    pub reason: String,
    /// That container's exit code.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exit_code: Option<i32>,
}

/// A node's last run of one NodeUpgrade.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CompletedUpgrade {
    /// The NodeUpgrade's UID.
    pub uid: String,
    /// Its revision at that time.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// When the turn began.
    pub started_at: Time,
}
