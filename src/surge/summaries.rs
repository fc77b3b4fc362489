//! The little that every replica remembers of pods, nodes, Deployments and budgets. Pure.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{NodeSpec, Taint};
use keelson_api::marks;
use serde::Deserialize;

use super::request::{self, SurgeRequest};
use crate::{
    cluster::{
        cache::{Raw, summaries::Summary},
        meta::Meta,
    },
    disruption::{
        deployment::min_ready_of,
        owner_kind::OwnerKind,
        pdb::Pdb,
        pod::Pod,
        surge::{self, Detachment},
    },
    json::text,
};

/// The beginnings of the taint keys with which drainers mark a node that is about to lose its pods.
const DRAINERS_TAINTS: [&str; 6] = [
    marks::CORDON_TAINT,
    marks::AUTOSCALER_DELETION_TAINT,
    "karpenter.sh/disrupt",
    "node.kubernetes.io/out-of-service",
    "cloud.google.com/impending-node-termination",
    "aws-node-termination-handler/",
];
/// A pod's generated name keeps this much of its ReplicaSet's.
const LONGEST_NAME_PREFIX: usize = 58;

/// What a pod's marks say about its evictions.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SurgeMark {
    OptedOut,
    Requested(Timestamp),
    Aborted(Timestamp),
}

impl SurgeMark {
    pub fn of(pod: &Pod) -> Option<Self> {
        (surge::has_opted_out(&pod.metadata).then_some(Self::OptedOut))
            .or_else(|| Some(Self::Requested(SurgeRequest::of(pod)?.at)))
            .or_else(|| request::aborted_at(pod).map(Self::Aborted))
    }
}

/// An active pod that may be a Deployment's or a Rollout's.
#[derive(Clone, Debug, PartialEq)]
pub struct PodSummary {
    pub kind: OwnerKind,
    /// By its ReplicaSet's name. Only the pod's own namespace could be misled by that.
    pub owner: Box<str>,
    pub node: Box<str>,
    /// In Unix seconds, while it is ready and attached.
    ready_since: Option<i64>,
    has_restarted: bool,
    is_detached: bool,
    /// Boxed, since few pods have one.
    pub mark: Option<Box<SurgeMark>>,
}

impl PodSummary {
    pub fn new(pod: &Pod) -> Option<Self> {
        let (controller, detachment) = (pod.controller().filter(|_| pod.is_active())?, Detachment::of(pod));
        let (kind, owner) = match &detachment {
            Some(detachment) => (detachment.kind, detachment.deployment.name.as_str()),
            None if controller.kind != "ReplicaSet" => return None,
            None => OwnerKind::ALL.into_iter().find_map(|kind| {
                let name = controller.name.strip_suffix(kind.hash_of(pod)?).and_then(|name| name.strip_suffix('-'));
                Some((kind, name.unwrap_or(&controller.name)))
            })?,
        };
        let since = pod.status.ready_since.as_ref().map_or(0, |since| since.0.as_second());
        Some(Self {
            kind,
            owner: owner.into(),
            node: pod.spec.node_name.as_str().into(),
            ready_since: (pod.is_serving() && detachment.is_none()).then_some(since),
            has_restarted: pod.status.has_restarted,
            is_detached: detachment.is_some(),
            mark: SurgeMark::of(pod).map(Box::new),
        })
    }

    pub fn is_available(&self, min_ready: Duration, now: Timestamp) -> bool {
        let least = min_ready_of(min_ready, self.has_restarted).as_secs() as i64;
        self.ready_since.is_some_and(|since| least == 0 || since.saturating_add(least) <= now.as_second())
    }
}

/// What the names of a workload's pods begin with.
pub fn name_prefix(owner: &str) -> String {
    owner.chars().chain(['-']).take(LONGEST_NAME_PREFIX).collect()
}

impl Summary for PodSummary {
    fn of(object: &Raw) -> Option<Self> {
        Self::new(&object.parse().ok()?)
    }
}

pub fn is_draining(node: &NodeSpec) -> bool {
    let is_drainers = |taint: &Taint| DRAINERS_TAINTS.iter().any(|start| taint.key.starts_with(start));
    node.unschedulable == Some(true) || node.taints.iter().flatten().any(is_drainers)
}

#[derive(Deserialize)]
pub struct WithSpec<S> {
    pub spec: S,
}

/// A node that is cordoned, or has a drainer's taint.
#[derive(Clone, PartialEq)]
pub struct DrainingNode;

impl Summary for DrainingNode {
    fn of(object: &Raw) -> Option<Self> {
        is_draining(&object.parse::<WithSpec<NodeSpec>>().ok()?.spec).then_some(Self)
    }
}

/// Kept only where it is not the default.
#[derive(Clone, Default, PartialEq)]
pub struct DeploymentSummary {
    pub min_ready: Duration,
    /// Its change wakes a surge that a quota refuses.
    cannot_create_pods: bool,
}

impl Summary for DeploymentSummary {
    fn of(object: &Raw) -> Option<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Part {
            min_ready_seconds: u64,
            conditions: Vec<serde_json::Value>,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Parts {
            spec: Part,
            status: Part,
        }
        let Parts { spec, status } = object.parse().ok()?;
        let cannot_create_pods = status.conditions.iter().any(|it| text(&it["type"]) == "ReplicaFailure");
        let summary = Self { min_ready: Duration::from_secs(spec.min_ready_seconds), cannot_create_pods };
        (summary != Self::default()).then_some(summary)
    }
}

/// A budget that allows no disruption now.
#[derive(Clone, PartialEq)]
pub struct ExhaustedPdb(pub Arc<Pdb>);

impl Summary for ExhaustedPdb {
    fn of(object: &Raw) -> Option<Self> {
        let pdb = object.parse::<Pdb>().ok().filter(|pdb| pdb.is_exhausted() && pdb.status.current_healthy > 0)?;
        let metadata = kube::api::ObjectMeta { namespace: object.metadata.namespace.clone(), ..Default::default() };
        Some(Self(Arc::new(Pdb { metadata, ..pdb })))
    }
}
