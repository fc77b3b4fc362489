//! From a new boot to proof that the node and what ran on it are back.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use keelson_api::{
    node_agent::Need,
    node_reboot::{Action, Outcome, Stage, Turn},
    values::show_duration,
    workload::Workload,
};

use super::{
    active::{ActiveTurn, longest_min_ready},
    step::Step,
    view::ViewError,
};
use crate::{
    disruption::pod::Pod,
    reboot::{
        drain::workloads::NodeWorkloads,
        model::{objects::Node, reasons::Reason},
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

/// The workloads that the turn must read now. A DaemonSet is judged by its pod here, if it has one.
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

fn missing(turn: &Turn, node: &Node, workloads: &NodeWorkloads, now: Timestamp) -> Vec<Missing> {
    let own_pod = |kind: &str, pod: &Pod, min_ready| {
        let what = match pod.available_in(min_ready, now) {
            Some(Duration::ZERO) => return None,
            Some(_) => format!("{kind} pod {} has not been ready for its minReadySeconds", pod.path()),
            None => format!("{kind} {}", pod.why_unready()),
        };
        Some(Missing { what, is_of_node: true, recheck: pod.available_in(min_ready, now) })
    };
    let daemons = turn.daemons.iter().filter_map(|daemon| {
        own_pod("DaemonSet", pods_of(daemon, &workloads.pods).max_by_key(|pod| pod.is_serving())?, daemon.min_ready())
    });
    let static_pods =
        turn.static_pods.iter().filter_map(|path| match workloads.pods.iter().find(|pod| pod.path() == *path) {
            Some(pod) => own_pod("static", pod, Duration::ZERO),
            None => Some(Missing { what: format!("static pod {path} is missing"), is_of_node: true, recheck: None }),
        });
    let short = awaited(turn, node, &workloads.pods).into_iter().filter_map(|workload| {
        let state = workloads.states.get(&workload.uid);
        Some(Missing {
            what: state.map_or_else(|| Some(format!("{workload} has not been read")), |it| it.shortfall(workload))?,
            is_of_node: turn.daemons.contains(workload),
            recheck: state.and_then(|state| state.next_available),
        })
    });
    daemons.chain(static_pods).chain(short).collect()
}

impl ActiveTurn<'_> {
    pub fn await_node(&self, node: &Node) -> Option<Step> {
        self.await_health(node, Reason::WaitingForNode).or_else(|| self.await_fresh_pods())
    }

    /// A detector needs a moment after the boot to take its condition back.
    pub fn await_cleared_fault(&self, node: &Node) -> Option<Step> {
        let fault =
            self.request.spec.fault.as_ref().filter(|it| self.changes_node() && node.condition(it).is_some())?;
        let what = format!("{} still has {fault}", self.name());
        Some(self.wait_or_fail(Reason::WaitingForNode, Missing { what, is_of_node: true, recheck: None }))
    }

    /// Waits until the triggers that asked for this reboot have answered in the new boot.
    pub fn await_triggers(&self, node: &Node) -> Option<Step> {
        match self.need_after_boot(node) {
            Need::NotRequired => None,
            Need::Required => self.grace_left(node).map(|left| Step::Wait(Some(left))),
            Need::Unknown => {
                let what = format!("the agent has not said whether {} still needs a reboot", self.name());
                Some(self.wait_or_fail(Reason::WaitingForAgent, Missing { what, is_of_node: false, recheck: None }))
            }
        }
    }

    pub fn start_returning(&self, node: &Node) -> Step {
        // With a clock that dates every boot long ago, maxUptime would reboot the node for ever.
        let began = self.status.started_at.as_ref().filter(|_| self.turn.boot_id.is_some());
        let seems_old =
            began.zip(self.view.node_state(node).needs()).is_some_and(|(began, needs)| needs.was_overdue_at(began.0));
        let need_survived = self.need_after_boot(node) == Need::Required || seems_old;
        self.report(self.amended(|status, turn| {
            (turn.stage, turn.need_survived) = (Stage::Returning, need_survived);
            turn.rejoined_balancers_at = Some(self.view.clock.served.clone());
            (status.reason, status.after) = (Reason::WaitingForWorkloads.into(), self.versions());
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
        let stale = self.view.workloads.as_ref().ok()?.pods.iter().find(is_stale)?;
        let message = format!("the status of pod {} is from before the reboot", stale.path());
        let left = self.time_left(PODS_REPORT_WITHIN.min(self.policy.recovery_timeout / 2))?;
        Some(self.wait(Reason::WaitingForNode, message, Some(left)))
    }

    /// Counted from the agent's first report of this boot, which may come long after the kubelet's.
    fn grace_left(&self, node: &Node) -> Option<Duration> {
        let since = self.view.node_state(node).needs()?.since()?;
        let by_report = NEED_CLEARS_WITHIN.checked_sub(self.view.clock.now.duration_since(since.0).unsigned_abs());
        by_report.filter(|left| !left.is_zero()).max(self.time_left(NEED_CLEARS_WITHIN))
    }

    fn need_after_boot(&self, node: &Node) -> Need {
        if self.turn.triggers.is_empty() {
            return Need::NotRequired;
        }
        self.view.node_state(node).needs().map_or(Need::Unknown, |needs| needs.by_triggers(&self.turn.triggers))
    }

    pub fn await_workloads(&self, node: &Node) -> Option<Step> {
        self.await_health(node, Reason::WaitingForWorkloads)
    }

    pub fn await_return_to_balancers(&self, node: &Node) -> Option<Step> {
        let reopened = self.turn.rejoined_balancers_at.as_ref().filter(|_| self.turn.stage == Stage::Returning);
        Some(match self.await_balancers(node, false, reopened)? {
            (what, None) => {
                self.wait_or_fail(Reason::WaitingForLoadBalancers, Missing { what, is_of_node: false, recheck: None })
            }
            (what, left) => self.wait(Reason::WaitingForLoadBalancers, what, left),
        })
    }

    pub fn fail_if_still_needed(&self) -> Option<Step> {
        self.turn.need_survived.then(|| {
            let asking = if self.turn.triggers.is_empty() {
                "maxUptime, by the node's own clock,".into()
            } else {
                self.turn.triggers.join(" or ")
            };
            let message = format!("{} rebooted, but {asking} still asks for a reboot", self.name());
            self.end(Outcome::Failed, Reason::NeedSurvived, message)
        })
    }

    pub fn soak(&self) -> Option<Step> {
        let (clock, soak) = (&self.view.clock, self.policy.soak);
        match self.turn.soak_since.as_ref().map(|since| soak.saturating_sub(clock.since(since))) {
            None if !soak.is_zero() => Some(self.report(self.amended(|status, turn| {
                (turn.stage, turn.soak_since) = (Stage::Soaking, Some(clock.served.clone()));
                status.reason = Reason::Soaking.into();
                status.message =
                    format!("everything is back, and must stay healthy for {} (recovery.soak)", show_duration(soak));
            }))),
            Some(left) if !left.is_zero() => Some(Step::Wait(Some(left))),
            _ => None,
        }
    }

    pub fn succeed(&self, node: &Node) -> Step {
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
            return self.end(Outcome::Failed, Reason::RebootTimedOut, message);
        }
        let rebooted = format!("rebooted into boot {}", node.boot_id());
        let (reason, what) = match (self.request.spec.action, self.status.upgrade.as_ref().map(|it| &it.name)) {
            (Action::Drain, _) => (Reason::Released, "was released".into()),
            (_, Some(name)) if self.turn.boot_id.is_some() => {
                (Reason::Upgraded, format!("ran NodeUpgrade {name}, {rebooted}"))
            }
            (_, Some(name)) => (Reason::Upgraded, format!("ran NodeUpgrade {name}")),
            (_, None) if self.status.was_power_cycled => (Reason::PowerCycled, format!("was power-cycled, {rebooted}")),
            (_, None) => (Reason::Rebooted, rebooted),
        };
        self.end(
            Outcome::Succeeded,
            reason,
            format!("{} {what}, is Ready, and its workloads are back{cordon}", self.name()),
        )
    }

    /// `None` when the node and everything awaited at this stage are healthy.
    fn await_health(&self, node: &Node, reason: Reason) -> Option<Step> {
        let lack = |what, is_of_node| Missing { what, is_of_node, recheck: None };
        if !node.status.ready {
            return Some(
                self.wait_or_fail(Reason::WaitingForNode, lack(format!("{} is not Ready", self.name()), true)),
            );
        }
        match &self.view.workloads {
            Err(ViewError::Loading) => Some(Step::Wait(None)),
            Err(ViewError::Failed(error)) => {
                Some(self.wait_or_fail(Reason::CannotObserve, lack(error.clone(), self.turn.stage == Stage::Booted)))
            }
            Ok(workloads) => {
                let missing = missing(self.turn, node, workloads, self.view.clock.now);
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

    fn wait_or_fail(&self, reason: Reason, Missing { what, is_of_node, recheck }: Missing) -> Step {
        let limit = self.recovery_limit();
        let Some(left) = self.time_left(limit) else {
            let message = format!("{} did not recover in {}: {what}", self.name(), show_duration(limit));
            return match is_of_node {
                true => self.fail_node(Reason::RecoveryTimedOut, message),
                false => self.end(Outcome::Failed, Reason::RecoveryTimedOut, message),
            };
        };
        let status = self.amended(|status, turn| {
            (status.reason, status.message) = (reason.into(), what);
            turn.soak_since = None;
        });
        self.report_or_wait(status, Some(recheck.map_or(left, |recheck| recheck.min(left))))
    }
}
