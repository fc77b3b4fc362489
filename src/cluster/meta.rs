//! What every stored object has.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ManagedFieldsEntry, ObjectMeta, OwnerReference, Time};
use keelson_api::marks;
use kube::{
    Resource,
    core::{Selector, SelectorExt},
};
use serde::{Deserialize, Deserializer};

/// Name and UID of something that the API server has stored, and so has both.
pub trait Meta: Resource {
    fn uid(&self) -> &str {
        self.meta().uid.as_deref().unwrap_or_default()
    }

    fn name(&self) -> &str {
        self.meta().name.as_deref().unwrap_or_default()
    }

    fn namespace(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn controller(&self) -> Option<&OwnerReference> {
        self.meta().owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
    }

    fn is_terminating(&self) -> bool {
        self.meta().deletion_timestamp.is_some()
    }
}

impl<K: Resource> Meta for K {}

pub fn selects(selector: &Selector, meta: &ObjectMeta) -> bool {
    selector.matches(meta.labels.as_ref().unwrap_or(&BTreeMap::new()))
}

#[derive(Deserialize)]
#[serde(remote = "ObjectMeta", rename_all = "camelCase")]
struct WithoutManagedFields {
    name: Option<String>,
    generate_name: Option<String>,
    namespace: Option<String>,
    uid: Option<String>,
    resource_version: Option<String>,
    generation: Option<i64>,
    creation_timestamp: Option<Time>,
    deletion_timestamp: Option<Time>,
    deletion_grace_period_seconds: Option<i64>,
    labels: Option<BTreeMap<String, String>>,
    annotations: Option<BTreeMap<String, String>>,
    finalizers: Option<Vec<String>>,
    owner_references: Option<Vec<OwnerReference>>,
    #[serde(skip)]
    self_link: Option<String>,
    #[serde(skip)]
    managed_fields: Option<Vec<ManagedFieldsEntry>>,
}

/// Metadata for a cache: without managed fields, and with only the annotations that Keelson reads.
pub fn slim_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    WithoutManagedFields::deserialize(deserializer).map(|meta| keep_annotations(meta, marks::is_read))
}

pub fn slim_node_metadata<'de, D: Deserializer<'de>>(deserializer: D) -> Result<ObjectMeta, D::Error> {
    WithoutManagedFields::deserialize(deserializer).map(|meta| keep_annotations(meta, marks::is_read_on_node))
}

fn keep_annotations(mut meta: ObjectMeta, is_kept: fn(&str, &str) -> bool) -> ObjectMeta {
    if let Some(annotations) = &mut meta.annotations {
        annotations.retain(|key, value| is_kept(key, value));
    }
    meta.annotations.take_if(|annotations| annotations.is_empty());
    meta
}

/// Caches and answers arrive out of step, and the higher version is the later state.
pub fn version(meta: &ObjectMeta) -> u64 {
    meta.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}
