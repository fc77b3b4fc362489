//! A slim view of a Pod: only what a decision reads.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1 as core,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference, Time},
};
use keelson_api::{
    marks,
    peers::{self, Peer, Program},
};
use kube::Resource;
use serde::Deserialize;

use super::placement::{Affinity, Placement};
use crate::{
    cluster::{
        ResourceRef,
        cache::Cached,
        meta::{Meta, slim_metadata},
    },
    text::{clip, one_line},
};

/// One or two restarts are common while a dependency comes up.
const CRASH_LOOP_RESTARTS: i32 = 3;

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "StoredSpec")]
pub struct PodSpec {
    pub node_name: String,
    pub priority: i64,
    pub restart_policy: String,
    pub placement: Placement,
    pub volumes: Vec<Volume>,
    pub can_reboot_host: bool,
    /// The other reboot tool that it runs.
    pub peer: Option<Peer>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredSpec {
    node_name: String,
    priority: i64,
    restart_policy: String,
    node_selector: BTreeMap<String, String>,
    affinity: Affinity,
    tolerations: Vec<core::Toleration>,
    volumes: Vec<Volume>,
    containers: Option<Vec<Program>>,
    #[serde(rename = "hostPID")]
    host_pid: bool,
}

impl From<StoredSpec> for PodSpec {
    fn from(spec: StoredSpec) -> Self {
        let StoredSpec { node_name, priority, restart_policy, node_selector, affinity, tolerations, volumes, .. } =
            spec;
        let containers = spec.containers.unwrap_or_default();
        let host_paths = volumes.iter().filter_map(|volume| Some(volume.host_path.as_ref()?.path.as_str()));
        let can_reboot_host = peers::can_reboot_host(&containers, spec.host_pid, host_paths);
        let peer = containers.iter().find_map(Program::peer).filter(|_| can_reboot_host);
        let placement = Placement { node_selector, affinity, tolerations };
        Self { node_name, priority, restart_policy, placement, volumes, can_reboot_host, peer }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub persistent_volume_claim: Option<core::PersistentVolumeClaimVolumeSource>,
    pub ephemeral: Option<Present>,
    pub empty_dir: Option<Present>,
    host_path: Option<Box<core::HostPathVolumeSource>>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Present {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "StoredStatus")]
pub struct PodStatus {
    pub phase: String,
    pub ready: bool,
    /// When `ready` last changed.
    pub ready_since: Option<Time>,
    /// When the oldest of its running containers started.
    pub running_since: Option<Time>,
    pub start_time: Option<Time>,
    pub has_restarted: bool,
    pub problem: Option<PodProblem>,
}

/// Why a pod is not ready, where its status says.
#[derive(Clone, Debug, PartialEq)]
pub enum PodProblem {
    Unschedulable(String),
    CrashLoop(String),
    Other(String),
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredStatus {
    phase: String,
    conditions: Option<Vec<core::PodCondition>>,
    init_container_statuses: Option<Vec<ContainerStatus>>,
    container_statuses: Option<Vec<ContainerStatus>>,
    nominated_node_name: String,
    start_time: Option<Time>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    container_id: String,
    ready: bool,
    restart_count: i32,
    state: core::ContainerState,
    last_state: core::ContainerState,
}

impl ContainerStatus {
    fn problem(&self) -> Option<PodProblem> {
        let (name, waiting) = (&self.name, self.state.waiting.as_ref().and_then(|it| it.reason.as_deref()));
        let strategy = self.state.terminated.as_ref().or(self.last_state.terminated.as_ref()).map(|it| it.exit_code);
        match (strategy, waiting) {
            _ if self.ready => None,
            (Some(code), Some("CrashLoopBackOff")) => {
                let what = format!("container {name} is in CrashLoopBackOff, and last exited with {code}");
                Some(if self.restart_count >= CRASH_LOOP_RESTARTS {
                    PodProblem::CrashLoop(what)
                } else {
                    PodProblem::Other(what)
                })
            }
            (_, Some(reason)) if !["PodInitializing", "ContainerCreating"].contains(&reason) => {
                Some(PodProblem::Other(format!("container {name} is in {reason}")))
            }
            (Some(code @ 1..), _) => Some(PodProblem::Other(format!("container {name} exited with {code}"))),
            _ => None,
        }
    }
}

impl From<StoredStatus> for PodStatus {
    fn from(status: StoredStatus) -> Self {
        let condition = |kind: &str| status.conditions.iter().flatten().find(|condition| condition.type_ == kind);
        let containers = || status.container_statuses.iter().flatten();
        // Virtual kubelets have no runtime ids, and no containers that a reboot would restart.
        let of_a_runtime = containers().filter(|container| container.container_id.len() >= 64);
        // A pod that has a nominated node is only waiting for others to be preempted.
        let unschedulable = condition("PodScheduled")
            .filter(|it| it.reason.as_deref() == Some("Unschedulable") && status.nominated_node_name.is_empty())
            .map(|it| PodProblem::Unschedulable(clip(&one_line(it.message.as_deref().unwrap_or_default()), 300)));
        let mut all_containers = status.init_container_statuses.iter().flatten().chain(containers());
        Self {
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            ready_since: condition("Ready").and_then(|ready| ready.last_transition_time.clone()),
            running_since: of_a_runtime.filter_map(|it| it.state.running.as_ref()?.started_at.clone()).min(),
            has_restarted: containers().any(|container| container.restart_count > 0),
            problem: unschedulable.or_else(|| all_containers.find_map(ContainerStatus::problem)),
            start_time: status.start_time,
            phase: status.phase,
        }
    }
}

impl Pod {
    /// Those that a turn has detached.
    pub fn surged() -> ResourceRef {
        ResourceRef::all::<Self>().labelled(marks::SURGED)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace(), self.name())
    }

