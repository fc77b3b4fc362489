//! Undoes a turn, always in this order: delete unfinished Jobs, clear the fence, restore surged pods, unmark the node, free the slot.
//!
//! Jobs and the fence go first, so that by the time the node takes pods again no stalled operator can start a Job on it,
//! or order it to reboot.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    node_power::PowerStage, node_upgrade::CompletedUpgrade, reboot_ledger::Failure, repair::RepairRecord,
};

use super::{
    step::Step,
    traces::{is_abandoned, is_in_flight},
    view::{NodeObjects, NodeView},
};
use crate::{
    cluster::meta::Meta,
    disruption::surge::surged_by,
    reboot::model::{
        job::{RUN, job_name},
        objects::Node,
    },
};

/// What the teardown leaves behind on purpose.
#[derive(Default)]
pub struct Leftovers {
    pub failure: Option<Failure>,
    pub quarantine: Option<String>,
    pub snooze: Option<Time>,
    pub upgrades: Option<Vec<CompletedUpgrade>>,
    pub repair: Option<RepairRecord>,
    pub failed_check: Option<String>,
    /// It is written once, in case another writer keeps stripping it.
    pub has_marked_failure: bool,
    /// The UIDs of detached pods that cannot be given back just now. They are swept later, and hold up nothing.
    pub postponed: BTreeSet<String>,
}

pub fn postponed(view: &NodeView) -> BTreeSet<String> {
    let has_failed = |pod: &&_| view.attempts.write_error(Arc::as_ref(pod), view.clock.served.millis).is_some();
    view.objects.surged.iter().filter(has_failed).map(|pod| pod.uid().into()).collect()
}

pub enum Undo {
    Next(Step),
    /// The agent has claimed the order, and the node may go down at any moment. Or an upgrade or a power cycle is at work on it.
    InFlight,
    Done,
}

impl Undo {
    pub fn step(self) -> Option<Step> {
        if let Self::Next(step) = self { Some(step) } else { None }
    }
}

/// The next step against a turn that no request owns.
pub fn sweep(objects: &NodeObjects, turn: &str, postponed: &BTreeSet<String>) -> Option<Step> {
    let may_start = |uid: &str| {
        objects.requests.iter().any(|it| it.uid() == uid && !it.phase().is_finished() && !it.is_cancelled())
    };
    match objects.ledger.slot_of(turn).filter(|(_, slot)| may_start(&slot.request_uid)) {
        Some((node_uid, _)) => Some(Step::RevokeSlot { node_uid: node_uid.clone(), turn: turn.into() }),
        None if has_booted_unready(objects, turn) => None,
        None => {
            // With its request gone, nothing can prove what its upgrade has done.
            let is_unproved = objects.jobs.named(&job_name(turn, RUN)).is_some_and(|job| job.has_started());
            let failed_check = (is_unproved && !is_abandoned(objects, turn))
                .then(|| "its NodeReboot was removed during an upgrade".into());
            undo(objects, turn, &Leftovers { postponed: postponed.clone(), failed_check, ..Leftovers::default() })
                .step()
        }
    }
}

/// With its request gone, Ready is the one check of a rebooted node that can still be made.
fn has_booted_unready(objects: &NodeObjects, turn: &str) -> bool {
    let (Some(agent), Some(node)) = (&objects.agent, &objects.node) else { return false };
    let is_claimed = agent.claim().is_some_and(|claim| claim.turn == turn && claim.refusal.is_none());
    let is_claimed = is_claimed || objects.cycle_of(turn).is_some_and(|cycle| cycle.stage != PowerStage::Refused);
    is_claimed && agent.spec.node_uid == node.uid() && !node.status.ready && !is_abandoned(objects, turn)
}

pub fn undo(objects: &NodeObjects, turn: &str, leftovers: &Leftovers) -> Undo {
    if is_in_flight(objects, turn) {
        return Undo::InFlight;
    }
    if let Some(job) = objects.jobs.unfinished(turn) {
        return Undo::Next(Step::DeleteJob(job.clone()));
    }
    // The write that clears the fence also records a repair, so a recreated NodeAgent gets it without a fence.
    let needs_unfence = |fence: Option<&str>| fence.map_or(leftovers.repair.is_some(), |fence| fence == turn);
    if let Some(agent) = objects.agent.as_ref().filter(|agent| needs_unfence(agent.spec.turn.as_deref())) {
        if agent.spec.power_order.as_ref().is_some_and(|it| !it.is_withdrawn) && objects.cycle_of(turn).is_none() {
            return Undo::Next(Step::WithdrawPowerOrder(agent.clone()));
        }
        let Leftovers { quarantine, snooze, upgrades, repair, .. } = leftovers;
        return Undo::Next(Step::Unfence {
            agent: agent.clone(),
            quarantine: quarantine.clone(),
            snooze: snooze.clone(),
            upgrades: upgrades.clone(),
            repair: repair.clone(),
        });
    }
    if let Some(pod) =
        objects.surged.iter().find(|pod| surged_by(pod) == Some(turn) && !leftovers.postponed.contains(pod.uid()))
    {
        return Undo::Next(Step::EndSurge(pod.clone()));
    }
    let has_marks = |node: &Node| match node.marked_by() {
        Some(marker) => marker == turn,
        // Another writer has stripped the annotations. What is left is this turn's if the slot is.
        None => {
            let has_leftovers = node.has_our_cordon() || node.unrecorded.labels.contains(&true);
            let has_slot = objects.ledger.slot_of(turn).is_some_and(|(uid, _)| uid == node.uid());
            let is_due = if leftovers.failed_check.is_some() { !leftovers.has_marked_failure } else { has_leftovers };
            is_due && has_slot && node.failed_check().is_none()
        }
    };
    if let Some(node) = objects.node.as_ref().filter(|node| has_marks(node)) {
        return Undo::Next(Step::Unmark { node: node.clone(), failed_check: leftovers.failed_check.clone() });
    }
    objects.ledger.slot_of(turn).map_or(Undo::Done, |(node_uid, slot)| {
        let failure = leftovers.failure.clone().filter(|_| !slot.failed);
        Undo::Next(Step::FreeSlot { node_uid: node_uid.clone(), turn: turn.into(), failure, keep_slot: false })
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reboot::fixtures::{fleet, give_slots, node};

    /// Another leader may be starting that request at this moment, and would go on with no slot.
    #[test]
    fn a_slot_is_revoked_before_it_is_freed_while_its_request_may_still_start() {
        let mut fleet = fleet(vec![node("a")], Vec::new());
        give_slots(&mut fleet, &["a".into()]);
        let swept = |requests| {
            sweep(
                &NodeObjects { name: "a".into(), ledger: fleet.ledger.clone(), requests, ..NodeObjects::default() },
                "a",
                &BTreeSet::new(),
            )
        };
        assert!(matches!(swept(fleet.requests.clone()), Some(Step::RevokeSlot { .. })));
        assert!(matches!(swept(Vec::new()), Some(Step::FreeSlot { .. })));
    }
}
