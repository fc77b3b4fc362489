//! Undoes a turn, always in this order: clear the fence, restore surged pods, unmark the node, free the slot.
//!
//! The fence goes first, so that by the time the node takes pods again no stalled operator can order it to reboot.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::{Ongoing, Records, Step, View};
use crate::{
    api::{
        marks,
        node_reboot::{Ending, NodeRebootStatus, Outcome, Phase},
        reboot_ledger::Failure,
        values::{stored_deadline, stored_time},
    },
    cluster::stored::Stored,
    reboot::{objects::Node, reasons, surge::surged_by},
    text::clip,
};

const LONGEST_RETRY: Duration = Duration::from_secs(24 * 3600);

/// What the teardown leaves behind on purpose.
#[derive(Default)]
pub struct Parting {
    failure: Option<Failure>,
    quarantine: Option<String>,
    snooze: Option<Time>,
    failed_check: Option<String>,
    /// It is written once, in case another writer keeps stripping it.
    has_marked_failure: bool,
    /// The UIDs of detached pods that cannot be given back just now. They are swept later, and hold up nothing.
    postponed: BTreeSet<String>,
}

pub(super) fn postponed(view: &View) -> BTreeSet<String> {
    let has_failed = |pod: &&_| view.attempts.write_error(Arc::as_ref(pod), view.clock.served.millis).is_some();
    view.records.surged.iter().filter(has_failed).map(|pod| pod.id().into()).collect()
}

pub enum Undo {
    Next(Step),
    /// The agent has claimed the order, and the node may go down at any moment.
    InFlight,
    Done,
}

impl Undo {
    pub fn step(self) -> Option<Step> {
        if let Self::Next(step) = self { Some(step) } else { None }
    }
}

pub fn is_abandoned(records: &Records, turn: &str) -> bool {
    records.agent.as_ref().is_some_and(|agent| marks::annotation(&agent.metadata, marks::ABANDONED) == Some(turn))
}

pub fn is_in_flight(records: &Records, turn: &str) -> bool {
    let (Some(agent), Some(node)) = (&records.agent, &records.node) else { return false };
    let Some(order) = agent.spec.order.as_ref().filter(|order| order.turn == turn) else { return false };
    let same_boot = order.node_uid == node.id() && (node.boot_id().is_empty() || order.boot_id == node.boot_id());
    same_boot && agent.claim().is_some_and(|claim| claim.refusal.is_none()) && !is_abandoned(records, turn)
}

/// Every turn that has left a trace on this node.
pub fn traces(records: &Records) -> BTreeSet<&str> {
    let slots =
        records.ledger.slots().filter(|(_, slot)| slot.node_name == records.name).map(|(_, slot)| slot.turn.as_str());
    let fence = records.agent.as_ref().and_then(|agent| agent.spec.turn.as_deref());
    let surges = records.surged.iter().filter_map(|pod| surged_by(pod));
    slots.chain(fence).chain(surges).chain(records.node.as_ref().and_then(|node| node.marked_by())).collect()
}

/// The traces that no request owns.
pub fn strays(records: &Records) -> BTreeSet<&str> {
    let mut traces = traces(records);
    for request in &records.requests {
        if let Some(turn) = request.turn().map(|turn| turn.id.as_str()).or_else(|| records.grant_for(request)) {
            traces.remove(turn);
        }
    }
    traces
}

/// The next step against a turn that no request owns.
pub(super) fn sweep(records: &Records, turn: &str, postponed: &BTreeSet<String>) -> Option<Step> {
    let may_start =
        |uid: &str| records.requests.iter().any(|it| it.id() == uid && !it.phase().is_finished() && !it.is_cancelled());
    match records.ledger.slot_of(turn).filter(|(_, slot)| may_start(&slot.request_uid)) {
        Some((node_uid, _)) => Some(Step::Revoke { node_uid: node_uid.clone(), turn: turn.into() }),
        None if has_booted_unready(records, turn) => None,
        None => undo(records, turn, &Parting { postponed: postponed.clone(), ..Parting::default() }).step(),
    }
}

