//! A turn's Jobs and their pods, and how far each has come.
//!
//! A pod's own status counts before its Job's, which the Job controller writes a second later.

use std::sync::Arc;

use k8s_openapi::{
    api::{batch::v1 as batch, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use keelson_api::{
    marks,
    node_reboot::TurnJob,
    node_upgrade::{FailedJob, JOBS_NAMESPACE},
};
use kube::Resource;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::{
    cluster::{
        ResourceRef,
        cache::Cached,
        meta::{Meta, slim_metadata},
    },
    text::{clip, one_line},
};

pub const PREPARE: &str = "prepare";
pub const RUN: &str = "run";
/// How long a Job that has ended, and with it its pod's log, is kept.
const KEPT_FOR_SECONDS: u64 = 7 * 24 * 3600;
/// The kubelet ends the pod at its timeout and keeps the log. The Job controller, which would delete it, waits this long.
const KUBELET_ENDS_WITHIN_SECONDS: u64 = 60;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = batch::Job)]
#[serde(default)]
pub struct Job {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    spec: JobSpec,
    status: batch::JobStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct JobSpec {
    suspend: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
#[serde(default)]
pub struct JobPod {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    status: core::PodStatus,
}

impl Cached for Job {}
impl Cached for JobPod {}

pub fn job_name(turn: &str, purpose: &str) -> String {
    format!("keelson-{turn}-{purpose}")
}

/// The Jobs or the pods of these turns.
pub fn of_turns<K: Resource<DynamicType = ()>>(turns: &[&str]) -> ResourceRef {
    ResourceRef::all::<K>().within(JOBS_NAMESPACE).labelled(&format!("{} in ({})", marks::TURN, turns.join(",")))
}

/// Suspended, and bound to the node whatever its taints.
pub fn manifest(job: &TurnJob, turn: &str, node: &str, template: &Value) -> Value {
    let mut template = template.clone();
    template["metadata"]["labels"][marks::TURN] = turn.into();
    let pod = &mut template["spec"];
    (pod["nodeName"], pod["restartPolicy"]) = (node.into(), "Never".into());
    (pod["tolerations"], pod["activeDeadlineSeconds"]) = (json!([{"operator": "Exists"}]), job.timeout_seconds.into());
    for list in ["initContainers", "containers"] {
        for container in pod.get_mut(list).and_then(Value::as_array_mut).into_iter().flatten() {
            // First, so that the template's own variables can refer to it.
            let others = crate::json::items(&container["env"]).iter().filter(|it| it["name"] != "NODE_NAME").cloned();
            container["env"] = [json!({"name": "NODE_NAME", "value": node})].into_iter().chain(others).collect();
        }
    }
    json!({
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": job.name, "namespace": JOBS_NAMESPACE, "labels": {marks::TURN: turn}},
        "spec": {
            "suspend": true,
            "backoffLimit": 0,
            "podReplacementPolicy": "Failed",
            "activeDeadlineSeconds": job.timeout_seconds + KUBELET_ENDS_WITHIN_SECONDS.min(job.timeout_seconds),
            "ttlSecondsAfterFinished": KEPT_FOR_SECONDS,
            "template": template,
        },
    })
}

#[derive(Clone, Debug, PartialEq)]
pub enum JobState<'a> {
    Absent,
    /// It has never been started.
    Suspended(&'a Arc<Job>),
    /// With why its pod does not run yet, if it does not.
    Active(Option<String>),
    Succeeded,
    Failed(JobFailure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct JobFailure {
    pub reason: String,
    pub exit_code: Option<i32>,
    /// The kubelet's or the Job controller's words. A container's may quote its log, and so are left out.
    pub detail: String,
    /// Its pod ended as it would if the node went down.
    pub may_be_shutdown: bool,
}

impl JobFailure {
    pub fn new(reason: &str, detail: &str) -> Self {
        Self { reason: reason.into(), exit_code: None, detail: clip(&one_line(detail), 256), may_be_shutdown: false }
    }

    pub fn stored(&self, job: &str) -> FailedJob {
        FailedJob { name: job.into(), reason: clip(&self.reason, 128), exit_code: self.exit_code }
    }
}

impl Job {
    /// Starting it is the only change to its spec, so one that somebody has suspended again has a later generation.
    pub fn has_started(&self) -> bool {
        !self.spec.suspend || self.metadata.generation > Some(1)
    }

    fn condition(&self, kind: &str) -> Option<&batch::JobCondition> {
        self.status.conditions.iter().flatten().find(|it| it.type_ == kind && it.status == "True")
    }
}

impl JobPod {
    fn is_in_phase(&self, phase: &str) -> bool {
        self.status.phase.as_deref() == Some(phase)
    }

    fn has_ended(&self) -> bool {
        self.is_in_phase("Succeeded") || self.is_in_phase("Failed")
    }

    fn containers(&self) -> impl Iterator<Item = &core::ContainerState> {
        let lists = [&self.status.init_container_statuses, &self.status.container_statuses];
        lists.into_iter().flatten().flatten().filter_map(|container| container.state.as_ref())
    }

    fn failure(&self) -> JobFailure {
        let container = self.containers().filter_map(|it| it.terminated.as_ref()).find(|it| it.exit_code != 0);
        let (exit_code, own) = (container.map(|it| it.exit_code), self.status.reason.as_deref());
        let reason = own.or(container.and_then(|it| it.reason.as_deref())).unwrap_or("Error");
        let is_shutdown =
            ["Terminated", "Shutdown", "NodeShutdown", "Unknown", "ContainerStatusUnknown"].contains(&reason);
        // SIGKILL and SIGTERM.
        let is_signal = reason == "Error" && matches!(exit_code, Some(137 | 143));
        JobFailure {
            exit_code,
            may_be_shutdown: is_shutdown || is_signal,
            ..JobFailure::new(reason, self.status.message.as_deref().unwrap_or_default())
        }
    }

    fn why_not_running(&self) -> Option<String> {
        let reasons = self.containers().filter_map(|it| it.waiting.as_ref()?.reason.as_ref());
        let lasting = { reasons }.find(|it| !["PodInitializing", "ContainerCreating"].contains(&it.as_str()))?;
        Some(format!("its pod is in {lasting}"))
    }
}

/// Those of one node's turns.
#[derive(Clone, Debug, Default)]
pub struct TurnJobs {
    pub jobs: Vec<Arc<Job>>,
    pub pods: Vec<Arc<JobPod>>,
}

impl TurnJobs {
    pub fn named(&self, name: &str) -> Option<&Arc<Job>> {
        self.jobs.iter().find(|job| job.name() == name)
    }

    /// By name, since the pods of a Job that was deleted may have lost their owner.
    fn pods_of(&self, job: &str) -> impl Iterator<Item = &Arc<JobPod>> {
        self.pods
            .iter()
            .filter(move |pod| pod.metadata.generate_name.as_deref().and_then(|it| it.strip_suffix('-')) == Some(job))
    }

    /// `uid` is that on record, if the turn has stored one.
    pub fn state(&self, name: &str, uid: Option<&str>) -> JobState<'_> {
        let job = self.named(name).filter(|job| uid.is_none_or(|uid| uid == job.uid()));
        if let Some(pod) = self.pods_of(name).find(|pod| !pod.has_ended()) {
            return JobState::Active(pod.why_not_running());
        }
        if let Some(pod) = self.pods_of(name).find(|pod| pod.is_in_phase("Failed")) {
            return JobState::Failed(pod.failure());
        }
        // A container that exits 0 when it is told to stop has not finished its work.
        if self.pods_of(name).any(|pod| !pod.is_terminating())
            || job.is_some_and(|it| it.condition("Complete").is_some())
        {
            return JobState::Succeeded;
        }
        match (job, job.and_then(|job| job.condition("Failed"))) {
            (None, _) if uid.is_some() => JobState::Failed(JobFailure::new("Deleted", "somebody deleted the Job")),
            (None, _) => JobState::Absent,
            (Some(job), _) if !job.has_started() => JobState::Suspended(job),
            (_, Some(failed)) => JobState::Failed(JobFailure::new(
                failed.reason.as_deref().unwrap_or("Error"),
                failed.message.as_deref().unwrap_or_default(),
            )),
            (Some(job), None) if job.spec.suspend => {
                JobState::Failed(JobFailure::new("Suspended", "somebody suspended the Job"))
            }
            (Some(_), None) => {
                JobState::Active(Some(format!("it has no pod; see `kubectl describe job {name} -n {JOBS_NAMESPACE}`")))
            }
        }
    }

    /// The turn's run Job may be at work on the node.
    pub fn is_upgrading(&self, turn: &str) -> bool {
        matches!(self.state(&job_name(turn, RUN), None), JobState::Active(_))
    }

    /// One that could still start a pod, or has one that runs.
    pub fn unfinished(&self, turn: &str) -> Option<&Arc<Job>> {
        self.jobs.iter().filter(|job| marks::label(&job.metadata, marks::TURN) == Some(turn)).find(|job| {
            let is_over = job.is_terminating() || job.condition("Failed").is_some();
            !is_over && matches!(self.state(job.name(), None), JobState::Suspended(_) | JobState::Active(_))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_template_cannot_move_the_job_or_have_it_run_twice() {
        let job = TurnJob { name: "j".into(), timeout_seconds: 600, ..TurnJob::default() };
        let env = json!([{"name": "A", "value": "$(NODE_NAME)"}, {"name": "NODE_NAME", "value": "other"}]);
        let spec = json!({"nodeName": "other", "restartPolicy": "Always", "containers": [{"env": env}], "later": 1});
        let made = manifest(&job, "t", "n", &json!({"spec": spec}));
        let (spec, pod) = (&made["spec"], &made["spec"]["template"]["spec"]);
        assert_eq!(json!([spec["suspend"], spec["backoffLimit"]]), json!([true, 0]));
        assert_eq!(json!([pod["nodeName"], pod["restartPolicy"], pod["later"]]), json!(["n", "Never", 1]));
        assert_eq!(pod["containers"][0]["env"], json!([{"name": "NODE_NAME", "value": "n"}, env[0]]));
        assert!(pod.get("initContainers").is_none());
    }
}
