//! Reads what in a pod's namespace may forbid its surge.

use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Service},
    networking::v1::NetworkPolicy,
};

use super::{constraints::SurgeConstraints, pod::Pod};
use crate::cluster::{ApiError, Cluster, ResourceRef, meta::Meta};

/// The part that is the same for all its pods.
pub async fn of_namespace(cluster: &Cluster, namespace: &str) -> Result<SurgeConstraints, ApiError> {
    let (services, policies) =
        (ResourceRef::all::<Service>().within(namespace), ResourceRef::all::<NetworkPolicy>().within(namespace));
    let (services, network_policies) = futures::try_join!(cluster.list(&services), cluster.list(&policies))?;
    Ok(SurgeConstraints { services, network_policies, claims: Vec::new() })
}

pub async fn claims(cluster: &Cluster, pod: &Pod) -> Result<Vec<PersistentVolumeClaim>, ApiError> {
    let mut claims = Vec::new();
    for name in pod.named_claims() {
        claims.extend(
            cluster.get(&ResourceRef::all::<PersistentVolumeClaim>().within(pod.namespace()).named(name)).await?,
        );
    }
    Ok(claims)
}
