//! Starting a pod's replacement before the pod is evicted. Pure.
//!
//! Without `pod-template-hash` the ReplicaSet lets the pod go and makes another, while Services still select it.
//! The Deployment becomes its controller, so that `kubectl drain` accepts it and it goes when the Deployment does.
//! The Deployment is never written, so neither an autoscaler nor a GitOps tool has anything to undo.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference};
use keelson_api::{self, marks, values::Stamp, workload::Workload};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{owner_kind::OwnerKind, pod::Pod};
use crate::cluster::meta::Meta;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct NameAndUid {
    pub name: String,
    pub uid: String,
}

impl NameAndUid {
    pub fn of(owner: &OwnerReference) -> Self {
        Self { name: owner.name.clone(), uid: owner.uid.clone() }
    }

    pub fn as_workload(&self, kind: OwnerKind, namespace: &str) -> Workload {
        let (api_version, kind, Self { name, uid }) = (kind.api_version().into(), kind.to_string(), self.clone());
        Workload { api_version, kind, namespace: namespace.into(), name, uid, ..Workload::default() }
    }
}

const NO_PRUNE: &str = "Prune=false";

/// The pod's owners, with this one as its controller. `blockOwnerDeletion` would need a right on the owner.
fn controlled_by(
    pod: &Pod,
    api_version: &str,
    kind: &str,
    NameAndUid { name, uid }: &NameAndUid,
) -> Vec<OwnerReference> {
    let (api_version, kind, name, uid) = (api_version.into(), kind.into(), name.clone(), uid.clone());
    let controller =
        OwnerReference { api_version, kind, name, uid, controller: Some(true), block_owner_deletion: None };
    let others = pod.metadata.owner_references.iter().flatten().filter(|owner| owner.controller != Some(true));
    others.cloned().chain([controller]).collect()
}

/// All that it takes to finish or undo a surge. It is stored on the pod, by the patch that detaches it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Detachment {
    /// Empty: the surge controller detached it.
    pub turn: String,
    pub hash: String,
    pub replica_set: NameAndUid,
    /// Or the Rollout, as `kind` says.
    pub deployment: NameAndUid,
    #[serde(default, skip_serializing_if = "OwnerKind::is_deployment")]
    pub kind: OwnerKind,
    /// The Deployment's ready pods, this one included.
    pub ready: i64,
    pub since: Stamp,
    /// The pod's Argo CD sync options before the surge added to them. Empty: it had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync_options: Option<String>,
}

impl Detachment {
    /// One that belongs to no turn. `ready` counts the pod itself.
    pub fn new(pod: &Pod, kind: OwnerKind, deployment: NameAndUid, ready: usize) -> Option<Self> {
        Some(Self {
            turn: String::new(),
            hash: kind.hash_of(pod)?.into(),
            replica_set: pod.controller().map(NameAndUid::of)?,
            deployment,
            kind,
            ready: ready.max(1) as i64,
            since: Stamp::default(),
            sync_options: Some(marks::annotation(&pod.metadata, marks::ARGO_SYNC_OPTIONS).unwrap_or_default().into()),
        })
    }

    /// `None` for a pod that only carries a copy of the marks.
    pub fn of(pod: &Pod) -> Option<Self> {
        let text = marks::annotation(&pod.metadata, marks::DETACHMENT).filter(|_| has_surge_label(pod))?;
        serde_json::from_str(text).ok().filter(|it: &Self| it.kind.hash_of(pod).is_none())
    }

    pub fn patch(&self, pod: &Pod) -> Value {
        let sync_options = self.sync_options.iter().map(String::as_str).filter(|it| !it.is_empty()).chain([NO_PRUNE]);
        json!({"metadata": {
            "labels": {self.kind.hash_label(): null, marks::SURGED: Some(&self.turn).filter(|turn| !turn.is_empty())},
            "annotations": {marks::DETACHMENT: json!(self).to_string(), marks::ARGO_SYNC_OPTIONS: Vec::from_iter(sync_options).join(",")},
            "ownerReferences": controlled_by(pod, self.kind.api_version(), &self.kind.to_string(), &self.deployment),
        }})
    }
}

pub fn hash_of(pod: &Pod) -> Option<&str> {
    OwnerKind::Deployment.hash_of(pod)
}

/// For a pod or a namespace.
pub fn has_opted_out(object: &ObjectMeta) -> bool {
    [marks::annotation(object, marks::SURGE), marks::label(object, marks::SURGE)]
        .into_iter()
        .any(|value| value.is_some() && !marks::is_on(value))
}

/// The label names the pod, so that a template which has a copy of it asks for nothing.
pub fn is_requested(pod: &Pod) -> bool {
    marks::label(&pod.metadata, marks::SURGE_REQUESTED) == Some(pod.uid())
}

/// A turn's, or the surge controller's.
pub fn has_surge_label(pod: &Pod) -> bool {
    marks::label(&pod.metadata, marks::SURGED).is_some() || is_requested(pod)
}

/// The turn that has something to undo on this pod.
pub fn surged_by(pod: &Pod) -> Option<&str> {
    marks::label(&pod.metadata, marks::SURGED).filter(|_| !pod.is_terminating())
}

/// Gives the pod back to its ReplicaSet, which then deletes whichever pod is least ready.
pub fn reattaching_patch(pod: &Pod) -> Value {
    let mut patch = json!({"metadata": {"labels": {marks::SURGED: null}, "annotations": {marks::DETACHMENT: null}}});
    if let Some(detachment) = Detachment::of(pod) {
        patch["metadata"]["labels"][detachment.kind.hash_label()] = json!(detachment.hash);
        // A ReplicaSet adopts only a pod that has no controller, as those of earlier releases' surges have none.
        if pod.controller().is_some_and(|owner| owner.uid == detachment.deployment.uid) {
            patch["metadata"]["ownerReferences"] =
                json!(controlled_by(pod, "apps/v1", "ReplicaSet", &detachment.replica_set));
        }
        if let Some(earlier) = detachment.sync_options {
            patch["metadata"]["annotations"][marks::ARGO_SYNC_OPTIONS] =
                json!(Some(earlier).filter(|it| !it.is_empty()));
        }
    }
    patch
}
