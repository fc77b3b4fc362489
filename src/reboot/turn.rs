//! One node's turn. Pure: a view of the node in, its next write out.
//!
//! Nothing is remembered between steps, so any operator can take the next one. Every step carries the objects as they
//! were seen, and is written only if they are still so.
//!
//! ```text
//! slot > Starting > Evicting > Ordered > Booted > Returning > Soaking > ending: teardown, then the last status
//!                           `> Drained ---^
//! ```

pub(super) mod balancers;
mod drain;
mod evict;
mod hooks;
mod order;
pub(super) mod recovery;
mod start;
mod step;
mod surges;
pub mod teardown;
mod view;

use std::{sync::Arc, time::Duration};

pub use self::{
    step::Step,
    view::{Blindness, Clock, Records, Tenants, View},
};
use super::{
    marking::{self, Marks},
    objects::Node,
    policy::Policy,
    reasons,
};
use crate::{
    api::{
        NodeAgent, NodeReboot, marks,
        node_reboot::{Ending, NodeRebootStatus, Outcome, Phase, Stage, Stamp, Turn, Workload},
    },
    cluster::stored::Stored,
};

/// At most an hour, since any tenant can set it and none may hold a slot for days.
fn longest_min_ready(workloads: &[Workload]) -> Duration {
    workloads.iter().map(Workload::min_ready).max().unwrap_or_default().min(Duration::from_secs(3600))
}

pub fn next(view: &View) -> Step {
    let records = &view.records;
    let strays = teardown::strays(records);
    let postponed = teardown::postponed(view);
    if let Some(step) = strays.iter().find_map(|turn| teardown::sweep(records, turn, &postponed)) {
        return step;
    }
    let is_done = |request: &NodeReboot| request.turn().is_none() && records.grant_for(request).is_none();
    let guarded = |request: &NodeReboot| marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER);
    if let Some(request) = records.requests.iter().find(|request| is_done(request) && guarded(request)) {
        return Step::Finalizer { request: request.clone(), present: false };
    }
    match records.current() {
        Some(request) => match request.status.as_ref().and_then(|status| Some((status, status.turn.as_deref()?))) {
            Some((status, turn)) => Ongoing { view, request, status, turn, policy: view.policy() }.next(),
            None => start::next(view, request),
        },
        None if strays.is_empty() => Step::Idle,
        None => Step::Wait(None),
    }
}

/// A request with a turn under way.
#[derive(Clone, Copy)]
struct Ongoing<'a> {
    view: &'a View<'a>,
    request: &'a Arc<NodeReboot>,
    status: &'a NodeRebootStatus,
    turn: &'a Turn,
    policy: &'a Policy,
}

impl<'a> Ongoing<'a> {
    fn next(self) -> Step {
        let records = &self.view.records;
        if let Some(step) = self.catch_up_with_order() {
            return step;
        }
        if let Some(ending) = &self.turn.ending {
            return self.check_late_return(ending).unwrap_or_else(|| self.wind_up(ending));
        }
        let Some(node) = records.node.as_ref().filter(|node| self.request.means(node.id())) else {
            return self.end(
                Outcome::Lost,
                reasons::NODE_DELETED,
                format!("node {} was deleted during its turn", records.name),
            );
        };
        if teardown::is_abandoned(records, &self.turn.id) {
            let message = format!("a person gave up on {} with `keelson release --abandon`", records.name);
            return self.end(Outcome::Lost, reasons::ABANDONED, message);
        }
        if self.request.is_cancelled() && !self.may_still_reboot() && !self.owes_checks(node) {
            return self.end(Outcome::Cancelled, reasons::CANCELLED, "the NodeReboot was deleted");
        }
        match self.turn.stage {
            Stage::Starting | Stage::Evicting => self.drain(node),
            Stage::Drained => self.stay_drained(node),
            Stage::Ordered => self.await_boot(node),
            Stage::Booted => self.await_node(node),
            Stage::Returning | Stage::Soaking => self.await_workloads(node),
        }
    }

