//! One machine's power cycle. Pure: a view in, the next step out. Nothing is remembered between steps.
//!
//! ```text
//! PoweringOff > Off: taint, delete the pods > Detaching > PoweringOn > On > Booted: untaint > Done
//! ```
//!
//! The taint and the deletions are only ever decided from a view in which the machine has just said `Off`.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    NodeAgent, NodePower, marks,
    node_power::{NodePowerStatus, PowerCycle, PowerOrder, PowerStage, PowerState},
    values::{show_duration, stored_time},
};
use serde_json::json;

use super::{executor::Reset, node::PowerNode, status, view::PowerView};
use crate::{
    cluster::{meta::Meta, write::Write},
    disruption::{out_of_service, pod::Pod},
    text::{counted, some_of},
};

const POLL: Duration = Duration::from_millis(500);
/// For a boot, and for any stage that has passed its timeout.
const SLOW_POLL: Duration = Duration::from_secs(5);
/// A machine's controller accepts a reset first, and carries it out later.
const RESET_LANDS_WITHIN: Duration = Duration::from_secs(60);
const CHECKED_EVERY: Duration = Duration::from_secs(300);

#[derive(Clone, Debug)]
pub enum PowerStep {
    Record(Box<NodePowerStatus>),
    Finalizer(Write),
    Reset(Reset),
    Taint(Write),
    Untaint(Write),
    /// With no grace period. The status is recorded once they have all been deleted.
    DeletePods(Vec<Arc<Pod>>, Box<NodePowerStatus>),
    /// Until something changes, or for this long.
    Wait(Duration),
}

/// The order of the turn that the NodeAgent carries.
pub fn fenced_order(agent: Option<&NodeAgent>) -> Option<&PowerOrder> {
    let spec = &agent?.spec;
    spec.power_order.as_deref().filter(|order| spec.turn.as_ref() == Some(&order.turn))
}

pub fn open_cycle(power: &NodePower) -> Option<&PowerCycle> {
    power.cycle().filter(|cycle| !cycle.stage.is_finished())
}

pub fn untaint(node: &PowerNode) -> Option<Write> {
    out_of_service::removal(&node.metadata, &node.spec.taints).map(|patch| Write::patch_if_unchanged(node, patch))
}

pub fn next(view: &PowerView) -> PowerStep {
    let Some(cycle) = open_cycle(&view.power) else { return view.between_cycles() };
    let order = fenced_order(view.agent.as_deref()).filter(|order| order.turn == cycle.turn);
    match order.zip(view.node.as_deref().filter(|node| node.uid() == cycle.node_uid)) {
        Some((order, node)) => OpenCycle { view, cycle, order, node }.next(),
        None => view.untaint().unwrap_or_else(|| view.abandon(cycle)),
    }
}

impl PowerView {
    fn untaint(&self) -> Option<PowerStep> {
        self.node.as_deref().and_then(untaint).map(PowerStep::Untaint)
    }

    fn finalizer(&self, is_present: bool) -> Option<PowerStep> {
        let metadata = &self.power.metadata;
        (marks::has_finalizer(metadata, marks::TURN_FINALIZER) != is_present).then(|| {
            let finalizers = marks::finalizers(metadata, marks::TURN_FINALIZER, is_present);
            PowerStep::Finalizer(Write::patch_if_unchanged(
                &*self.power,
                json!({"metadata": {"finalizers": finalizers}}),
            ))
        })
    }

    fn record_or_wait(&self, status: NodePowerStatus, wait: Duration) -> PowerStep {
        if self.power.status.as_ref() == Some(&status) {
            PowerStep::Wait(wait)
        } else {
            PowerStep::Record(status.into())
        }
    }

    fn entering(&self, cycle: &PowerCycle, stage: PowerStage, message: String) -> Box<NodePowerStatus> {
        let cycle = PowerCycle { stage, since: stored_time(self.now), message, ..cycle.clone() };
        status::of(self, Some(cycle), false).into()
    }

    fn between_cycles(&self) -> PowerStep {
        let last = self.power.cycle();
        let is_new = |order: &&PowerOrder| {
            last.is_none_or(|cycle| cycle.turn != order.turn) && !order.is_withdrawn && self.now <= order.claim_by.0
        };
        let order = fenced_order(self.agent.as_deref()).filter(is_new).filter(|_| !self.power.is_terminating());
        if let Some(step) =
            self.untaint().or_else(|| order.map(|order| self.claim(order))).or_else(|| self.finalizer(false))
        {
            return step;
        }
        // A cycle that may have left the machine off stays on record until the machine is back.
        let was_cut_short = |cycle: &PowerCycle| matches!(cycle.stage, PowerStage::Failed | PowerStage::Abandoned);
        let may_still_go_off = last.is_some_and(|it| was_cut_short(it) && !self.is_older(it, RESET_LANDS_WITHIN));
        let is_back = |cycle: &&PowerCycle| match &self.node {
            _ if !was_cut_short(cycle) => false,
            // Its turn has yet to count the attempt.
            _ if fenced_order(self.agent.as_deref()).is_some_and(|order| order.turn == cycle.turn) => false,
            _ if may_still_go_off || self.state() == Ok(PowerState::Off) => false,
            Some(node) => node.has_booted_since(&cycle.boot_id),
            None => self.state() == Ok(PowerState::On),
        };
        let status = status::of(self, last.filter(|cycle| !is_back(cycle)).cloned(), false);
        self.record_or_wait(status, if may_still_go_off { SLOW_POLL } else { CHECKED_EVERY })
    }

