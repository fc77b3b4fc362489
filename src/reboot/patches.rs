//! The write behind each step and chore. Pure. Each is conditional on what its decision saw.

use std::collections::BTreeMap;

use kube::Resource;
use serde_json::{Value, json};

use super::{
    fleet::Ledger,
    intake::{self, Chore},
    marking,
    objects::Pod,
    surge::{self, Progress},
    turn::Step,
};
use crate::{
    api::{
        NodeAgent, NodeReboot, RebootLedger, marks,
        node_agent::NodeAgentSpec,
        node_reboot::NodeRebootSpec,
        reboot_ledger::{self, Failure, RebootLedgerSpec, Slot},
    },
    cluster::{
        Target,
        stored::Stored,
        write::{Verb, Write},
    },
};

fn status_of<K: Resource<DynamicType = ()>>(seen: &K, status: &impl serde::Serialize) -> Write {
    Write::swap_status(&Target::of(seen), seen.meta().resource_version.as_deref(), status)
}

/// Clears the managed fields for good. On Keelson's own objects they only double the size, and the cost of each call.
fn untracked(mut write: Write) -> Write {
    write.body["metadata"]["managedFields"] = json!([{}]);
    write
}

/// `None` for a step that writes nothing, or whose writes depend on an answer.
pub fn of_step(step: &Step) -> Option<Write> {
    Some(match step {
        Step::Report { request, status, .. } => status_of(&**request, status),
        Step::Finalizer { request, present } => {
            let finalizers = marks::finalizers(&request.metadata, marks::TURN_FINALIZER, *present);
            let write = Write::swap(&**request, json!({"metadata": {"finalizers": finalizers}}));
            // A person's request may be kept by server-side apply.
            if request.is_automatic() { untracked(write) } else { write }
        }
        Step::Fence { agent, turn } => fence(agent, true, json!({"turn": turn, "ping": turn, "snoozedUntil": null})),
        Step::Order { agent, order } => {
            Write::swap(&**agent, json!({"spec": {"order": order, "ping": format!("{}-order", order.turn)}}))
        }
        Step::Withdraw(agent) => Write::swap(&**agent, json!({"spec": {"order": null}})),
        Step::Unfence { agent, quarantine, snooze } => {
            let mut spec = json!({"turn": null, "order": null, "snoozedUntil": snooze});
            if quarantine.is_some() {
                spec["quarantinedBootID"] = json!(quarantine);
            }
            fence(agent, false, spec)
        }
        Step::Mark { node, patch } => Write::swap(&**node, patch.clone()),
        Step::Unmark { node, failed_check: None } => Write::swap(&**node, marking::patch(node, None)?),
        Step::Unmark { node, failed_check: Some(check) } => {
            Write::swap(&**node, marking::after_failed_check(node, check)?)
        }
        Step::Detach { pod, detachment, .. } => Write::swap(&**pod, detachment.patch(pod)),
        // Past any budget, but with the pod's own grace period.
        Step::Force { pod, .. } => Write::delete(&**pod),
        Step::Settle { node_uid, turn, failure, keep_slot } => settle(node_uid, turn, failure.as_ref(), *keep_slot),
        Step::Revoke { node_uid, turn } => amend_slot(node_uid, turn, |slot| {
            vec![json!({"op": "add", "path": format!("{slot}/requestUID"), "value": ""})]
        }),
        Step::Unsurge(_) | Step::Evict(_) | Step::Wait(_) | Step::Idle => return None,
    })
}

/// The finalizer keeps the record of a claim from being deleted while it matters.
fn fence(agent: &NodeAgent, is_up: bool, spec: Value) -> Write {
    let finalizers = marks::finalizers(&agent.metadata, marks::TURN_FINALIZER, is_up);
    untracked(Write::swap(agent, json!({"metadata": {"finalizers": finalizers}, "spec": spec})))
}

