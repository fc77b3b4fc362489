//! Checks CRDs and rights at start, so that each lack is one message with its remedy instead of a failed drain.

use std::time::Duration;

use k8s_openapi::api::apps::v1::{Deployment, ReplicaSet};
use keelson_api::{NodeAgent, NodePower, NodeReboot, NodeUpgrade, RebootLedger, RebootPolicy};
use tokio::sync::watch;

use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        access_review::{self, Right, rights},
        backoff::Backoff,
    },
    disruption::{attachment::Attachment, pdb::Pdb, pod::Pod},
    reboot::model::objects::{BalancedService, Node, Webhooks},
};

const RECHECK: Duration = Duration::from_secs(2);

fn own_kinds() -> [ResourceRef; 6] {
    [
        ResourceRef::all::<RebootPolicy>(),
        ResourceRef::all::<NodeReboot>(),
        ResourceRef::all::<NodeUpgrade>(),
        ResourceRef::all::<NodePower>(),
        ResourceRef::all::<NodeAgent>(),
        ResourceRef::all::<RebootLedger>(),
    ]
}

fn to_observe() -> Vec<Right> {
    let kinds = own_kinds().into_iter().chain([
        ResourceRef::all::<Node>(),
        ResourceRef::all::<Pdb>(),
        ResourceRef::all::<Attachment>(),
    ]);
    kinds.flat_map(|kind| rights(&["list", "watch"], &kind)).collect()
}

fn to_act() -> Vec<Right> {
    [
        rights(&["create"], &ResourceRef::all::<Pod>().subresource("eviction")),
        rights(&["list", "watch", "patch", "delete"], &ResourceRef::all::<Pod>()),
        rights(&["get", "list", "watch"], &ResourceRef::all::<BalancedService>()),
        Webhooks::targets().iter().flat_map(|kind| rights(&["list", "watch"], kind)).collect(),
        rights(&["get"], &ResourceRef::all::<Deployment>()),
        rights(&["get"], &ResourceRef::all::<ReplicaSet>()),
        rights(&["get", "patch"], &ResourceRef::all::<Node>()),
        rights(&["get", "create", "patch"], &ResourceRef::all::<NodeAgent>()),
        rights(&["create", "patch"], &ResourceRef::all::<NodeReboot>()),
        rights(&["patch"], &ResourceRef::all::<NodeReboot>().subresource("status")),
        rights(&["get", "create", "patch"], &ResourceRef::all::<RebootLedger>()),
    ]
    .concat()
}

pub fn all_rights() -> Vec<Right> {
    [to_observe(), to_act()].concat()
}

/// Waits until the fleet can be watched. The answer then says what is lacking for turns, until nothing is.
pub async fn wait(cluster: &Cluster) -> watch::Receiver<Option<String>> {
    let mut logged = Backoff::default();
    let mut lacking = loop {
        match check(cluster).await {
            Ok(lacking) => break lacking,
            Err(error) if logged.is_new_error(&error.to_string()) => tracing::error!("waiting to start: {error}"),
            Err(_) => {}
        }
        tokio::time::sleep(RECHECK).await;
    };
    let (sender, receiver) = watch::channel(lacking.clone());
    let cluster = cluster.clone();
    tokio::spawn(async move {
        while let Some(error) = &lacking {
            if logged.is_new_error(error) {
                tracing::error!("no node will be drained: {error}");
            }
            tokio::time::sleep(RECHECK).await;
            lacking = access_review::lacking(&cluster, &to_act()).await.unwrap_or(lacking);
            sender.send_replace(lacking.clone());
        }
    });
    receiver
}

#[derive(Debug, thiserror::Error)]
enum PreflightError {
    #[error("{0}")]
    CannotWatch(String),
    #[error(transparent)]
    Api(#[from] ApiError),
}

async fn check(cluster: &Cluster) -> Result<Option<String>, PreflightError> {
    if let Some(error) = access_review::lacking(cluster, &to_observe()).await? {
        return Err(PreflightError::CannotWatch(error));
    }
    for kind in own_kinds() {
        cluster.probe(&kind).await?;
    }
    Ok(access_review::lacking(cluster, &to_act()).await?)
}
