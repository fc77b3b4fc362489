//! Undoes every turn without the operator, by the operator's own teardown.

use std::{collections::BTreeSet, sync::Arc};

use serde_json::json;

use super::{
    fleet::Fleet,
    marking, mirror, records,
    surge::surged_by,
    turn::{
        Records, Step,
        teardown::{self, Parting, Undo},
    },
    writes,
};
use crate::{
    api::{NodeReboot, marks},
    cluster::{ApiError, Cluster, Target, stored::Stored},
};

/// Each write can lose a race with a running operator that does the same work.
const ATTEMPTS: usize = 100;

fn is_guarded(request: &NodeReboot) -> bool {
    marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER)
}

fn is_open(request: &NodeReboot) -> bool {
    !request.phase().is_finished() || request.turn().is_some()
}

pub fn untidy_nodes(fleet: &Fleet) -> BTreeSet<&str> {
    let requests = fleet.requests.iter().filter(|request| is_open(request) || is_guarded(request));
    let tainted = fleet
        .nodes
        .values()
        .filter(|node| {
            marking::is_steered_from(node) || node.failed_check().is_some() || mirror::removal(node).is_some()
        })
        .map(|node| node.title());
    fleet
        .busy_nodes()
        .into_keys()
        .chain(tainted)
        .chain(fleet.nodes_with_surges())
        .chain(requests.map(|request| request.spec.node_name.as_str()))
        .collect()
}

pub struct Findings {
    /// What there is to undo, as the objects of "remove".
    pub items: Vec<String>,
    /// A claimed order keeps its marks: the node may go down at any moment.
    pub in_flight: bool,
}

fn findings(records: &Records) -> Findings {
    let node = records
        .node
        .as_ref()
        .filter(|node| node.marked_by().is_some() || node.failed_check().is_some() || node.has_our_cordon());
    let mut items: Vec<String> = [
        (records.agent.as_ref().is_some_and(|agent| agent.spec.turn.is_some()), "the turn on its NodeAgent"),
        (node.is_some_and(|node| node.has_our_cordon()), "Keelson's cordon"),
        (node.is_some(), "Keelson's labels and annotations"),
        (records.node.as_deref().is_some_and(marking::is_steered_from), "Keelson's taint"),
        (records.node.as_deref().and_then(mirror::removal).is_some(), "the update operator's keys"),
        (records.surged.iter().any(|pod| surged_by(pod).is_some()), "its surges"),
        (records.ledger.slots().any(|(_, slot)| slot.node_name == records.name), "its slot"),
    ]
    .into_iter()
    .filter(|(present, _)| *present)
    .map(|(_, item)| item.into())
    .collect();
    let requests = records.requests.iter().filter(|request| is_open(request) || is_guarded(request));
    items.extend(requests.map(|request| format!("NodeReboot {}", request.title())));
    Findings { items, in_flight: teardown::traces(records).iter().any(|turn| teardown::is_in_flight(records, turn)) }
}

pub async fn inspect(cluster: &Cluster, node: &str) -> Result<Findings, ApiError> {
    Ok(findings(&records::read(cluster, node).await?))
}

/// Returns whether the node is now free of every trace.
pub async fn undo(cluster: &Cluster, node: &str) -> Result<bool, ApiError> {
    let mut cancelled = false;
    for _ in 0..ATTEMPTS {
        let records = records::read(cluster, node).await?;
        if findings(&records).in_flight {
            return Ok(false);
        }
        if !std::mem::replace(&mut cancelled, true) {
            for request in records.requests.iter().filter(|request| is_open(request)) {
                cluster.delete(&Target::of(&**request), json!({"uid": request.id()})).await.or_else(unless_race)?;
            }
            continue;
        }
        let Some(step) = next(&records) else { return Ok(true) };
        writes::step(cluster, &step).await.map(drop).or_else(unless_race)?;
    }
    Ok(false)
}

fn next(records: &Records) -> Option<Step> {
    let undo = |turn: &str| Undo::step(teardown::undo(records, turn, &Parting::default()));
    let release = |request: &Arc<NodeReboot>| Step::Finalizer { request: request.clone(), present: false };
    (teardown::traces(records).into_iter().find_map(undo))
        .or_else(|| records.node.clone().and_then(|node| Some(Step::Mark { patch: marking::release(&node)?, node })))
        .or_else(|| records.node.clone().and_then(|node| Some(Step::Mark { patch: mirror::removal(&node)?, node })))
        .or_else(|| records.requests.iter().find(|request| is_guarded(request)).map(release))
}

fn unless_race(error: ApiError) -> Result<(), ApiError> {
    if error.is_race() { Ok(()) } else { Err(error) }
}
