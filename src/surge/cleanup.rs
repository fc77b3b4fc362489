//! Removes the registration, ends every surge and takes the marks off. It needs no controller and no CRD.

use std::collections::BTreeMap;

use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use keelson_api::marks;
use serde::de::IgnoredAny;

use super::{NAME, request};
use crate::{
    cluster::{ApiError, Cluster, ResourceRef, meta::Meta, webhook, write::Write},
    disruption::{
        deployment::SurgeState,
        pod::Pod,
        surge,
        writes::{evict, surge_state},
    },
};

/// Each write can lose a race with a running controller, or with a kubelet.
const ATTEMPTS: usize = 10;

async fn marked_pods(cluster: &Cluster) -> Result<Vec<Pod>, ApiError> {
    let mut pods = BTreeMap::new();
    for label in [marks::SURGE_REQUESTED, marks::SURGE_ABORTED] {
        let labelled = cluster.list::<Pod>(&ResourceRef::all::<Pod>().labelled(label)).await?;
        let is_marked =
            |pod: &Pod| !pod.is_terminating() && (surge::is_requested(pod) || label == marks::SURGE_ABORTED);
        pods.extend(labelled.into_iter().filter(is_marked).map(|pod| (pod.path(), pod)));
    }
    Ok(pods.into_values().collect())
}

/// Returns what it did.
async fn undo(cluster: &Cluster, pod: &Pod) -> Result<&'static str, ApiError> {
    let is_detached = request::own_detachment(pod).is_some();
    // Its ReplicaSet would otherwise delete the newer pod, and keep the one on the node that is being drained.
    if is_detached && surge_state(cluster, pod).await? == SurgeState::Replaced && evict(cluster, pod).await.is_ok() {
        return Ok("evicted, since its replacement is available");
    }
    let write = Write::patch_if_unchanged(pod, request::withdrawing_patch(pod, None));
    cluster.write::<IgnoredAny>(write).await?;
    Ok(if is_detached { "given back to its ReplicaSet" } else { "removed the marks of a surge" })
}

/// Prints what it does, or with `dry_run` what it would.
pub async fn run(cluster: &Cluster, namespace: &str, dry_run: bool, print: impl Fn(String)) -> Result<(), ApiError> {
    webhook::cleanup::unregister::<ValidatingWebhookConfiguration>(cluster, NAME, namespace, dry_run, &print).await?;
    if dry_run {
        marked_pods(cluster).await?.iter().for_each(|pod| print(format!("pod {}: would undo its surge", pod.path())));
        return Ok(());
    }
    let mut outcome = Ok(());
    for _ in 0..ATTEMPTS {
        let pods = marked_pods(cluster).await?;
        if pods.is_empty() {
            return Ok(());
        }
        for pod in &pods {
            match undo(cluster, pod).await {
                Ok(what) => print(format!("pod {}: {what}", pod.path())),
                Err(error) => outcome = Err(error),
            }
        }
    }
    outcome
}
