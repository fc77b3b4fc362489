//! Control planes take seconds to start, so tests reuse them. One test has each at a time, and empties it first.

use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    api::{
        AGENTS, ATTACHMENTS, Api, LEASES, LEDGERS, NODES, POLICIES, PROVIDERS, REQUESTS, RULES, STEPS, WEBHOOKS, items,
        name, path_of, text,
    },
    control_plane::ControlPlane,
    wait::until,
};

static PERMITS: Semaphore = Semaphore::const_new(4);
static IDLE: Mutex<Vec<Arc<ControlPlane>>> = Mutex::new(Vec::new());

pub struct PooledPlane {
    pub plane: Arc<ControlPlane>,
    /// The test changed something that emptying does not restore.
    pub is_modified: bool,
    _permit: SemaphorePermit<'static>,
}

pub async fn acquire() -> PooledPlane {
    let permit = PERMITS.acquire().await.unwrap();
    let idle = IDLE.lock().unwrap().pop();
    let plane = match idle {
        Some(plane) => {
            plane.thaw();
            empty(&plane.api().await).await;
            plane
        }
        None => {
            let plane = ControlPlane::start().await.unwrap();
            plane.install().await.unwrap();
            Arc::new(plane)
        }
    };
    PooledPlane { plane, is_modified: false, _permit: permit }
}

impl Drop for PooledPlane {
    fn drop(&mut self) {
        if !self.is_modified && !std::thread::panicking() {
            IDLE.lock().unwrap().push(self.plane.clone());
        }
    }
}

async fn empty(api: &Api) {
    api.delete(WEBHOOKS).await;
    api.delete(STEPS).await;
    for mut service in api.list("/api/v1/services").await.into_iter().filter(|service| name(service) != "kubernetes") {
        (service["apiVersion"], service["kind"]) = (json!("v1"), json!("Service"));
        let _ = api.try_patch(&path_of(&service), json!({"metadata": {"finalizers": null}})).await;
        api.delete(&path_of(&service)).await;
    }
    api.delete("/api/v1/namespaces/keelson-system/secrets").await;
    for bundle in api.list("/apis/keelson.dev/v1alpha1/bundles").await {
        let _ = api.try_patch(&path_of(&bundle), json!({"metadata": {"finalizers": null}})).await;
        api.delete(&path_of(&bundle)).await;
    }
    for namespace in api.list("/api/v1/namespaces?labelSelector=testbed").await {
        if namespace["metadata"]["deletionTimestamp"].is_null() {
            for kind in ["deployments", "statefulsets", "daemonsets", "replicasets"] {
                api.delete(&format!("/apis/apps/v1/namespaces/{}/{kind}", name(&namespace))).await;
            }
            api.delete(&format!("/api/v1/namespaces/{}", name(&namespace))).await;
        }
    }
    for collection in [
        NODES,
        PROVIDERS,
        RULES,
        POLICIES,
        REQUESTS,
        AGENTS,
        LEDGERS,
        ATTACHMENTS,
        LEASES,
        "/api/v1/namespaces/default/events",
    ] {
        api.delete(collection).await;
        for held in
            api.list(collection).await.iter().filter(|object| !items(&object["metadata"]["finalizers"]).is_empty())
        {
            let _ =
                api.try_patch(&format!("{collection}/{}", name(held)), json!({"metadata": {"finalizers": null}})).await;
        }
    }
    until("the last test's pods to go", async || {
        let bound = api.list("/api/v1/pods?fieldSelector=spec.nodeName%21%3D").await;
        for pod in &bound {
            api.delete(&format!("/api/v1/namespaces/{}/pods/{}", text(&pod["metadata"]["namespace"]), name(pod))).await;
        }
        bound.is_empty()
    })
    .await;
}
