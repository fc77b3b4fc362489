//! One provider's connection to Azure, and what it remembers between passes.

use std::{cell::RefCell, collections::BTreeMap, net::Ipv4Addr};

use keelson_api::cloud_provider::AzureSpec;
use tokio::time::Instant;

use super::{
    arm::{Arm, ArmOperation},
    config::{self, AzureConfig},
    names::Names,
};
use crate::cloud::{error::CloudError, metrics::CloudMetrics, provider::Uid};

pub struct Azure {
    pub(super) arm: Arm,
    pub(super) names: Names,
    /// Operations that a pass stopped waiting for. Later passes poll them to their end.
    pub(super) running: RefCell<Vec<RunningOperation>>,
    /// Since when each Service has waited for a busy resource.
    pub(super) waiting_since: RefCell<BTreeMap<Uid, Instant>>,
    /// Node addresses that Azure refused, and when.
    pub(super) refused_nodes: RefCell<BTreeMap<Ipv4Addr, Instant>>,
}

pub struct RunningOperation {
    pub operation: ArmOperation,
    /// The Services that wait for it.
    pub services: Vec<Uid>,
}

impl Azure {
    pub fn new(spec: &AzureSpec, file: &[u8], owner: &str, metrics: &CloudMetrics) -> Result<Self, CloudError> {
        let AzureConfig { access, placement } =
            config::read(spec, file, |name| std::env::var(name).ok()).map_err(CloudError::misconfigured)?;
        Ok(Self {
            arm: Arm::new(access, metrics),
            names: Names::new(placement, owner),
            running: RefCell::default(),
            waiting_since: RefCell::default(),
            refused_nodes: RefCell::default(),
        })
    }
}
