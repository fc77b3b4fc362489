//! A slim view of a VolumeAttachment.

use k8s_openapi::{api::storage::v1 as storage, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use kube::Resource;
use serde::Deserialize;

use crate::cluster::{cache::Cached, meta::slim_metadata};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = storage::VolumeAttachment)]
#[serde(default)]
pub struct Attachment {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: AttachmentSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub node_name: String,
    pub source: AttachmentSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSource {
    pub persistent_volume_name: Option<String>,
}

impl Cached for Attachment {
    fn index_key(&self) -> &str {
        &self.spec.node_name
    }
}
