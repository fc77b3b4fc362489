//! Removes the cloud controller's finalizers and annotations before an uninstall. Load balancers go on serving.

use keelson_api::{CloudProvider, marks};
use serde_json::{Value, json};

use super::objects::{BackendNode, CloudService};
use crate::cluster::{ApiError, Cluster, ResourceRef, meta::Meta};

/// One patch, and how `keelson cleanup` describes it.
pub struct CleanupWrite {
    pub object: String,
    /// What it does, as "would" and as done.
    pub verbs: (&'static str, &'static str),
    pub what: String,
    pub target: ResourceRef,
    pub patch: Value,
}

/// In order. With `is_running`, providers are paused first, or the controller would put its finalizers back.
pub async fn plan(cluster: &Cluster, is_running: bool) -> Result<Vec<CleanupWrite>, ApiError> {
    let providers = match cluster.list::<CloudProvider>(&ResourceRef::all::<CloudProvider>()).await {
        Err(error) if error.code() == 404 => Vec::new(),
        providers => providers?,
    };
    let (mut steps, remove) = (Vec::new(), ("remove", "removed"));
    let mut add = |object: String, target, verbs, what: String, metadata: Value| {
        steps.push(CleanupWrite { object, verbs, what, target, patch: json!({"metadata": metadata}) });
    };
    for provider in &providers {
        let object = || format!("cloudprovider/{}", provider.name());
        if is_running && !provider.is_paused() {
            let what = format!("the annotation {}, because the controller is running", marks::PAUSED);
            add(
                object(),
                ResourceRef::of(provider),
                ("set", "set"),
                what,
                json!({"annotations": {marks::PAUSED: "true"}}),
            );
        }
        if marks::has_finalizer(&provider.metadata, marks::PROVIDER_FINALIZER) {
            let finalizers = marks::finalizers(&provider.metadata, marks::PROVIDER_FINALIZER, false);
            add(object(), ResourceRef::of(provider), remove, "its finalizer".into(), json!({"finalizers": finalizers}));
        }
    }
    let is_ours = |key: &&String| key.starts_with(marks::BALANCER_PREFIX);
    for service in cluster
        .list::<CloudService>(&ResourceRef::all::<CloudService>())
        .await?
        .iter()
        .filter(|service| service.finalizer_owners().count() > 0)
    {
        let finalizers: Vec<_> =
            service.metadata.finalizers.iter().flatten().filter(|finalizer| !is_ours(finalizer)).collect();
        let what = "its finalizer; its load balancer stays in the cloud until you delete it there".into();
        let object = format!("service/{} in {}", service.name(), service.namespace());
        add(object, ResourceRef::of(service), remove, what, json!({"finalizers": finalizers}));
    }
    for node in cluster.list::<BackendNode>(&ResourceRef::all::<BackendNode>()).await? {
        for key in node.metadata.annotations.iter().flat_map(|annotations| annotations.keys()).filter(is_ours) {
            add(node.name().into(), ResourceRef::of(&node), remove, key.clone(), json!({"annotations": {key: null}}));
        }
    }
    Ok(steps)
}