    fn name(&self) -> &'a str {
        &self.view.records.name
    }

    /// The NodeAgent, if it carries this turn.
    fn fenced_agent(&self) -> Option<&'a Arc<NodeAgent>> {
        self.view.records.agent.as_ref().filter(|agent| agent.spec.turn.as_ref() == Some(&self.turn.id))
    }

    fn elapsed(&self) -> Duration {
        self.view.clock.since(&self.turn.since)
    }

    /// `None` once the limit has passed.
    fn time_left(&self, limit: Duration) -> Option<Duration> {
        limit.checked_sub(self.elapsed()).filter(|left| !left.is_zero())
    }

    /// A replacement's `minReadySeconds` are no part of `drain.timeout`.
    fn drain_limit(&self) -> Duration {
        self.policy.drain_timeout + longest_min_ready(&self.turn.displaced)
    }

    /// A timeout within the drain, cut so that the drain has time to act on its end.
    fn fitted(&self, limit: Duration, since: &Stamp) -> Duration {
        if self.turn.stage == Stage::Drained {
            return limit;
        }
        let spent_before = self.elapsed().saturating_sub(self.view.clock.since(since));
        limit.min(self.drain_limit().saturating_sub(spent_before) * 3 / 4)
    }

    fn amended(&self, amend: impl FnOnce(&mut NodeRebootStatus, &mut Turn)) -> NodeRebootStatus {
        let (mut status, mut turn) = (self.status.clone(), self.turn.clone());
        amend(&mut status, &mut turn);
        NodeRebootStatus { turn: Some(turn.into()), ..status }
    }

    fn report(&self, status: NodeRebootStatus) -> Step {
        Step::Report { request: self.request.clone(), status: Box::new(status), notices: Vec::new() }
    }

    /// Writes the status if it changed, and otherwise waits.
    fn report_or_wait(&self, status: NodeRebootStatus, longest: Option<Duration>) -> Step {
        if status == *self.status { Step::Wait(longest) } else { self.report(status) }
    }

    fn wait(&self, reason: &str, message: String, longest: Option<Duration>) -> Step {
        self.report_or_wait(
            self.amended(|status, _| (status.reason, status.message) = (reason.into(), message)),
            longest,
        )
    }

    fn wait_blind(&self, blindness: &Blindness, longest: Option<Duration>) -> Step {
        match blindness {
            Blindness::Loading => Step::Wait(longest),
            Blindness::Failed(error) => self.wait(reasons::CANNOT_OBSERVE, error.clone(), longest),
        }
    }

    /// Moves to a stage whose timeout starts now.
    fn entering(&self, phase: Phase, stage: Stage, reason: &str, message: String) -> NodeRebootStatus {
        self.amended(|status, turn| {
            (status.phase, status.reason, status.message) = (phase, reason.into(), message);
            status.blocked_pods.clear();
            (turn.stage, turn.since) = (stage, self.view.clock.served.clone());
        })
    }

    /// Decides how the attempt ends. The decision is stored first, so that the teardown survives a crash.
    fn end(&self, outcome: Outcome, reason: &str, message: impl Into<String>) -> Step {
        let ending = Ending { outcome, reason: reason.into(), message: message.into(), keeps_cordon: false };
        self.report(self.amended(|_, turn| turn.ending = Some(ending)))
    }

    /// Ends a turn whose node failed its own checks. A cluster's only node must take pods whatever its state.
    fn fail_node(&self, reason: &str, message: String) -> Step {
        let ending =
            Ending { outcome: Outcome::Failed, reason: reason.into(), message, keeps_cordon: !self.view.only_node };
        self.report(self.amended(|_, turn| turn.ending = Some(ending)))
    }

    /// Puts on the node the marks of the present stage, unless it has them.
    fn mark(&self, node: &Arc<Node>) -> Option<Step> {
        // The cache of requests is behind that of nodes. Taking the marks over would get the other's cordon lifted.
        if node.marked_by().is_some_and(|turn| turn != self.turn.id) {
            return Some(Step::Wait(None));
        }
        let hook = self.turn.hook.as_ref().map(|wait| wait.stage);
        let is_cordoned = match self.turn.stage {
            Stage::Starting => hook.is_none(),
            Stage::Evicting | Stage::Drained | Stage::Ordered => true,
            // A graceful shutdown ends pods for good, and the only node's DaemonSets may need their replacements.
            Stage::Booted => !(self.view.only_node && node.status.ready),
            Stage::Returning | Stage::Soaking => false,
        };
        // Somebody lifted the cordon, so the record of the pods that were there at it is out of date.
        if self.turn.is_draining() && self.turn.pods_listed && !node.spec.unschedulable {
            return Some(self.report(self.amended(|_, turn| turn.pods_listed = false)));
        }
        let answers =
            |stage| self.policy.hooks_at(stage).map(|hook| (hook.annotation.as_str(), hook.fail_on.as_deref()));
        let hooks = hook.map(|stage| (stage, answers(stage).collect()));
        // Excluding the only node would empty every pool.
        let marks = Marks {
            turn: &self.turn.id,
            is_cordoned,
            is_out_of_balancers: is_cordoned && !self.view.only_node && self.may_leave_balancers(node),
            hooks,
            interfaces: &self.policy.spec().interfaces,
        };
        let patch = marking::patch(node, Some(&marks))?;
        (!self.view.attempts.marks_are_contested || marking::is_essential(&patch))
            .then(|| Step::Mark { node: node.clone(), patch })
    }
}
