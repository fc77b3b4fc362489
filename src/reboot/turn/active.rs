//! A turn that has started, and the ways in which it reports, waits and ends.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    NodeAgent, NodeReboot,
    node_reboot::{Action, Ending, NodeRebootStatus, Outcome, Phase, Refusal, Stage, Turn},
    node_upgrade::RebootAfterUpgrade,
    turn_record::NodeVersions,
    values::Stamp,
    workload::Workload,
};

use super::{
    step::Step,
    view::{NodeView, ViewError},
};
use crate::{
    cluster::meta::Meta,
    disruption::pod::Pod,
    reboot::{
        drain::workloads::NodeWorkloads,
        model::{policy::Policy, reasons::Reason},
    },
    text::some_of,
};

/// At most an hour, since any tenant can set it and none may hold a slot for days.
pub fn longest_min_ready(workloads: &[Workload]) -> Duration {
    workloads.iter().map(Workload::min_ready).max().unwrap_or_default().min(Duration::from_secs(3600))
}

/// A request with a turn under way.
#[derive(Clone, Copy)]
pub struct ActiveTurn<'a> {
    pub view: &'a NodeView<'a>,
    pub request: &'a Arc<NodeReboot>,
    pub status: &'a NodeRebootStatus,
    pub turn: &'a Turn,
    pub policy: &'a Policy,
}