pub fn eviction(pod: &Pod) -> Write {
    let mut body = json!({
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.title(), "namespace": pod.home()},
        // A StatefulSet's replacement has the same name, on another node.
        "deleteOptions": {"preconditions": {"uid": pod.id()}},
    });
    // It was not surged because it was not ready. By now it may be another turn's replacement.
    if !pod.status.ready && pod.is_active() && surge::hash_of(pod).is_some() {
        body["deleteOptions"]["preconditions"]["resourceVersion"] = json!(pod.metadata.resource_version);
    }
    Write { verb: Verb::Create, target: Target::of(pod).subresource("eviction"), body }
}

/// The eviction to try first, if any, and what to do unless it is accepted.
pub fn unsurge(pod: &Pod, progress: Progress) -> (Option<Write>, Write) {
    let otherwise = match progress {
        // The garbage collector would have deleted it, and a budget that outlives its Deployment never opens.
        Progress::Orphaned => Write::delete(pod),
        _ => Write::swap(pod, surge::reattaching_patch(pod)),
    };
    ((progress != Progress::Starting).then(|| eviction(pod)), otherwise)
}

/// Compares this slot alone, so that turns which end together do not contend.
fn amend_slot(node_uid: &str, turn: &str, operations: impl FnOnce(&str) -> Vec<Value>) -> Write {
    let slot = format!("/spec/slots/{node_uid}");
    let test = json!({"op": "test", "path": format!("{slot}/turn"), "value": turn});
    Write { verb: Verb::JsonPatch, target: Ledger::target(), body: [vec![test], operations(&slot)].concat().into() }
}

fn settle(node_uid: &str, turn: &str, failure: Option<&Failure>, keep_slot: bool) -> Write {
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

/// Gives slots and forgets failures, if the ledger is still as the queue saw it, or has only freed slots since.
pub fn amend_ledger(seen: &Ledger, latest: &Ledger, slots: BTreeMap<String, Slot>, forgotten: &[String]) -> Write {
    match &if latest.has_only_freed_since(seen) { latest } else { seen }.0 {
        Some(ledger) => {
            let failures: BTreeMap<_, _> = forgotten.iter().map(|turn| (turn, ())).collect();
            untracked(Write::swap(&**ledger, json!({"spec": {"slots": slots, "failures": failures}})))
        }
        None => {
            Write::create(&RebootLedger::new(reboot_ledger::NAME, RebootLedgerSpec { slots, ..Default::default() }))
        }
    }
}

pub fn of_chore(chore: &Chore, now: jiff::Timestamp) -> Write {
    match chore {
        Chore::CreateAgent(node) => {
            let mut agent =
                NodeAgent::new(node.title(), NodeAgentSpec { node_uid: node.id().into(), ..NodeAgentSpec::default() });
            agent.metadata.owner_references = Some(node.owner_ref(&()).into_iter().collect());
            Write::create(&agent)
        }
        Chore::Steer { node, steers } => {
            Write::swap(&**node, json!({"spec": {"taints": marking::taints(node, *steers)}}))
        }
        Chore::Mirror { node, patch } | Chore::Release { node, patch } => Write::swap(&**node, patch.clone()),
        Chore::DeleteAgent(agent) => Write::delete(&**agent),
        Chore::Announce { agent, report, .. } => {
            untracked(Write::swap(&**agent, json!({"spec": {"announced": report}})))
        }
        Chore::LiftQuarantine(agent) => Write::swap(&**agent, json!({"spec": {"quarantinedBootID": null}})),
        Chore::CreateRequest { name, node, reason } => {
            let spec = NodeRebootSpec { node_name: node.clone(), reason: reason.clone(), ..NodeRebootSpec::default() };
            let mut request = NodeReboot::new(name, spec);
            request.metadata.labels = Some([(marks::AUTOMATIC.into(), "true".into())].into());
            Write::create(&request)
        }
        Chore::DeleteRequest(request) => {
            let mut write = Write::delete(&**request);
            write.body["resourceVersion"] = json!(request.metadata.resource_version);
            write
        }
        Chore::Report { request, status, .. } => status_of(&**request, status),
        Chore::FailForMissingNode(request) => status_of(&**request, &intake::failed_for_missing_node(request, now)),
        Chore::ReportPolicy { policy, status, .. } => status_of(&**policy, status),
    }
}
