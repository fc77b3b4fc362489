//! The upgrade within a turn: its Jobs, whether a reboot follows, and the proof on the Node.
//!
//! Starting the run Job is an order. From then on the turn does not step back, and its node is uncordoned only once
//! it has passed its checks.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    node_agent::{Need, RECHECK_SUFFIX},
    node_reboot::{Outcome, Phase, Stage, TurnUpgrade},
    node_upgrade::{CompletedUpgrade, RebootAfterUpgrade},
    values::show_duration,
};

use super::{active::ActiveTurn, jobs::JobProgress, step::Step};
use crate::reboot::model::{
    job::{PREPARE, RUN},
    objects::Node,
    reasons::Reason,
    upgrade::{Upgrade, UpgradeNeed},
    verify::VerifyResult,
};

/// A node that is shutting down has booted again or is not Ready by then.
const SHUTDOWN_SHOWS_WITHIN: Duration = Duration::from_secs(90);

impl<'a> ActiveTurn<'a> {
    /// The turn's NodeUpgrade, unless it has been deleted or given another revision or `verify`.
    fn declared_upgrade(&self) -> Option<&'a Upgrade> {
        let reference = self.status.upgrade.as_ref().filter(|_| self.turn.upgrade.is_some())?;
        self.view.upgrades.declared.iter().find(|upgrade| upgrade.reference == **reference)
    }

    /// Why the turn's upgrade must not be started after all.
    pub fn upgrade_withdrawal(&self, node: &Node) -> Option<String> {
        let name = &self.turn.upgrade.as_ref().and(self.status.upgrade.as_ref())?.name;
        let why = match self.declared_upgrade() {
            None => "was changed or deleted",
            Some(upgrade) if !upgrade.is_active() => "is suspended or stalled",
            Some(upgrade) => match self.view.node_state(node).upgrade_need(upgrade) {
                Some(UpgradeNeed::Due | UpgradeNeed::Unknown) => return None,
                _ => "is no longer due on this node",
            },
        };
        Some(format!("NodeUpgrade {name} {why}"))
    }

    pub fn await_prepare(&self) -> Option<Step> {
        let (template, timeout) = self.declared_upgrade()?.prepare.as_ref()?;
        self.await_job(PREPARE, (template, *timeout))
    }

    /// On an empty node. `None` if there is no upgrade, or it has run.
    pub fn start_upgrade(&self, node: &Node) -> Option<Step> {
        self.turn.upgrade.as_ref().filter(|upgrade| !upgrade.has_run)?;
        let Some((template, timeout)) = self.declared_upgrade().map(|upgrade| &upgrade.run) else {
            return Some(Step::Wait(None));
        };
        if let Some(step) = self.needs_agent().then(|| self.await_executor(node)).flatten() {
            return Some(step);
        }
        Some(match self.advance_job(RUN, (template, *timeout)) {
            // The boot is noted first, so that one which the Job itself ends is not taken for the one that it ran in.
            JobProgress::Next(Step::StartJob(_)) if self.turn.boot_id.as_deref() != Some(node.boot_id()) => {
                self.report(self.amended(|_, turn| turn.boot_id = Some(node.boot_id().into())))
            }
            JobProgress::Next(step) => step,
            JobProgress::Failed(job, failure) => self.end_for_job(job, &failure),
            JobProgress::Succeeded => Step::Wait(None),
        })
    }

    /// The Job is the truth about its start. The status follows it, even out of a step back that came too late.
    pub fn catch_up_with_upgrade(&self) -> Option<Step> {
        let job = self.job(RUN).filter(|job| job.uid.is_some() && !self.turn.has_started_upgrade())?;
        let outcome = self.turn.ending.as_ref().map(|ending| ending.outcome);
        let has_started = match self.view.objects.jobs.named(&job.name) {
            Some(made) => made.has_started(),
            // A teardown deletes one that has not started. Whoever else does may have hidden that it had.
            None => outcome.is_none() && self.turn.boot_id.is_some(),
        };
        if !has_started || matches!(outcome, Some(Outcome::Lost | Outcome::Failed)) {
            return None;
        }
        let message = self.waiting_message(job, None);
        let mut status = self.entering(Phase::Upgrading, Stage::Evicting, Reason::WaitingForJob, message);
        for turn in status.turn.iter_mut() {
            let boot = turn.boot_id.take().unwrap_or_default();
            turn.upgrade.get_or_insert_default().started_in_boot = Some(boot);
            turn.jobs
                .iter_mut()
                .filter(|it| it.name == job.name)
                .for_each(|it| it.since = self.view.clock.served.clone());
            turn.ending = None;
        }
        Some(self.report(status))
    }

    fn has_rebooted_itself(&self, upgrade: &TurnUpgrade, node: &Node) -> bool {
        !node.boot_id().is_empty() && upgrade.started_in_boot.as_deref() != Some(node.boot_id())
    }

    /// `None` once the Job is over, and the turn goes on.
    pub fn await_upgrade(&self, node: &Arc<Node>) -> Option<Step> {
        let (upgrade, job) = (self.turn.upgrade.as_ref().filter(|upgrade| !upgrade.has_run)?, self.job(RUN)?);
        if let Some(step) = self.mark(node) {
            return Some(step);
        }
        let has_run = || {
            self.report(self.amended(|status, turn| {
                turn.upgrade.get_or_insert_default().has_run = true;
                turn.since = self.view.clock.served.clone();
                status.message = format!("Job {} has ended", job.name);
            }))
        };
        let failure = match self.follow_job(job) {
            JobProgress::Next(Step::StartJob(_) | Step::CreateJob(_)) => return Some(Step::Wait(None)),
            JobProgress::Next(step) => return Some(step),
            JobProgress::Succeeded => return Some(has_run()),
            JobProgress::Failed(_, failure) => failure,
        };
        let is_over = !self.view.objects.jobs.is_upgrading(&self.turn.id);
        if upgrade.verify.is_none() || !is_over {
            return Some(self.end_for_job(job, &failure));
        }
        if self.has_rebooted_itself(upgrade, node) {
            return Some(has_run());
        }
        // A Job that reboots its own node is seen to fail before the node is seen to boot.
        let limit = match (node.status.ready, failure.may_be_shutdown) {
            (false, _) => self.policy.reboot_timeout,
            (true, true) if failure.exit_code.is_some() && failure.reason == "Error" => {
                SHUTDOWN_SHOWS_WITHIN.min(self.policy.reboot_timeout)
            }
            (true, true) => self.policy.reboot_timeout,
            (true, false) => return Some(self.end_for_job(job, &failure)),
        };
        let message =
            format!("the pod of Job {} was stopped, as by a reboot; waiting for {} to boot", job.name, self.name());
        Some(match (Reason::of(&self.status.reason), self.time_left(limit)) {
            (Some(Reason::WaitingForBoot), Some(left)) => Step::Wait(Some(left)),
            (Some(Reason::WaitingForBoot), None) => self.end_for_job(job, &failure),
            _ => self.report(self.entering(Phase::Upgrading, Stage::Evicting, Reason::WaitingForBoot, message)),
        })
    }

    /// `None` if a reboot must follow the Job.
    pub fn skip_reboot(&self, node: &Node) -> Option<Step> {
        let (upgrade, name) = (self.turn.upgrade.as_ref()?, self.name());
        if self.has_rebooted_itself(upgrade, node) {
            let mut status = self.entering_checks(format!("{name} has booted"));
            status.turn.iter_mut().for_each(|turn| turn.boot_id = upgrade.started_in_boot.clone());
            return Some(self.report(status));
        }
        let without_reboot =
            || Some(self.report(self.entering_checks(format!("{name} is upgraded, and needs no reboot"))));
        let agent = match upgrade.reboot {
            RebootAfterUpgrade::Never => return without_reboot(),
            RebootAfterUpgrade::Always => return None,
            RebootAfterUpgrade::IfRequired => self.fenced_agent()?,
        };
        let ping = format!("{}{RECHECK_SUFFIX}", self.turn.id);
        if agent.spec.ping.as_ref() != Some(&ping) {
            return Some(Step::Ping { agent: agent.clone(), ping });
        }
        let node_state = self.view.node_state(node);
        let needs = node_state.needs().filter(|_| node_state.agent_absence().is_none())?;
        match needs.overall() {
            Need::Required => None,
            Need::NotRequired => without_reboot(),
            Need::Unknown => {
                let message = format!("the agent cannot tell whether {name} needs a reboot: {}", needs.agent_message());
                Some(self.await_executor_after_upgrade(Reason::NeedUnknown, message))
            }
        }
    }

    /// An inhibitor is waited out. An agent that has not come back in `rebootTimeout` fails the turn.
    pub fn await_executor_after_upgrade(&self, reason: Reason, message: String) -> Step {
        if reason == Reason::ShutdownInhibited {
            return self.wait(reason, message, None);
        }
        if Reason::of(&self.status.reason).is_some_and(is_unbounded) {
            return self.report(self.entering(Phase::Upgrading, Stage::Evicting, reason, message));
        }
        match self.time_left(self.policy.reboot_timeout) {
            Some(left) => self.wait(reason, message, Some(left)),
            None => self.fail_node(reason, format!("it was upgraded, but not rebooted: {message}")),
        }
    }

    /// Another member may have gone down while the Job ran.
    pub fn await_quorum(&self, node: &Node) -> Option<Step> {
        self.view.node_state(node).quorum().map(|blocker| self.wait(blocker.reason, blocker.message, None))
    }

    /// After a wait that counts against no timeout.
    pub fn restart_drain_timeout(&self) -> Option<Step> {
        let has_waited = |reason| {
            is_unbounded(reason)
                || [Reason::WaitingForAgent, Reason::NeedUnknown, Reason::CannotReboot].contains(&reason)
        };
        Reason::of(&self.status.reason).is_some_and(has_waited).then(|| {
            let message = format!("{} is upgraded, and about to reboot", self.name());
            self.report(self.entering(Phase::Upgrading, Stage::Evicting, Reason::Evicting, message))
        })
    }

    pub fn await_verify(&self) -> Option<Step> {
        let verify = self.turn.upgrade.as_ref()?.verify.as_deref()?;
        let why = match self.view.objects.verify_results.as_ref().and_then(|results| results.get(verify)) {
            Some(VerifyResult::True) => return None,
            Some(VerifyResult::False) => "is false",
            Some(VerifyResult::MissingField) => "reads a field that the Node does not have",
            Some(VerifyResult::Error(error)) => &format!("cannot be evaluated ({error})"),
            None => "has not been evaluated",
        };
        let (name, limit) = (self.name(), self.policy.recovery_timeout);
        Some(match self.time_left(limit) {
            Some(left) => {
                self.wait(Reason::Verifying, format!("waiting for verify to be true of {name}: {verify}"), Some(left))
            }
            None => {
                let runs = self
                    .versions()
                    .map(|it| format!(". It has kernel {:?} and kubelet {:?}", it.kernel_version, it.kubelet_version));
                let message = format!(
                    "after {}, verify {why} on {name}: {verify}{}",
                    show_duration(limit),
                    runs.unwrap_or_default()
                );
                self.fail_node(Reason::VerifyFailed, message)
            }
        })
    }

    /// What the NodeAgent should hold once the node has passed its own checks, if `verify` cannot tell that it has run.
    pub fn completed_upgrades(&self) -> Option<Vec<CompletedUpgrade>> {
        let is_proved = matches!(self.turn.stage, Stage::Returning | Stage::Soaking);
        self.turn.upgrade.as_ref().filter(|upgrade| upgrade.verify.is_none() && is_proved)?;
        let (reference, started_at) = (self.status.upgrade.as_ref()?, self.status.started_at.clone()?);
        let is_of_another =
            |it: &&CompletedUpgrade| it.uid != reference.uid && self.view.upgrades.with_uid(&it.uid).is_some();
        let others = self.fenced_agent()?.spec.upgrades.iter().filter(is_of_another).cloned();
        Some(
            others
                .chain([CompletedUpgrade {
                    uid: reference.uid.clone(),
                    revision: reference.revision.clone(),
                    started_at,
                }])
                .collect(),
        )
    }
}

fn is_unbounded(reason: Reason) -> bool {
    matches!(reason, Reason::ShutdownInhibited | Reason::ControlPlaneQuorum)
}
