//! A slim view of a Node: only what a power cycle reads.

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;

use super::uuid::MachineUuid;
use crate::cluster::{cache::Cached, meta::slim_metadata};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct PowerNode {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PowerNodeSpec,
    pub status: PowerNodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PowerNodeSpec {
    pub unschedulable: bool,
    pub taints: Vec<core::Taint>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "StoredStatus")]
pub struct PowerNodeStatus {
    pub ready: bool,
    pub boot_id: String,
    pub uuid: Option<MachineUuid>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredStatus {
    conditions: Option<Vec<core::NodeCondition>>,
    node_info: core::NodeSystemInfo,
}

impl From<StoredStatus> for PowerNodeStatus {
    fn from(StoredStatus { conditions, node_info }: StoredStatus) -> Self {
        Self {
            ready: conditions.iter().flatten().any(|it| it.type_ == "Ready" && it.status == "True"),
            uuid: MachineUuid::parse(&node_info.system_uuid),
            boot_id: node_info.boot_id,
        }
    }
}

impl PowerNode {
    pub fn has_booted_since(&self, boot_id: &str) -> bool {
        !self.status.boot_id.is_empty() && self.status.boot_id != boot_id
    }
}

impl Cached for PowerNode {
    fn slim(&mut self) {
        self.metadata.labels = None;
    }
}
