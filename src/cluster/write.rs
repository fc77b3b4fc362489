//! A write as a value, so that a pure function can say exactly what is sent, and on what condition.

use kube::Resource;
use serde::Serialize;
use serde_json::{Value, json};

use super::Target;

#[derive(Clone, Debug)]
pub struct Write {
    pub verb: Verb,
    pub target: Target,
    pub body: Value,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Create,
    Merge,
    JsonPatch,
    /// The body holds its preconditions: `uid`, `resourceVersion`.
    Delete,
}

impl Write {
    pub fn create<K: Resource<DynamicType = ()> + Serialize>(object: &K) -> Self {
        Self { verb: Verb::Create, target: Target { name: None, ..Target::of(object) }, body: json!(object) }
    }

    /// A merge patch that applies only if the object is still exactly as it was seen.
    pub fn swap<K: Resource<DynamicType = ()>>(seen: &K, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(seen.meta().resource_version);
        Self { verb: Verb::Merge, target: Target::of(seen), body: patch }
    }

    /// Replaces the status, if the object is still exactly as it was seen.
    pub fn swap_status(target: &Target, seen_version: Option<&str>, status: &impl Serialize) -> Self {
        let body = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": seen_version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        Self { verb: Verb::JsonPatch, target: target.clone().subresource("status"), body }
    }

    /// Deletes this object, and not a later one of its name.
    pub fn delete<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        Self { verb: Verb::Delete, target: Target::of(object), body: json!({"uid": object.meta().uid}) }
    }
}
