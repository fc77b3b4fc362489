//! NodePower: how to switch one node's machine off and on.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Where the Secrets of management controllers are.
pub const SECRETS_NAMESPACE: &str = "keelson-power";

/// How to reach the machine's management controller.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "NodePower")]
#[kube(status = "NodePowerStatus", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Lets Keelson switch off and on the machine of the Node that has the same name.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Power", type_ = "string", json_path = ".status.powerState"))]
#[kube(printcolumn(name = "Cycle", type_ = "string", json_path = ".status.cycle.stage"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].message"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct NodePowerSpec {
    /// A controller that speaks Redfish.
    pub redfish: Redfish,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Redfish {
    /// Its scheme, host and port, with no path. Plain http is for loopback only.
    #[schemars(length(min = 1, max = 512))]
    pub url: String,
    /// A Secret in the namespace keelson-power, with username and password.
    #[schemars(length(min = 1, max = 253), regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub credentials_secret: String,
    /// The system's id, or its path. Absent: the one that has the Node's UUID.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 512))]
    pub system: Option<String>,
    /// The authorities to trust, in PEM or its base64. Absent: the system's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 65536))]
    pub ca_bundle: Option<String>,
    /// In place of caBundle: the SHA-256 of the one certificate to trust, in hex, with or without colons.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 128))]
    pub certificate_sha256: Option<String>,
}

/// What the machine's controller says. Only the power controller may write it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodePowerStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// On, Off, or Changing for any other state. Absent while it cannot be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub power_state: Option<PowerState>,
    /// The latest order that the power controller took on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cycle: Option<PowerCycle>,
    /// Ready (the controller answers, and its UUID is the Node's) and Stalled (a cycle needs a person).
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PowerState {
    On,
    Off,
    Changing,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PowerCycle {
    /// The turn whose order this is.
    pub turn: String,
    /// The Node that was meant.
    #[serde(rename = "nodeUID")]
    pub node_uid: String,
    /// The machine that was matched to it.
    #[serde(rename = "systemUUID")]
    pub system_uuid: String,
    /// The last boot before the machine is switched on.
    #[serde(rename = "bootID")]
    pub boot_id: String,
    /// PoweringOff, Off, Detaching, PoweringOn, On, Booted, then Done. It may also end as Refused, Failed or Abandoned.
    pub stage: PowerStage,
    /// When that stage began.
    pub since: Time,
    /// What it waits for, or why it ended.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum PowerStage {
    PoweringOff,
    Off,
    Detaching,
    PoweringOn,
    On,
    Booted,
    Done,
    Refused,
    Failed,
    Abandoned,
}

impl PowerStage {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Done | Self::Refused | Self::Failed | Self::Abandoned)
    }

    /// The machine is off, or may go off at any moment.
    pub fn is_in_flight(self) -> bool {
        matches!(self, Self::PoweringOff | Self::Off | Self::Detaching | Self::PoweringOn)
    }
}

/// It is a field of its own, which no agent acts on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PowerOrder {
    /// The turn that placed the order.
    pub turn: String,
    /// The Node to switch off and on.
    #[serde(rename = "nodeUID")]
    pub node_uid: String,
    /// The boot to end.
    #[serde(rename = "bootID")]
    pub boot_id: String,
    /// The order is not claimed after this time.
    pub claim_by: Time,
    /// How long each stage may take before the cycle fails or needs a person.
    pub stage_timeout_seconds: u64,
    /// The node is not Ready and may have pods. It is switched off only while that lasts, and is then tainted.
    pub is_not_ready: bool,
    /// The turn is stepping back, so the machine must not be switched off.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_withdrawn: bool,
}

impl NodePower {
    pub fn cycle(&self) -> Option<&PowerCycle> {
        self.status.as_ref()?.cycle.as_ref()
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.as_ref()?.conditions.iter().find(|condition| condition.type_ == kind)
    }

    /// A cycle has switched the machine off, or may have, and it has not been seen on since.
    pub fn is_left_off(&self) -> bool {
        let state = self.status.as_ref().and_then(|status| status.power_state);
        self.cycle().is_some_and(|cycle| match cycle.stage {
            PowerStage::Off | PowerStage::Detaching | PowerStage::PoweringOn => true,
            PowerStage::On | PowerStage::Failed => state == Some(PowerState::Off),
            PowerStage::Abandoned => state != Some(PowerState::On),
            PowerStage::PoweringOff => state.is_none(),
            PowerStage::Booted | PowerStage::Done | PowerStage::Refused => false,
        })
    }
}
