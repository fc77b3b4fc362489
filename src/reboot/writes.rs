//! Carries out steps and chores, and says which Events each has earned.

use jiff::Timestamp;
use k8s_openapi::api::apps::v1::ReplicaSet;
use kube::core::Status;
use serde::de::IgnoredAny;

use super::{
    eviction::{self, Answer},
    intake::{self, Chore},
    notices,
    objects::{Node, Pod},
    owners::Found,
    patches, records,
    surge::{Detachment, Family, Progress},
    turn::Step,
    workload_reader::{Since, WorkloadReader},
};
use crate::{
    api::{NodeAgent, NodeReboot, RebootLedger, RebootPolicy},
    cluster::{
        ApiError, Cluster, Target,
        cache::{Cached, Raw},
        discovery::Directory,
        error::{Cause, INSTALL_CRDS},
        events::Notice,
        stored::Stored,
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
        "nodes" => Node::from_raw(&answer).map(|node| Written::Node(node.into())),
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
        return Ok((unsurge(cluster, pod).await?, Vec::new()));
    }
    let Some(write) = patches::of_step(step) else { return Ok((Written::Nothing, Vec::new())) };
    let notices = match step {
        Step::Report { request, status, notices } => [notices.clone(), notices::for_change(request, status)].concat(),
        Step::Detach { notice, .. } | Step::Force { notice, .. } => vec![notice.clone()],
        _ => Vec::new(),
    };
    let (target, written) = (write.target.clone(), send(cluster, write).await?);
    // Otherwise the same write would be made for ever.
    if let (Step::Report { status, .. }, Written::Request(stored)) = (step, &written)
        && stored.turn() != status.turn.as_deref()
    {
        let why = format!("the API server dropped fields of it, so Keelson's CRDs are out of date; {INSTALL_CRDS}");
        return Err(ApiError::new(
            "patch",
            &target,
            Cause::Refused(Box::new(Status::failure(&why, "Invalid").with_code(422))),
        ));
    }
    Ok((written, notices))
}

pub async fn evict(cluster: &Cluster, pod: &Pod) -> Result<(), ApiError> {
    cluster.write::<IgnoredAny>(patches::eviction(pod)).await.map(drop)
}

async fn progress(cluster: &Cluster, pod: &Pod) -> Result<Progress, ApiError> {
    let Some(detachment) = Detachment::of(pod) else { return Ok(Progress::Starting) };
    let replica_set = Target::all::<ReplicaSet>().within(pod.home()).named(&detachment.replica_set.name);
    if Found::of(&detachment.replica_set.uid, cluster.get(&replica_set).await?) == Found::Gone {
        return Ok(Progress::Orphaned);
    }
    let (directory, deployment) = (Directory::new(cluster), detachment.deployment.as_deployment_in(pod.home()));
    let mut reader = WorkloadReader::new(cluster, &directory);
    reader.read([&deployment], Since::Ever).await;
    // A ReplicaSet that outlives its Deployment gets its pod back.
    let family = reader
        .result(&deployment.uid)?
        .and_then(|state| Some(Family::of(Some(state.found.object()?), state.pods.clone())));
    Ok(family.map_or(Progress::Starting, |family| family.progress(pod, &detachment, Timestamp::now())))
}

async fn unsurge(cluster: &Cluster, pod: &Pod) -> Result<Written, ApiError> {
    let (eviction, otherwise) = patches::unsurge(pod, progress(cluster, pod).await?);
    if let Some(eviction) = eviction
        && eviction::interpret(&cluster.write::<IgnoredAny>(eviction).await.map(drop)) == Answer::Leaving
    {
        return Ok(Written::Nothing);
    }
    cluster.write::<IgnoredAny>(otherwise).await.map(|_| Written::Nothing)
}

pub async fn chore(cluster: &Cluster, chore: Chore) -> Outcome {
    if let Some(name) = chore.rests_on_absence_of() {
        let node = records::node(cluster, name).await?;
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
