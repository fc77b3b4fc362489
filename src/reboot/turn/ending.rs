//! From a turn's stored ending, through its teardown, to its last status.

use std::time::Duration;

use keelson_api::{
    node_reboot::{Ending, NodeRebootStatus, Outcome, Phase, Stage},
    reboot_ledger::Failure,
    repair::RepairRecord,
    values::{stored_deadline, stored_time},
};

use super::{active::ActiveTurn, step::Step, teardown::undo, traces::is_abandoned};
use crate::{
    reboot::{
        model::reasons::Reason,
        schedule::repair::{REPAIR_FAILED, recent_attempts},
        turn::teardown::{Leftovers, postponed},
    },
    text::clip,
};

impl ActiveTurn<'_> {
    pub fn finish(self, ending: &Ending) -> Step {
        let leftovers = self.leftovers(ending);
        if self.may_still_reboot() {
            return self.fail_with_order_claimed(ending, leftovers.failure);
        }
        match undo(&self.view.objects, &self.turn.id, &leftovers).step() {
            Some(free_slot @ Step::FreeSlot { .. }) if ending.outcome != Outcome::Succeeded => {
                self.await_rejoining().unwrap_or(free_slot)
            }
            Some(step) => step,
            None => self.report(self.last_status(ending)),
        }
    }

    fn leftovers(&self, ending: &Ending) -> Leftovers {
        let (objects, now) = (&self.view.objects, self.view.clock.now);
        // A cloud replaces a machine that does not boot, and the next canary would then meet the same end.
        let is_lost_canary = self.policy.canary.is_some()
            && Reason::of(&ending.reason) == Some(Reason::NodeDeleted)
            && (self.turn.boot_id.is_some() || self.turn.has_started_upgrade());
        let failure = (ending.outcome == Outcome::Failed || is_lost_canary).then(|| Failure {
            node_name: objects.name.clone(),
            node_uid: self.status.node_uid.clone().unwrap_or_default(),
            policy_uid: self.policy.uid().into(),
            reason: ending.reason.clone(),
            at: stored_time(now),
        });
        // Without this the need would bring the node straight back, and cancelling would mean nothing.
        let called_off = ending.outcome == Outcome::Cancelled || is_abandoned(objects, &self.turn.id);
        // The node is marked after the fence is cleared, which records this attempt.
        let has_attempts_left =
            objects.node.as_ref().is_some_and(|it| !self.view.node_state(it).has_used_up_attempts());
        let prefix =
            if self.request.is_repair() && self.changes_node() && has_attempts_left { REPAIR_FAILED } else { "" };
        let check = clip(&format!("{prefix}{}", ending.message), 512);
        Leftovers {
            failure,
            quarantine: objects.node.as_ref().filter(|_| self.turn.need_survived).map(|node| node.boot_id().into()),
            snooze: called_off.then(|| stored_deadline(now, self.policy.retry_after)),
            upgrades: self.completed_upgrades(),
            repair: self.repair_record(ending, called_off),
            has_marked_failure: self.view.mark_history.failed_check.as_ref() == Some(&check),
            failed_check: ending.keeps_cordon.then_some(check),
            postponed: postponed(self.view),
        }
    }

    /// `None` unless the turn was a repair, or fell back to one, and its NodeAgent has yet to learn of that.
    fn repair_record(&self, ending: &Ending, is_called_off: bool) -> Option<RepairRecord> {
        let has_fallen_back = !self.is_power_cycle() && self.has_used_power();
        if !(self.request.is_repair() || has_fallen_back || (is_called_off && self.turn.is_undrained)) {
            return None;
        }
        let (agent, now) = (self.view.objects.agent.as_ref()?, self.view.clock.now);
        let record = agent.spec.repair.clone().unwrap_or_default();
        let may_have_acted =
            self.turn.stage != Stage::Ordered || matches!(ending.outcome, Outcome::Failed | Outcome::Lost);
        let is_attempt = (self.turn.boot_id.is_some() && may_have_acted) || self.has_used_power();
        // A NodeAgent that was recreated during the turn has no fence, and must still count this attempt.
        let is_unrecorded = is_attempt && record.attempts.is_empty() && self.request.is_for_node(&agent.spec.node_uid);
        if self.fenced_agent().is_none() && !is_unrecorded {
            return None;
        }
        let is_called_off = is_called_off || self.request.is_cancelled() || self.request.is_released();
        Some(RepairRecord {
            attempts: recent_attempts(&record, now).cloned().chain(is_attempt.then(|| stored_time(now))).collect(),
            snoozed_until: is_called_off.then(|| stored_deadline(now, self.policy.retry_after)),
            announced: None,
        })
    }

    /// The turn has failed, but its node may yet go down: record the failure, and keep cordon and slot.
    fn fail_with_order_claimed(&self, ending: &Ending, failure: Option<Failure>) -> Step {
        if ending.outcome != Outcome::Failed {
            return Step::Wait(None);
        }
        if let Some((node_uid, _)) = self.view.objects.ledger.slot_of(&self.turn.id).filter(|(_, slot)| !slot.failed) {
            return Step::FreeSlot { node_uid: node_uid.clone(), turn: self.turn.id.clone(), failure, keep_slot: true };
        }
        let (why, until) = match self.view.objects.jobs.is_upgrading(&self.turn.id) {
            true => ("Its Job's pod may still run", "that has ended"),
            false if self.claimed_cycle().is_some_and(|it| it.stage.is_in_flight()) => {
                ("Its machine may be off", "that is on")
            }
            false => ("It may still reboot", "it is back"),
        };
        let limit = if self.turn.is_undrained { "holds up other repairs" } else { "counts against maxConcurrent" };
        let kept = format!(
            "{why}, so it stays cordoned and {limit} until {until}, its Node is deleted, or you run `keelson release {} --abandon`",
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
        status
            .refusals
            .retain(|_| matches!(Reason::of(&ending.reason), Some(Reason::DrainTimedOut | Reason::SurgeFailed)));
        let undone = if self.status.phase == Phase::Pending {
            ""
        } else {
            ". Keelson removed its cordon, labels and annotations from the node"
        };
        let next_steps;
        (status.phase, status.finished_at, next_steps) = match ending.outcome {
            Outcome::Succeeded => (Phase::Succeeded, finished_at, String::new()),
            Outcome::Lost => (
                Phase::Failed,
                finished_at,
                ". Other nodes can go on, and this does not count toward maxFailures".into(),
            ),
            Outcome::Failed if ending.keeps_cordon => {
                let release = format!("`keelson release {}` uncordons it", self.name());
                let next_steps = format!(
                    ". It stays cordoned; once it is fixed, {release}. To go on with other nodes, {}",
                    self.how_to_resume(ending)
                );
                (Phase::Failed, finished_at, next_steps)
            }
            Outcome::Failed => {
                (Phase::Failed, finished_at, format!("{undone}; once it is fixed, {}", self.how_to_resume(ending)))
            }
            Outcome::Held | Outcome::Cancelled => (Phase::Pending, None, undone.into()),
            // It has no pods to spare another drain.
            Outcome::TimedOut if self.turn.is_undrained => (Phase::Pending, None, undone.into()),
            Outcome::TimedOut => {
                let retry_at = stored_deadline(now, retry_wait(self.policy.retry_after, status.setbacks));
                let next_steps = format!("{undone}. Other nodes go first, and it tries again at {}", retry_at.0);
                (status.retry_at, status.setbacks) = (Some(retry_at), status.setbacks.saturating_add(1));
                (Phase::Pending, None, next_steps)
            }
        };
        NodeRebootStatus { message: format!("{}{next_steps}", ending.message), ..status }
    }

    fn how_to_resume(&self, ending: &Ending) -> String {
        match self.policy.name() {
            Some(_) => format!("run {}", self.policy.resume_command()),
            None if Reason::of(&ending.reason) == Some(Reason::RebootRefused) => {
                format!("run `keelson reboot {}` again", self.name())
            }
            None => format!("run {}", self.policy.resume_command()),
        }
    }
}

pub const LONGEST_RETRY: Duration = Duration::from_secs(24 * 3600);

pub fn retry_wait(first: Duration, setbacks: i32) -> Duration {
    first.saturating_mul(1 << setbacks.clamp(0, 30)).min(LONGEST_RETRY.max(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_up_to_a_day() {
        let hours = |first: u64, setbacks| retry_wait(Duration::from_secs(first * 3600), setbacks).as_secs() / 3600;
        assert_eq!(
            [hours(1, 0), hours(1, 1), hours(1, 4), hours(1, 5), hours(1, i32::MAX), hours(48, 3)],
            [1, 2, 16, 24, 24, 48]
        );
    }
}
