//! Starting a pod's replacement before the pod is evicted. Pure.
//!
//! Without `pod-template-hash` the ReplicaSet lets the pod go and makes another, while Services still select it.
//! The Deployment becomes its controller, so that `kubectl drain` accepts it and it goes when the Deployment does.
//! The Deployment is never written, so neither an autoscaler nor a GitOps tool has anything to undo.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keelson_api::{self, marks, values::Stamp, workload::Workload};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::pod::Pod;
use crate::cluster::meta::Meta;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NameAndUid {
    pub name: String,
    pub uid: String,
}

impl NameAndUid {
    pub fn as_deployment_in(&self, namespace: &str) -> Workload {
        let (api_version, kind, Self { name, uid }) = ("apps/v1".into(), "Deployment".into(), self.clone());
        Workload { api_version, kind, namespace: namespace.into(), name, uid, ..Workload::default() }
    }
}

const NO_PRUNE: &str = "Prune=false";

/// The pod's owners, with this one as its controller. `blockOwnerDeletion` would need a right on the owner.
fn controlled_by(pod: &Pod, kind: &str, NameAndUid { name, uid }: &NameAndUid) -> Vec<OwnerReference> {
    let (api_version, kind, name, uid) = ("apps/v1".into(), kind.into(), name.clone(), uid.clone());
    let controller =
        OwnerReference { api_version, kind, name, uid, controller: Some(true), block_owner_deletion: None };
    let others = pod.metadata.owner_references.iter().flatten().filter(|owner| owner.controller != Some(true));
    others.cloned().chain([controller]).collect()
}

/// All that it takes to finish or undo a surge. It is stored on the pod, by the patch that detaches it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Detachment {
    pub turn: String,
    pub hash: String,
    pub replica_set: NameAndUid,
    pub deployment: NameAndUid,
    /// The Deployment's ready pods, this one included.
    pub ready: i64,
    pub since: Stamp,
    /// The pod's Argo CD sync options before the surge added to them. Empty: it had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync_options: Option<String>,
}

impl Detachment {
    /// `None` for a pod that only carries a copy of the marks.
    pub fn of(pod: &Pod) -> Option<Self> {
        marks::label(&pod.metadata, marks::SURGED).filter(|_| hash_of(pod).is_none())?;
        serde_json::from_str(marks::annotation(&pod.metadata, marks::DETACHMENT)?).ok()
    }

    pub fn patch(&self, pod: &Pod) -> Value {
        let sync_options = self.sync_options.iter().map(String::as_str).filter(|it| !it.is_empty()).chain([NO_PRUNE]);
        json!({"metadata": {
            "labels": {marks::TEMPLATE_HASH: null, marks::SURGED: self.turn},
            "annotations": {marks::DETACHMENT: json!(self).to_string(), marks::ARGO_SYNC_OPTIONS: Vec::from_iter(sync_options).join(",")},
            "ownerReferences": controlled_by(pod, "Deployment", &self.deployment),
        }})
    }
}

pub fn hash_of(pod: &Pod) -> Option<&str> {
    marks::label(&pod.metadata, marks::TEMPLATE_HASH)
}

pub fn has_opted_out(pod: &Pod) -> bool {
    !marks::is_on(marks::annotation(&pod.metadata, marks::SURGE).or(Some("")))
}

/// The turn that has something to undo on this pod.
pub fn surged_by(pod: &Pod) -> Option<&str> {
    marks::label(&pod.metadata, marks::SURGED).filter(|_| !pod.is_terminating())
}

/// Gives the pod back to its ReplicaSet, which then deletes whichever pod is least ready.
pub fn reattaching_patch(pod: &Pod) -> Value {
    let mut patch = json!({"metadata": {"labels": {marks::SURGED: null}, "annotations": {marks::DETACHMENT: null}}});
    if let Some(detachment) = Detachment::of(pod) {
        patch["metadata"]["labels"][marks::TEMPLATE_HASH] = json!(detachment.hash);
        // A ReplicaSet adopts only a pod that has no controller, as those of earlier releases' surges have none.
        if pod.controller().is_some_and(|owner| owner.uid == detachment.deployment.uid) {
            patch["metadata"]["ownerReferences"] = json!(controlled_by(pod, "ReplicaSet", &detachment.replica_set));
        }
        if let Some(earlier) = detachment.sync_options {
            patch["metadata"]["annotations"][marks::ARGO_SYNC_OPTIONS] =
                json!(Some(earlier).filter(|it| !it.is_empty()));
        }
    }
    patch
}
