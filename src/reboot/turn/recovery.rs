//! From a new boot to proof that the node and what ran on it are back.

use std::{sync::Arc, time::Duration};

use super::{Ongoing, Step, Tenants};
use crate::{
    api::{
        node_agent::Need,
        node_reboot::{Action, Outcome, Stage, Turn, Workload},
        reboot_gates::HookStage,
        values::show_duration,
    },
    reboot::{
        objects::{Node, Pod},
        reasons,
    },
    text::some_of,
};

/// A sentinel may be cleared by a unit that starts a moment after the agent.
const NEED_CLEARS_WITHIN: Duration = Duration::from_secs(4);
/// A kubelet reports its node before its pods. The limit is for clocks that disagree on which status is older.
const PODS_REPORT_WITHIN: Duration = Duration::from_secs(30);

fn pods_of<'a>(daemon: &'a Workload, pods: &'a [Arc<Pod>]) -> impl Iterator<Item = &'a Arc<Pod>> {
    pods.iter().filter(|pod| pod.daemon_set().is_some_and(|owner| owner.uid == daemon.uid))
}

/// The workloads that the turn needs a reading of now. A DaemonSet is judged by its pod here, if it has one.
pub fn awaited<'a>(turn: &'a Turn, pods: &[Arc<Pod>]) -> Vec<&'a Workload> {
    let absent_daemons = turn.daemons.iter().filter(|daemon| pods_of(daemon, pods).next().is_none());
    match turn.stage {
        Stage::Booted => absent_daemons.collect(),
        Stage::Returning | Stage::Soaking => absent_daemons.chain(&turn.displaced).collect(),
        _ => Vec::new(),
    }
}

/// Everything that is not back, in words.
fn missing(turn: &Turn, tenants: &Tenants) -> Vec<String> {
    let unready_here = turn.daemons.iter().filter_map(|daemon| {
        let pod = pods_of(daemon, &tenants.pods).max_by_key(|pod| pod.is_serving())?;
        (!pod.is_serving()).then(|| format!("DaemonSet pod {} is not ready", pod.path()))
    });
    let short =
        awaited(turn, &tenants.pods).into_iter().filter_map(|workload| match tenants.readings.get(&workload.uid) {
            Some(reading) => reading.shortfall(workload),
            None => Some(format!("{} {}/{} has not been read", workload.kind, workload.namespace, workload.name)),
        });
    unready_here.chain(short).collect()
}

