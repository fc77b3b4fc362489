//! Whether evictions reach the surge controller. Its webhook fails open, so nothing else would show that they do not.

use k8s_openapi::api::{
    admissionregistration::v1::ValidatingWebhookConfiguration,
    apps::v1::{Deployment, ReplicaSet},
    core::v1::{Namespace, Node, PersistentVolumeClaim, Service},
    networking::v1::NetworkPolicy,
};
use serde::de::IgnoredAny;

use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        access_review::{Right, rights},
        webhook::resume_command,
    },
    disruption::{pdb::Pdb, pod::Pod},
    reboot::commands::doctor::Finding,
    surge::{NAME, registration::probe},
};

fn registration() -> ResourceRef {
    ResourceRef::all::<ValidatingWebhookConfiguration>().named(NAME)
}

pub fn needed_rights() -> Vec<Right> {
    let needed: [(&[&'static str], ResourceRef); 11] = [
        (&["get", "list", "watch", "patch"], ResourceRef::all::<Pod>()),
        (&["create"], ResourceRef::all::<Pod>().subresource("eviction")),
        (&["get", "list", "watch"], ResourceRef::all::<Deployment>()),
        (&["list", "watch"], ResourceRef::all::<Node>()),
        (&["list", "watch"], ResourceRef::all::<Pdb>()),
        (&["get"], ResourceRef::all::<ReplicaSet>()),
        (&["get"], ResourceRef::all::<Namespace>()),
        (&["get"], ResourceRef::all::<PersistentVolumeClaim>()),
        (&["list"], ResourceRef::all::<Service>()),
        (&["list"], ResourceRef::all::<NetworkPolicy>()),
        (&["watch", "patch"], registration()),
    ];
    needed.iter().flat_map(|(verbs, target)| rights(verbs, target)).collect()
}

pub async fn findings(cluster: &Cluster, namespace: &str) -> Result<Vec<Finding>, ApiError> {
    if cluster.get::<IgnoredAny>(&registration()).await?.is_none() {
        let fix = format!(
            "after `keelson cleanup`, run `{}`; otherwise see the log of {NAME}",
            resume_command(NAME, namespace)
        );
        return Ok(vec![Finding::new("its webhook is not registered, so no eviction is surged".to_owned(), fix)]);
    }
    let unreachable = || {
        Finding::new(
            "the API server does not reach its webhook, so no eviction is surged".to_owned(),
            format!(
                "check that the pods of {NAME} are ready, and that no firewall or NetworkPolicy closes their port; \
                 on a private GKE cluster, move it to 10250"
            ),
        )
    };
    Ok(Vec::from_iter(probe(cluster).await?.is_none().then(unreachable)))
}
