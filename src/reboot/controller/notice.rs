//! Finds whom to tell of a node's turn: each workload with a pod that would be evicted, and each such pod that has none.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{apps::v1::ReplicaSet, core::v1::ObjectReference},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::core::PartialObjectMeta;

use super::reads;
use crate::cluster::{ApiError, Cluster, ResourceRef, events::about, meta::Meta};

fn reference(owner: &OwnerReference, namespace: &str) -> ObjectReference {
    ObjectReference {
        api_version: Some(owner.api_version.clone()),
        kind: Some(owner.kind.clone()),
        namespace: Some(namespace.into()),
        name: Some(owner.name.clone()),
        uid: Some(owner.uid.clone()),
        ..ObjectReference::default()
    }
}

pub async fn workloads_on(cluster: &Cluster, node: &str) -> Result<Vec<ObjectReference>, ApiError> {
    let (pods, mut by_controller) = (reads::pods_on(cluster, node).await?, BTreeMap::new());
    for pod in pods.iter().filter(|pod| pod.is_active() && pod.daemon_set().is_none() && !pod.is_mirror()) {
        let Some(controller) = pod.controller() else {
            by_controller.extend(about(&**pod).into_iter().map(|it| (pod.uid(), it)));
            continue;
        };
        if by_controller.contains_key(controller.uid.as_str()) {
            continue;
        }
        let replica_set = match controller.kind.as_str() {
            "ReplicaSet" => {
                let target = ResourceRef::all::<ReplicaSet>().within(pod.namespace()).named(&controller.name);
                cluster.get::<PartialObjectMeta<ReplicaSet>>(&target).await?
            }
            _ => None,
        };
        let top = replica_set.as_ref().and_then(Meta::controller).unwrap_or(controller);
        by_controller.insert(&controller.uid, reference(top, pod.namespace()));
    }
    Ok(BTreeMap::from_iter(by_controller.into_values().map(|it| (it.uid.clone(), it))).into_values().collect())
}
