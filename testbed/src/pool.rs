//! Control planes take seconds to start, so tests reuse them. One test has each at a time, and empties it first.

use std::sync::{Arc, Mutex};

use serde_json::json;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{
    admission_policies,
    api::{
        AGENTS, ATTACHMENTS, Api, JOBS, LEASES, LEDGERS, NODES, POLICIES, POWERS, PROVIDERS, REQUESTS, RULES, STEPS,
        SURGE_REGISTRATION, TEMPLATES, UPGRADES, WEBHOOKS, items, name, path_of, text,
    },
    control_plane::ControlPlane,
    wait::until,
};

static PERMITS: Semaphore = Semaphore::const_new(4);
static IDLE: Mutex<Vec<(Install, Arc<ControlPlane>)>> = Mutex::new(Vec::new());

#[derive(Clone, Copy, PartialEq)]
pub enum Install {
    /// The CRDs and `deploy/`, with the rights of cloud, admission, power and jobs.
    Default,
    /// `deploy/surge/`, and no CRD.
    SurgeAlone,
}

pub struct PooledPlane {
    pub plane: Arc<ControlPlane>,
    /// The test changed something that emptying does not restore.
    pub is_modified: bool,
    install: Install,
    _permit: SemaphorePermit<'static>,
}

pub async fn acquire(install: Install) -> PooledPlane {
    let permit = PERMITS.acquire().await.unwrap();
    let idle = take_idle(install);
    let plane = match idle {
        Some(plane) => {
            plane.thaw();
            empty(&plane.api().await).await;
            plane
        }
        None => {
            let plane = ControlPlane::start().await.unwrap();
            match install {
                Install::Default => plane.install().await.unwrap(),
                Install::SurgeAlone => install_surge(&plane, "deploy/surge/").await,
            }
            Arc::new(plane)
        }
    };
    PooledPlane { plane, is_modified: false, install, _permit: permit }
}

/// If none fits, another is stopped to make room for the new one.
fn take_idle(install: Install) -> Option<Arc<ControlPlane>> {
    let mut idle = IDLE.lock().unwrap();
    match idle.iter().rposition(|(installed, _)| *installed == install) {
        Some(index) => Some(idle.remove(index).1),
        None => {
            idle.pop();
            None
        }
    }
}

/// Without its pods, since tests run the controller as a process. Returns once its admission policies are in force.
pub async fn install_surge(plane: &ControlPlane, folder: &str) {
    plane.kubectl(&["apply", "-k", folder]).unwrap();
    plane.kubectl(&["delete", "deployment", "keelson-surge", "--namespace=keelson-system"]).unwrap();
    admission_policies::until_in_force(&plane.api().await).await;
}

impl Drop for PooledPlane {
    fn drop(&mut self) {
        if !self.is_modified && !std::thread::panicking() {
            IDLE.lock().unwrap().push((self.install, self.plane.clone()));
        }
    }
}

async fn empty(api: &Api) {
    api.delete(WEBHOOKS).await;
    api.delete(SURGE_REGISTRATION).await;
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
        UPGRADES,
        POWERS,
        TEMPLATES,
        JOBS,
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
