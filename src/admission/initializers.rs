//! How a Pod or a Job is held for its initializers, and released. Pure.
//!
//! A scheduling gate or `suspend` keeps it from running, and an annotation lists the steps that must still act.

use k8s_openapi::{api::core::v1 as core, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use keelson_api::marks::{self, initializers::*};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cluster::{ResourceRef, cache::Cached, meta::Meta},
    json::{items, text},
};

#[derive(Clone, Copy, PartialEq)]
pub enum HeldKind {
    Pod,
    Job,
}

impl HeldKind {
    pub const ALL: [Self; 2] = [Self::Pod, Self::Job];

    pub fn name(self) -> &'static str {
        if self == Self::Pod { "Pod" } else { "Job" }
    }

    pub fn collection(self) -> ResourceRef {
        if self == Self::Pod { ResourceRef::new("v1", "pods") } else { ResourceRef::new("batch/v1", "jobs") }
    }

    pub fn all_held(self) -> ResourceRef {
        self.collection().labelled(HELD)
    }

    pub fn target(self, object: &HeldObject) -> ResourceRef {
        self.collection().within(object.namespace()).named(object.name())
    }
}

/// A stored Pod or Job that is held. Its `Resource` says Pod for both, so address it through [`HeldKind`].
#[derive(Clone, Default, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = core::Pod)]
#[serde(default)]
pub struct HeldObject {
    pub metadata: ObjectMeta,
    spec: HeldSpec,
}

#[derive(Clone, Default, PartialEq, Deserialize)]
#[serde(rename_all = "camelCase")]
struct HeldSpec {
    /// JSON, since the gates of others are written back.
    scheduling_gates: Option<Vec<Value>>,
}

impl Cached for HeldObject {}

impl HeldObject {
    pub fn annotation(&self, key: &str) -> &str {
        marks::annotation(&self.metadata, key).unwrap_or_default()
    }

    /// The steps that must still act, in order.
    pub fn pending(&self) -> Vec<&str> {
        self.annotation(PENDING).split(',').map(str::trim).filter(|name| !name.is_empty()).collect()
    }

    /// A merge patch. It replaces the list of gates, so it must be sent with the resourceVersion.
    pub fn release_patch(&self, kind: HeldKind) -> Value {
        release_patch(kind, self.annotation(WAS_SUSPENDED), self.spec.scheduling_gates.as_deref().unwrap_or_default())
    }
}

pub fn can_hold(group: &str, resource: &str) -> bool {
    matches!((group, resource), ("", "pods") | ("batch", "jobs"))
}

fn annotation<'a>(object: &'a Value, key: &str) -> &'a str {
    text(&object["metadata"]["annotations"][key])
}

fn other_gates(gates: &[Value]) -> Vec<Value> {
    gates.iter().filter(|gate| gate["name"] != GATE).cloned().collect()
}

/// Why this new object is never held.
pub fn exemption(object: &Value) -> Option<&'static str> {
    let is_daemon = |owner: &Value| owner["kind"] == "DaemonSet" && owner["controller"] == true;
    match (text(&object["apiVersion"]), text(&object["kind"])) {
        ("v1", "Pod") if !text(&object["spec"]["nodeName"]).is_empty() => {
            Some("a Pod that names its node cannot be gated")
        }
        ("v1", "Pod") if items(&object["metadata"]["ownerReferences"]).iter().any(is_daemon) => {
            Some("the cluster may need a DaemonSet's Pod to release any other")
        }
        ("batch/v1", "Job") if object["metadata"]["labels"][KUEUE_QUEUE].is_string() => {
            Some("Kueue decides when this Job runs")
        }
        ("v1", "Pod") | ("batch/v1", "Job") if object["spec"].is_object() => None,
        _ => Some("only Pods and Jobs can be held"),
    }
}

/// Holds a new object for these steps. Whatever its creator has put in the hold's label and annotations is removed.
pub fn hold(object: &mut Value, steps: &[&str], creator: &str) {
    let kind = if object["kind"] == "Job" { HeldKind::Job } else { HeldKind::Pod };
    let gates = items(&object["spec"]["schedulingGates"]);
    let their_gates = other_gates(gates);
    if object["metadata"]["labels"].get(HELD).is_some()
        || !annotation(object, PENDING).is_empty()
        || their_gates.len() < gates.len()
    {
        let patch = release_patch(kind, annotation(object, WAS_SUSPENDED), gates);
        json_patch::merge(object, &patch);
    }
    if steps.is_empty() || exemption(object).is_some() {
        return;
    }
    let was_suspended = (object["spec"]["suspend"] == true).then_some("true");
    let spec = match kind {
        HeldKind::Job => json!({"suspend": true}),
        HeldKind::Pod => json!({"schedulingGates": ([their_gates, vec![json!({"name": GATE})]].concat())}),
    };
    let annotations =
        json!({PENDING: steps.join(","), CREATOR: creator, WAS_SUSPENDED: was_suspended, FAILED: null, SINCE: null});
    json_patch::merge(
        object,
        &json!({"metadata": {"labels": {HELD: "true"}, "annotations": annotations}, "spec": spec}),
    );
}

fn release_patch(kind: HeldKind, was_suspended: &str, gates: &[Value]) -> Value {
    let annotations = Value::from_iter([PENDING, FAILED, SINCE, CREATOR, WAS_SUSPENDED].map(|key| (key, Value::Null)));
    let spec = match kind {
        HeldKind::Job if was_suspended == "true" => json!({}),
        HeldKind::Job => json!({"suspend": false}),
        HeldKind::Pod => json!({"schedulingGates": Some(other_gates(gates)).filter(|gates| !gates.is_empty())}),
    };
    json!({"metadata": {"labels": {HELD: null}, "annotations": annotations}, "spec": spec})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_creators_forged_annotations_are_replaced_and_a_release_keeps_what_was_theirs() {
        let forged = json!({"annotations": {PENDING: "", FAILED: "x", SINCE: "a@l@0"}, "labels": {HELD: "true"}});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": forged, "spec": {"schedulingGates": [{"name": GATE}, {"name": "theirs"}]}});
        let mut job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {}, "spec": {"suspend": true}});
        for (kind, object, spec) in [
            (HeldKind::Pod, &mut pod, json!({"schedulingGates": [{"name": "theirs"}]})),
            (HeldKind::Job, &mut job, json!({"suspend": true})),
        ] {
            hold(object, &["a", "b"], "me");
            let held = HeldObject::deserialize(&*object).unwrap();
            assert_eq!((held.pending(), held.annotation(FAILED), held.annotation(SINCE)), (vec!["a", "b"], "", ""));
            json_patch::merge(object, &held.release_patch(kind));
            assert_eq!((&object["spec"], &object["metadata"]), (&spec, &json!({"annotations": {}, "labels": {}})));
        }
    }
}