    /// Whether the cycle has been in its stage for longer than `limit`.
    fn is_older(&self, cycle: &PowerCycle, limit: Duration) -> bool {
        self.now.duration_since(cycle.since.0).try_into().is_ok_and(|took: Duration| took > limit)
    }

    /// Why the machine must not be switched off on this order.
    fn objection(&self, order: &PowerOrder) -> Option<String> {
        let name = self.power.name();
        let why = match self.node.as_deref().filter(|node| node.uid() == order.node_uid) {
            None => "was deleted",
            _ if order.is_withdrawn => "is no longer to be switched off",
            Some(node) if node.has_booted_since(&order.boot_id) => "has rebooted by itself",
            Some(node) if order.is_not_ready && node.status.ready => "is Ready again",
            Some(node) if !node.spec.unschedulable => "was uncordoned",
            Some(_) => return self.state().err().map(|error| error.message),
        };
        Some(format!("{name} {why}"))
    }

    fn claim(&self, order: &PowerOrder) -> PowerStep {
        let cycle = PowerCycle {
            turn: order.turn.clone(),
            node_uid: order.node_uid.clone(),
            system_uuid: self.uuid().map(|uuid| uuid.to_string()).unwrap_or_default(),
            boot_id: order.boot_id.clone(),
            stage: PowerStage::PoweringOff,
            since: stored_time(self.now),
            message: String::new(),
        };
        match self.objection(order) {
            Some(objection) => PowerStep::Record(self.entering(&cycle, PowerStage::Refused, objection)),
            None => self.finalizer(true).unwrap_or_else(|| {
                PowerStep::Record(self.entering(&cycle, PowerStage::PoweringOff, powering_off(self.power.name())))
            }),
        }
    }

    /// With no turn, a person may be at work on the machine, so it gets no further reset.
    fn abandon(&self, cycle: &PowerCycle) -> PowerStep {
        let name = self.power.name();
        PowerStep::Record(match cycle.stage {
            PowerStage::Booted => self.entering(cycle, PowerStage::Done, format!("{name} has booted")),
            stage => {
                let message =
                    format!("the turn of {name} ended before it was back; if its machine is off, switch it on");
                // A machine that is booting keeps the time at which it was switched on.
                let since = if stage == PowerStage::On { cycle.since.clone() } else { stored_time(self.now) };
                status::of(
                    self,
                    Some(PowerCycle { stage: PowerStage::Abandoned, since, message, ..cycle.clone() }),
                    false,
                )
                .into()
            }
        })
    }
}

fn powering_off(name: &str) -> String {
    format!("waiting for the machine of {name} to report Off")
}

/// A cycle whose turn and Node are still there.
struct OpenCycle<'a> {
    view: &'a PowerView,
    cycle: &'a PowerCycle,
    order: &'a PowerOrder,
    node: &'a PowerNode,
}

