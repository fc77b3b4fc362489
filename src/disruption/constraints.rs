//! What else in a pod's namespace forbids a surge. Pure.

use k8s_openapi::api::{
    core::v1::{PersistentVolumeClaim, Service},
    networking::v1::NetworkPolicy,
};
use serde_json::json;

use super::{owner_kind::OwnerKind, pod::Pod, veto::Veto};
use crate::cluster::meta::Meta;

/// What lies in a pod's namespace that may depend on its `pod-template-hash`, or keep two copies of it from running.
#[derive(Clone, Debug, Default)]
pub struct SurgeConstraints {
    pub services: Vec<Service>,
    pub network_policies: Vec<NetworkPolicy>,
    /// Those that the pod mounts.
    pub claims: Vec<PersistentVolumeClaim>,
}

impl SurgeConstraints {
    /// Why the pod must not be detached.
    pub fn veto(&self, pod: &Pod, kind: OwnerKind) -> Option<Veto> {
        let label = kind.hash_label();
        let is_shareable = |claim: &PersistentVolumeClaim| {
            claim.spec.iter().flat_map(|spec| spec.access_modes.iter().flatten()).any(|mode| mode.ends_with("Many"))
        };
        if let Some(claim) = self.claims.iter().find(|claim| !is_shareable(claim)) {
            return Some(Veto::ExclusiveVolume(claim.name().into()));
        }
        let selected_hash = |service: &'_ Service| service.spec.as_ref()?.selector.as_ref()?.get(label).cloned();
        if let Some(service) =
            self.services.iter().find(|service| selected_hash(service).as_deref() == kind.hash_of(pod))
        {
            return Some(Veto::ServiceSelectsHash(service.name().into(), label));
        }
        // The label can stand in any of a policy's many selectors.
        let names_hash = |policy: &&NetworkPolicy| json!(policy.spec).to_string().contains(label);
        let policy = self.network_policies.iter().find(names_hash)?;
        Some(Veto::NetworkPolicySelectsHash(policy.name().into(), label))
    }
}