/// With its request gone, Ready is the one check of a rebooted node that can still be made.
fn has_booted_unready(records: &Records, turn: &str) -> bool {
    let (Some(agent), Some(node)) = (&records.agent, &records.node) else { return false };
    let is_claimed = agent.claim().is_some_and(|claim| claim.turn == turn && claim.refusal.is_none());
    is_claimed && agent.spec.node_uid == node.id() && !node.status.ready && !is_abandoned(records, turn)
}

/// Whether a turn ends before its node was empty, and so may have surged pods to restore.
pub fn undoes_a_drain(records: &Records) -> bool {
    let mut turns = records.requests.iter().filter_map(|request| request.turn());
    turns.any(|turn| turn.ending.is_some() && turn.boot_id.is_none())
}

pub fn undo(records: &Records, turn: &str, parting: &Parting) -> Undo {
    if is_in_flight(records, turn) {
        return Undo::InFlight;
    }
    if let Some(agent) = records.agent.as_ref().filter(|agent| agent.spec.turn.as_deref() == Some(turn)) {
        let Parting { quarantine, snooze, .. } = parting;
        return Undo::Next(Step::Unfence {
            agent: agent.clone(),
            quarantine: quarantine.clone(),
            snooze: snooze.clone(),
        });
    }
    if let Some(pod) =
        records.surged.iter().find(|pod| surged_by(pod) == Some(turn) && !parting.postponed.contains(pod.id()))
    {
        return Undo::Next(Step::Unsurge(pod.clone()));
    }
    let has_marks = |node: &Node| match node.marked_by() {
        Some(marker) => marker == turn,
        // Another writer has stripped the annotations. What is left is this turn's if the slot is.
        None => {
            let has_leftovers = node.has_our_cordon() || node.unrecorded.labels.contains(&true);
            let has_slot = records.ledger.slot_of(turn).is_some_and(|(uid, _)| uid == node.id());
            let is_due = if parting.failed_check.is_some() { !parting.has_marked_failure } else { has_leftovers };
            is_due && has_slot && node.failed_check().is_none()
        }
    };
    if let Some(node) = records.node.as_ref().filter(|node| has_marks(node)) {
        return Undo::Next(Step::Unmark { node: node.clone(), failed_check: parting.failed_check.clone() });
    }
    records.ledger.slot_of(turn).map_or(Undo::Done, |(node_uid, slot)| {
        let failure = parting.failure.clone().filter(|_| !slot.failed);
        Undo::Next(Step::Settle { node_uid: node_uid.clone(), turn: turn.into(), failure, keep_slot: false })
    })
}