impl<'a> ActiveTurn<'a> {
    pub fn name(&self) -> &'a str {
        &self.view.objects.name
    }

    /// The NodeAgent, if it carries this turn.
    pub fn fenced_agent(&self) -> Option<&'a Arc<NodeAgent>> {
        self.view.objects.agent.as_ref().filter(|agent| agent.spec.turn.as_ref() == Some(&self.turn.id))
    }

    pub fn elapsed(&self) -> Duration {
        self.view.clock.since(&self.turn.since)
    }

    /// `None` once the limit has passed.
    pub fn time_left(&self, limit: Duration) -> Option<Duration> {
        limit.checked_sub(self.elapsed()).filter(|left| !left.is_zero())
    }

    /// A replacement's `minReadySeconds` are no part of `drain.timeout`.
    pub fn drain_limit(&self) -> Duration {
        self.policy.drain_timeout + longest_min_ready(&self.turn.displaced)
    }

    pub fn drain_time_left(&self) -> Option<Duration> {
        self.time_left(self.drain_limit())
    }

    /// It reboots, power-cycles or upgrades its node. Otherwise it only drains.
    pub fn changes_node(&self) -> bool {
        self.request.spec.action != Action::Drain
    }

    pub fn needs_agent(&self) -> bool {
        self.changes_node()
            && !(self.is_power_cycle() && self.turn.is_undrained)
            && self.turn.upgrade.as_ref().is_none_or(|upgrade| upgrade.reboot != RebootAfterUpgrade::Never)
    }

    /// A timeout within the drain, cut so that the drain has time to act on its end.
    pub fn capped_to_drain(&self, limit: Duration, since: &Stamp) -> Duration {
        if self.turn.stage == Stage::Drained {
            return limit;
        }
        let spent_before = self.elapsed().saturating_sub(self.view.clock.since(since));
        limit.min(self.drain_limit().saturating_sub(spent_before) * 3 / 4)
    }

    pub fn amended(&self, amend: impl FnOnce(&mut NodeRebootStatus, &mut Turn)) -> NodeRebootStatus {
        let (mut status, mut turn) = (self.status.clone(), self.turn.clone());
        amend(&mut status, &mut turn);
        NodeRebootStatus { turn: Some(turn.into()), ..status }
    }

    pub fn report(&self, status: NodeRebootStatus) -> Step {
        Step::Report { request: self.request.clone(), status: Box::new(status), events: Vec::new() }
    }

    /// Writes the status if it changed, and otherwise waits.
    pub fn report_or_wait(&self, status: NodeRebootStatus, longest: Option<Duration>) -> Step {
        if status == *self.status { Step::Wait(longest) } else { self.report(status) }
    }

    pub fn wait(&self, reason: Reason, message: String, longest: Option<Duration>) -> Step {
        self.report_or_wait(
            self.amended(|status, _| (status.reason, status.message) = (reason.into(), message)),
            longest,
        )
    }

    pub fn wait_for_view(&self, error: &ViewError, longest: Option<Duration>) -> Step {
        match error {
            ViewError::Loading => Step::Wait(longest),
            ViewError::Failed(error) => self.wait(Reason::CannotObserve, error.clone(), longest),
        }
    }

    /// Moves to a stage whose timeout starts now.
    pub fn entering(&self, phase: Phase, stage: Stage, reason: Reason, message: String) -> NodeRebootStatus {
        self.amended(|status, turn| {
            (status.phase, status.reason, status.message) = (phase, reason.into(), message);
            status.blocked_pods.clear();
            (turn.stage, turn.since) = (stage, self.view.clock.served.clone());
        })
    }

    /// Decides how the attempt ends. The decision is stored first, so that the teardown survives a crash.
    pub fn end(&self, outcome: Outcome, reason: Reason, message: impl Into<String>) -> Step {
        self.report_ending(self.ending(outcome, reason, message.into()))
    }

    pub fn ending(&self, outcome: Outcome, reason: Reason, message: String) -> Ending {
        let is_half_upgraded =
            self.turn.has_started_upgrade() && matches!(self.turn.stage, Stage::Evicting | Stage::Ordered);
        match outcome {
            // Whatever would send another turn back to the queue leaves this one's node unproved.
            Outcome::Held | Outcome::TimedOut | Outcome::Failed if is_half_upgraded => {
                self.node_failure(reason, message)
            }
            _ => Ending { outcome, reason: reason.into(), message, keeps_cordon: false },
        }
    }

    fn report_ending(&self, ending: Ending) -> Step {
        self.report(self.amended(|status, turn| self.store_ending(ending, status, turn)))
    }

    pub fn store_ending(&self, ending: Ending, status: &mut NodeRebootStatus, turn: &mut Turn) {
        if !turn.is_draining() || turn.has_started_upgrade() {
            status.after = status.after.take().or_else(|| self.versions());
        }
        turn.ending = Some(ending);
    }

    /// What the node runs now. Only a live view has that.
    pub fn versions(&self) -> Option<Box<NodeVersions>> {
        self.view.objects.node.as_ref().filter(|node| self.request.is_for_node(node.uid()))?.status.versions.clone()
    }

    /// Ends a turn whose node failed its own checks.
    pub fn fail_node(&self, reason: Reason, message: String) -> Step {
        self.report_ending(self.node_failure(reason, message))
    }

    /// A cluster's only node must take pods whatever its state.
    fn node_failure(&self, reason: Reason, message: String) -> Ending {
        Ending { outcome: Outcome::Failed, reason: reason.into(), message, keeps_cordon: !self.view.only_node }
    }

    pub fn may_write(&self, pod: &Pod) -> bool {
        self.view.attempts.write_error(pod, self.view.clock.served.millis).is_none()
    }

    /// A failed call that this pod alone waits for.
    pub fn error_about(&self, workloads: &NodeWorkloads, pod: &Pod) -> Option<String> {
        let of_write = || self.view.attempts.write_error(pod, self.view.clock.served.millis).map(Into::into);
        workloads.unread.get(pod.uid()).map(ToString::to_string).or_else(of_write).filter(|_| !pod.is_terminating())
    }

    pub fn refusal_of(&self, pod: &Pod) -> Option<&Refusal> {
        let is_its =
            |refusal: &&Refusal| refusal.uid == pod.uid() && refusal.since.lease == self.view.clock.served.lease;
        self.status.refusals.iter().find(is_its)
    }

    /// The end of a message, if pods that are neither a DaemonSet's nor static are still on the node.
    pub fn returned_pods(&self) -> String {
        let Ok(workloads) = &self.view.workloads else { return String::new() };
        let filter = self.view.filter(workloads, Some(self.turn));
        let names = some_of(workloads.pods.iter().filter(|pod| filter.came_back(pod)).map(|pod| pod.path()));
        if names.is_empty() {
            names
        } else {
            format!(". These came back despite the cordon, and are still on it: {names}")
        }
    }
}
