//! The parts of a NodeReboot's status that follow from the rest: the time of each phase, and its conditions.

use jiff::Timestamp;
use keelson_api::{
    NodeReboot,
    node_reboot::{NodeRebootStatus, Phase},
    turn_record::PhaseChange,
    values::stored_time,
};

use crate::cluster::conditions::Conditions;

const PHASES_KEPT: usize = 16;

/// For every status that is about to be written, since a cache drops the texts of the conditions.
pub fn complete(request: &NodeReboot, status: &mut NodeRebootStatus, now: Timestamp) {
    let created = request.metadata.creation_timestamp.clone().filter(|_| request.phase() == Phase::Pending);
    if status.phases.is_empty() {
        status.phases.extend(created.map(|at| PhaseChange { phase: Phase::Pending, at }));
    }
    if status.phase != request.phase() {
        status.phases.push(PhaseChange { phase: status.phase, at: stored_time(now) });
        status.phases.drain(..status.phases.len().saturating_sub(PHASES_KEPT));
    }

    // With no generation, since the spec of a finished request may be edited, and nothing would answer that.
    let conditions = Conditions { before: &status.conditions, generation: None, now };
    let (is_ready, is_stalled) =
        (matches!(status.phase, Phase::Succeeded | Phase::Drained), status.phase == Phase::Failed);
    let reason = if status.reason.is_empty() { "Pending" } else { &status.reason };
    let make = |kind, holds| {
        conditions.make(
            kind,
            holds,
            reason,
            if holds || (is_stalled && kind == "Ready") { &status.message } else { "" },
        )
    };
    status.conditions =
        vec![make("Ready", is_ready), make("Reconciling", !is_ready && !is_stalled), make("Stalled", is_stalled)];
}