impl Ongoing<'_> {
    pub(super) fn wind_up(self, ending: &Ending) -> Step {
        let parting = self.parting(ending);
        if self.may_still_reboot() {
            return self.hold_for_order(ending, parting.failure);
        }
        match undo(&self.view.records, &self.turn.id, &parting).step() {
            Some(settle @ Step::Settle { .. }) if ending.outcome != Outcome::Succeeded => {
                self.await_rejoining().unwrap_or(settle)
            }
            Some(step) => step,
            None => self.report(self.last_status(ending)),
        }
    }

    fn parting(&self, ending: &Ending) -> Parting {
        let (records, now) = (&self.view.records, self.view.clock.now);
        let failure = (ending.outcome == Outcome::Failed).then(|| Failure {
            node_name: records.name.clone(),
            node_uid: self.status.node_uid.clone().unwrap_or_default(),
            policy_uid: self.policy.uid().into(),
            reason: ending.reason.clone(),
            at: stored_time(now),
        });
        // Without this the need would bring the node straight back, and cancelling would mean nothing.
        let called_off = ending.outcome == Outcome::Cancelled || is_abandoned(records, &self.turn.id);
        Parting {
            failure,
            quarantine: records.node.as_ref().filter(|_| self.turn.need_survived).map(|node| node.boot_id().into()),
            snooze: called_off.then(|| stored_deadline(now, self.policy.retry_after)),
            failed_check: ending.keeps_cordon.then(|| clip(&ending.message, 512)),
            has_marked_failure: self.view.attempts.marked_failure.as_deref() == Some(&clip(&ending.message, 512)),
            postponed: postponed(self.view),
        }
    }

    /// The turn has failed, but its node may yet go down: record the failure, and keep cordon and slot.
    fn hold_for_order(&self, ending: &Ending, failure: Option<Failure>) -> Step {
        if ending.outcome != Outcome::Failed {
            return Step::Wait(None);
        }
        if let Some((node_uid, _)) = self.view.records.ledger.slot_of(&self.turn.id).filter(|(_, slot)| !slot.failed) {
            return Step::Settle { node_uid: node_uid.clone(), turn: self.turn.id.clone(), failure, keep_slot: true };
        }
        let kept = format!(
            "It keeps its cordon and its slot until it returns, its Node is deleted, or `keelson release {} --abandon`",
            self.name()
        );
        let message = format!("{}. {kept}", ending.message);
        self.report_or_wait(
            NodeRebootStatus { message, turn: Some(self.turn.clone().into()), ..self.last_status(ending) },
            None,
        )
    }

    fn last_status(&self, ending: &Ending) -> NodeRebootStatus {
        let (before, now) = (self.status.clone(), self.view.clock.now);
        let finished_at = before.finished_at.clone().or(Some(stored_time(now)));
        let mut status =
            NodeRebootStatus { reason: ending.reason.clone(), turn: None, blocked_pods: Vec::new(), ..before };
        // Only what outlasted a whole attempt counts toward drain.force in the next.
        status.refusals.retain(|_| [reasons::DRAIN_TIMED_OUT, reasons::SURGE_FAILED].contains(&ending.reason.as_str()));
        let undone = if self.status.phase == Phase::Pending { "" } else { ". Keelson took its marks off the node" };
        let sequel;
        (status.phase, status.finished_at, sequel) = match ending.outcome {
            Outcome::Succeeded => (Phase::Succeeded, finished_at, String::new()),
            Outcome::Lost => {
                (Phase::Failed, finished_at, ". Its slot is free, and this does not count toward maxFailures".into())
            }
            Outcome::Failed if ending.keeps_cordon => {
                let release = format!("`keelson release {}` uncordons it", self.name());
                let sequel = format!(
                    ". It stays cordoned; once it is fixed, {release}. To go on with other nodes, {}",
                    self.way_on(ending)
                );
                (Phase::Failed, finished_at, sequel)
            }
            Outcome::Failed => {
                (Phase::Failed, finished_at, format!("{undone}; once it is fixed, {}", self.way_on(ending)))
            }
            Outcome::Held | Outcome::Cancelled => (Phase::Pending, None, undone.into()),
            Outcome::TimedOut => {
                let retry_at = stored_deadline(now, retry_wait(self.policy.retry_after, status.setbacks));
                let sequel = format!("{undone}. Other nodes go first, and it tries again at {}", retry_at.0);
                (status.retry_at, status.setbacks) = (Some(retry_at), status.setbacks.saturating_add(1));
                (Phase::Pending, None, sequel)
            }
        };
        NodeRebootStatus { message: format!("{}{sequel}", ending.message), ..status }
    }

    fn way_on(&self, ending: &Ending) -> String {
        match self.policy.name() {
            Some(_) => format!("run {}", self.policy.resume_command()),
            None if ending.reason == reasons::REBOOT_REFUSED => format!("run `keelson reboot {}` again", self.name()),
            None => format!("{} lets queued requests go on", self.policy.resume_command()),
        }
    }
}

fn retry_wait(first: Duration, setbacks: i32) -> Duration {
    first.saturating_mul(1 << setbacks.clamp(0, 30)).min(LONGEST_RETRY.max(first))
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
                &Records { name: "a".into(), ledger: fleet.ledger.clone(), requests, ..Records::default() },
                "a",
                &BTreeSet::new(),
            )
        };
        assert!(matches!(swept(fleet.requests.clone()), Some(Step::Revoke { .. })));
        assert!(matches!(swept(Vec::new()), Some(Step::Settle { .. })));
    }

    #[test]
    fn the_wait_doubles_up_to_a_day() {
        let hours = |first: u64, setbacks| retry_wait(Duration::from_secs(first * 3600), setbacks).as_secs() / 3600;
        assert_eq!(
            [hours(1, 0), hours(1, 1), hours(1, 4), hours(1, 5), hours(1, i32::MAX), hours(48, 3)],
            [1, 2, 16, 24, 24, 48]
        );
    }
}
