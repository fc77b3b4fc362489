//! A turn that switches its machine off and on. It only orders that; the power controller does it, and says how far it is.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    node_power::{PowerCycle, PowerOrder, PowerStage},
    node_reboot::{Action, Outcome, Phase, Stage, TurnPower},
    values::{show_duration, stored_deadline},
};

use super::{active::ActiveTurn, step::Step};
use crate::{
    cluster::meta::Meta,
    reboot::model::{objects::Node, reasons::Reason},
};

/// For a claim, and then for each stage of the cycle.
const LONGEST_STAGE: Duration = Duration::from_secs(120);

impl<'a> ActiveTurn<'a> {
    pub fn is_power_cycle(&self) -> bool {
        self.request.spec.action == Action::PowerCycle
    }

    /// Its cycle, unless the order was refused, in which case the machine was not touched.
    pub fn claimed_cycle(&self) -> Option<&'a PowerCycle> {
        self.view.objects.cycle_of(&self.turn.id).filter(|cycle| cycle.stage != PowerStage::Refused)
    }

    /// Also if the NodePower that recorded the cycle has been deleted since.
    pub fn has_used_power(&self) -> bool {
        let was_claimed = self.turn.power.as_ref().is_some_and(|power| power.is_claimed);
        self.view.objects.cycle_of(&self.turn.id).map_or(was_claimed, |cycle| cycle.stage != PowerStage::Refused)
    }

    fn stage_timeout(&self) -> Duration {
        LONGEST_STAGE.min(self.policy.reboot_timeout / 2).max(Duration::from_secs(1))
    }

    /// Nothing but the agent can see an inhibitor, and it has no claim here at which to look for one.
    pub fn ask_host(&self) -> Option<Step> {
        let agent = self.fenced_agent().filter(|_| self.is_power_cycle())?;
        let ping = format!("{}-power", self.turn.id);
        (agent.spec.ping.as_ref() != Some(&ping)).then(|| Step::Ping { agent: agent.clone(), ping })
    }

    pub fn give_power_order(&self, node: &Node, is_not_ready: bool) -> Option<Step> {
        let order = PowerOrder {
            turn: self.turn.id.clone(),
            node_uid: node.uid().into(),
            boot_id: node.boot_id().into(),
            claim_by: stored_deadline(self.view.clock.now, self.stage_timeout()),
            stage_timeout_seconds: self.stage_timeout().as_secs(),
            is_not_ready,
            is_withdrawn: false,
        };
        self.fenced_agent().map(|agent| Step::OrderPowerCycle { agent: agent.clone(), order })
    }

    /// In place of failing on `rebootTimeout`.
    pub fn fall_back_to_power_cycle(&self, node: &Node) -> Option<Step> {
        let may = self.view.node_state(node).may_fall_back_to_power_cycle() && !self.request.is_cancelled();
        self.give_power_order(node, true).filter(|_| may)
    }

    /// The NodeAgent and the NodePower are the truth. The status follows them, even out of a step back that came too late.
    pub fn catch_up_with_power_order(&self) -> Option<Step> {
        let order = self.fenced_agent()?.spec.power_order.as_ref().filter(|order| order.turn == self.turn.id)?;
        let is_behind = match self.turn.ending.as_ref().map(|ending| ending.outcome) {
            None => self.turn.power.is_none(),
            Some(Outcome::Held | Outcome::TimedOut | Outcome::Cancelled) => {
                matches!(self.turn.stage, Stage::Evicting | Stage::Ordered) && self.claimed_cycle().is_some()
            }
            Some(_) => false,
        };
        is_behind.then(|| {
            let message = format!(
                "ordered a power cycle of {}, which {}",
                self.name(),
                match order.is_not_ready {
                    true if self.is_power_cycle() => "is not Ready and so was not drained",
                    true => "did not come back from its reboot",
                    false => "is drained",
                }
            );
            let mut status = self.entering(Phase::Rebooting, Stage::Ordered, Reason::PowerCycling, message);
            for turn in status.turn.iter_mut() {
                (turn.boot_id, turn.power, turn.ending) =
                    (Some(order.boot_id.clone()), Some(TurnPower::default()), None);
            }
            self.report(status)
        })
    }

    /// A reboot that fell back to a power cycle has failed whatever becomes of that, and its own order may still fire.
    fn end_unclaimed(&self, reason: Reason, message: String) -> Step {
        match self.is_power_cycle() {
            // So that a Ready node is not drained again and again for a controller that is down.
            true if reason == Reason::OrderNotClaimed => self.end(Outcome::TimedOut, reason, message),
            true => self.end(Outcome::Held, reason, message),
            false => {
                let message = format!("{} passed rebootTimeout, and was not power-cycled: {message}", self.name());
                self.end(Outcome::Failed, Reason::RebootTimedOut, message)
            }
        }
    }

    fn await_power_claim(&self, node: &Node) -> Step {
        if let Some(step) = self.step_back_if_blocked(node).filter(|_| self.is_power_cycle()) {
            return step;
        }
        let standing = self.fenced_agent().filter(|it| it.spec.power_order.as_ref().is_some_and(|it| !it.is_withdrawn));
        if !self.is_power_cycle() && self.fall_back_to_power_cycle(node).is_none() {
            let held = || self.end_unclaimed(Reason::Withdrawn, "a brake of its repair came on".into());
            return standing.map_or_else(held, |agent| Step::WithdrawPowerOrder(agent.clone()));
        }
        let message = "the power controller did not take the order in time; see the pods of keelson-power";
        self.time_left(self.stage_timeout())
            .map_or_else(|| self.end_unclaimed(Reason::OrderNotClaimed, message.into()), |left| Step::Wait(Some(left)))
    }

    pub fn await_power_cycle(&self, node: &Arc<Node>, power: &TurnPower) -> Step {
        let (name, has_rebooted) = (self.name(), self.has_rebooted(node));
        let cycle = self.view.objects.cycle_of(&self.turn.id);
        let is_over = cycle.is_none_or(|cycle| cycle.stage.is_finished());
        let was_carried_out = power.is_claimed || self.claimed_cycle().is_some() || !self.is_power_cycle();
        if has_rebooted && is_over && was_carried_out {
            let mut status = self.entering_checks(format!("{name} has booted"));
            status.was_power_cycled = cycle.is_some_and(|cycle| cycle.stage == PowerStage::Done);
            return self.report(status);
        }
        let Some(cycle) = cycle else {
            let lost =
                format!("the NodePower of {name} no longer records its power cycle; check that its machine is on");
            return if power.is_claimed {
                self.fail_node(Reason::PowerCycleFailed, lost)
            } else {
                self.await_power_claim(node)
            };
        };
        let message = cycle.message.clone();
        match (cycle.stage, self.time_left(self.policy.reboot_timeout)) {
            (PowerStage::Refused, _) => self.end_unclaimed(Reason::PowerCycleRefused, message),
            (PowerStage::Failed | PowerStage::Abandoned, _) => self.fail_node(Reason::PowerCycleFailed, message),
            (_, None) => {
                let limit = show_duration(self.policy.reboot_timeout);
                let message = format!("the power cycle of {name} did not end in {limit} (rebootTimeout): {message}");
                self.fail_node(Reason::PowerCycleFailed, message)
            }
            (_, left) => self.mark(node).unwrap_or_else(|| {
                let status = self.amended(|status, turn| {
                    (status.reason, status.message) = (Reason::PowerCycling.into(), message);
                    turn.power = Some(TurnPower { is_claimed: true });
                });
                self.report_or_wait(status, left)
            }),
        }
    }
}
