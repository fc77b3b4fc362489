//! A NodePower's status, and the Events that a change of it earns. Pure.

use k8s_openapi::api::core::v1::Node;
use keelson_api::{
    NodePower,
    node_power::{NodePowerStatus, PowerCycle, PowerStage, PowerState},
};

use super::view::PowerView;
use crate::cluster::{
    conditions::Conditions,
    events::{PendingEvent, about, reference},
    meta::Meta,
};

#[derive(Clone, Copy, strum::IntoStaticStr)]
enum PowerEventReason {
    OutOfService,
    PowerCheckFailed,
    PowerCycleStalled,
    PoweredOff,
    PoweredOn,
}

pub fn of(view: &PowerView, cycle: Option<PowerCycle>, is_overdue: bool) -> NodePowerStatus {
    let (state, generation) = (view.state(), view.power.metadata.generation);
    let before = view.power.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = Conditions { before, generation, now: view.now };
    let ready = match &state {
        Ok(_) => {
            conditions.make("Ready", true, "Matched", "the machine's controller answers, and its UUID is the Node's")
        }
        Err(error) => conditions.make("Ready", false, error.reason.into(), &error.message),
    };
    let is_left_off = |cycle: &PowerCycle| {
        matches!(cycle.stage, PowerStage::Failed | PowerStage::Abandoned) && state == Ok(PowerState::Off)
    };
    let stalled = match &cycle {
        Some(cycle) if is_left_off(cycle) => {
            let message = format!("the machine of {} is off, and its turn is over; switch it on", view.power.name());
            conditions.make("Stalled", true, "LeftOff", &message)
        }
        Some(cycle) if is_overdue => conditions.make("Stalled", true, &format!("{:?}", cycle.stage), &cycle.message),
        _ => conditions.make("Stalled", false, "NotStalled", ""),
    };
    NodePowerStatus {
        observed_generation: generation,
        power_state: state.ok(),
        cycle,
        conditions: vec![ready, stalled],
    }
}

pub fn events(before: &NodePower, after: &NodePower, node_uid: Option<&str>) -> Vec<PendingEvent> {
    let node = node_uid.map(|uid| reference::<Node>(None, after.name(), Some(uid)));
    let subjects = || Vec::from_iter(about(after).into_iter().chain(node.clone()));
    let is_new =
        |cycle: &&PowerCycle| before.cycle().is_none_or(|it| (&it.turn, it.stage) != (&cycle.turn, cycle.stage));
    let of_stage = after.cycle().filter(is_new).and_then(|cycle| {
        let reason = match cycle.stage {
            PowerStage::Off => PowerEventReason::PoweredOff,
            PowerStage::Detaching => PowerEventReason::OutOfService,
            PowerStage::On => PowerEventReason::PoweredOn,
            _ => return None,
        };
        Some(PendingEvent::normal(subjects(), reason, &cycle.message))
    });
    let problems = [
        ("Ready", "False", PowerEventReason::PowerCheckFailed),
        ("Stalled", "True", PowerEventReason::PowerCycleStalled),
    ];
    let warnings = problems.into_iter().filter_map(|(kind, bad, reason)| {
        let now = after.condition(kind).filter(|it| it.status == bad)?;
        let is_known = before.condition(kind).is_some_and(|it| it.reason == now.reason);
        (!is_known).then(|| PendingEvent::warning(subjects(), reason, &now.message))
    });
    of_stage.into_iter().chain(warnings).collect()
}
