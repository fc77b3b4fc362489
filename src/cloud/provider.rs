//! What the controller asks of a cloud, and what it hears back.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use ipnet::Ipv4Net;

use super::fault::Fault;

pub type Uid = String;

pub trait Provider {
    /// Brings the cloud nearer to `wanted`, and says when to come again if work is left.
    /// An error means that the cloud cannot be used at all. A pass may be dropped at any await.
    async fn pass(&self, wanted: &Wanted, keeper: &impl Keeper) -> Result<Option<Duration>, Fault>;
}

/// The cluster, as a provider needs it.
pub trait Keeper {
    fn hear(&self, report: Report);
    /// Notes a place for good. Nothing may be made there until this has succeeded.
    async fn remember(&self, place: &str) -> Result<(), Fault>;
    /// Those of these Services that a live read shows to be gone. Nothing is swept on a cache's word.
    async fn gone(&self, strangers: BTreeSet<Uid>) -> BTreeSet<Uid>;
}

#[derive(Default)]
pub struct Wanted {
    pub orders: BTreeMap<Uid, Order>,
    pub backends: Vec<Backend>,
    /// Those that earlier passes remembered.
    pub places: BTreeSet<String>,
}

pub struct Order {
    pub task: Task,
    /// It has been given an address, so something may depend on what it has.
    pub is_served: bool,
    /// It is not yet known to be as it asks.
    pub is_waiting: bool,
}

pub enum Task {
    Serve(Request),
    /// Change nothing of this Service's.
    Keep,
    Remove,
}

/// What a Service asks of any cloud.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub ports: Vec<Port>,
    pub address: Option<Ipv4Addr>,
    /// Empty: from anywhere.
    pub source_ranges: Vec<Ipv4Net>,
    pub has_client_affinity: bool,
    /// With `externalTrafficPolicy: Local`.
    pub health_check_port: Option<u16>,
    /// The stock annotations, without their prefix.
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
    pub speaks_tls: bool,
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

pub enum Report {
    /// `changed`: something had to be written.
    Served {
        service: Uid,
        address: Ipv4Addr,
        changed: bool,
    },
    Removed(Uid),
    /// This holds the Service up.
    Failed(Uid, Fault),
    /// Something shared failed. These Services go on with what they have.
    Troubled(Vec<Uid>, Fault),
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
    Vacated(String),
}
