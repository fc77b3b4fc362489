//! Carries out steps and housekeeping, and says which Events each has earned.

use jiff::Timestamp;
use keelson_api::{NodeAgent, NodeReboot, NodeUpgrade, RebootLedger, RebootPolicy};

use super::live_read;
use crate::{
    cluster::{
        ApiError, Cluster,
        cache::{Cached, Raw},
        error::{ErrorKind, INSTALL_CRDS},
        events::PendingEvent,
        write::{Verb, Write},
    },
    disruption::{pod::Pod, writes::end_surge},
    reboot::{
        model::objects::Node,
        schedule::{
            events,
            tasks::{self, Housekeeping},
        },
        turn::{Step, patches},
    },
};

/// What a write left behind, for the caches.
pub enum Written {
    Nothing,
    Node(Box<Node>),
    Surged(Box<Pod>),
    Agent(Box<NodeAgent>),
    Request(Box<NodeReboot>),
    Policy(Box<RebootPolicy>),
    Upgrade(Box<NodeUpgrade>),
    Ledger(Box<RebootLedger>),
}

/// The write, and the Events that it has earned.
pub type WriteResult = Result<(Written, Vec<PendingEvent>), ApiError>;

pub async fn send(cluster: &Cluster, write: Write) -> Result<Written, ApiError> {
    let (plural, verb) = (write.target.plural.clone(), write.verb);
    let answer = cluster.write::<Option<Raw>>(write).await.map_err(|mut error| {
        // A failed `test` is answered with 422, but it means what a 409 does.
        if let ErrorKind::Refused(status) = &mut error.cause
            && (verb, status.code) == (Verb::JsonPatch, 422)
            && status.details.as_ref().is_none_or(|details| details.causes.is_empty())
        {
            status.code = 409;
        }
        error
    })?;
    let Some(answer) = answer else { return Ok(Written::Nothing) };
    let written = match plural.as_str() {
        "nodes" => Node::from_raw(&answer).map(|node| Written::Node(node.into())),
        "pods" => answer.parse().map(Written::Surged),
        "nodeagents" => answer.parse().map(Written::Agent),
        "nodereboots" => answer.parse().map(Written::Request),
        "rebootpolicies" => answer.parse().map(Written::Policy),
        "nodeupgrades" => answer.parse().map(Written::Upgrade),
        "rebootledgers" => answer.parse().map(Written::Ledger),
        _ => Ok(Written::Nothing),
    };
    // A policy that cannot be read still gets its status.
    Ok(written.unwrap_or(Written::Nothing))
}

pub async fn step(cluster: &Cluster, step: &Step) -> WriteResult {
    if let Step::EndSurge(pod) = step {
        return end_surge(cluster, pod).await.map(|()| (Written::Nothing, Vec::new()));
    }
    let Some(write) = patches::of_step(step) else { return Ok((Written::Nothing, Vec::new())) };
    let events = match step {
        Step::Report { request, status, events } => [events.clone(), events::for_change(request, status)].concat(),
        Step::Detach { event, .. } | Step::Force { event, .. } => vec![event.clone()],
        _ => Vec::new(),
    };
    let (target, written) = (write.target.clone(), send(cluster, write).await?);
    // Otherwise the same write would be made for ever.
    if let (Step::Report { status, .. }, Written::Request(stored)) = (step, &written)
        && stored.turn() != status.turn.as_deref()
    {
        let why = format!("the API server dropped fields of it, so Keelson's CRDs are out of date; {INSTALL_CRDS}");
        return Err(ApiError::new("patch", &target, ErrorKind::refused(422, "Invalid", &why)));
    }
    Ok((written, events))
}

pub async fn task(cluster: &Cluster, task: Housekeeping, username: &str) -> WriteResult {
    if let Some(name) = task.rests_on_absence_of() {
        let node = live_read::node(cluster, name).await?;
        if node.is_some_and(|node| task.is_refuted_by(&node)) {
            return Ok((Written::Nothing, Vec::new()));
        }
    }
    let now = Timestamp::now();
    let written = send(cluster, tasks::write_of(&task, username, now)).await?;
    let events = match task {
        Housekeeping::Announce { event, .. }
        | Housekeeping::AnnounceFault { event, .. }
        | Housekeeping::StopRepairs { event, .. } => vec![event],
        Housekeeping::Report { events, .. } => events,
        Housekeeping::FailForMissingNode(request) => {
            events::for_change(&request, &tasks::failed_for_missing_node(&request, now))
        }
        Housekeeping::ReportPolicy { event, .. } | Housekeeping::ReportUpgrade { event, .. } => {
            event.into_iter().collect()
        }
        _ => Vec::new(),
    };
    Ok((written, events))
}
