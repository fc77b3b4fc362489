//! The taint that lets Kubernetes give a dead node's pods and volumes to others.
//!
//! An annotation in the same patch says that it is Keelson's, so that a person's taint is never lifted.

use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::ObjectMeta};
use keelson_api::marks::{self, OUT_OF_SERVICE, OUT_OF_SERVICE_TAINT};
use serde_json::{Value, json};

use super::pod::Pod;

const EFFECT: &str = "NoExecute";

fn is_it(taint: &Taint) -> bool {
    taint.key == OUT_OF_SERVICE_TAINT && taint.effect == EFFECT
}

/// `None` if the node has the taint, whoever put it there.
pub fn addition(taints: &[Taint], turn: &str) -> Option<Value> {
    let value = Some("nodeshutdown".into());
    let ours = Taint { key: OUT_OF_SERVICE_TAINT.into(), value, effect: EFFECT.into(), time_added: None };
    let patch =
        json!({"metadata": {"annotations": {OUT_OF_SERVICE: turn}}, "spec": {"taints": ([taints, &[ours]].concat())}});
    (!taints.iter().any(is_it)).then_some(patch)
}

/// Whether the pod is deleted once its machine is off. The others could run nowhere else, or have ended.
pub fn deletes(pod: &Pod) -> bool {
    pod.daemon_set().is_none() && !pod.is_mirror() && !pod.is_finished()
}

pub fn is_ours(node: &ObjectMeta) -> bool {
    marks::annotation(node, OUT_OF_SERVICE).is_some()
}

/// A person or another tool vouches that the machine is off.
pub fn is_foreign(node: &ObjectMeta, taints: &[Taint]) -> bool {
    taints.iter().any(is_it) && !is_ours(node)
}

/// `None` unless Keelson has tainted the node.
pub fn removal(node: &ObjectMeta, taints: &[Taint]) -> Option<Value> {
    let others = || Vec::from_iter(taints.iter().filter(|taint| !is_it(taint)));
    is_ours(node).then(|| json!({"metadata": {"annotations": {OUT_OF_SERVICE: null}}, "spec": {"taints": others()}}))
}
