//! Answers an eviction from live reads, and writes the request for a surge if the pod needs one and may have it.

use jiff::Timestamp;
use k8s_openapi::api::{apps::v1::ReplicaSet, core::v1::Namespace};
use kube::core::PartialObjectMeta;

use super::{
    answer::EvictionAnswer,
    events,
    replica::SurgeReplica,
    request::SurgeRequest,
    review::EvictionRequest,
    summaries::SurgeMark,
    vetoes::{self, Surroundings},
};
use crate::{
    cluster::{ApiError, Cluster, ResourceRef, meta::Meta},
    disruption::{
        constraint_reader,
        constraints::SurgeConstraints,
        deployment::DeploymentPods,
        owner_kind::OwnerKind,
        pdb::Pdb,
        pod::Pod,
        surge::{Detachment, NameAndUid},
        veto::Veto,
        workload_reader::{Since, WorkloadReader},
    },
};

/// A kubelet's status update, or the other replica's request, can get in before the patch.
const ATTEMPTS: usize = 4;

pub async fn surroundings(cluster: &Cluster, pod: &Pod) -> Result<Surroundings, ApiError> {
    let (namespace, pdbs) =
        (ResourceRef::all::<Namespace>().named(pod.namespace()), ResourceRef::all::<Pdb>().within(pod.namespace()));
    let (namespace, pdbs, constraints, claims) = futures::try_join!(
        cluster.get::<PartialObjectMeta>(&namespace),
        cluster.list(&pdbs),
        constraint_reader::of_namespace(cluster, pod.namespace()),
        constraint_reader::claims(cluster, pod),
    )?;
    let namespace = namespace.map(|namespace| namespace.metadata).unwrap_or_default();
    Ok(Surroundings { namespace, pdbs, constraints: SurgeConstraints { claims, ..constraints } })
}

async fn owner_of(cluster: &Cluster, pod: &Pod) -> Result<Option<(OwnerKind, NameAndUid)>, ApiError> {
    if let Some(detachment) = Detachment::of(pod) {
        return Ok(Some((detachment.kind, detachment.deployment)));
    }
    let Some(controller) = pod.controller().filter(|it| it.kind == "ReplicaSet") else { return Ok(None) };
    let target = ResourceRef::all::<ReplicaSet>().within(pod.namespace()).named(&controller.name);
    let replica_set = cluster.get::<PartialObjectMeta<ReplicaSet>>(&target).await?;
    let owner = replica_set.as_ref().filter(|it| it.uid() == controller.uid).and_then(Meta::controller);
    Ok(owner.and_then(|owner| Some((OwnerKind::of(owner)?, NameAndUid::of(owner)))))
}

pub async fn examine(replica: &SurgeReplica, eviction: &EvictionRequest) -> EvictionAnswer {
    let mut attempts = 1;
    loop {
        match attempt(replica, eviction).await {
            Ok(answer) => {
                // With no await in between, so that two pods cannot each count on the other.
                if !matches!(answer, EvictionAnswer::Held(_)) {
                    replica.note_leaving(&eviction.namespace, &eviction.name);
                }
                return answer;
            }
            Err(error) if error.is_conflict() && attempts < ATTEMPTS => attempts += 1,
            Err(error) => {
                replica.controller_metrics.count_error(&error);
                tracing::warn!(namespace = eviction.namespace, pod = eviction.name, "allowed an eviction: {error}");
                return EvictionAnswer::Failed("Keelson could not surge this pod; its log says why".into());
            }
        }
    }
}

async fn attempt(replica: &SurgeReplica, eviction: &EvictionRequest) -> Result<EvictionAnswer, ApiError> {
    let (cluster, namespace) = (&replica.cluster, eviction.namespace.as_str());
    let pod = cluster.get::<Pod>(&ResourceRef::all::<Pod>().within(namespace).named(&eviction.name)).await?;
    let Some(pod) = pod.filter(|pod| pod.is_serving() && eviction.is_for(pod)) else {
        return Ok(EvictionAnswer::Allowed);
    };
    if let Some(answer) =
        SurgeMark::of(&pod).and_then(|it| EvictionAnswer::for_mark(it, replica.timeout, Timestamp::now()))
    {
        return Ok(answer);
    }
    let is_refused = replica.exhausted_pdbs(namespace).iter().any(|pdb| pdb.guards(&pod));
    if !is_refused && Detachment::of(&pod).is_none() && replica.has_stand_in(namespace, pod.name()) {
        return Ok(EvictionAnswer::Allowed);
    }

    let Some((kind, owner)) = owner_of(cluster, &pod).await? else { return Ok(EvictionAnswer::Allowed) };
    let (workload, mut reader) = (owner.as_workload(kind, namespace), WorkloadReader::new(cluster, &replica.discovery));
    let (_, surroundings) = futures::join!(reader.read([&workload], Since::Ever), surroundings(cluster, &pod));
    let (state, surroundings) = (reader.result(&workload.uid)?, surroundings?);
    let pods = state.map(|state| DeploymentPods::of(state.found.object(), state.pods.clone())).unwrap_or_default();
    let exhausted = Vec::from_iter(surroundings.pdbs.iter().filter(|pdb| pdb.is_exhausted()).cloned());
    let is_going_anyway = pods.wanted == 0 || surroundings.namespace.deletion_timestamp.is_some();
    if is_going_anyway || !replica.view(namespace, &pods, &exhausted).needs_surge(&pod) {
        return Ok(EvictionAnswer::Allowed);
    }

    let (by, grace_period_seconds) = (eviction.user(), eviction.grace_period_seconds());
    let request = SurgeRequest { at: Timestamp::now(), by, grace_period_seconds, kind, owner };
    match vetoes::veto(&pod, &pods, &surroundings, replica.timeout) {
        Some(Veto::NamespaceOptedOut) => Ok(EvictionAnswer::Allowed),
        // A turn that has detached it has judged that already.
        Some(veto) if Detachment::of(&pod).is_none() => {
            replica.recorder.record(events::skipped(&pod, &request, &veto));
            Ok(EvictionAnswer::Skipped(format!("Keelson does not surge pod {}, because {veto}", pod.path())))
        }
        _ => {
            replica.requested.remember(cluster.patch_if_unchanged(&pod, request.patch(&pod)).await?);
            Ok(EvictionAnswer::waiting_for_replacement(replica.timeout))
        }
    }
}
