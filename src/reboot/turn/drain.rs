//! From the cordon to an empty node.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    marks,
    node_reboot::{Outcome, Phase, Stage, Turn},
    values::show_duration,
};

use super::{
    active::ActiveTurn,
    drain_state::{DrainState, DrainWait},
    step::Step,
};
use crate::{
    cluster::meta::Meta,
    disruption::pod::Pod,
    reboot::{
        drain::{
            filter::{self, PodAction},
            workloads::NodeWorkloads,
        },
        model::{node_marks, objects::Node, reasons::Reason},
    },
    text::{counted, some_of},
};

pub fn dead_kubelet_advice(node: &str) -> String {
    format!(
        "{node} is not Ready, and only its kubelet can confirm that a pod has stopped. Bring the kubelet back. Or switch \
         the machine off, and only then run `kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute`"
    )
}

impl ActiveTurn<'_> {
    pub fn time_out_drain(&self, node: &Node) -> Option<Step> {
        if self.drain_time_left().is_some() || self.is_waiting_for_job() {
            return None;
        }
        let (limit, why) = (show_duration(self.drain_limit()), &self.status.message);
        // The queue sees when an inhibitor goes, so there is no need to wait for drain.retryAfter.
        let blocker = self.view.executor_blocker(node);
        Some(match blocker.filter(|blocker| Some(blocker.reason) == Reason::of(&self.status.reason)) {
            Some(blocker) => self.end(Outcome::Held, blocker.reason, blocker.message),
            None => self.end(
                Outcome::TimedOut,
                Reason::DrainTimedOut,
                format!("the drain did not finish in {limit}: {why}"),
            ),
        })
    }

    pub fn report_drained(&self) -> Step {
        self.report(self.entering(Phase::Drained, Stage::Drained, Reason::Drained, self.drained_message()))
    }

    /// No timeout and no blocker ends this: somebody may be working on the machine.
    pub fn stay_drained(&self, node: &Arc<Node>) -> Step {
        let is_released = self.request.is_released() || self.request.is_cancelled();
        let released = is_released.then(|| format!("{} is released", self.name()));
        if let Some(why) = released.or_else(|| self.view.node_state(node).fault_cleared(self.request)) {
            return self.report(self.entering_checks(why));
        }
        match self.view.workloads.as_ref().map(|workloads| self.empty_node(node, workloads)) {
            Err(error) => self.mark(node).unwrap_or_else(|| self.wait_for_view(error, None)),
            Ok(DrainState::Act(step)) => step,
            Ok(DrainState::Waiting(wait)) => self.report_drain_wait(wait, None),
            Ok(DrainState::Empty) => {
                let message = self.drained_message();
                self.report_drain_wait(DrainWait::new(Reason::Drained, message), None)
            }
        }
    }

    fn drained_message(&self) -> String {
        let fault = self.request.spec.fault.as_ref().filter(|_| self.request.is_repair());
        let clears = fault.map(|fault| format!("it no longer has {fault}, or ")).unwrap_or_default();
        format!(
            "{0} is drained, and stays cordoned until {clears}`keelson release {0}`{1}",
            self.name(),
            self.returned_pods()
        )
    }

    /// Cordon, leave the load balancers, evict, and wait for the volumes, in that order.
    pub fn empty_node(&self, node: &Arc<Node>, workloads: &NodeWorkloads) -> DrainState {
        if let Some(step) = self.mark(node).or_else(|| self.record_workloads(node, workloads)) {
            return DrainState::Act(step);
        }
        if self.turn.left_balancers_at.is_none() {
            return self.surge_local_pods(workloads);
        }
        let closed = self.turn.left_balancers_at.as_ref().filter(|_| self.turn.stage == Stage::Evicting);
        if let Some((message, retry)) = self.await_balancers(node, true, closed) {
            return DrainState::Waiting(DrainWait {
                retry,
                ..DrainWait::new(Reason::WaitingForLoadBalancers, message)
            });
        }
        if !self.view.evicts_for(self.request) {
            return DrainState::Empty;
        }
        let filter = self.view.filter(workloads, Some(self.turn));
        let (staying, going): (Vec<_>, Vec<_>) =
            workloads.pods.iter().partition(|pod| filter.action(pod) == PodAction::Stays);
        if going.is_empty() {
            // No rule above can excuse these, whatever it makes of the pod.
            if let Some(pod) = workloads.pods.iter().find(|pod| filter.forbids_reboot(pod)) {
                let message = format!("pod {} was on the node before the cordon, and has not gone", pod.path());
                return DrainState::Waiting(DrainWait::new(Reason::Evicting, message));
            }
            let pdb_shortfall = |pod: &Pod| filter.pdb_shortfall(pod, &workloads.pods, &workloads.pdbs);
            let exposed = staying.iter().map(|pod| pod.as_ref());
            let blocked = filter::blocked(
                exposed,
                pdb_shortfall,
                &workloads.pdbs,
                &self.status.blocked_pods,
                self.view.clock.now,
            );
            return match filter::describe(&blocked) {
                Some(message) => {
                    DrainState::Waiting(DrainWait { blocked, ..DrainWait::new(Reason::EvictionBlocked, message) })
                }
                None => self.await_detach(workloads, &staying),
            };
        }

        self.evict(workloads, &going)
    }

    /// Stores which pods were there at the cordon, and what each owner had ready before any of them is evicted.
    pub fn record_workloads(&self, node: &Node, workloads: &NodeWorkloads) -> Option<Step> {
        let starting = self.turn.stage == Stage::Starting;
        let filter = self.view.filter(workloads, Some(self.turn));
        let mut turn = Turn { stage: if starting { Stage::Evicting } else { self.turn.stage }, ..self.turn.clone() };
        if turn.left_balancers_at.is_none() && self.may_leave_balancers(node) {
            turn.left_balancers_at = Some(self.view.clock.served.clone());
        }
        if !turn.pods_listed {
            if !workloads.are_pods_live {
                return Some(Step::Wait(None));
            }
            let may_leave = workloads.pods.iter().filter(|pod| !pod.is_mirror());
            (turn.pods_at_cordon, turn.pods_listed) = (may_leave.map(|pod| pod.uid().into()).collect(), true);
        }
        let (mut evicted, mut unmanaged) = (0, 0);
        for pod in &workloads.pods {
            let leaves = filter.action(pod) != PodAction::Stays;
            evicted += usize::from(leaves);
            unmanaged += usize::from(leaves && pod.controller().is_none() && !pod.is_finished());
            // Kubernetes calls no pod of a dead node ready, so there its containers say how it was.
            let was_well = pod.is_serving() || (self.turn.is_undrained && pod.is_running_without_problem());
            if starting && was_well && pod.is_static() {
                turn.static_pods.push(pod.path());
            }
            let list = match pod.daemon_set() {
                Some(_) if starting && was_well => &mut turn.daemons,
                None if leaves && !pod.is_finished() => &mut turn.displaced,
                _ => continue,
            };
            let workload = filter.owner(pod).and_then(|owner| owner.workload.as_ref());
            list.extend(workload.filter(|workload| list.iter().all(|known| known.uid != workload.uid)).cloned());
        }
        if turn == *self.turn {
            return None;
        }
        Some(self.report(self.amended(|status, stored| {
            *stored = turn;
            if starting {
                (status.phase, status.reason) = (Phase::Draining, Reason::Evicting.into());
                status.message = self.start_message(evicted, unmanaged);
                if node_marks::found_false_exclusion(node) {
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
            let why = match self.view.only_node {
                _ if self.turn.is_undrained => "it is not Ready",
                true => "it is the only node",
                false => "drain.mode is Skip",
            };
            return format!("{cordoned}; its pods stay, because {why}");
        }
        let lost =
            if unmanaged > 0 { format!(" ({unmanaged} with no controller to bring them back)") } else { String::new() };
        let cancel = format!("`kubectl delete nodereboot {}` cancels", self.request.name());
        format!("{cordoned}; evicting {}{lost}. {cancel}", counted(evicted, "pod"))
    }

    /// A pod that is gone may still have its disk attached. Only the disks of pods that stay are excused.
    fn await_detach(&self, workloads: &NodeWorkloads, staying: &[&Arc<Pod>]) -> DrainState {
        let claims = staying.iter().flat_map(|pod| pod.claims().map(|claim| (pod.namespace().to_owned(), claim)));
        let excused: Vec<_> = claims.filter_map(|claim| workloads.volumes.get(&claim)).collect();
        let attached: Vec<_> = workloads.attached.iter().filter(|volume| !excused.contains(volume)).collect();
        if attached.is_empty() {
            return DrainState::Empty;
        }
        let message =
            format!("waiting for volumes to detach: {}; see `kubectl get volumeattachments`", some_of(attached));
        DrainState::Waiting(DrainWait::new(Reason::WaitingForVolumes, message))
    }

    /// Only a kubelet can say that a pod has stopped.
    fn dead_kubelet(&self) -> Option<String> {
        self.view.objects.node.as_ref().filter(|node| !node.status.ready)?;
        let pods =
            self.view.workloads.as_ref().ok()?.pods.iter().filter(|pod| pod.is_terminating() && !pod.is_finished());
        Some(some_of(pods.map(|pod| pod.path())))
            .filter(|pods| !pods.is_empty())
            .map(|pods| format!("these pods cannot finish terminating: {pods}. {}", dead_kubelet_advice(self.name())))
    }

    pub fn report_drain_wait(&self, wait: DrainWait, left: Option<Duration>) -> Step {
        let DrainWait { reason, message, blocked, retry, refusals } = wait;
        let (reason, message) =
            self.dead_kubelet().map_or((reason, message), |message| (Reason::NodeNotReady, message));
        let status = self.amended(|status, _| {
            (status.reason, status.message, status.blocked_pods) = (reason.into(), message, blocked);
            status.refusals = refusals.unwrap_or_else(|| self.status.refusals.clone());
        });
        self.report_or_wait(status, retry.into_iter().chain(left).min())
    }
}
