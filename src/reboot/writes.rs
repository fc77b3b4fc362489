//! Carries out steps and chores, and says which Events each has earned.

use jiff::Timestamp;
use serde::de::IgnoredAny;

use super::{
    eviction::{self, Answer},
    intake::{self, Chore},
    kin, notices,
    objects::{Node, Pod},
    patches,
    surge::{Detachment, Progress},
    turn::Step,
};
use crate::{
    api::{NodeAgent, NodeReboot, RebootLedger, RebootPolicy},
    cluster::{
        ApiError, Cluster, Target,
        cache::Raw,
        error::Cause,
        events::Notice,
        write::{Verb, Write},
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
    Ledger(Box<RebootLedger>),
}

/// The write, and the Events that it has earned.
pub type Outcome = Result<(Written, Vec<Notice>), ApiError>;

pub async fn send(cluster: &Cluster, write: Write) -> Result<Written, ApiError> {
    let (plural, verb) = (write.target.plural.clone(), write.verb);
    let answer = cluster.write::<Option<Raw>>(write).await.map_err(|mut error| {
        // A failed `test` is answered with 422, but it means what a 409 does.
        if let Cause::Refused(status) = &mut error.cause
            && (verb, status.code) == (Verb::JsonPatch, 422)
            && status.details.as_ref().is_none_or(|details| details.causes.is_empty())
        {
            status.code = 409;
        }
        error
    })?;
    let Some(answer) = answer else { return Ok(Written::Nothing) };
    let written = match plural.as_str() {
        "nodes" => answer.parse().map(Written::Node),
        "pods" => answer.parse().map(Written::Surged),
        "nodeagents" => answer.parse().map(Written::Agent),
        "nodereboots" => answer.parse().map(Written::Request),
        "rebootpolicies" => answer.parse().map(Written::Policy),
        _ => answer.parse().map(Written::Ledger),
    };
    // A policy that cannot be read still gets its status.
    Ok(written.unwrap_or(Written::Nothing))
}

pub async fn step(cluster: &Cluster, step: &Step) -> Outcome {
    if let Step::Unsurge(pod) = step {
        unsurge(cluster, pod).await?;
    }
    let Some(write) = patches::of_step(step) else { return Ok((Written::Nothing, Vec::new())) };
    let notices = match step {
        Step::Report { request, status } => notices::for_change(request, status),
        Step::Detach { notice, .. } | Step::Force { notice, .. } => vec![notice.clone()],
        _ => Vec::new(),
    };
    Ok((send(cluster, write).await?, notices))
}

pub async fn evict(cluster: &Cluster, pod: &Pod) -> Result<(), ApiError> {
    cluster.write::<IgnoredAny>(patches::eviction(pod)).await.map(drop)
}

async fn unsurge(cluster: &Cluster, pod: &Pod) -> Result<(), ApiError> {
    let progress = match Detachment::of(pod) {
        Some(detachment) => kin::read_family(cluster, pod, &detachment.deployment).await?.0.progress(pod, &detachment),
        None => Progress::Starting,
    };
    let (eviction, otherwise) = patches::unsurge(pod, progress);
    if let Some(eviction) = eviction
        && eviction::interpret(&cluster.write::<IgnoredAny>(eviction).await.map(drop)) == Answer::Leaving
    {
        return Ok(());
    }
    cluster.write::<IgnoredAny>(otherwise).await.map(drop)
}

pub async fn chore(cluster: &Cluster, chore: Chore) -> Outcome {
    if let Some(name) = chore.rests_on_absence_of() {
        let node = cluster.get::<Node>(&Target::all::<Node>().named(name)).await?;
        if node.is_some_and(|node| chore.is_refuted_by(&node)) {
            return Ok((Written::Nothing, Vec::new()));
        }
    }
    let now = Timestamp::now();
    let written = send(cluster, patches::of_chore(&chore, now)).await?;
    let notices = match chore {
        Chore::Announce { notice, .. } => vec![notice],
        Chore::Report { notices, .. } => notices,
        Chore::FailForMissingNode(request) => {
            notices::for_change(&request, &intake::failed_for_missing_node(&request, now))
        }
        Chore::ReportPolicy { notice, .. } => notice.into_iter().collect(),
        _ => Vec::new(),
    };
    Ok((written, notices))
}
