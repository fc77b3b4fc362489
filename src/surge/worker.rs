//! Carries out the requests on one workload's pods. It reads them live before each write, and again whenever a watch
//! shows a change that concerns them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use keelson_api::workload::Workload;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::time::Instant;

use super::{
    events,
    examine::surroundings,
    replica::SurgeReplica,
    request::{self, SurgeRequest},
    step::SurgeStep,
    summaries::{DeploymentSummary, PodSummary},
    vetoes,
};
use crate::{
    cluster::{ApiError, ResourceRef, backoff::Backoff, meta::Meta},
    disruption::{
        deployment::DeploymentPods,
        eviction::{self, EvictionResult},
        owner_kind::OwnerKind,
        pdb::Pdb,
        pod::Pod,
        surge::{self, Detachment},
        workload_reader::{Since, WorkloadReader},
        writes::eviction_of,
    },
};

/// Some changes show in no summary, such as a Rollout's, or a node's return from a cordon.
const RECHECK: Duration = Duration::from_secs(10);
const FIRST_RETRY: Duration = Duration::from_millis(100);
const LONGEST_RETRY: Duration = Duration::from_secs(5);

/// A worker reads again when this changes.
#[derive(PartialEq)]
struct Watched {
    requested: Vec<Arc<Pod>>,
    pods: Vec<(Box<str>, PodSummary)>,
    deployment: Option<DeploymentSummary>,
    exhausted: Vec<Arc<Pdb>>,
}

struct SurgeWorker<'a> {
    replica: &'a SurgeReplica,
    kind: OwnerKind,
    workload: Workload,
    reader: WorkloadReader<'a>,
    /// By pod UID: why its last eviction was refused.
    refusals: BTreeMap<String, String>,
    retries: Backoff,
}

/// Ends once no pod of the workload has a request.
pub async fn run(replica: &SurgeReplica, kind: OwnerKind, workload: Workload) {
    let reader = WorkloadReader::new(&replica.cluster, &replica.discovery);
    let mut worker =
        SurgeWorker { replica, kind, workload, reader, refusals: BTreeMap::new(), retries: Backoff::default() };
    let mut changes = replica.signal.subscribe();
    loop {
        let seen = worker.watched();
        if seen.requested.is_empty() {
            return;
        }
        let wait = worker.pass(&seen).await.unwrap_or_else(|error| {
            if !error.is_conflict() {
                replica.controller_metrics.count_error(&error);
                worker.retries.is_new_error(&error.to_string()).then(|| tracing::warn!("{error}"));
            }
            worker.retries.next_wait_between(FIRST_RETRY, LONGEST_RETRY)
        });
        let change = async {
            while worker.watched() == seen {
                let _ = changes.changed().await;
            }
        };
        let _ = tokio::time::timeout(wait, change).await;
    }
}

