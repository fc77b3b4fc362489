//! From the fence to an empty node.

use std::{sync::Arc, time::Duration};

use super::{Ongoing, Step, Tenants};
use crate::{
    api::{
        marks,
        node_reboot::{Action, BlockedPod, Outcome, Phase, Refusal, Stage, Turn},
        reboot_gates::HookStage,
        values::show_duration,
    },
    cluster::stored::Stored,
    reboot::{
        marking,
        objects::{Node, Pod},
        pods::{self, Fate},
        reasons,
    },
    text::{counted, some_of},
};

/// An agent answers within milliseconds, or after its longest reconnection wait.
const AGENT_ANSWERS_WITHIN: Duration = Duration::from_secs(15);

/// What still keeps the node from being empty.
#[derive(Default)]
pub(super) struct Remainder {
    pub reason: &'static str,
    pub message: String,
    pub blocked: Vec<BlockedPod>,
    pub retry: Option<Duration>,
    /// `None` keeps those on record.
    pub refusals: Option<Vec<Refusal>>,
}

pub(super) enum Progress {
    Act(Step),
    Waiting(Remainder),
    Empty,
}

impl Ongoing<'_> {
    pub(super) fn drain(self, node: &Arc<Node>) -> Step {
        if let Some(step) = self.step_back_if_held(node) {
            return step;
        }
        if let Some(step) = self.turn.hook.as_ref().and_then(|wait| self.await_hooks(wait.stage, node)) {
            return step;
        }
        let Some(left) = self.time_left(self.drain_limit()) else {
            let (limit, why) = (show_duration(self.drain_limit()), &self.status.message);
            let message = format!("the drain did not finish in {limit}: {why}");
            // The queue sees when an inhibitor goes, so there is no need to wait for drain.retryAfter.
            return match self.view.standing(node).host_objection().filter(|hold| hold.reason == self.status.reason) {
                Some(hold) => self.end(Outcome::Held, hold.reason, hold.message),
                None => self.end(Outcome::TimedOut, reasons::DRAIN_TIMED_OUT, message),
            };
        };
        if let Some(step) = self.fence(node, left) {
            return step;
        }
        if self.turn.stage == Stage::Starting {
            let objection =
                self.view.standing(node).host_objection().filter(|_| self.request.spec.action == Action::Reboot);
            let step_back = objection.map(|hold| self.end(Outcome::Held, hold.reason, hold.message));
            if let Some(step) = step_back.or_else(|| self.await_hooks(HookStage::BeforeDrain, node)) {
                return step;
            }
        }
        let tenants = match &self.view.tenants {
            Ok(tenants) => tenants,
            Err(blindness) => return self.wait_blind(blindness, Some(left)),
        };
        match self.empty(node, tenants) {
            Progress::Act(step) => step,
            Progress::Waiting(remainder) => self.wait_for(remainder, Some(left)),
            Progress::Empty if self.request.spec.action == Action::Reboot => {
                self.await_hooks(HookStage::BeforeReboot, node).unwrap_or_else(|| self.give_order(node, left))
            }
            Progress::Empty => {
                self.report(self.entering(Phase::Drained, Stage::Drained, reasons::DRAINED, self.drained_message()))
            }
        }
    }

    /// No timeout and no hold ends this: somebody may be working on the machine.
    pub(super) fn stay_drained(self, node: &Arc<Node>) -> Step {
        if self.request.is_released() || self.request.is_cancelled() {
            let message = format!("released; waiting for {} and its DaemonSets", self.name());
            return self.report(self.entering(Phase::Recovering, Stage::Booted, reasons::WAITING_FOR_NODE, message));
        }
        match self.view.tenants.as_ref().map(|tenants| self.empty(node, tenants)) {
            Err(blindness) => self.mark(node).unwrap_or_else(|| self.wait_blind(blindness, None)),
            Ok(Progress::Act(step)) => step,
            Ok(Progress::Waiting(remainder)) => self.wait_for(remainder, None),
            Ok(Progress::Empty) => {
                let message = self.drained_message();
                self.wait_for(Remainder { reason: reasons::DRAINED, message, ..Remainder::default() }, None)
            }
        }
    }

    fn drained_message(&self) -> String {
        format!("{0} is drained, and stays cordoned until `keelson release {0}`{1}", self.name(), self.stowaways())
    }

    /// The end of a message, if pods that are neither a DaemonSet's nor static are still on the node.
    pub(super) fn stowaways(&self) -> String {
        let Ok(tenants) = &self.view.tenants else { return String::new() };
        let sorter = self.view.sorter(tenants, Some(self.turn));
        let names = some_of(tenants.pods.iter().filter(|pod| sorter.came_back(pod)).map(|pod| pod.path()));
        if names.is_empty() {
            names
        } else {
            format!(". These came back despite the cordon, and are still on it: {names}")
        }
    }

    pub(super) fn step_back_if_held(&self, node: &Node) -> Option<Step> {
        let standing = self.view.standing(node);
        if let Some(why) = standing.withdrawal(self.request) {
            return Some(self.end(Outcome::Held, reasons::WITHDRAWN, why));
        }
        if self.view.records.ledger.slot_of(&self.turn.id).is_none_or(|(_, slot)| slot.request_uid.is_empty()) {
            return Some(self.end(Outcome::Held, reasons::INTERRUPTED, "its slot is no longer in the ledger"));
        }
        if let Some(peer) = self.view.tenants.iter().flat_map(|tenants| &tenants.pods).find_map(|pod| pods::rival(pod))
        {
            return Some(self.end(Outcome::Held, reasons::RIVAL, format!("{peer} has started on {}", self.name())));
        }
        standing.hold(self.request).map(|hold| self.end(Outcome::Held, hold.reason, hold.message))
    }

    /// Writes the turn to the NodeAgent and waits for the agent's echo, so that no node is drained for a dead agent.
    fn fence(&self, node: &Node, left: Duration) -> Option<Step> {
        let starting = self.turn.stage == Stage::Starting;
        let standing = self.view.standing(node);
        let agent = self.view.records.agent.as_ref().filter(|_| standing.agent.is_some());
        match (agent, self.fenced_agent()) {
            (_, Some(_)) if !starting || self.request.spec.action == Action::Drain => None,
            (_, Some(_)) => {
                let absence = standing.agent_absence()?;
                Some(match self.time_left(AGENT_ANSWERS_WITHIN.min(self.policy.drain_timeout / 2)) {
                    Some(patience) => Step::Wait(Some(patience)),
                    None => self.end(Outcome::Held, reasons::NO_AGENT, absence),
                })
            }
            (Some(agent), None)
                if starting && agent.spec.turn.is_none() && agent.metadata.deletion_timestamp.is_none() =>
            {
                Some(Step::Fence { agent: agent.clone(), turn: self.turn.id.clone() })
            }
            _ if starting => Some(Step::Wait(Some(left))),
            _ => Some(self.end(Outcome::Held, reasons::INTERRUPTED, "its NodeAgent was replaced")),
        }
    }

    fn empty(&self, node: &Arc<Node>, tenants: &Tenants) -> Progress {
        if let Some(step) = self.mark(node).or_else(|| self.record_workloads(node, tenants)) {
            return Progress::Act(step);
        }
        if self.turn.closed_since.is_none() {
            return self.surge_local_pods(tenants);
        }
        let closed = self.turn.closed_since.as_ref().filter(|_| self.turn.stage == Stage::Evicting);
        if let Some((message, retry)) = self.await_balancers(node, true, closed) {
            return Progress::Waiting(Remainder {
                reason: reasons::WAITING_FOR_BALANCERS,
                message,
                retry,
                ..Remainder::default()
            });
        }
        if !self.view.evicts_for(self.request) {
            return Progress::Empty;
        }
        let sorter = self.view.sorter(tenants, Some(self.turn));
        let (staying, going): (Vec<_>, Vec<_>) = tenants.pods.iter().partition(|pod| sorter.fate(pod) == Fate::Stays);
        if going.is_empty() {
            // No rule above can excuse these, whatever it makes of the pod.
            if let Some(pod) = tenants.pods.iter().find(|pod| sorter.forbids_reboot(pod)) {
                let message = format!("pod {} was on the node before the cordon, and has not gone", pod.path());
                return Progress::Waiting(Remainder { reason: reasons::EVICTING, message, ..Remainder::default() });
            }
            let overdraft = |pod: &Pod| sorter.overdraft(pod, &tenants.pods, &tenants.budgets);
            let exposed = staying.iter().map(|pod| pod.as_ref());
            let blocked =
                pods::blocked(exposed, overdraft, &tenants.budgets, &self.status.blocked_pods, self.view.clock.now);
            return match pods::describe(&blocked) {
                Some(message) => Progress::Waiting(Remainder {
                    reason: reasons::EVICTION_BLOCKED,
                    message,
                    blocked,
                    ..Remainder::default()
                }),
                None => self.await_detach(tenants, &staying),
            };
        }

        self.evict(tenants, &going)
    }

    /// Stores which pods were there at the cordon, and what each owner had ready before any of them is evicted.
    fn record_workloads(&self, node: &Node, tenants: &Tenants) -> Option<Step> {
        let starting = self.turn.stage == Stage::Starting;
        let sorter = self.view.sorter(tenants, Some(self.turn));
        let mut turn = Turn { stage: if starting { Stage::Evicting } else { self.turn.stage }, ..self.turn.clone() };
        if turn.closed_since.is_none() && self.may_leave_balancers(node) {
            turn.closed_since = Some(self.view.clock.served.clone());
        }
        if !turn.pods_listed {
            if !tenants.are_pods_live {
                return Some(Step::Wait(None));
            }
            let may_leave = tenants.pods.iter().filter(|pod| !pod.is_mirror());
            (turn.evict_once, turn.pods_listed) = (may_leave.map(|pod| pod.id().into()).collect(), true);
        }
        let (mut evicted, mut unmanaged) = (0, 0);
        for pod in &tenants.pods {
            let leaves = sorter.fate(pod) != Fate::Stays;
            evicted += usize::from(leaves);
            unmanaged += usize::from(leaves && pod.controller().is_none() && !pod.is_finished());
            if starting && pod.is_serving() && pod.is_static() {
                turn.static_pods.push(pod.path());
            }
            let list = match pod.daemon_set() {
                Some(_) if starting && pod.is_serving() => &mut turn.daemons,
                None if leaves && !pod.is_finished() => &mut turn.displaced,
                _ => continue,
            };
            let workload = sorter.owner(pod).and_then(|owner| owner.workload.as_ref());
            list.extend(workload.filter(|workload| list.iter().all(|known| known.uid != workload.uid)).cloned());
        }
        if turn == *self.turn {
            return None;
        }
        Some(self.report(self.amended(|status, stored| {
            *stored = turn;
            if starting {
                (status.phase, status.reason) = (Phase::Draining, reasons::EVICTING.into());
                status.message = self.start_message(evicted, unmanaged);
                if marking::found_false_exclusion(node) {
                    status.message += &format!(
                        ". Remove its label {} after the turn: many controllers exclude a node even when that is false",
                        marks::EXCLUDE_FROM_BALANCERS
                    );
                }
            }
        })))
    }

    fn start_message(&self, evicted: usize, unmanaged: usize) -> String {
        let cordoned = format!("cordoned {} under {}", self.name(), self.policy.label());
        if !self.view.evicts_for(self.request) {
            let why = if self.view.only_node { "it is the only node" } else { "drain.mode is Skip" };
            return format!("{cordoned}; its pods stay, because {why}");
        }
        let lost =
            if unmanaged > 0 { format!(" ({unmanaged} with no controller to bring them back)") } else { String::new() };
        let cancel = format!("`kubectl delete nodereboot {}` cancels", self.request.title());
        format!("{cordoned}; evicting {}{lost}. {cancel}", counted(evicted, "pod"))
    }

    /// A pod that is gone may still have its disk attached. Only the disks of pods that stay are excused.
    fn await_detach(&self, tenants: &Tenants, staying: &[&Arc<Pod>]) -> Progress {
        let claims = staying.iter().flat_map(|pod| pod.claims().map(|claim| (pod.home().to_owned(), claim)));
        let excused: Vec<_> = claims.filter_map(|claim| tenants.volumes.get(&claim)).collect();
        let attached: Vec<_> = tenants.attached.iter().filter(|volume| !excused.contains(volume)).collect();
        if attached.is_empty() {
            return Progress::Empty;
        }
        let message =
            format!("waiting for volumes to detach: {}; see `kubectl get volumeattachments`", some_of(attached));
        Progress::Waiting(Remainder { reason: reasons::WAITING_FOR_VOLUMES, message, ..Remainder::default() })
    }

    fn wait_for(&self, remainder: Remainder, left: Option<Duration>) -> Step {
        let Remainder { reason, message, blocked, retry, refusals } = remainder;
        let status = self.amended(|status, _| {
            (status.reason, status.message, status.blocked_pods) = (reason.into(), message, blocked);
            status.refusals = refusals.unwrap_or_else(|| self.status.refusals.clone());
        });
        self.report_or_wait(status, retry.into_iter().chain(left).min())
    }
}
