//! What the controller asks of a cloud, and what the cloud reports back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use ipnet::Ipv4Net;

use super::error::CloudError;

pub type Uid = String;

pub trait Provider {
    /// Brings the cloud nearer to `wanted`, and returns when to run again if work is left.
    /// An error means that the cloud cannot be used at all. A pass may be dropped at any await.
    async fn pass(&self, wanted: &DesiredState, reporter: &impl Reporter) -> Result<Option<Duration>, CloudError>;
}

/// What a provider needs from the controller during a pass.
pub trait Reporter {
    fn report(&self, report: ProviderReport);
    /// Adds an entry to `status.places`. Nothing may be created there until this has succeeded.
    async fn remember(&self, place: &str) -> Result<(), CloudError>;
    /// Those of these Services that a live read shows to be gone. A cache may be stale, so it never decides.
    async fn confirm_deleted(&self, unknown: BTreeSet<Uid>) -> BTreeSet<Uid>;
    /// The span for log lines about this Service.
    fn service_span(&self, service: &str) -> tracing::Span;
}

#[derive(Default)]
pub struct DesiredState {
    pub tasks: BTreeMap<Uid, ServiceTask>,
    pub backends: Vec<Backend>,
    /// The CloudProvider's `status.places`.
    pub places: BTreeSet<String>,
}

pub struct ServiceTask {
    pub action: ServiceAction,
    /// It has been given an address, so something may depend on what it has.
    pub is_served: bool,
    /// Its load balancer is not yet known to match its spec.
    pub is_waiting: bool,
}

pub enum ServiceAction {
    Serve(BalancerRequest),
    /// Change nothing of this Service's.
    Keep,
    Remove,
}

/// What a Service asks of any cloud.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct BalancerRequest {
    pub ports: Vec<FrontendPort>,
    pub address: Option<Ipv4Addr>,
    /// Empty: from anywhere.
    pub source_ranges: Vec<Ipv4Net>,
    /// The ranges are those of `loadBalancerSourceRanges`, outside which kube-proxy drops everything.
    pub do_nodes_enforce_ranges: bool,
    pub has_client_affinity: bool,
    /// With `externalTrafficPolicy: Local`.
    pub health_check_port: Option<u16>,
    /// The stock annotations, without their prefix.
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FrontendPort {
    pub name: Option<String>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
    pub app_protocol: Option<String>,
}

#[cfg(test)]
impl FrontendPort {
    pub fn bare(protocol: Protocol, port: u16) -> Self {
        Self { name: None, protocol, port, node_port: None, app_protocol: None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Tcp,
    Udp,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Backend {
    pub node: String,
    pub address: Ipv4Addr,
    pub provider_id: String,
}

pub enum ProviderReport {
    /// `changed`: something had to be written.
    Served {
        service: Uid,
        address: Ipv4Addr,
        changed: bool,
    },
    Removed(Uid),
    /// This Service cannot be served until the error is gone.
    Failed(Uid, CloudError),
    /// This Service is served, but not quite as it asks. Each cause is posted once for each version of its request.
    Warning(Uid, CloudError),
    /// Something shared failed. These Services go on with what they have.
    SharedFailure(Vec<Uid>, CloudError),
    NodeLeftOut {
        node: String,
        why: String,
    },
    BackendsChanged {
        services: Vec<Uid>,
        count: usize,
    },
    /// The cloud has confirmed that every pool is as wanted, or kept its last members.
    BackendsSettled,
    /// Nothing of this provider's is there any more.
    PlaceEmptied(String),
}
