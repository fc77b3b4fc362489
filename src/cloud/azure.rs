//! Azure, through its Resource Manager (ARM).
//!
//! A provider owns one public and one internal Standard balancer, each with a pool of node addresses. It never writes
//! to a network interface, a scale set, or another controller's balancer. Resources stay JSON, so that a
//! read-modify-write keeps the fields that others set.

mod address;
mod arm;
mod balancer;
mod config;
mod names;
mod operation;
mod pass;
mod pool;
mod refusal;
mod resource;
mod security;
mod settings;
mod sign_in;

use std::{cell::RefCell, collections::BTreeMap, net::Ipv4Addr, time::Duration};

use tokio::time::Instant;

use self::{arm::Arm, config::Config, names::Names, pass::Running};
use super::{
    fault::Fault,
    metrics::CloudMetrics,
    provider::{Keeper, Provider, Uid, Wanted},
};
use crate::api::cloud_provider::AzureSpec;

pub struct Azure {
    arm: Arm,
    names: Names,
    /// Operations that outlasted a pass's patience. Later passes follow them to their end.
    running: RefCell<Vec<Running>>,
    /// Since when each Service has waited for a busy resource.
    waiting_since: RefCell<BTreeMap<Uid, Instant>>,
    /// Node addresses that Azure would not take, and when.
    refused_nodes: RefCell<BTreeMap<Ipv4Addr, Instant>>,
}

impl Azure {
    pub fn new(spec: &AzureSpec, file: &[u8], owner: &str, metrics: &CloudMetrics) -> Result<Self, Fault> {
        let Config { access, site } =
            config::read(spec, file, |name| std::env::var(name).ok()).map_err(Fault::misconfigured)?;
        Ok(Self {
            arm: Arm::new(access, metrics),
            names: Names::new(site, owner),
            running: RefCell::default(),
            waiting_since: RefCell::default(),
            refused_nodes: RefCell::default(),
        })
    }
}

impl Provider for Azure {
    async fn pass(&self, wanted: &Wanted, keeper: &impl Keeper) -> Result<Option<Duration>, Fault> {
        pass::run(self, wanted, keeper).await
    }
}
