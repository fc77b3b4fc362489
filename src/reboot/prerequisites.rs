//! Checks CRDs and rights at start, so that each lack is one message with its remedy instead of a failed drain.

use std::time::Duration;

use tokio::sync::watch;

use super::objects::{Attachment, BalancedService, Budget, Node, Pod, Webhooks};
use crate::{
    api::{NodeAgent, NodeReboot, RebootLedger, RebootPolicy},
    cluster::{
        Cluster, Target,
        backoff::Backoff,
        rights::{self, Right, rights},
    },
};

const RECHECK: Duration = Duration::from_secs(2);

fn own_kinds() -> [Target; 4] {
    [
        Target::all::<RebootPolicy>(),
        Target::all::<NodeReboot>(),
        Target::all::<NodeAgent>(),
        Target::all::<RebootLedger>(),
    ]
}

fn to_observe() -> Vec<Right> {
    let kinds =
        own_kinds().into_iter().chain([Target::all::<Node>(), Target::all::<Budget>(), Target::all::<Attachment>()]);
    kinds.flat_map(|kind| rights(&["list", "watch"], &kind)).collect()
}

fn to_act() -> Vec<Right> {
    [
        rights(&["create"], &Target::all::<Pod>().subresource("eviction")),
        rights(&["list", "watch", "patch", "delete"], &Target::all::<Pod>()),
        rights(&["get", "list", "watch"], &Target::all::<BalancedService>()),
        Webhooks::targets().iter().flat_map(|kind| rights(&["list", "watch"], kind)).collect(),
        rights(&["get", "patch"], &Target::all::<Node>()),
        rights(&["get", "create", "patch"], &Target::all::<NodeAgent>()),
        rights(&["create", "patch"], &Target::all::<NodeReboot>()),
        rights(&["patch"], &Target::all::<NodeReboot>().subresource("status")),
        rights(&["get", "create", "patch"], &Target::all::<RebootLedger>()),
    ]
    .concat()
}

pub fn all_rights() -> Vec<Right> {
    [to_observe(), to_act()].concat()
}

/// Waits until the fleet can be watched. The answer then says what is lacking for turns, until nothing is.
pub async fn wait(cluster: &Cluster) -> watch::Receiver<Option<String>> {
    let mut said = Backoff::default();
    let mut lacking = loop {
        match check(cluster).await {
            Ok(lacking) => break lacking,
            Err(fault) if said.is_news(&fault) => tracing::error!("waiting to start: {fault}"),
            Err(_) => {}
        }
        tokio::time::sleep(RECHECK).await;
    };
    let (sender, receiver) = watch::channel(lacking.clone());
    let cluster = cluster.clone();
    tokio::spawn(async move {
        while let Some(fault) = &lacking {
            if said.is_news(fault) {
                tracing::error!("no turn will start: {fault}");
            }
            tokio::time::sleep(RECHECK).await;
            lacking = rights::lacking(&cluster, &to_act()).await.unwrap_or(lacking);
            sender.send_replace(lacking.clone());
        }
    });
    receiver
}

async fn check(cluster: &Cluster) -> Result<Option<String>, String> {
    if let Some(fault) = rights::lacking(cluster, &to_observe()).await.map_err(|error| error.to_string())? {
        return Err(fault);
    }
    for kind in own_kinds() {
        cluster.probe(&kind).await.map_err(|error| error.to_string())?;
    }
    rights::lacking(cluster, &to_act()).await.map_err(|error| error.to_string())
}
