//! Reads one node's objects live.
//!
//! The traces are read before their owners: a turn that is seen on the NodeAgent was on its request before that.
//! And the NodeAgent first of all: an order is then refused if the turn was cleared during any later read.
//! A turn's Jobs come before even that, for the same reason.
//! But a node that was read before its turn moved on says nothing about the new stage, so then all is read again.

use std::{collections::BTreeSet, sync::Arc};

use futures::future::try_join_all;
use keelson_api::{NodeAgent, NodePower, NodeReboot};

use super::{job_watch, reads::get_without_managed_fields};
use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        cache::{Cached, Raw},
        error::ErrorKind,
    },
    disruption::pod::Pod,
    reboot::{
        model::{
            job::TurnJobs,
            ledger::Ledger,
            objects::Node,
            verify::{Verifier, VerifyResults},
        },
        schedule::fleet::oldest_first,
        turn::{
            NodeObjects,
            recheck::{self, MissingRead},
            traces::{strays, traces as traced_turns},
        },
    },
};

pub async fn node(cluster: &Cluster, name: &str) -> Result<Option<Arc<Node>>, ApiError> {
    Ok(verified_node(cluster, name, &Verifier::default()).await?.map(|(node, _)| node))
}

async fn verified_node(
    cluster: &Cluster,
    name: &str,
    verifier: &Verifier,
) -> Result<Option<(Arc<Node>, Arc<VerifyResults>)>, ApiError> {
    let target = ResourceRef::all::<Node>().named(name);
    let Some(raw) = cluster.get::<Raw>(&target).await? else { return Ok(None) };
    let node = Node::from_raw(&raw).map_err(|it| ApiError::new("get", &target, ErrorKind::Unreadable(it.error)))?;
    Ok(Some((node.into(), verifier.evaluate_raw(&raw).into())))
}

async fn traces(cluster: &Cluster, name: &str, verifier: &Verifier) -> Result<NodeObjects, ApiError> {
    let agent = get_without_managed_fields(cluster, &ResourceRef::all::<NodeAgent>().named(name)).await?;
    let (node, ledger) = futures::try_join!(verified_node(cluster, name, verifier), Ledger::read(cluster))?;
    let (node, verify_results) = node.unzip();
    Ok(NodeObjects { name: name.into(), node, verify_results, agent, ledger, ..NodeObjects::default() })
}

/// After the NodeAgent: a claim that this does not show will find any withdrawal that the NodeAgent did.
async fn with_power(cluster: &Cluster, mut objects: NodeObjects) -> Result<NodeObjects, ApiError> {
    if objects.involves_power() {
        objects.power =
            get_without_managed_fields(cluster, &ResourceRef::all::<NodePower>().named(&objects.name)).await?;
    }
    Ok(objects)
}

/// Nothing says whether these turns had any. Without the right to read them, none could have been made.
async fn possible_jobs(cluster: &Cluster, turns: BTreeSet<&str>) -> Result<TurnJobs, ApiError> {
    // A mark can be edited, and must not become a selector.
    let turns = Vec::from_iter(
        turns
            .into_iter()
            .filter(|turn| (1..64).contains(&turn.len()) && turn.bytes().all(|c| c.is_ascii_alphanumeric())),
    );
    job_watch::read(cluster, &turns)
        .await
        .or_else(|error| if error.lacks_right() { Ok(TurnJobs::default()) } else { Err(error) })
}

/// Pods that cannot be listed must not keep a turn from stepping back. A surge that it leaves is swept later.
async fn surged(cluster: &Cluster, name: &str) -> Vec<Arc<Pod>> {
    cluster.list(&Pod::surged().with_field("spec.nodeName", name)).await.unwrap_or_default()
}

/// For a command that only undoes turns.
pub async fn read(cluster: &Cluster, name: &str) -> Result<NodeObjects, ApiError> {
    let objects = with_power(cluster, with_all_requests(cluster, name, &Verifier::default()).await?).await?;
    let turns = traced_turns(&objects).into_iter().chain(objects.turns_with_jobs()).collect();
    Ok(NodeObjects { jobs: possible_jobs(cluster, turns).await?, ..objects })
}

async fn with_all_requests(cluster: &Cluster, name: &str, verifier: &Verifier) -> Result<NodeObjects, ApiError> {
    let (traces, surged) = (traces(cluster, name, verifier).await?, surged(cluster, name).await);
    let requests = cluster.list(&ResourceRef::all::<NodeReboot>().with_field("spec.nodeName", name)).await?;
    Ok(NodeObjects { surged, requests: oldest_first(requests), ..traces })
}

/// A list by field makes some API servers read the whole kind from etcd. So the requests that are open in the cache
/// are read by name, and all are listed only if a trace belongs to none of those.
async fn read_again(cluster: &Cluster, cached: &NodeObjects, verifier: &Verifier) -> Result<NodeObjects, ApiError> {
    let jobs = job_watch::read(cluster, &cached.turns_with_jobs()).await?;
    let traces = traces(cluster, &cached.name, verifier).await?;
    let open = cached.open_requests();
    let requests =
        try_join_all(open.map(async |request| get_without_managed_fields(cluster, &ResourceRef::of(&**request)).await))
            .await?;
    let mut objects = NodeObjects {
        surged: cached.surged.clone(),
        requests: requests.into_iter().flatten().collect(),
        jobs,
        ..traces
    };
    let mut are_surged_pods_live = false;
    loop {
        match recheck::missing_read(&objects, are_surged_pods_live) {
            Some(MissingRead::SurgedPods) => {
                (objects.surged, are_surged_pods_live) = (surged(cluster, &objects.name).await, true)
            }
            Some(MissingRead::AllRequests) => {
                let (mut jobs, all) = (objects.jobs, with_all_requests(cluster, &objects.name, verifier).await?);
                let of_strays = possible_jobs(cluster, strays(&all)).await?;
                jobs.jobs.extend(of_strays.jobs);
                jobs.pods.extend(of_strays.pods);
                return Ok(NodeObjects { jobs, ..all });
            }
            None => return Ok(objects),
        }
    }
}

pub async fn confirm(cluster: &Cluster, mut known: NodeObjects, verifier: &Verifier) -> Result<NodeObjects, ApiError> {
    loop {
        let objects = NodeObjects { power: known.power.clone(), ..read_again(cluster, &known, verifier).await? };
        if objects.has_same_turns_as(&known) {
            return with_power(cluster, objects).await;
        }
        known = objects;
    }
}