impl Ongoing<'_> {
    pub(super) fn await_node(self, node: &Arc<Node>) -> Step {
        let unhealthy = || self.await_health(node, reasons::WAITING_FOR_NODE).or_else(|| self.await_fresh_pods());
        if let Some(step) = self
            .turn
            .hook
            .is_none()
            .then(unhealthy)
            .flatten()
            .or_else(|| self.await_hooks(HookStage::AfterReboot, node))
        {
            return step;
        }
        let need_survived = match self.need_after_boot(node) {
            Need::NotRequired => false,
            Need::Required => match self.grace_left(node) {
                Some(left) => return Step::Wait(Some(left)),
                None => true,
            },
            Need::Unknown => {
                let what = format!("the agent has not said whether {} still needs a reboot", self.name());
                return self.wait_or_fail(reasons::WAITING_FOR_AGENT, what, self.policy.recovery_timeout);
            }
        };
        self.report(self.amended(|status, turn| {
            (turn.stage, turn.need_survived) = (Stage::Returning, need_survived);
            turn.reopened_since = Some(self.view.clock.served.clone());
            status.reason = reasons::WAITING_FOR_WORKLOADS.into();
            status.message = format!("{} is Ready; waiting for the workloads that ran on it", self.name());
        }))
    }

    /// A pod that stayed says Ready from before the reboot, until its kubelet has looked at it again.
    fn await_fresh_pods(&self) -> Option<Step> {
        let began = self.status.started_at.as_ref().filter(|_| self.turn.boot_id.is_some())?;
        let is_stale =
            |pod: &&Arc<Pod>| pod.is_serving() && pod.status.running_since.as_ref().is_some_and(|since| since < began);
        let stale = self.view.tenants.as_ref().ok()?.pods.iter().find(is_stale)?;
        let message = format!("the status of pod {} is from before the reboot", stale.path());
        Some(self.wait(reasons::WAITING_FOR_NODE, message, Some(self.time_left(PODS_REPORT_WITHIN)?)))
    }

    /// Counted from the agent's first report of this boot, which may come long after the kubelet's.
    fn grace_left(&self, node: &Node) -> Option<Duration> {
        let since = self.view.standing(node).agent?.report_for(node.boot_id())?.need_since.as_ref()?;
        let by_report = NEED_CLEARS_WITHIN.checked_sub(self.view.clock.now.duration_since(since.0).unsigned_abs());
        by_report.filter(|left| !left.is_zero()).max(self.time_left(NEED_CLEARS_WITHIN))
    }

    /// The word of the triggers that asked for this reboot. One that is no longer configured asks for nothing.
    fn need_after_boot(&self, node: &Node) -> Need {
        if self.turn.triggers.is_empty() {
            return Need::NotRequired;
        }
        let Some(report) = self.view.standing(node).agent.and_then(|agent| agent.report_for(node.boot_id())) else {
            return Need::Unknown;
        };
        Need::of_all(report.triggers.iter().filter(|answer| self.turn.triggers.contains(&answer.name)))
    }

    pub(super) fn await_workloads(self, node: &Arc<Node>) -> Step {
        // Some of them can run nowhere else.
        if let Some(step) = self.mark(node).or_else(|| self.await_health(node, reasons::WAITING_FOR_WORKLOADS)) {
            return step;
        }
        let reopened = self.turn.reopened_since.as_ref().filter(|_| self.turn.stage == Stage::Returning);
        match self.await_balancers(node, false, reopened) {
            Some((what, None)) => {
                return self.wait_or_fail(reasons::WAITING_FOR_BALANCERS, what, self.policy.recovery_timeout);
            }
            Some((what, left)) => return self.wait(reasons::WAITING_FOR_BALANCERS, what, left),
            None => {}
        }
        if self.turn.need_survived {
            let message =
                format!("{} rebooted, but {} still asks for a reboot", self.name(), self.turn.triggers.join(" or "));
            return self.end(Outcome::Failed, reasons::NEED_SURVIVED, message);
        }
        let (clock, soak) = (&self.view.clock, self.policy.soak);
        match self.turn.soak_since.as_ref().map(|since| soak.saturating_sub(clock.since(since))) {
            None if !soak.is_zero() => self.report(self.amended(|status, turn| {
                (turn.stage, turn.soak_since) = (Stage::Soaking, Some(clock.served.clone()));
                status.reason = reasons::SOAKING.into();
                status.message = format!("everything is back; soaking for {}", show_duration(soak));
            })),
            Some(left) if !left.is_zero() => Step::Wait(Some(left)),
            _ => self.succeed(node),
        }
    }

    fn succeed(&self, node: &Node) -> Step {
        let cordon = if node.spec.unschedulable { "; the cordon that it had before stays" } else { "" };
        let (reason, what) = match self.request.spec.action {
            Action::Reboot => (reasons::REBOOTED, format!("rebooted into boot {}", node.boot_id())),
            Action::Drain => (reasons::RELEASED, "was released".into()),
        };
        self.end(
            Outcome::Succeeded,
            reason,
            format!("{} {what}, is Ready, and its workloads are back{cordon}", self.name()),
        )
    }

    /// `None` when the node and everything awaited at this stage are healthy.
    fn await_health(&self, node: &Node, reason: &str) -> Option<Step> {
        let soak = if self.turn.stage == Stage::Soaking { self.policy.soak } else { Duration::ZERO };
        let limit = self.policy.recovery_timeout + soak;
        if !node.status.ready {
            return Some(self.wait_or_fail(reasons::WAITING_FOR_NODE, format!("{} is not Ready", self.name()), limit));
        }
        match &self.view.tenants {
            Err(super::Blindness::Loading) => Some(Step::Wait(None)),
            Err(super::Blindness::Failed(error)) => {
                Some(self.wait_or_fail(reasons::CANNOT_OBSERVE, error.clone(), limit))
            }
            Ok(tenants) => {
                let missing = missing(self.turn, tenants);
                (!missing.is_empty()).then(|| self.wait_or_fail(reason, some_of(missing), limit))
            }
        }
    }

    fn wait_or_fail(&self, reason: &str, what: String, limit: Duration) -> Step {
        let Some(left) = self.time_left(limit) else {
            let message = format!("{} did not recover in {}: {what}", self.name(), show_duration(limit));
            return self.end(Outcome::Failed, reasons::RECOVERY_TIMED_OUT, message);
        };
        let status = self.amended(|status, turn| {
            (status.reason, status.message) = (reason.into(), what);
            turn.soak_since = None;
        });
        self.report_or_wait(status, Some(left))
    }
}
