//! Turns steps and chores into calls. Each is one write, conditional on what its decision saw.

use std::collections::BTreeMap;

use kube::Resource;
use serde_json::{Value, json};

use super::{
    eviction::{self, Answer},
    fleet::Ledger,
    intake::{self, Chore},
    kin, marking, notices,
    objects::{Node, Pod},
    surge::{self, Detachment, Progress},
    turn::Step,
};
use crate::{
    api::{
        NodeAgent, NodeReboot, RebootLedger, RebootPolicy, marks,
        node_agent::NodeAgentSpec,
        node_reboot::{NodeRebootSpec, NodeRebootStatus},
        reboot_ledger::{self, Failure, RebootLedgerSpec, Slot},
    },
    cluster::{ApiError, Cluster, Target, error::Cause, events::Notice, stored::Stored},
};

/// What a write left behind, for the caches.
pub enum Written {
    Nothing,
    Node(Box<Node>),
    Surged(Box<Pod>),
    Agent(Box<NodeAgent>),
    Request(Box<NodeReboot>),
    Policy(Box<RebootPolicy>),
    Ledger(Box<RebootLedger>),
}

/// The write, and the Events that it has earned.
pub type Outcome = Result<(Written, Vec<Notice>), ApiError>;

pub async fn step(cluster: &Cluster, step: &Step) -> Outcome {
    let written = match step {
        Step::Report { request, status } => {
            return report(cluster, request, status, notices::for_change(request, status)).await;
        }
        Step::Finalizer { request, present } => {
            let finalizers = marks::finalizers(&request.metadata, marks::TURN_FINALIZER, *present);
            Written::Request(cluster.swap(&**request, json!({"metadata": {"finalizers": finalizers}})).await?.into())
        }
        Step::Fence { agent, turn } => {
            // The finalizer keeps the record of a claim from being deleted while it matters.
            let finalizers = marks::finalizers(&agent.metadata, marks::TURN_FINALIZER, true);
            let spec = json!({"turn": turn, "ping": turn, "snoozedUntil": null});
            amend_agent(cluster, agent, json!({"metadata": {"finalizers": finalizers}, "spec": spec})).await?
        }
        Step::Order { agent, order } => {
            amend_agent(cluster, agent, json!({"spec": {"order": order, "ping": format!("{}-order", order.turn)}}))
                .await?
        }
        Step::Unfence { agent, quarantine, snooze } => {
            let finalizers = marks::finalizers(&agent.metadata, marks::TURN_FINALIZER, false);
            let mut spec = json!({"turn": null, "order": null, "snoozedUntil": snooze});
            if quarantine.is_some() {
                spec["quarantinedBootID"] = json!(quarantine);
            }
            amend_agent(cluster, agent, json!({"metadata": {"finalizers": finalizers}, "spec": spec})).await?
        }
        Step::Mark { node, patch } => Written::Node(cluster.swap(&**node, patch.clone()).await?.into()),
        Step::Unmark(node) => match marking::patch(node, None) {
            Some(patch) => Written::Node(cluster.swap(&**node, patch).await?.into()),
            None => Written::Nothing,
        },
        Step::Detach { pod, detachment, notice } => {
            return Ok((Written::Surged(cluster.swap(&**pod, detachment.patch()).await?.into()), vec![notice.clone()]));
        }
        Step::Unsurge(pod) => unsurge(cluster, pod).await.map(|()| Written::Nothing)?,
        Step::Force { pod, notice } => {
            return eviction::delete(cluster, pod).await.map(|()| (Written::Nothing, vec![notice.clone()]));
        }
        Step::Settle { node_uid, turn, failure, keep_slot } => {
            settle(cluster, node_uid, turn, failure.as_ref(), *keep_slot).await?
        }
        Step::Evict(_) | Step::Wait(_) | Step::Idle => Written::Nothing,
    };
    Ok((written, Vec::new()))
}

async fn unsurge(cluster: &Cluster, pod: &Pod) -> Result<(), ApiError> {
    let progress = match Detachment::of(pod) {
        Some(detachment) => kin::read_family(cluster, pod, &detachment.deployment).await?.0.progress(pod, &detachment),
        None => Progress::Starting,
    };
    if progress != Progress::Starting && eviction::interpret(&eviction::evict(cluster, pod).await) == Answer::Leaving {
        return Ok(());
    }
    match progress {
        // The garbage collector would have deleted it, and a budget that outlives its Deployment never opens.
        Progress::Orphaned => eviction::delete(cluster, pod).await,
        _ => cluster.swap(pod, surge::reattaching_patch(pod)).await.map(drop),
    }
}

async fn amend_agent(cluster: &Cluster, agent: &NodeAgent, patch: Value) -> Result<Written, ApiError> {
    Ok(Written::Agent(cluster.swap(agent, patch).await?.into()))
}

async fn report(cluster: &Cluster, request: &NodeReboot, status: &NodeRebootStatus, notices: Vec<Notice>) -> Outcome {
    let written =
        cluster.swap_status(&Target::of(request), request.metadata.resource_version.as_deref(), status).await?;
    Ok((Written::Request(written), notices))
}

