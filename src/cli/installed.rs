//! Which parts of Keelson a cluster has.

use k8s_openapi::api::apps::v1::Deployment;
use keelson_api::NodeReboot;
use serde_json::Value;

use crate::cluster::{ApiError, Cluster, ResourceRef};

/// False where only the surge controller is installed.
pub async fn has_custom_resources(cluster: &Cluster) -> Result<bool, ApiError> {
    match cluster.probe(&ResourceRef::all::<NodeReboot>()).await {
        Err(error) if error.code() == 404 => Ok(false),
        probed => probed.map(|()| true),
    }
}

/// Whether it has a Deployment that is not scaled to zero.
pub async fn has_controller(cluster: &Cluster, namespace: &str, name: &str) -> Result<bool, ApiError> {
    let deployment = cluster.get::<Value>(&ResourceRef::all::<Deployment>().within(namespace).named(name)).await?;
    Ok(deployment.is_some_and(|it| it["spec"]["replicas"] != 0))
}