impl SurgeWorker<'_> {
    fn request_on(&self, pod: &Pod) -> Option<SurgeRequest> {
        SurgeRequest::of(pod).filter(|request| request.owner.uid == self.workload.uid && !pod.is_terminating())
    }

    fn watched(&self) -> Watched {
        let (replica, Workload { namespace, name, .. }) = (self.replica, &self.workload);
        let (mut requested, mut exhausted) = (replica.requested.by_index(namespace), replica.exhausted_pdbs(namespace));
        // The text is searched first, since every worker does this at every change.
        let names_owner =
            |pod: &Pod| pod.metadata.annotations.iter().flatten().any(|(_, it)| it.contains(&self.workload.uid));
        requested.retain(|pod| names_owner(pod) && self.request_on(pod).is_some());
        exhausted.retain(|pdb| requested.iter().any(|pod| pdb.covers(pod)));
        let (pods, deployment) =
            (replica.pods_of(namespace, self.kind, name), replica.deployments.get(namespace, name));
        Watched { requested, pods, deployment, exhausted }
    }

    /// Makes at most one write that succeeds, and returns how long nothing is due.
    async fn pass(&mut self, seen: &Watched) -> Result<Duration, ApiError> {
        let replica = self.replica;
        self.reader.read([&self.workload], Since::All(Instant::now())).await;
        let state = match self.reader.result(&self.workload.uid) {
            Ok(state) => state,
            // A surge must end on time even if its workload can no longer be read.
            Err(error) => return self.abort_overdue(seen, error).await,
        };
        let pods = state.map(|state| DeploymentPods::of(state.found.object(), state.pods.clone())).unwrap_or_default();
        let mut candidates = pods.pods.clone();
        for unlisted in seen.requested.iter().filter(|pod| pods.pods.iter().all(|own| own.uid() != pod.uid())) {
            candidates.extend(replica.cluster.get(&ResourceRef::of(&**unlisted)).await?);
        }
        let mut requests = Vec::from_iter(candidates.iter().filter_map(|pod| Some((pod, self.request_on(pod)?))));
        requests.sort_by_key(|(pod, request)| (Detachment::of(pod).is_none(), request.at));

        let (mut wait, mut outcome) = (RECHECK, Ok(()));
        for (pod, request) in requests {
            let (exhausted, refusal) = (replica.exhausted_pdbs(pod.namespace()), self.refusals.get(pod.uid()));
            let step =
                replica.view(pod.namespace(), &pods, &exhausted).step(pod, &request, refusal.map(String::as_str));
            match self.take(step, pod, &request, &pods).await {
                Ok(Duration::ZERO) => {
                    self.retries.reset();
                    return Ok(Duration::ZERO);
                }
                Ok(due) => wait = wait.min(due),
                // An answer that was lost may hide a write, so the list is no longer good for the other pods.
                Err(error) if error.status().is_none() || error.is_conflict() || error.code() >= 500 => {
                    return Err(error);
                }
                Err(error) => outcome = Err(error),
            }
        }
        outcome.map(|()| wait)
    }

    async fn abort_overdue(&self, seen: &Watched, error: ApiError) -> Result<Duration, ApiError> {
        for (pod, request) in seen.requested.iter().filter_map(|pod| Some((pod, self.request_on(pod)?))) {
            if request::time_left(request.at, self.replica.timeout, Timestamp::now()).is_zero() {
                self.abort(pod, &request, &error.to_string()).await?;
            }
        }
        Err(error)
    }

    /// Returns zero if it has written, or else how long the pod waits.
    async fn take(
        &mut self,
        step: SurgeStep,
        pod: &Pod,
        request: &SurgeRequest,
        pods: &DeploymentPods,
    ) -> Result<Duration, ApiError> {
        match step {
            SurgeStep::Wait(wait) => return Ok(wait),
            SurgeStep::Evict => return self.evict(pod, request).await,
            SurgeStep::Detach => self.detach(pod, request, pods).await?,
            SurgeStep::Reattach => self.patch(pod, surge::reattaching_patch(pod)).await?,
            SurgeStep::Abort(why) => self.abort(pod, request, &why).await?,
        }
        Ok(Duration::ZERO)
    }

    async fn patch(&self, pod: &Pod, patch: serde_json::Value) -> Result<(), ApiError> {
        self.replica.cluster.patch_if_unchanged(pod, patch).await.map(drop)
    }

    async fn detach(&self, pod: &Pod, request: &SurgeRequest, pods: &DeploymentPods) -> Result<(), ApiError> {
        let replica = self.replica;
        // The request may have waited for a sibling's surge, and anybody who may patch the pod can write one.
        if let Some(veto) = vetoes::veto(pod, pods, &surroundings(&replica.cluster, pod).await?, replica.timeout) {
            return self.abort(pod, request, &veto.to_string()).await;
        }
        let Some(detachment) = Detachment::new(pod, self.kind, request.owner.clone(), pods.serving().count()) else {
            return self.abort(pod, request, "it has no ReplicaSet").await;
        };
        match self.patch(pod, detachment.patch(pod)).await {
            Err(error) if matches!(error.code(), 400 | 403 | 422) => self.abort(pod, request, &error.to_string()).await,
            patched => patched.map(|()| {
                replica.metrics.count_surge("started");
                replica.recorder.record(events::started(pod, request));
            }),
        }
    }

    async fn evict(&mut self, pod: &Pod, request: &SurgeRequest) -> Result<Duration, ApiError> {
        let (replica, mut write) = (self.replica, eviction_of(pod));
        write.body["deleteOptions"]["gracePeriodSeconds"] = json!(request.grace_period_seconds);
        let result = replica.cluster.write::<IgnoredAny>(write).await.map(drop);
        match (eviction::interpret(&result), result) {
            (EvictionResult::Pdb | EvictionResult::Refused(_), Err(error)) => {
                self.refusals.insert(pod.uid().into(), error.to_string());
                let left = request::time_left(request.at, replica.timeout, Timestamp::now()).max(FIRST_RETRY);
                Ok(self.retries.next_wait_between(FIRST_RETRY, LONGEST_RETRY).min(left))
            }
            (_, Err(error)) => Err(error),
            (_, Ok(())) => {
                if request::own_detachment(pod).is_some() && pod.is_serving() {
                    replica.metrics.count_surge("succeeded");
                    replica.recorder.record(events::succeeded(pod, request));
                }
                Ok(Duration::ZERO)
            }
        }
    }

    async fn abort(&self, pod: &Pod, request: &SurgeRequest, why: &str) -> Result<(), ApiError> {
        self.patch(pod, request::withdrawing_patch(pod, Some(Timestamp::now()))).await?;
        self.replica.metrics.count_surge("aborted");
        self.replica.recorder.record(events::aborted(pod, request, why));
        Ok(())
    }
}
