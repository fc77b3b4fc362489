//! Reads one node's records live.
//!
//! The traces are read before their owners: a turn that is seen on the NodeAgent was on its request before that.
//! And the NodeAgent first of all: an order is then refused if the turn was cleared during any later read.
//! But a node that was read before its turn moved on says nothing about the new stage, so then all is read again.

use std::sync::Arc;

use futures::future::try_join_all;

use super::{
    fleet::{Ledger, oldest_first},
    objects::{Node, Pod},
    turn::{Records, teardown},
};
use crate::{
    api::{NodeAgent, NodeReboot},
    cluster::{
        ApiError, Cluster, Target,
        cache::{Cached, Raw},
        error::Cause,
    },
};

pub async fn node(cluster: &Cluster, name: &str) -> Result<Option<Arc<Node>>, ApiError> {
    let target = Target::all::<Node>().named(name);
    let node = cluster.get::<Raw>(&target).await?.map(|raw| Node::from_raw(&raw).map(Arc::new)).transpose();
    node.map_err(|unreadable| ApiError::new("get", &target, Cause::Unreadable(unreadable.error)))
}

async fn traces(cluster: &Cluster, name: &str) -> Result<Records, ApiError> {
    let agent = cluster.get(&Target::all::<NodeAgent>().named(name)).await?;
    let (node, ledger) = futures::try_join!(node(cluster, name), Ledger::read(cluster))?;
    Ok(Records { name: name.into(), node, agent, ledger, ..Records::default() })
}

/// Pods that cannot be listed must not keep a turn from stepping back. A surge that it leaves is swept later.
async fn surged(cluster: &Cluster, name: &str) -> Vec<Arc<Pod>> {
    cluster.list(&Pod::surged().with_field("spec.nodeName", name)).await.unwrap_or_default()
}

pub async fn read(cluster: &Cluster, name: &str) -> Result<Records, ApiError> {
    let (traces, surged) = (traces(cluster, name).await?, surged(cluster, name).await);
    let requests = cluster.list(&Target::all::<NodeReboot>().with_field("spec.nodeName", name)).await?;
    Ok(Records { surged, requests: oldest_first(requests), ..traces })
}

/// A list by field makes some API servers read the whole kind from etcd. So the requests that are open in the cache
/// are read by name, and all are listed only if a trace belongs to none of those.
async fn read_again(cluster: &Cluster, cached: &Records) -> Result<Records, ApiError> {
    let traces = traces(cluster, &cached.name).await?;
    let open = cached.requests.iter().filter(|request| !request.is_history());
    let requests = try_join_all(open.map(async |request| cluster.get(&Target::of(&**request)).await)).await?;
    let mut records =
        Records { surged: cached.surged.clone(), requests: requests.into_iter().flatten().collect(), ..traces };
    if teardown::undoes_a_drain(&records) {
        records.surged = surged(cluster, &records.name).await;
    }
    if teardown::strays(&records).is_empty() { Ok(records) } else { read(cluster, &records.name).await }
}

pub async fn confirm(cluster: &Cluster, mut known: Records) -> Result<Records, ApiError> {
    loop {
        let records = read_again(cluster, &known).await?;
        if records.has_same_turns_as(&known) {
            return Ok(records);
        }
        known = records;
    }
}
