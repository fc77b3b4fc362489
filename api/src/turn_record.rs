//! What a NodeReboot keeps for an auditor.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// As the Node's `status.nodeInfo` has them.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeVersions {
    /// The kernel's release.
    pub kernel_version: String,
    /// The operating system's name and version.
    pub os_image: String,
    /// The kubelet's version.
    pub kubelet_version: String,
    /// The container runtime's name and version.
    pub container_runtime_version: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum Phase {
    #[default]
    Pending,
    Draining,
    Drained,
    Upgrading,
    Rebooting,
    Recovering,
    Succeeded,
    Failed,
}

impl Phase {
    pub fn is_finished(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PhaseChange {
    /// The phase that began.
    pub phase: Phase,
    /// When it began.
    pub at: Time,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UpgradeRef {
    /// The NodeUpgrade's name.
    pub name: String,
    /// Its UID.
    pub uid: String,
    /// Its revision when the attempt began.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub revision: String,
    /// A digest of its UID, revision and verify. Each value is a roll with canaries of its own.
    pub digest: String,
}