    pub fn daemon_set(&self) -> Option<&OwnerReference> {
        self.controller().filter(|owner| owner.kind == "DaemonSet" && owner.api_version == "apps/v1")
    }

    pub fn is_mirror(&self) -> bool {
        marks::annotation(&self.metadata, marks::MIRROR_POD).is_some()
    }

    /// A mirror pod as a kubelet makes it.
    pub fn is_static(&self) -> bool {
        self.is_mirror() && self.controller().is_some_and(|owner| owner.kind == "Node")
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    /// Its controller counts it as one of its replicas.
    pub fn is_active(&self) -> bool {
        !self.is_terminating() && !self.is_finished()
    }

    pub fn is_running_without_problem(&self) -> bool {
        self.status.phase == "Running" && self.status.problem.is_none() && self.is_active()
    }

    pub fn is_serving(&self) -> bool {
        self.status.ready && self.is_active()
    }

    /// How long until it has been ready for `min_ready`. `None` if it is not ready.
    pub fn available_in(&self, min_ready: Duration, now: Timestamp) -> Option<Duration> {
        if min_ready.is_zero() {
            return self.is_serving().then_some(Duration::ZERO);
        }
        let since = self.status.ready_since.as_ref().filter(|_| self.is_serving())?;
        Some(since.0.checked_add(min_ready).ok()?.duration_since(now).try_into().unwrap_or_default())
    }

    /// A sentence about a pod that is not ready.
    pub fn why_unready(&self) -> String {
        let why = match &self.status.problem {
            Some(PodProblem::Unschedulable(why)) => &format!("the scheduler finds no node for it ({why})"),
            Some(PodProblem::CrashLoop(why) | PodProblem::Other(why)) => why,
            None if self.status.phase == "Running" => "it runs, but does not pass its readiness check",
            None => "it has not started yet",
        };
        format!("pod {} is not ready: {why}", self.path())
    }

    /// The claims that its replacement would mount too.
    pub fn named_claims(&self) -> impl Iterator<Item = &str> {
        self.spec.volumes.iter().filter_map(|volume| Some(volume.persistent_volume_claim.as_ref()?.claim_name.as_str()))
    }

    /// The names of the PersistentVolumeClaims that it mounts.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.spec.volumes.iter().filter_map(|volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
            (Some(claim), _) => Some(claim.claim_name.clone()),
            (_, Some(_)) => Some(format!("{}-{}", self.name(), volume.name)),
            _ => None,
        })
    }
}

impl Cached for Pod {}
