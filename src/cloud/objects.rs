//! Slim views of Services and Nodes: only what a load balancer depends on.

use k8s_openapi::{
    api::core::v1 as core,
    apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta},
};
use keelson_api::{CloudProvider, marks};
use kube::Resource;
use serde::Deserialize;

use crate::cluster::{cache::Cached, meta::slim_metadata};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Service)]
#[serde(default)]
pub struct CloudService {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: CloudServiceSpec,
    pub status: core::ServiceStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudServiceSpec {
    pub r#type: String,
    pub load_balancer_class: String,
    #[serde(rename = "loadBalancerIP")]
    pub load_balancer_ip: String,
    pub load_balancer_source_ranges: Vec<String>,
    pub ip_families: Vec<String>,
    pub ports: Vec<core::ServicePort>,
    pub session_affinity: String,
    pub health_check_node_port: Option<u16>,
}

impl CloudService {
    /// The CloudProvider that it asks for a load balancer.
    pub fn provider(&self) -> Option<&str> {
        self.spec.load_balancer_class.strip_prefix(marks::PREFIX).filter(|_| self.spec.r#type == "LoadBalancer")
    }

    /// The CloudProviders whose finalizers it has, whatever its type and class are now.
    pub fn finalizer_owners(&self) -> impl Iterator<Item = &str> {
        self.metadata.finalizers.iter().flatten().filter_map(|finalizer| finalizer.strip_prefix(marks::BALANCER_PREFIX))
    }

    pub fn has_finalizer_of(&self, provider: &str) -> bool {
        self.finalizer_owners().any(|owner| owner == provider)
    }

    pub fn address(&self) -> Option<&str> {
        self.status.load_balancer.as_ref()?.ingress.as_ref()?.first()?.ip.as_deref()
    }

    pub fn condition(&self) -> Option<&Condition> {
        self.status.conditions.iter().flatten().find(|condition| condition.type_ == marks::BALANCER_CONDITION)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct BackendNode {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: BackendNodeSpec,
    pub status: BackendNodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BackendNodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub taints: Vec<core::Taint>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BackendNodeStatus {
    pub addresses: Vec<core::NodeAddress>,
}

impl Cached for CloudService {}
impl Cached for BackendNode {}
impl Cached for CloudProvider {}
