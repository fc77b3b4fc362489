//! The Node conditions that tell other controllers of a turn.
//!
//! Anybody may write these types. Keelson knows its own by their reason, and leaves the others alone.

use jiff::Timestamp;
use keelson_api::{
    NodeReboot,
    node_reboot::{Phase, Stage},
    values::stored_time,
};
use serde_json::{Value, json};

use super::objects::{MAINTENANCE_CONDITIONS, MAINTENANCE_REASON, MaintenanceCondition, Node};
use crate::cluster::{
    ResourceRef,
    meta::Meta,
    write::{Verb, Write},
};

/// In the order of [`MAINTENANCE_CONDITIONS`]. `None` once the turn has let go of the node.
fn wanted(request: &NodeReboot, node: &Node) -> Option<[bool; 4]> {
    let turn = request.turn().filter(|turn| turn.ending.is_none() || node.marked_by() == Some(&turn.id))?;
    let is_evicting = request.phase() == Phase::Draining && !turn.has_started_upgrade() && !turn.is_undrained;
    let is_drained = !is_evicting && !turn.is_undrained && node.spec.unschedulable && turn.stage != Stage::Starting;
    Some([true, turn.stage != Stage::Starting, is_evicting, is_drained])
}

/// `None` if the Node already says so. With no request, it takes Keelson's conditions off.
pub fn write(node: &Node, request: Option<&NodeReboot>, now: Timestamp) -> Option<Write> {
    let wanted = request.filter(|it| it.is_for_node(node.uid())).and_then(|it| Some((it, wanted(it, node)?)));
    let change = |(index, kind): (usize, &&str)| match (node.status.maintenance[index], wanted) {
        (MaintenanceCondition::Foreign, _) | (MaintenanceCondition::Absent, None) => None,
        (MaintenanceCondition::Ours(_), None) => Some(deletion(kind)),
        (present, Some((request, holds))) => (present != MaintenanceCondition::Ours(holds[index])).then(|| {
            json!({
                "type": kind,
                "status": if holds[index] { "True" } else { "False" },
                "reason": MAINTENANCE_REASON,
                "message": format!("see NodeReboot {}", request.name()),
                "lastTransitionTime": stored_time(now),
            })
        }),
    };
    let changes = Vec::from_iter(MAINTENANCE_CONDITIONS.iter().enumerate().filter_map(change));
    (!changes.is_empty()).then(|| patch(node, changes))
}

pub fn removal(node: &Node) -> Write {
    let own = MAINTENANCE_CONDITIONS
        .iter()
        .zip(node.status.maintenance)
        .filter(|(_, it)| matches!(it, MaintenanceCondition::Ours(_)));
    patch(node, own.map(|(kind, _)| deletion(kind)).collect())
}

fn deletion(kind: &str) -> Value {
    json!({"type": kind, "$patch": "delete"})
}

fn patch(node: &Node, changes: Vec<Value>) -> Write {
    Write {
        verb: Verb::StrategicMerge,
        target: ResourceRef::of(node).subresource("status"),
        body: json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "status": {"conditions": changes}}),
    }
}

pub fn has_conditions(node: &Node) -> bool {
    node.status.maintenance.iter().any(|it| matches!(it, MaintenanceCondition::Ours(_)))
}