impl OpenCycle<'_> {
    fn timeout(&self) -> Duration {
        Duration::from_secs(self.order.stage_timeout_seconds)
    }

    fn is_overdue(&self) -> bool {
        self.view.is_older(self.cycle, self.timeout())
    }

    fn enter(&self, stage: PowerStage, message: String) -> PowerStep {
        let mut cycle = self.cycle.clone();
        // It may have rebooted by itself since the order, and that boot is no proof of this one.
        if matches!(stage, PowerStage::Off | PowerStage::PoweringOn) {
            cycle.boot_id.clone_from(&self.node.status.boot_id);
        }
        PowerStep::Record(self.view.entering(&cycle, stage, message))
    }

    fn with_error(&self, message: String) -> String {
        let error = self.view.state().err().or(self.view.reset_error.clone());
        error.map(|error| format!("{message}: {error}")).unwrap_or(message)
    }

    fn wait(&self, message: String) -> PowerStep {
        let is_booting = self.cycle.stage == PowerStage::On && self.view.state() != Ok(PowerState::Off);
        let cycle = PowerCycle { message: self.with_error(message), ..self.cycle.clone() };
        let status = status::of(self.view, Some(cycle), self.is_overdue() && !is_booting);
        self.view.record_or_wait(status, if is_booting || self.is_overdue() { SLOW_POLL } else { POLL })
    }

    fn reset_or_wait(&self, reset: Reset, is_due: bool, message: String) -> PowerStep {
        match self.wait(message) {
            PowerStep::Wait(_) if is_due && self.view.may_reset => PowerStep::Reset(reset),
            step => step,
        }
    }

    fn next(&self) -> PowerStep {
        let (name, state) = (self.node.name(), self.view.state().ok());
        let (is_off, has_booted) = (state == Some(PowerState::Off), self.node.has_booted_since(&self.cycle.boot_id));
        let is_on = state == Some(PowerState::On) || (has_booted && !is_off);
        let booting = || format!("the machine of {name} is on; waiting for a new boot id");
        let becoming_ready = || format!("waiting for {name} to be Ready");
        let powering_on = || format!("waiting for the machine of {name} to report On");
        match self.cycle.stage {
            PowerStage::PoweringOff if is_off => {
                self.enter(PowerStage::Off, format!("the machine of {name} has reported Off"))
            }
            // While it cannot be read it may be off, and must not be forgotten.
            PowerStage::PoweringOff if self.is_overdue() && state.is_some() => self.give_up(),
            PowerStage::PoweringOff => {
                self.reset_or_wait(Reset::ForceOff, self.view.objection(self.order).is_none(), powering_off(name))
            }
            PowerStage::Off if is_off && self.order.is_not_ready => self.take_out_of_service(),
            PowerStage::Off if is_off => self.enter(PowerStage::PoweringOn, powering_on()),
            // Somebody else has switched it on, and it may run the pods that it still has.
            PowerStage::Off if is_on || state.is_some() => self.view.untaint().unwrap_or_else(|| match is_on {
                true => self.enter(PowerStage::On, booting()),
                false => self.wait(powering_off(name)),
            }),
            PowerStage::Off => {
                self.wait(format!("the machine of {name} must report Off again before its pods are deleted"))
            }
            PowerStage::Detaching | PowerStage::PoweringOn if is_on => self.enter(PowerStage::On, booting()),
            PowerStage::Detaching if self.view.volumes.is_empty() => self.enter(PowerStage::PoweringOn, powering_on()),
            PowerStage::Detaching => self.wait(format!(
                "{name} stays off until these volumes detach: {}; see `kubectl get volumeattachments`",
                some_of(&self.view.volumes)
            )),
            PowerStage::PoweringOn => self.reset_or_wait(Reset::On, is_off, powering_on()),
            // A ForceOff that was sent twice can land after the On. Much later, it is a person's doing.
            PowerStage::On if is_off => {
                self.reset_or_wait(Reset::On, !self.is_overdue(), format!("the machine of {name} has gone off again"))
            }
            PowerStage::On if has_booted => self.enter(PowerStage::Booted, becoming_ready()),
            PowerStage::On => self.wait(booting()),
            // It may need a DaemonSet that does not tolerate the taint, to become Ready at all.
            _ if self.node.status.ready || self.is_overdue() => {
                self.view.untaint().unwrap_or_else(|| self.enter(PowerStage::Done, format!("{name} has booted")))
            }
            _ => self.wait(becoming_ready()),
        }
    }

    /// Not while a ForceOff may still land, since nothing would switch the machine on again.
    fn give_up(&self) -> PowerStep {
        if self.view.since_last_reset < RESET_LANDS_WITHIN.min(self.timeout()) {
            return PowerStep::Wait(POLL);
        }
        match self.view.objection(self.order).filter(|_| self.view.state() == Ok(PowerState::On)) {
            Some(objection) => self.enter(PowerStage::Refused, objection),
            None => {
                let (name, limit) = (self.node.name(), show_duration(self.timeout()));
                self.enter(
                    PowerStage::Failed,
                    self.with_error(format!("the machine of {name} did not report Off in {limit}")),
                )
            }
        }
    }

    fn take_out_of_service(&self) -> PowerStep {
        let refusal = self.view.write_error.as_ref().map(|error| format!("{} stays off: {error}", self.node.name()));
        if let Some(record @ PowerStep::Record(_)) = refusal.map(|message| self.wait(message)) {
            return record;
        }
        if let Some(patch) = out_of_service::addition(&self.node.spec.taints, &self.cycle.turn) {
            return PowerStep::Taint(Write::patch_if_unchanged(self.node, patch));
        }
        let pods = Vec::from_iter(self.view.pods.iter().filter(|pod| out_of_service::deletes(pod)).cloned());
        let message = format!("{} is out of service, and had {}", self.node.name(), counted(pods.len(), "pod"));
        PowerStep::DeletePods(pods, self.view.entering(self.cycle, PowerStage::Detaching, message))
    }
}

#[cfg(test)]
mod tests;
