//! The write behind each step of a turn. Pure. Each is conditional on what its decision saw.

use keelson_api::{NodeAgent, marks, node_upgrade::JOBS_NAMESPACE, reboot_ledger::Failure};
use serde_json::{Value, json};

use super::{executor, step::Step};
use crate::{
    cluster::{
        ResourceRef,
        write::{Verb, Write},
    },
    reboot::model::{job::Job, ledger::Ledger, node_marks},
};

/// `None` for a step that writes nothing, or whose writes depend on an answer.
pub fn of_step(step: &Step) -> Option<Write> {
    Some(match step {
        Step::Report { request, status, .. } => Write::status_of(&**request, status),
        Step::Finalizer { request, present } => {
            let finalizers = marks::finalizers(&request.metadata, marks::TURN_FINALIZER, *present);
            Write::patch_if_unchanged(&**request, json!({"metadata": {"finalizers": finalizers}}))
        }
        Step::Fence { agent, turn } => fence(agent, true, json!({"turn": turn, "ping": turn, "snoozedUntil": null})),
        Step::Order { agent, order } => Write::patch_if_unchanged(
            &**agent,
            json!({"spec": {"order": order, "ping": executor::order_ping(&order.turn)}}),
        ),
        Step::WithdrawOrder(agent) => Write::patch_if_unchanged(&**agent, json!({"spec": {"order": null}})),
        Step::OrderPowerCycle { agent, order } => {
            Write::patch_if_unchanged(&**agent, json!({"spec": {"powerOrder": order}}))
        }
        Step::WithdrawPowerOrder(agent) => {
            Write::patch_if_unchanged(&**agent, json!({"spec": {"powerOrder": {"isWithdrawn": true}}}))
        }
        Step::CreateJob(job) => {
            Write { verb: Verb::Create, target: ResourceRef::all::<Job>().within(JOBS_NAMESPACE), body: job.clone() }
        }
        Step::StartJob(job) => Write::patch_if_unchanged(&**job, json!({"spec": {"suspend": false}})),
        Step::DeleteJob(job) => Write::delete_if_unchanged(&**job),
        Step::Ping { agent, ping } => Write::patch_if_unchanged(&**agent, json!({"spec": {"ping": ping}})),
        Step::Unfence { agent, quarantine, snooze, upgrades, repair } => {
            let mut spec = json!({"turn": null, "order": null, "powerOrder": null, "snoozedUntil": snooze});
            if repair.is_some() {
                spec["repair"] = json!(repair);
            }
            if quarantine.is_some() {
                spec["quarantinedBootID"] = json!(quarantine);
            }
            if upgrades.is_some() {
                spec["upgrades"] = json!(upgrades);
            }
            fence(agent, false, spec)
        }
        Step::Mark { node, patch } => Write::patch_if_unchanged(&**node, patch.clone()),
        Step::Unmark { node, failed_check: None } => Write::patch_if_unchanged(&**node, node_marks::patch(node, None)?),
        Step::Unmark { node, failed_check: Some(check) } => {
            Write::patch_if_unchanged(&**node, node_marks::after_failed_check(node, check)?)
        }
        Step::Detach { pod, detachment, .. } => Write::patch_if_unchanged(&**pod, detachment.patch(pod)),
        // Past any budget, but with the pod's own grace period.
        Step::Force { pod, .. } => Write::delete(&**pod),
        Step::FreeSlot { node_uid, turn, failure, keep_slot } => {
            free_slot(node_uid, turn, failure.as_ref(), *keep_slot)
        }
        Step::RevokeSlot { node_uid, turn } => amend_slot(node_uid, turn, |slot| {
            vec![json!({"op": "add", "path": format!("{slot}/requestUID"), "value": ""})]
        }),
        Step::EndSurge(_) | Step::Evict(_) | Step::Wait(_) | Step::Idle => return None,
    })
}

/// The finalizer keeps the record of a claim from being deleted while it matters.
fn fence(agent: &NodeAgent, is_up: bool, spec: Value) -> Write {
    let finalizers = marks::finalizers(&agent.metadata, marks::TURN_FINALIZER, is_up);
    Write::patch_if_unchanged(agent, json!({"metadata": {"finalizers": finalizers}, "spec": spec}))
}

/// Compares this slot alone, so that turns which end together do not contend.
fn amend_slot(node_uid: &str, turn: &str, operations: impl FnOnce(&str) -> Vec<Value>) -> Write {
    let slot = format!("/spec/slots/{node_uid}");
    let test = json!({"op": "test", "path": format!("{slot}/turn"), "value": turn});
    Write { verb: Verb::JsonPatch, target: Ledger::target(), body: [vec![test], operations(&slot)].concat().into() }
}

fn free_slot(node_uid: &str, turn: &str, failure: Option<&Failure>, keep_slot: bool) -> Write {
    amend_slot(node_uid, turn, |slot| {
        let mut patch = Vec::new();
        if let Some(failure) = failure {
            patch.push(json!({"op": "test", "path": format!("{slot}/failed"), "value": false}));
            patch.push(json!({"op": "add", "path": format!("/spec/failures/{turn}"), "value": failure}));
        }
        patch.push(match keep_slot {
            true => json!({"op": "add", "path": format!("{slot}/failed"), "value": true}),
            false => json!({"op": "remove", "path": slot}),
        });
        patch
    })
}
