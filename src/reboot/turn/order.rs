//! From an empty node to a new boot. An order can be taken back until the agent claims it, and never after.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    node_agent::{Claim, Order},
    node_reboot::{Ending, NodeRebootStatus, Outcome, Phase, Stage},
    values::{show_duration, stored_deadline, stored_time},
};

use super::{active::ActiveTurn, executor, executor::OrderState, step::Step, traces};
use crate::{
    cluster::meta::Meta,
    reboot::model::{objects::Node, reasons::Reason},
};

/// Also the clock skew between operator and agent that an order bears.
const CLAIMED_WITHIN: Duration = Duration::from_secs(120);

impl ActiveTurn<'_> {
    fn claim_window(&self) -> Duration {
        CLAIMED_WITHIN.min(self.policy.reboot_timeout)
    }

    pub fn await_executor(&self, node: &Node) -> Option<Step> {
        let absence = self.view.executor_absence(node).map(|message| (Reason::WaitingForAgent, message));
        let blocker = || self.view.executor_blocker(node).map(|blocker| (blocker.reason, blocker.message));
        let (reason, message) = absence.or_else(blocker)?;
        Some(match self.turn.has_started_upgrade() {
            true => self.await_executor_after_upgrade(reason, message),
            false => self.wait(reason, message, self.drain_time_left()),
        })
    }

    pub fn give_order(&self, node: &Node) -> Step {
        if self.is_power_cycle() {
            return self.give_power_order(node, self.turn.is_undrained).unwrap_or(Step::Wait(None));
        }
        let Some((agent, needs)) = self.fenced_agent().zip(self.view.node_state(node).needs()) else {
            return self.wait(
                Reason::WaitingForAgent,
                "waiting for the agent to report in this boot".into(),
                self.drain_time_left(),
            );
        };
        let order = Order {
            turn: self.turn.id.clone(),
            node_uid: node.uid().into(),
            boot_id: node.boot_id().into(),
            claim_by: stored_deadline(self.view.clock.now, self.claim_window()),
            expires_at: stored_deadline(self.view.clock.now, self.policy.reboot_timeout),
            triggers: needs.asking(),
        };
        Step::Order { agent: agent.clone(), order }
    }

    /// The NodeAgent is the truth about the order. The status follows it, even out of a step back that came too late.
    pub fn catch_up_with_order(&self) -> Option<Step> {
        let agent = self.fenced_agent()?;
        let order = agent.spec.order.as_ref()?;
        let behind = match self.turn.ending.as_ref().map(|ending| ending.outcome) {
            None => matches!(self.turn.stage, Stage::Starting | Stage::Evicting),
            Some(Outcome::Held | Outcome::TimedOut | Outcome::Cancelled) => {
                matches!(self.turn.stage, Stage::Starting | Stage::Evicting | Stage::Ordered)
                    && OrderState::of(agent) == OrderState::Claimed
            }
            Some(_) => false,
        };
        if !behind {
            return None;
        }
        let mut status =
            self.entering(Phase::Rebooting, Stage::Ordered, Reason::WaitingForBoot, self.ordered_message());
        if let Some(turn) = &mut status.turn {
            (turn.boot_id, turn.triggers, turn.ending) = (Some(order.boot_id.clone()), order.triggers.clone(), None);
        }
        Some(self.report(status))
    }

    fn ordered_message(&self) -> String {
        let limit = show_duration(self.policy.reboot_timeout);
        format!(
            "ordered {} to reboot; its kubelet must report a new boot id within {limit}{}",
            self.name(),
            self.returned_pods()
        )
    }

    /// If the NodeAgent was taken away, nobody knows whether its order was claimed, so it counts as claimed.
    pub fn may_still_reboot(&self) -> bool {
        let objects = &self.view.objects;
        let same_boot = |node: &Node| self.request.is_for_node(node.uid()) && !self.has_rebooted(node);
        let order_lost = self.turn.stage == Stage::Ordered
            && !self.is_power_cycle()
            && self.fenced_agent().is_none_or(|agent| !executor::has_had_order(agent, &self.turn.id))
            && self
                .turn
                .ending
                .as_ref()
                .is_none_or(|ending| Reason::of(&ending.reason) == Some(Reason::RebootTimedOut))
            && objects.node.as_deref().is_some_and(same_boot)
            && !traces::is_abandoned(objects, &self.turn.id);
        order_lost || traces::is_in_flight(objects, &self.turn.id)
    }

    pub fn has_rebooted(&self, node: &Node) -> bool {
        !node.boot_id().is_empty() && self.turn.boot_id.as_deref() != Some(node.boot_id())
    }

    /// The node may have been down, and has not passed its own checks since. Without the fence, `keelson cleanup` is at work.
    pub fn owes_checks(&self, node: &Node) -> bool {
        let may_have_been_down = match self.turn.stage {
            Stage::Evicting | Stage::Ordered | Stage::Booted if self.turn.has_started_upgrade() => return true,
            Stage::Ordered => self.has_rebooted(node) || self.claimed_cycle().is_some(),
            stage => matches!(stage, Stage::Drained | Stage::Booted),
        };
        may_have_been_down && self.fenced_agent().is_some()
    }

    /// A node that boots after its turn has failed must pass the same checks as any other.
    pub fn check_late_return(&self, ending: &Ending) -> Option<Step> {
        let objects = &self.view.objects;
        let node = objects.node.as_deref().filter(|node| self.request.is_for_node(node.uid()))?;
        let is_late = Reason::of(&ending.reason) == Some(Reason::RebootTimedOut)
            && self.turn.stage == Stage::Ordered
            && self.has_rebooted(node);
        let is_still_ours = node.marked_by() == Some(&self.turn.id) || self.fenced_agent().is_some();
        if !is_late || !is_still_ours || traces::is_abandoned(objects, &self.turn.id) {
            return None;
        }
        let message = format!("{} has booted after rebootTimeout; waiting for it and its DaemonSets", self.name());
        let mut status = self.entering(Phase::Failed, Stage::Booted, Reason::WaitingForNode, message);
        status.finished_at.get_or_insert(stored_time(self.view.clock.now));
        status.turn.iter_mut().for_each(|turn| (turn.ending, turn.returned_late) = (None, true));
        Some(self.report(status))
    }

    pub fn entering_checks(&self, what: String) -> NodeRebootStatus {
        self.entering(
            Phase::Recovering,
            Stage::Booted,
            Reason::WaitingForNode,
            format!("{what}; waiting for it and its DaemonSets"),
        )
    }

    pub fn await_boot(&self, node: &Arc<Node>) -> Step {
        let name = self.name();
        if let Some(power) = &self.turn.power {
            return self.await_power_cycle(node, power);
        }
        if self.has_rebooted(node) {
            return self.report(self.entering_checks(format!("{name} has booted")));
        }
        if let Some(OrderState::Refused(refusal)) = self.fenced_agent().map(|agent| OrderState::of(agent)) {
            let message = format!("{name} refused to reboot: {refusal}");
            return match self.view.executor_blocker(node) {
                _ if !Claim::blames_inhibitor(refusal) => self.end(Outcome::Failed, Reason::RebootRefused, message),
                _ if self.turn.has_started_upgrade() => {
                    self.fenced_agent().map_or(Step::Wait(None), |it| Step::WithdrawOrder(it.clone()))
                }
                // The queue sees when this inhibitor goes. Of another, only the next attempt can tell.
                Some(blocker) => self.end(Outcome::Held, blocker.reason, blocker.message),
                None => self.end(Outcome::TimedOut, Reason::ShutdownInhibited, message),
            };
        }
        if !self.may_still_reboot() {
            return self.await_claim(node);
        }
        let Some(left) = self.time_left(self.policy.reboot_timeout) else {
            let delay = self.view.node_state(node).fallback_delay().map(|delay| Step::Wait(Some(delay)));
            if let Some(step) = delay.or_else(|| self.fall_back_to_power_cycle(node)) {
                return step;
            }
            let limit = show_duration(self.policy.reboot_timeout);
            return self.end(
                Outcome::Failed,
                Reason::RebootTimedOut,
                format!("{name} showed no new boot id in {limit} (rebootTimeout), so it is down or has not rebooted; check its console"),
            );
        };
        let message = match self.request.is_cancelled() {
            true => {
                format!(
                    "cancelled too late: the agent has already accepted the order to reboot, so {name} stays cordoned until it has rebooted"
                )
            }
            false => self.status.message.clone(),
        };
        self.mark(node).unwrap_or_else(|| self.wait(Reason::WaitingForBoot, message, Some(left)))
    }

    /// The agent claims no order under an inhibitor. It is taken back, so that the wait is no part of `rebootTimeout`
    /// and the next order follows a check of its own.
    fn yield_to_inhibitor(&self, node: &Node) -> Option<Step> {
        let (agent, blocker) = (self.fenced_agent()?, self.view.executor_blocker(node));
        if agent.spec.order.is_some() {
            return blocker
                .filter(|blocker| blocker.reason == Reason::ShutdownInhibited)
                .map(|_| Step::WithdrawOrder(agent.clone()));
        }
        let message = blocker.map_or_else(
            || "the reboot was put off, because the node had a shutdown inhibitor or was uncordoned".into(),
            |blocker| blocker.message,
        );
        let phase = if self.turn.has_started_upgrade() { Phase::Upgrading } else { Phase::Draining };
        let mut status = self.entering(phase, Stage::Evicting, Reason::ShutdownInhibited, message);
        status.turn.iter_mut().for_each(|turn| turn.boot_id = None);
        Some(self.report(status))
    }

    fn await_claim(&self, node: &Arc<Node>) -> Step {
        if let Some(step) = self.step_back_if_blocked(node) {
            return step;
        }
        if self.turn.has_started_upgrade() && !node.spec.unschedulable {
            // It cannot step back, so it cordons the node and checks it again.
            let order = self.fenced_agent().filter(|agent| agent.spec.order.is_some());
            if let Some(step) =
                order.map(|agent| Step::WithdrawOrder(agent.clone())).or_else(|| self.yield_to_inhibitor(node))
            {
                return step;
            }
        }
        if !node.spec.unschedulable || node.marked_by().is_some_and(|turn| turn != self.turn.id) {
            return self.end(
                Outcome::Held,
                Reason::Interrupted,
                "somebody uncordoned the node before the agent accepted the order to reboot",
            );
        }
        if let Some(step) = self.yield_to_inhibitor(node) {
            return step;
        }
        if let Some(left) = self.time_left(self.claim_window()) {
            return Step::Wait(Some(left));
        }
        match self.view.executor_absence(node) {
            Some(absence) => self.end(Outcome::Held, Reason::NoAgent, absence),
            None => {
                let message = format!(
                    "the agent on {} did not accept the order to reboot in time; check the node's clock",
                    self.name()
                );
                self.end(Outcome::TimedOut, Reason::OrderNotClaimed, message)
            }
        }
    }
}
