//! The calls that evict a pod or end its surge.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    deployment::{DeploymentPods, SurgeState},
    eviction::{self, EvictionResult},
    pod::Pod,
    surge::{self, Detachment},
    workload::OwnerLookup,
    workload_reader::{Since, WorkloadReader},
};
use crate::cluster::{
    ApiError, Cluster, ResourceRef,
    discovery::DiscoveryCache,
    meta::Meta,
    write::{Verb, Write},
};

pub fn eviction_of(pod: &Pod) -> Write {
    let mut body = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name(), "namespace": pod.namespace()},
        // A StatefulSet's replacement has the same name, on another node.
        "deleteOptions": {"preconditions": {"uid": pod.uid()}},
    });
    // It was not surged because it was not ready. By now it may be another turn's replacement.
    if !pod.status.ready && pod.is_active() && surge::hash_of(pod).is_some() {
        body["deleteOptions"]["preconditions"]["resourceVersion"] = json!(pod.metadata.resource_version);
    }
    Write { verb: Verb::Create, target: ResourceRef::of(pod).subresource("eviction"), body }
}

/// The eviction to try first, if any, and what to do unless it is accepted.
pub fn end_surge_writes(pod: &Pod, surge_state: SurgeState) -> (Option<Write>, Write) {
    let otherwise = match surge_state {
        // The garbage collector would have deleted it, and a budget that outlives its Deployment never opens.
        SurgeState::Orphaned => Write::delete(pod),
        _ => Write::patch_if_unchanged(pod, surge::reattaching_patch(pod)),
    };
    ((surge_state != SurgeState::Starting).then(|| eviction_of(pod)), otherwise)
}

pub async fn evict(cluster: &Cluster, pod: &Pod) -> Result<(), ApiError> {
    cluster.write::<IgnoredAny>(eviction_of(pod)).await.map(drop)
}

pub async fn surge_state(cluster: &Cluster, pod: &Pod) -> Result<SurgeState, ApiError> {
    let Some(detachment) = Detachment::of(pod) else { return Ok(SurgeState::Starting) };
    let replica_set = ResourceRef::all::<ReplicaSet>().within(pod.namespace()).named(&detachment.replica_set.name);
    if OwnerLookup::of(&detachment.replica_set.uid, cluster.get(&replica_set).await?) == OwnerLookup::Gone {
        return Ok(SurgeState::Orphaned);
    }
    let (discovery_cache, deployment) =
        (DiscoveryCache::new(cluster), detachment.deployment.as_workload(detachment.kind, pod.namespace()));
    let mut reader = WorkloadReader::new(cluster, &discovery_cache);
    reader.read([&deployment], Since::Ever).await;
    // A ReplicaSet that outlives its Deployment gets its pod back.
    let deployment_pods = reader
        .result(&deployment.uid)?
        .and_then(|state| Some(DeploymentPods::of(Some(state.found.object()?), state.pods.clone())));
    Ok(deployment_pods.map_or(SurgeState::Starting, |deployment_pods| {
        deployment_pods.surge_state(pod, &detachment, Timestamp::now())
    }))
}

pub async fn end_surge(cluster: &Cluster, pod: &Pod) -> Result<(), ApiError> {
    let (eviction, otherwise) = end_surge_writes(pod, surge_state(cluster, pod).await?);
    if let Some(eviction) = eviction
        && eviction::interpret(&cluster.write::<IgnoredAny>(eviction).await.map(drop)) == EvictionResult::Leaving
    {
        return Ok(());
    }
    cluster.write::<IgnoredAny>(otherwise).await.map(drop)
}
