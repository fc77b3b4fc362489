//! Removes a webhook's registration without its controller.

use k8s_openapi::api::core::v1::Secret;
use keelson_api::marks;
use kube::Resource;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{resume_command, secret_name};
use crate::cluster::{ApiError, Cluster, ResourceRef, lease};

/// Prints what it does, or with `dry_run` what it would. A controller that runs is paused, or it would register again.
pub async fn unregister<K: Resource<DynamicType = ()>>(
    cluster: &Cluster,
    controller: &str,
    namespace: &str,
    dry_run: bool,
    print: &impl Fn(String),
) -> Result<(), ApiError> {
    let verb = |would: &'static str, did: &'static str| if dry_run { would } else { did };
    let secret = ResourceRef::all::<Secret>().within(namespace).named(&secret_name(controller));
    if lease::has_leader(cluster, namespace, controller).await? && cluster.get::<IgnoredAny>(&secret).await?.is_some() {
        if !dry_run {
            cluster.merge::<IgnoredAny>(&secret, json!({"metadata": {"annotations": {marks::PAUSED: "true"}}})).await?;
        }
        print(format!(
            "{} {}, because its controller is running; `{}` undoes that",
            verb("would pause", "paused"),
            controller.trim_start_matches("keelson-"),
            resume_command(controller, namespace)
        ));
    }
    let registration = ResourceRef::all::<K>().named(controller);
    if cluster.get::<IgnoredAny>(&registration).await?.is_some() {
        if !dry_run {
            cluster.delete(&registration, json!({})).await?;
        }
        print(format!("{}/{controller}: {}", K::kind(&()).to_lowercase(), verb("would remove", "removed")));
    }
    Ok(())
}
