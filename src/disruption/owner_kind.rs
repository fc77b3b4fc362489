//! The kinds of workload whose pods can be surged: those that keep ReplicaSets apart by a hash label. Pure.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use keelson_api::marks;
use serde::{Deserialize, Serialize};

use super::pod::Pod;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, strum::Display)]
pub enum OwnerKind {
    #[default]
    Deployment,
    /// Of Argo Rollouts.
    Rollout,
}

impl OwnerKind {
    pub const ALL: [Self; 2] = [Self::Deployment, Self::Rollout];

    pub fn named(api_version: &str, kind: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|it| it.api_version() == api_version && it.to_string() == kind)
    }

    pub fn of(owner: &OwnerReference) -> Option<Self> {
        Self::named(&owner.api_version, &owner.kind)
    }

    pub fn api_version(self) -> &'static str {
        match self {
            Self::Deployment => "apps/v1",
            Self::Rollout => "argoproj.io/v1alpha1",
        }
    }

    pub fn hash_label(self) -> &'static str {
        match self {
            Self::Deployment => marks::TEMPLATE_HASH,
            Self::Rollout => marks::ROLLOUT_TEMPLATE_HASH,
        }
    }

    /// `None` for a pod that is detached.
    pub fn hash_of(self, pod: &Pod) -> Option<&str> {
        marks::label(&pod.metadata, self.hash_label())
    }

    pub fn is_deployment(&self) -> bool {
        *self == Self::Deployment
    }
}
