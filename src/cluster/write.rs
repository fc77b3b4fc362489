//! A write as a value, so that a pure function can say exactly what is sent, and on what condition.

use kube::Resource;
use serde::Serialize;
use serde_json::{Value, json};

use super::resource_ref::ResourceRef;

#[derive(Clone, Debug)]
pub struct Write {
    pub verb: Verb,
    pub target: ResourceRef,
    pub body: Value,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verb {
    Create,
    Merge,
    JsonPatch,
    /// For built-in kinds only.
    StrategicMerge,
    /// The body holds its preconditions, `uid` and `resourceVersion`, and any `gracePeriodSeconds`.
    Delete,
}

impl Write {
    pub fn create<K: Resource<DynamicType = ()> + Serialize>(object: &K) -> Self {
        Self { verb: Verb::Create, target: ResourceRef { name: None, ..ResourceRef::of(object) }, body: json!(object) }
    }

    /// A merge patch that applies only if the object is still exactly as it was seen.
    pub fn patch_if_unchanged<K: Resource<DynamicType = ()>>(seen: &K, mut patch: Value) -> Self {
        patch["metadata"]["resourceVersion"] = json!(seen.meta().resource_version);
        Self { verb: Verb::Merge, target: ResourceRef::of(seen), body: patch }
    }

    /// Replaces the status, if the object is still exactly as it was seen.
    pub fn replace_status_if_unchanged(
        target: &ResourceRef,
        seen_version: Option<&str>,
        status: &impl Serialize,
    ) -> Self {
        let body = json!([
            {"op": "replace", "path": "/metadata/resourceVersion", "value": seen_version},
            {"op": "add", "path": "/status", "value": status},
        ]);
        Self { verb: Verb::JsonPatch, target: target.clone().subresource("status"), body }
    }

    /// The same, for an object of a kind that is known here.
    pub fn status_of<K: Resource<DynamicType = ()>>(seen: &K, status: &impl Serialize) -> Self {
        Self::replace_status_if_unchanged(&ResourceRef::of(seen), seen.meta().resource_version.as_deref(), status)
    }

    /// Deletes this object, and not a later one of its name.
    pub fn delete<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        Self { verb: Verb::Delete, target: ResourceRef::of(object), body: json!({"uid": object.meta().uid}) }
    }

    /// Waits for no kubelet to say that the pod has stopped.
    pub fn delete_at_once<K: Resource<DynamicType = ()>>(pod: &K) -> Self {
        Self { body: json!({"uid": pod.meta().uid, "gracePeriodSeconds": 0}), ..Self::delete(pod) }
    }

    pub fn delete_if_unchanged<K: Resource<DynamicType = ()>>(seen: &K) -> Self {
        Self {
            body: json!({"uid": seen.meta().uid, "resourceVersion": seen.meta().resource_version}),
            ..Self::delete(seen)
        }
    }
}
