//! Undoes every turn without the operator, by the operator's own teardown.

use std::{collections::BTreeSet, sync::Arc};

use keelson_api::{NodeReboot, marks};
use serde_json::json;

use crate::{
    cluster::{ApiError, Cluster, ResourceRef, meta::Meta},
    disruption::{out_of_service, surge::surged_by},
    reboot::{
        compat::flatcar,
        controller::{live_read, writes},
        model::{maintenance, node_marks, objects::Node},
        schedule::fleet::Fleet,
        turn::{
            NodeObjects, Step,
            teardown::{self, Leftovers, Undo},
            traces,
        },
    },
};

/// Each write can lose a race with a running operator that does the same work.
const ATTEMPTS: usize = 100;

fn is_guarded(request: &NodeReboot) -> bool {
    marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER)
}

fn is_open(request: &NodeReboot) -> bool {
    !request.phase().is_finished() || request.turn().is_some()
}

pub fn nodes_to_clean(fleet: &Fleet) -> BTreeSet<&str> {
    let requests = fleet.requests.iter().filter(|request| is_open(request) || is_guarded(request));
    let tainted = fleet
        .nodes
        .values()
        .filter(|node| {
            node_marks::has_soft_taint(node)
                || out_of_service::is_ours(&node.metadata)
                || maintenance::has_conditions(node)
                || node.failed_check().is_some()
                || flatcar::removal(node).is_some()
        })
        .map(|node| node.name());
    fleet
        .busy_nodes()
        .into_keys()
        .chain(tainted)
        .chain(fleet.nodes_with_surges())
        .chain(requests.map(|request| request.spec.node_name.as_str()))
        .collect()
}

pub struct Traces {
    /// What there is to undo, as the objects of "remove".
    pub items: Vec<String>,
    /// A claimed order keeps its marks: the node may go down at any moment. So does an upgrade that is at work.
    pub in_flight: bool,
}

fn findings(objects: &NodeObjects) -> Traces {
    let node = objects
        .node
        .as_ref()
        .filter(|node| node.marked_by().is_some() || node.failed_check().is_some() || node.has_our_cordon());
    let mut items: Vec<String> = [
        (objects.agent.as_ref().is_some_and(|agent| agent.spec.turn.is_some()), "the turn on its NodeAgent"),
        (node.is_some_and(|node| node.has_our_cordon()), "Keelson's cordon"),
        (node.is_some(), "Keelson's labels and annotations"),
        (objects.node.as_deref().is_some_and(node_marks::has_soft_taint), "Keelson's taint"),
        (objects.node.as_ref().is_some_and(|node| out_of_service::is_ours(&node.metadata)), "the out-of-service taint"),
        (objects.node.as_deref().and_then(flatcar::removal).is_some(), "the update operator's labels and annotations"),
        (objects.node.as_deref().is_some_and(maintenance::has_conditions), "Keelson's conditions"),
        (objects.surged.iter().any(|pod| surged_by(pod).is_some()), "its surges"),
        (objects.ledger.slots().any(|(_, slot)| slot.node_name == objects.name), "its slot in the RebootLedger"),
    ]
    .into_iter()
    .filter(|(present, _)| *present)
    .map(|(_, item)| item.into())
    .collect();
    let requests = objects.requests.iter().filter(|request| is_open(request) || is_guarded(request));
    items.extend(requests.map(|request| format!("NodeReboot {}", request.name())));
    Traces { items, in_flight: traces::traces(objects).iter().any(|turn| traces::is_in_flight(objects, turn)) }
}

pub async fn inspect(cluster: &Cluster, node: &str) -> Result<Traces, ApiError> {
    Ok(findings(&live_read::read(cluster, node).await?))
}

/// Returns whether the node is now free of every trace.
pub async fn undo(cluster: &Cluster, node: &str) -> Result<bool, ApiError> {
    let mut cancelled = false;
    for _ in 0..ATTEMPTS {
        let objects = live_read::read(cluster, node).await?;
        if findings(&objects).in_flight {
            return Ok(false);
        }
        if !std::mem::replace(&mut cancelled, true) {
            for request in objects.requests.iter().filter(|request| is_open(request)) {
                cluster
                    .delete(&ResourceRef::of(&**request), json!({"uid": request.uid()}))
                    .await
                    .or_else(unless_conflict)?;
            }
            continue;
        }
        let written = match (next(&objects), objects.node.as_deref().filter(|node| maintenance::has_conditions(node))) {
            (Some(step), _) => writes::step(cluster, &step).await.map(drop),
            (None, Some(node)) => writes::send(cluster, maintenance::removal(node)).await.map(drop),
            (None, None) => return Ok(true),
        };
        written.or_else(unless_conflict)?;
    }
    Ok(false)
}

fn next(objects: &NodeObjects) -> Option<Step> {
    let undo = |turn: &str| Undo::step(teardown::undo(objects, turn, &Leftovers::default()));
    let release = |request: &Arc<NodeReboot>| Step::Finalizer { request: request.clone(), present: false };
    let untaint =
        |node: Arc<Node>| Some(Step::Mark { patch: out_of_service::removal(&node.metadata, &node.spec.taints)?, node });
    (traces::traces(objects).into_iter().find_map(undo))
        .or_else(|| objects.node.clone().and_then(|node| Some(Step::Mark { patch: node_marks::release(&node)?, node })))
        .or_else(|| objects.node.clone().and_then(|node| Some(Step::Mark { patch: flatcar::removal(&node)?, node })))
        .or_else(|| objects.node.clone().and_then(untaint))
        .or_else(|| objects.requests.iter().find(|request| is_guarded(request)).map(release))
}

fn unless_conflict(error: ApiError) -> Result<(), ApiError> {
    if error.is_conflict() { Ok(()) } else { Err(error) }
}
