//! The order of a roll: which policies come first, and which nodes try a change before the others.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::values::DurationText;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct After {
    /// The name of another RebootPolicy.
    #[schemars(length(min = 1, max = 253))]
    pub policy: String,
    /// How long to wait after its last turn.
    #[serde(rename = "for", default = "DurationText::zero")]
    pub wait: DurationText,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Canary {
    /// How many nodes go first, one at a time.
    #[schemars(range(min = 1, max = 100))]
    pub nodes: i32,
    /// How long the others wait after the last of them has succeeded.
    pub soak: DurationText,
}

impl Default for Canary {
    fn default() -> Self {
        Self { nodes: 1, soak: DurationText::zero() }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct CanaryStatus {
    /// The status.upgrade.digest of the roll's NodeReboots. Empty: those that only reboot.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub upgrade: String,
    /// When the roll began.
    pub since: Time,
    /// The canaries whose turns have succeeded.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
    /// When the last of those turns ended.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finished_at: Option<Time>,
}

/// A wait before a turn that a person's request may pass.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum RollWait {
    After,
    Canary,
    Notice,
    DoNotDisrupt,
}
