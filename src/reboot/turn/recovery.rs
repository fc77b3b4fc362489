//! From a new boot to proof that the node and what ran on it are back.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::{Ongoing, Step, Tenants, longest_min_ready};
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
pub fn awaited<'a>(turn: &'a Turn, node: &Node, pods: &[Arc<Pod>]) -> Vec<&'a Workload> {
    let absent_daemons = turn.daemons.iter().filter(|daemon| pods_of(daemon, pods).next().is_none());
    match turn.stage {
        Stage::Booted => absent_daemons.collect(),
        // The cordon is lifted first.
        Stage::Returning if node.has_our_cordon() && node.failed_check().is_none() => Vec::new(),
        Stage::Returning | Stage::Soaking => absent_daemons.chain(&turn.displaced).collect(),
        _ => Vec::new(),
    }
}

/// Something that is not back.
struct Missing {
    what: String,
    /// It is one of the node's own checks.
    is_of_node: bool,
    /// When time alone may end the wait.
    recheck: Option<Duration>,
}

fn missing(turn: &Turn, node: &Node, tenants: &Tenants, now: Timestamp) -> Vec<Missing> {
    let own_pod = |kind: &str, pod: &Pod, min_ready| {
        let what = match pod.available_in(min_ready, now) {
            Some(Duration::ZERO) => return None,
            Some(_) => format!("{kind} pod {} has not been ready for its minReadySeconds", pod.path()),
            None => format!("{kind} {}", pod.why_unready()),
        };
        Some(Missing { what, is_of_node: true, recheck: pod.available_in(min_ready, now) })
    };
    let daemons = turn.daemons.iter().filter_map(|daemon| {
        own_pod("DaemonSet", pods_of(daemon, &tenants.pods).max_by_key(|pod| pod.is_serving())?, daemon.min_ready())
    });
    let static_pods =
        turn.static_pods.iter().filter_map(|path| match tenants.pods.iter().find(|pod| pod.path() == *path) {
            Some(pod) => own_pod("static", pod, Duration::ZERO),
            None => Some(Missing { what: format!("static pod {path} is missing"), is_of_node: true, recheck: None }),
        });
    let short = awaited(turn, node, &tenants.pods).into_iter().filter_map(|workload| {
        let reading = tenants.readings.get(&workload.uid);
        Some(Missing {
            what: reading.map_or_else(|| Some(format!("{workload} has not been read")), |it| it.shortfall(workload))?,
            is_of_node: turn.daemons.contains(workload),
            recheck: reading.and_then(|reading| reading.next_available),
        })
    });
    daemons.chain(static_pods).chain(short).collect()
}

impl Ongoing<'_> {
    pub(super) fn await_node(self, node: &Arc<Node>) -> Step {
        if let Some(step) = self.view.only_node.then(|| self.mark(node)).flatten() {
            return step;
        }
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
                return self
                    .wait_or_fail(reasons::WAITING_FOR_AGENT, Missing { what, is_of_node: false, recheck: None });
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
        let is_stale = |pod: &&Arc<Pod>| {
            let ready_since = pod.status.ready_since.as_ref().filter(|_| pod.is_static());
            pod.is_serving() && pod.status.running_since.as_ref().or(ready_since).is_some_and(|since| since < began)
        };
        let stale = self.view.tenants.as_ref().ok()?.pods.iter().find(is_stale)?;
        let message = format!("the status of pod {} is from before the reboot", stale.path());
        let left = self.time_left(PODS_REPORT_WITHIN.min(self.policy.recovery_timeout / 2))?;
        Some(self.wait(reasons::WAITING_FOR_NODE, message, Some(left)))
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
                return self
                    .wait_or_fail(reasons::WAITING_FOR_BALANCERS, Missing { what, is_of_node: false, recheck: None });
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
        let cordon = match (node.failed_check(), node.spec.unschedulable) {
            (Some(_), _) => {
                &format!("; after its earlier failure it stays cordoned until `keelson release {}`", self.name())
            }
            (None, true) => "; the cordon that it had before stays",
            (None, false) => "",
        };
        if self.turn.returned_late {
            let message =
                format!("{} came back only after rebootTimeout, and has passed its checks since{cordon}", self.name());
            return self.end(Outcome::Failed, reasons::REBOOT_TIMED_OUT, message);
        }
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
        let lack = |what, is_of_node| Missing { what, is_of_node, recheck: None };
        if !node.status.ready {
            return Some(
                self.wait_or_fail(reasons::WAITING_FOR_NODE, lack(format!("{} is not Ready", self.name()), true)),
            );
        }
        match &self.view.tenants {
            Err(super::Blindness::Loading) => Some(Step::Wait(None)),
            Err(super::Blindness::Failed(error)) => {
                Some(self.wait_or_fail(reasons::CANNOT_OBSERVE, lack(error.clone(), self.turn.stage == Stage::Booted)))
            }
            Ok(tenants) => {
                let missing = missing(self.turn, node, tenants, self.view.clock.now);
                let all = Missing {
                    what: some_of(missing.iter().map(|it| &it.what)),
                    is_of_node: missing.iter().any(|it| it.is_of_node),
                    recheck: missing.iter().filter_map(|it| it.recheck).min(),
                };
                (!missing.is_empty()).then(|| self.wait_or_fail(reason, all))
            }
        }
    }

    /// Waits that the policy or a workload asks for are no part of `recovery.timeout`.
    fn recovery_limit(&self) -> Duration {
        let soak = if self.turn.stage == Stage::Soaking { self.policy.soak } else { Duration::ZERO };
        let displaced = if self.turn.stage == Stage::Booted { &[][..] } else { &self.turn.displaced };
        self.policy.recovery_timeout + soak + longest_min_ready(&self.turn.daemons) + longest_min_ready(displaced)
    }

    fn wait_or_fail(&self, reason: &str, Missing { what, is_of_node, recheck }: Missing) -> Step {
        let limit = self.recovery_limit();
        let Some(left) = self.time_left(limit) else {
            let message = format!("{} did not recover in {}: {what}", self.name(), show_duration(limit));
            return match is_of_node {
                true => self.fail_node(reasons::RECOVERY_TIMED_OUT, message),
                false => self.end(Outcome::Failed, reasons::RECOVERY_TIMED_OUT, message),
            };
        };
        let status = self.amended(|status, turn| {
            (status.reason, status.message) = (reason.into(), what);
            turn.soak_since = None;
        });
        self.report_or_wait(status, Some(recheck.map_or(left, |recheck| recheck.min(left))))
    }
}