/// Compares this slot alone, so that turns which end together do not contend.
async fn settle(
    cluster: &Cluster,
    node_uid: &str,
    turn: &str,
    failure: Option<&Failure>,
    keep_slot: bool,
) -> Result<Written, ApiError> {
    let slot = format!("/spec/slots/{node_uid}");
    let mut patch = vec![json!({"op": "test", "path": format!("{slot}/turn"), "value": turn})];
    if let Some(failure) = failure {
        patch.push(json!({"op": "test", "path": format!("{slot}/failed"), "value": false}));
        patch.push(json!({"op": "add", "path": format!("/spec/failures/{turn}"), "value": failure}));
    }
    patch.push(match keep_slot {
        true => json!({"op": "add", "path": format!("{slot}/failed"), "value": true}),
        false => json!({"op": "remove", "path": slot}),
    });
    let written = cluster.json_patch(&Ledger::target(), patch.into()).await.map_err(|mut error| {
        // A failed `test` is answered with 422, but it means what a 409 does.
        if let Cause::Refused(status) = &mut error.cause
            && status.code == 422
            && status.details.as_ref().is_none_or(|details| details.causes.is_empty())
        {
            status.code = 409;
        }
        error
    })?;
    Ok(Written::Ledger(written))
}

/// Gives slots and forgets failures, if the ledger is still exactly as the queue saw it.
pub async fn amend_ledger(
    cluster: &Cluster,
    seen: &Ledger,
    slots: BTreeMap<String, Slot>,
    forgotten: &[String],
) -> Outcome {
    let written = match &seen.0 {
        Some(ledger) => {
            let failures: BTreeMap<_, _> = forgotten.iter().map(|turn| (turn, ())).collect();
            cluster.swap(&**ledger, json!({"spec": {"slots": slots, "failures": failures}})).await?
        }
        None => {
            let ledger = RebootLedger::new(reboot_ledger::NAME, RebootLedgerSpec { slots, failures: BTreeMap::new() });
            cluster.create(&Target::all::<RebootLedger>(), &ledger).await?
        }
    };
    Ok((Written::Ledger(written.into()), Vec::new()))
}

pub async fn chore(cluster: &Cluster, chore: Chore) -> Outcome {
    let written = match chore {
        Chore::CreateAgent(node) => {
            let mut agent =
                NodeAgent::new(node.title(), NodeAgentSpec { node_uid: node.id().into(), ..NodeAgentSpec::default() });
            agent.metadata.owner_references = Some(node.owner_ref(&()).into_iter().collect());
            Written::Agent(cluster.create(&Target::all::<NodeAgent>(), &agent).await?)
        }
        Chore::Steer { node, steers } => Written::Node(
            cluster.swap(&*node, json!({"spec": {"taints": marking::taints(&node, steers)}})).await?.into(),
        ),
        Chore::DeleteAgent(agent) => {
            // A cache of nodes that is behind would make the new Node's agent look like the stale one.
            let node = cluster.get::<Node>(&Target::all::<Node>().named(agent.title())).await?;
            if node.is_none_or(|node| node.id() != agent.spec.node_uid) {
                cluster.delete(&Target::of(&*agent), json!({"uid": agent.id()})).await?;
            }
            Written::Nothing
        }
        Chore::Announce { agent, report, notice } => {
            return Ok((amend_agent(cluster, &agent, json!({"spec": {"announced": report}})).await?, vec![notice]));
        }
        Chore::LiftQuarantine(agent) => {
            amend_agent(cluster, &agent, json!({"spec": {"quarantinedBootID": null}})).await?
        }
        Chore::CreateRequest { name, node, reason } => {
            let mut request =
                NodeReboot::new(&name, NodeRebootSpec { node_name: node, reason, ..NodeRebootSpec::default() });
            request.metadata.labels = Some([(marks::AUTOMATIC.into(), "true".into())].into());
            Written::Request(cluster.create(&Target::all::<NodeReboot>(), &request).await?)
        }
        Chore::DeleteRequest(request) => {
            let as_seen = json!({"uid": request.id(), "resourceVersion": request.metadata.resource_version});
            cluster.delete(&Target::of(&*request), as_seen).await?;
            Written::Nothing
        }
        Chore::Report { request, status, notices } => return report(cluster, &request, &status, notices).await,
        Chore::FailForMissingNode(request) => {
            let node = cluster.get::<Node>(&Target::all::<Node>().named(&request.spec.node_name)).await?;
            if node.is_some_and(|node| request.means(node.id())) {
                return Ok((Written::Nothing, Vec::new()));
            }
            let status = intake::failed_for_missing_node(&request, jiff::Timestamp::now());
            return report(cluster, &request, &status, notices::for_change(&request, &status)).await;
        }
        Chore::ReportPolicy { policy, status, notice } => {
            let seen = policy.metadata.resource_version.as_deref();
            let written: Value = cluster.swap_status(&Target::of(&*policy), seen, &status).await?;
            // A policy that cannot be read still gets its status.
            let written = serde_json::from_value(written).map_or(Written::Nothing, Written::Policy);
            return Ok((written, notice.into_iter().collect()));
        }
    };
    Ok((written, Vec::new()))
}
