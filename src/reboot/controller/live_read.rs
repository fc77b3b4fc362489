//! Reads one node's objects live.
//!
//! The traces are read before their owners: a turn that is seen on the NodeAgent was on its request before that.
//! And the NodeAgent first of all: an order is then refused if the turn was cleared during any later read.
//! But a node that was read before its turn moved on says nothing about the new stage, so then all is read again.

use std::sync::Arc;

use futures::future::try_join_all;
use keelson_api::{NodeAgent, NodeReboot};

use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        cache::{Cached, Raw},
        error::ErrorKind,
    },
    disruption::pod::Pod,
    reboot::{
        model::{ledger::Ledger, objects::Node},
        schedule::fleet::oldest_first,
        turn::{
            NodeObjects,
            recheck::{self, MissingRead},
        },
    },
};

pub async fn node(cluster: &Cluster, name: &str) -> Result<Option<Arc<Node>>, ApiError> {
    let target = ResourceRef::all::<Node>().named(name);
    let node = cluster.get::<Raw>(&target).await?.map(|raw| Node::from_raw(&raw).map(Arc::new)).transpose();
    node.map_err(|unreadable| ApiError::new("get", &target, ErrorKind::Unreadable(unreadable.error)))
}

async fn traces(cluster: &Cluster, name: &str) -> Result<NodeObjects, ApiError> {
    let agent = cluster.get(&ResourceRef::all::<NodeAgent>().named(name)).await?;
    let (node, ledger) = futures::try_join!(node(cluster, name), Ledger::read(cluster))?;
    Ok(NodeObjects { name: name.into(), node, agent, ledger, ..NodeObjects::default() })
}

/// Pods that cannot be listed must not keep a turn from stepping back. A surge that it leaves is swept later.
async fn surged(cluster: &Cluster, name: &str) -> Vec<Arc<Pod>> {
    cluster.list(&Pod::surged().with_field("spec.nodeName", name)).await.unwrap_or_default()
}

pub async fn read(cluster: &Cluster, name: &str) -> Result<NodeObjects, ApiError> {
    let (traces, surged) = (traces(cluster, name).await?, surged(cluster, name).await);
    let requests = cluster.list(&ResourceRef::all::<NodeReboot>().with_field("spec.nodeName", name)).await?;
    Ok(NodeObjects { surged, requests: oldest_first(requests), ..traces })
}

/// A list by field makes some API servers read the whole kind from etcd. So the requests that are open in the cache
/// are read by name, and all are listed only if a trace belongs to none of those.
async fn read_again(cluster: &Cluster, cached: &NodeObjects) -> Result<NodeObjects, ApiError> {
    let traces = traces(cluster, &cached.name).await?;
    let open = cached.open_requests();
    let requests = try_join_all(open.map(async |request| cluster.get(&ResourceRef::of(&**request)).await)).await?;
    let mut objects =
        NodeObjects { surged: cached.surged.clone(), requests: requests.into_iter().flatten().collect(), ..traces };
    let mut are_surged_pods_live = false;
    loop {
        match recheck::missing_read(&objects, are_surged_pods_live) {
            Some(MissingRead::SurgedPods) => {
                (objects.surged, are_surged_pods_live) = (surged(cluster, &objects.name).await, true)
            }
            Some(MissingRead::AllRequests) => return read(cluster, &objects.name).await,
            None => return Ok(objects),
        }
    }
}

pub async fn confirm(cluster: &Cluster, mut known: NodeObjects) -> Result<NodeObjects, ApiError> {
    loop {
        let objects = read_again(cluster, &known).await?;
        if objects.has_same_turns_as(&known) {
            return Ok(objects);
        }
        known = objects;
    }
}
