use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The name of the one ledger.
pub const NAME: &str = "cluster";

/// Slots and failures. They share an object so that one write changes both.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "RebootLedger")]
#[kube(shortname = "rbl", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Whose turn it is, cluster-wide. The operator makes it; do not edit it.")]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(default)]
pub struct RebootLedgerSpec {
    /// The turns under way, by Node UID.
    pub slots: BTreeMap<String, Slot>,
    /// The failures since each policy's last `keelson resume`, by turn.
    pub failures: BTreeMap<String, Failure>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Slot {
    /// Names the attempt. It is never reused.
    pub turn: String,
    /// The node's name.
    pub node_name: String,
    /// The NodeReboot that the slot was given to. Empty once it has been taken back.
    #[serde(rename = "requestUID")]
    pub request_uid: String,
    /// The policy that gave it. Empty: the defaults.
    #[serde(rename = "policyUID")]
    pub policy_uid: String,
    /// The status.upgrade.digest of the upgrade that it was given for. Empty: none.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub upgrade: String,
    /// It is the one slot for a node that is not Ready, which is no part of maxConcurrent.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_undrained: bool,
    /// The turn's failure is on record, but its order may still be carried out.
    pub failed: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Failure {
    /// The node's name.
    pub node_name: String,
    /// The node's UID.
    #[serde(rename = "nodeUID")]
    pub node_uid: String,
    /// The policy that it counts against. Empty: the defaults.
    #[serde(rename = "policyUID")]
    pub policy_uid: String,
    /// The NodeReboot's status.reason.
    pub reason: String,
    /// When it was recorded.
    pub at: Time,
}
