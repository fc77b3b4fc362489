//! Slim views of Services and Nodes: only what a load balancer depends on.

use k8s_openapi::{
    api::core::v1 as core,
    apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta},
};
use kube::Resource;
use serde::Deserialize;

use crate::{
    api::{CloudProvider, marks},
    cluster::{cache::Cached, stored::slim_metadata},
};

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Service)]
#[serde(default)]
pub struct Service {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: ServiceSpec,
    pub status: core::ServiceStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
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

impl Service {
    /// The CloudProvider that it asks for a load balancer.
    pub fn provider(&self) -> Option<&str> {
        self.spec.load_balancer_class.strip_prefix(marks::PREFIX).filter(|_| self.spec.r#type == "LoadBalancer")
    }

    /// The CloudProviders that may hold something for it, whatever its type and class are now.
    pub fn holders(&self) -> impl Iterator<Item = &str> {
        self.metadata.finalizers.iter().flatten().filter_map(|finalizer| finalizer.strip_prefix(marks::BALANCER_PREFIX))
    }

    pub fn is_held_by(&self, provider: &str) -> bool {
        self.holders().any(|holder| holder == provider)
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
pub struct Node {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub taints: Vec<core::Taint>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub addresses: Vec<core::NodeAddress>,
}

impl Cached for Service {}
impl Cached for Node {}
impl Cached for CloudProvider {}
