//! A slim view of a PodDisruptionBudget: only what a decision reads.

use std::sync::Arc;

use k8s_openapi::{
    api::policy::v1 as policy,
    apimachinery::pkg::{
        apis::meta::v1::{LabelSelector, ObjectMeta},
        util::intstr::IntOrString,
    },
};
use kube::{Resource, core::Selector};
use serde::{Deserialize, Deserializer};

use super::pod::Pod;
use crate::cluster::{
    cache::Cached,
    meta::{Meta, selects, slim_metadata},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = policy::PodDisruptionBudget)]
#[serde(default)]
pub struct Pdb {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PdbSpec,
    pub status: PdbStatus,
}

impl Pdb {
    /// Whether the pod's eviction needs a disruption from it. An unready pod's does while the budget is short.
    pub fn guards(&self, pod: &Pod) -> bool {
        let is_running = pod.status.phase == "Running" && !pod.is_terminating();
        self.covers(pod)
            && (pod.is_serving() || (is_running && self.is_short() && self.spec.unhealthy_pods != "AlwaysAllow"))
    }

    pub fn is_exhausted(&self) -> bool {
        self.status.disruptions_allowed < 1
    }

    /// `None` if the number that it wants follows from its workloads' replicas.
    pub fn fixed_minimum(&self) -> Option<i64> {
        if let Some(IntOrString::Int(pods)) = self.spec.min_available { Some(pods.into()) } else { None }
    }

    pub fn is_short(&self) -> bool {
        self.status.current_healthy < self.status.desired_healthy
    }

    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace() == pod.namespace() && self.spec.selector.as_ref().is_some_and(|it| selects(it, &pod.metadata))
    }
}

impl Cached for Pdb {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PdbSpec {
    #[serde(rename = "unhealthyPodEvictionPolicy")]
    pub unhealthy_pods: String,
    #[serde(rename = "maxUnavailable", deserialize_with = "is_present")]
    pub has_max_unavailable: bool,
    #[serde(rename = "minAvailable")]
    pub min_available: Option<IntOrString>,
    /// `None` covers no pod; an empty one covers the namespace.
    #[serde(deserialize_with = "parsed_selector")]
    pub selector: Option<Selector>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PdbStatus {
    pub observed_generation: i64,
    pub expected_pods: i64,
    pub current_healthy: i64,
    pub desired_healthy: i64,
    pub disruptions_allowed: i64,
}

pub fn is_present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(Option::<serde::de::IgnoredAny>::deserialize(deserializer)?.is_some())
}

pub fn parsed_selector<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Selector>, D::Error> {
    Ok(Option::<LabelSelector>::deserialize(deserializer)?.and_then(|selector| selector.try_into().ok()))
}

pub fn covering<'a>(pod: &'a Pod, pdbs: &'a [Arc<Pdb>]) -> impl Iterator<Item = &'a Pdb> {
    pdbs.iter().map(Arc::as_ref).filter(|pdb| pdb.covers(pod))
}
