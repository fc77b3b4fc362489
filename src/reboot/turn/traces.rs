//! What turns have left on a node, its NodeAgent, its pods and the ledger.

use std::collections::BTreeSet;

use keelson_api::marks;

use super::{executor::OrderState, view::NodeObjects};
use crate::{cluster::meta::Meta, disruption::surge::surged_by, reboot::model::objects::Node};

pub fn is_abandoned(objects: &NodeObjects, turn: &str) -> bool {
    objects.agent.as_ref().is_some_and(|agent| marks::annotation(&agent.metadata, marks::ABANDONED) == Some(turn))
}

/// The node may go down at any moment, or an upgrade or a power cycle is at work on it.
pub fn is_in_flight(objects: &NodeObjects, turn: &str) -> bool {
    let is_on_this_node = |node: &Node| {
        objects
            .requests
            .iter()
            .all(|request| request.turn().is_none_or(|it| it.id != turn) || request.is_for_node(node.uid()))
    };
    let is_upgrading = objects.jobs.is_upgrading(turn) && objects.node.as_deref().is_some_and(is_on_this_node);
    let is_cycling = objects.cycle_of(turn).zip(objects.node.as_deref());
    let is_cycling = is_cycling.is_some_and(|(cycle, node)| cycle.stage.is_in_flight() && cycle.node_uid == node.uid());
    ((is_upgrading || is_cycling) && !is_abandoned(objects, turn)) || is_reboot_claimed(objects, turn)
}

fn is_reboot_claimed(objects: &NodeObjects, turn: &str) -> bool {
    let (Some(agent), Some(node)) = (&objects.agent, &objects.node) else { return false };
    let Some(order) = agent.spec.order.as_ref().filter(|order| order.turn == turn) else { return false };
    let same_boot = order.node_uid == node.uid() && (node.boot_id().is_empty() || order.boot_id == node.boot_id());
    same_boot && OrderState::of(agent) == OrderState::Claimed && !is_abandoned(objects, turn)
}

/// Every turn that has left a trace on this node.
pub fn traces(objects: &NodeObjects) -> BTreeSet<&str> {
    let slots =
        objects.ledger.slots().filter(|(_, slot)| slot.node_name == objects.name).map(|(_, slot)| slot.turn.as_str());
    let fence = objects.agent.as_ref().and_then(|agent| agent.spec.turn.as_deref());
    let surges = objects.surged.iter().filter_map(|pod| surged_by(pod));
    slots.chain(fence).chain(surges).chain(objects.node.as_ref().and_then(|node| node.marked_by())).collect()
}

/// The traces that no request owns.
pub fn strays(objects: &NodeObjects) -> BTreeSet<&str> {
    let mut traces = traces(objects);
    for request in &objects.requests {
        if let Some(turn) = request.turn().map(|turn| turn.id.as_str()).or_else(|| objects.grant_for(request)) {
            traces.remove(turn);
        }
    }
    traces
}

/// Whether a turn ends before its node was empty, and so may have surged pods to restore.
pub fn undoes_a_drain(objects: &NodeObjects) -> bool {
    let mut turns = objects.requests.iter().filter_map(|request| request.turn());
    turns.any(|turn| turn.ending.is_some() && (turn.boot_id.is_none() || turn.is_draining()))
}
