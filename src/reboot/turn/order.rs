//! From an empty node to a new boot. An order can be taken back until the agent claims it, and never after.

use std::{sync::Arc, time::Duration};

use super::{Ongoing, Step, teardown};
use crate::{
    api::{
        node_agent::{Claim, Need, Order},
        node_reboot::{Ending, Outcome, Phase, Stage},
        values::{show_duration, stored_deadline, stored_time},
    },
    cluster::stored::Stored,
    reboot::{objects::Node, reasons},
};

/// Also the clock skew between operator and agent that an order bears.
const CLAIMED_WITHIN: Duration = Duration::from_secs(120);

impl Ongoing<'_> {
    fn claim_window(&self) -> Duration {
        CLAIMED_WITHIN.min(self.policy.reboot_timeout)
    }

    pub(super) fn give_order(&self, node: &Node, left: Duration) -> Step {
        let absence = self.view.standing(node).agent_absence();
        let Some(agent) = self.fenced_agent().filter(|_| absence.is_none()) else {
            return self.wait(reasons::WAITING_FOR_AGENT, absence.unwrap_or_default(), Some(left));
        };
        if let Some(hold) = self.view.standing(node).host_objection() {
            return self.wait(hold.reason, hold.message, Some(left));
        }
        let asking =
            agent.status.iter().flat_map(|status| &status.triggers).filter(|trigger| trigger.need == Need::Required);
        let order = Order {
            turn: self.turn.id.clone(),
            node_uid: node.id().into(),
            boot_id: node.boot_id().into(),
            claim_by: stored_deadline(self.view.clock.now, self.claim_window()),
            expires_at: stored_deadline(self.view.clock.now, self.policy.reboot_timeout),
            triggers: asking.map(|trigger| trigger.name.clone()).collect(),
        };
        Step::Order { agent: agent.clone(), order }
    }

    /// The NodeAgent is the truth about the order. The status follows it, even out of a step back that came too late.
    pub(super) fn catch_up_with_order(&self) -> Option<Step> {
        let agent = self.fenced_agent()?;
        let order = agent.spec.order.as_ref()?;
        let behind = match self.turn.ending.as_ref().map(|ending| ending.outcome) {
            None => matches!(self.turn.stage, Stage::Starting | Stage::Evicting),
            Some(Outcome::Held | Outcome::TimedOut | Outcome::Cancelled) => {
                matches!(self.turn.stage, Stage::Starting | Stage::Evicting | Stage::Ordered)
                    && agent.claim().is_some_and(|claim| claim.refusal.is_none())
            }
            Some(_) => false,
        };
        if !behind {
            return None;
        }
        let mut status =
            self.entering(Phase::Rebooting, Stage::Ordered, reasons::WAITING_FOR_BOOT, self.ordered_message());
        if let Some(turn) = &mut status.turn {
            (turn.boot_id, turn.triggers, turn.ending) = (Some(order.boot_id.clone()), order.triggers.clone(), None);
        }
        Some(self.report(status))
    }

    fn ordered_message(&self) -> String {
        let limit = show_duration(self.policy.reboot_timeout);
        format!("ordered {} to reboot; it has {limit} to show a new boot id{}", self.name(), self.stowaways())
    }

    /// If the NodeAgent was taken away, nobody knows whether its order was claimed, so it counts as claimed.
    pub(super) fn may_still_reboot(&self) -> bool {
        let records = &self.view.records;
        let same_boot = |node: &Node| self.request.means(node.id()) && !self.has_rebooted(node);
        let order_lost = self.turn.stage == Stage::Ordered
            && self.fenced_agent().is_none()
            && self.turn.ending.as_ref().is_none_or(|ending| ending.reason == reasons::REBOOT_TIMED_OUT)
            && records.node.as_deref().is_some_and(same_boot)
            && !teardown::is_abandoned(records, &self.turn.id);
        order_lost || teardown::is_in_flight(records, &self.turn.id)
    }

    fn has_rebooted(&self, node: &Node) -> bool {
        !node.boot_id().is_empty() && self.turn.boot_id.as_deref() != Some(node.boot_id())
    }

    /// The node may have been down, and has not passed its own checks since. Without the fence, `keelson cleanup` is at work.
    pub(super) fn owes_checks(&self, node: &Node) -> bool {
        let may_have_been_down = match self.turn.stage {
            Stage::Ordered => self.has_rebooted(node),
            stage => matches!(stage, Stage::Drained | Stage::Booted),
        };
        may_have_been_down && self.fenced_agent().is_some()
    }

    /// A node that boots after its turn has failed must pass the same checks as any other.
    pub(super) fn check_late_return(&self, ending: &Ending) -> Option<Step> {
        let records = &self.view.records;
        let node = records.node.as_deref().filter(|node| self.request.means(node.id()))?;
        let is_late =
            ending.reason == reasons::REBOOT_TIMED_OUT && self.turn.stage == Stage::Ordered && self.has_rebooted(node);
        let is_still_ours = node.marked_by() == Some(&self.turn.id) || self.fenced_agent().is_some();
        if !is_late || !is_still_ours || teardown::is_abandoned(records, &self.turn.id) {
            return None;
        }
        let message = format!("{} has booted after rebootTimeout; waiting for it and its DaemonSets", self.name());
        let mut status = self.entering(Phase::Failed, Stage::Booted, reasons::WAITING_FOR_NODE, message);
        status.finished_at.get_or_insert(stored_time(self.view.clock.now));
        status.turn.iter_mut().for_each(|turn| (turn.ending, turn.returned_late) = (None, true));
        Some(self.report(status))
    }

    pub(super) fn await_boot(self, node: &Arc<Node>) -> Step {
        let name = self.name();
        if self.has_rebooted(node) {
            let message = format!("{name} has booted; waiting for it and its DaemonSets");
            return self.report(self.entering(Phase::Recovering, Stage::Booted, reasons::WAITING_FOR_NODE, message));
        }
        if let Some(refusal) = self.fenced_agent().and_then(|agent| agent.claim()?.refusal.as_ref()) {
            let message = format!("{name} refused to reboot: {refusal}");
            return match self.view.standing(node).host_objection() {
                _ if !Claim::blames_inhibitor(refusal) => self.end(Outcome::Failed, reasons::REBOOT_REFUSED, message),
                // The queue sees when this inhibitor goes. Of another, only the next attempt can tell.
                Some(hold) => self.end(Outcome::Held, hold.reason, hold.message),
                None => self.end(Outcome::TimedOut, reasons::INHIBITED, message),
            };
        }
        if !self.may_still_reboot() {
            return self.await_claim(node);
        }
        let Some(left) = self.time_left(self.policy.reboot_timeout) else {
            let limit = show_duration(self.policy.reboot_timeout);
            return self.end(
                Outcome::Failed,
                reasons::REBOOT_TIMED_OUT,
                format!("{name} showed no new boot id in {limit}"),
            );
        };
        let message = match self.request.is_cancelled() {
            true => {
                format!("cancelled too late: the agent has the order, so {name} stays cordoned until it has rebooted")
            }
            false => self.status.message.clone(),
        };
        self.mark(node).unwrap_or_else(|| self.wait(reasons::WAITING_FOR_BOOT, message, Some(left)))
    }

    /// The agent claims no order under an inhibitor. It is taken back, so that the wait is no part of `rebootTimeout`
    /// and the next order follows a check of its own.
    fn yield_to_inhibitor(&self, node: &Node) -> Option<Step> {
        let (agent, hold) = (self.fenced_agent()?, self.view.standing(node).host_objection());
        if agent.spec.order.is_some() {
            return hold.filter(|hold| hold.reason == reasons::INHIBITED).map(|_| Step::Withdraw(agent.clone()));
        }
        let message =
            hold.map_or_else(|| "its order was taken back for a shutdown inhibitor".into(), |hold| hold.message);
        let mut status = self.entering(Phase::Draining, Stage::Evicting, reasons::INHIBITED, message);
        status.turn.iter_mut().for_each(|turn| turn.boot_id = None);
        Some(self.report(status))
    }

    fn await_claim(&self, node: &Arc<Node>) -> Step {
        if let Some(step) = self.step_back_if_held(node) {
            return step;
        }
        if !node.spec.unschedulable || node.marked_by().is_some_and(|turn| turn != self.turn.id) {
            return self.end(
                Outcome::Held,
                reasons::INTERRUPTED,
                "the cordon was lifted before the agent took the order",
            );
        }
        if let Some(step) = self.yield_to_inhibitor(node) {
            return step;
        }
        if let Some(left) = self.time_left(self.claim_window()) {
            return Step::Wait(Some(left));
        }
        match self.view.standing(node).agent_absence() {
            Some(absence) => self.end(Outcome::Held, reasons::NO_AGENT, absence),
            None => {
                let message =
                    format!("the agent on {} did not take the order in time; check the node's clock", self.name());
                self.end(Outcome::TimedOut, reasons::ORDER_NOT_CLAIMED, message)
            }
        }
    }
}
