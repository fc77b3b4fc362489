//! How a kind is held in a cache.

use kube::{Resource, api::DynamicObject};
use serde::de::DeserializeOwned;

use super::raw::{Raw, Unreadable};

pub trait Cached: Resource + DeserializeOwned + PartialEq + Send + Sync + 'static {
    /// What [`Cache::by_index`] finds this object by. It must never change.
    fn index_key(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn from_raw(raw: &Raw) -> Result<Self, Unreadable> {
        raw.parse()
    }

    /// Drops what no reader of the cache needs.
    fn slim(&mut self) {}

    /// What it is charged to a budget. Only kinds that are cached within one need to say.
    fn held_bytes(&self) -> usize {
        0
    }

    /// What the cache holds in place of the object once it is deleted, until the next list.
    fn remains(self) -> Option<Self> {
        None
    }
}

impl Cached for DynamicObject {}
impl Cached for k8s_openapi::api::core::v1::ConfigMap {}
impl Cached for k8s_openapi::api::core::v1::Secret {}
impl Cached for keelson_api::NodeAgent {
    fn slim(&mut self) {
        self.metadata.owner_references = None;
        self.status.iter_mut().for_each(|status| status.triggers.shrink_to_fit());
    }
}
impl Cached for keelson_api::NodePower {}
impl Cached for keelson_api::ReadinessRule {}
