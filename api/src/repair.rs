//! What a policy does about a faulty node.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    node_reboot::{Action, Ignore},
    values::{AmountText, DurationText},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Repair {
    /// The Node conditions that are faults. Where several have lasted long enough, the strongest action is taken.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub conditions: Vec<RepairRule>,
    /// While more nodes than this have a fault or are not Ready, none is repaired. A percentage is rounded up.
    pub max_unhealthy: AmountText,
    /// Reboots and power cycles for one node in 24 hours. After those it stays cordoned.
    #[schemars(range(min = 1, max = 100))]
    pub max_attempts: i32,
    /// The parts of the policy's calendar that a repair passes over: window, freeze.
    #[schemars(length(max = 8))]
    pub ignore: Vec<Ignore>,
}

impl Default for Repair {
    fn default() -> Self {
        Self {
            conditions: Vec::new(),
            max_unhealthy: AmountText::Text("20%".into()),
            max_attempts: 2,
            ignore: vec![Ignore::Window],
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RepairRule {
    /// The type of a Node condition.
    #[schemars(length(min = 1, max = 316))]
    pub r#type: String,
    /// The status that is a fault: "True", "False" or Unknown.
    pub status: ConditionStatus,
    /// How long it must have had that status.
    #[serde(rename = "for", default = "DurationText::zero")]
    pub wait: DurationText,
    /// Drain, which lasts until the condition clears; Reboot; or PowerCycle, which needs a NodePower.
    pub action: Action,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ConditionStatus {
    True,
    False,
    Unknown,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Fault {
    /// The type of the Node condition.
    #[schemars(length(min = 1, max = 316))]
    pub r#type: String,
    /// Its status.
    pub status: ConditionStatus,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}={:?}", self.r#type, self.status)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct RepairRecord {
    /// When each of the last day's attempts ended.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub attempts: Vec<Time>,
    /// A person called a repair off, and the operator asks for none before this time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snoozed_until: Option<Time>,
    /// The last fault that got an Event in place of a repair.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub announced: Option<String>,
}
