//! The metrics that every controller has. Features register their own beside them.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::error::ApiError;

pub type Labels = Vec<(&'static str, String)>;

#[derive(Clone, Default)]
pub struct ControllerMetrics {
    pub leader: Gauge,
    errors: Family<Labels, Counter>,
}

impl ControllerMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register("leader", "1 while this replica holds the Lease", metrics.leader.clone());
        registry.register("reconcile_errors", "Calls that failed and will be retried", metrics.errors.clone());
        // A series that starts at zero lets `increase` see its first error.
        for class in ApiError::CLASSES {
            drop(metrics.errors.get_or_create(&vec![("cause", class.into())]));
        }
        metrics
    }

    pub fn count_error(&self, error: &ApiError) {
        self.errors.get_or_create(&vec![("cause", error.class().into())]).inc();
    }
}
