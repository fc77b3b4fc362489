//! The cloud controller's own metrics.

use std::sync::Arc;

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::{objects::CloudService, reason::CloudReason};
use crate::cluster::metrics::Labels;

#[derive(Clone, Default)]
pub struct CloudMetrics {
    calls: Family<Labels, Counter>,
    services: Family<Labels, Gauge>,
}

impl CloudMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register(
            "cloud_calls",
            "Calls to a cloud, by operation and HTTP status; 0 is no answer",
            metrics.calls.clone(),
        );
        registry.register(
            "load_balancers",
            "Services whose load balancer is ready, or waiting",
            metrics.services.clone(),
        );
        metrics
    }

    pub(super) fn count_call(&self, operation: CloudReason, status: u16) {
        self.calls.get_or_create(&vec![("operation", operation.as_str().into()), ("status", status.to_string())]).inc();
    }

    pub fn refresh(&self, services: &[Arc<CloudService>]) {
        let ours = || services.iter().filter(|service| service.provider().is_some());
        let ready = ours().filter(|service| service.condition().is_some_and(|ready| ready.status == "True")).count();
        for (state, count) in [("ready", ready), ("waiting", ours().count() - ready)] {
            self.services.get_or_create(&vec![("state", state.into())]).set(count as i64);
        }
    }
}
