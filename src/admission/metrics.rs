//! The admission controller's own metrics.

use std::time::Duration;

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::cluster::metrics::Labels;

#[derive(Clone)]
pub struct AdmissionMetrics {
    steps: Family<Labels, Counter>,
    seconds: Family<Labels, Histogram, fn() -> Histogram>,
    reaped: Family<Labels, Counter>,
    pub(super) stale_refusals: Counter,
}

impl AdmissionMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let buckets: fn() -> Histogram = || Histogram::new(exponential_buckets(0.001, 4.0, 8));
        let metrics = Self {
            steps: Family::default(),
            seconds: Family::new_with_constructor(buckets),
            reaped: Family::default(),
            stale_refusals: Counter::default(),
        };
        registry.register("admission_steps", "Steps that were run: allowed, denied or failed", metrics.steps.clone());
        registry.register("admission_step_seconds", "How long each step took", metrics.seconds.clone());
        registry.register(
            "admission_stale_refusals",
            "Requests refused because the steps could not be read lately",
            metrics.stale_refusals.clone(),
        );
        registry.register(
            "initializers_reaped",
            "Held objects that were deleted, or whose initializer was skipped",
            metrics.reaped.clone(),
        );
        metrics
    }

    pub(super) fn count_step(&self, step: &str, outcome: &str, took: Duration) {
        self.steps.get_or_create(&vec![("step", step.into()), ("outcome", outcome.into())]).inc();
        self.seconds.get_or_create(&vec![("step", step.into())]).observe(took.as_secs_f64());
    }

    pub(super) fn forget_step(&self, step: &str) {
        self.seconds.remove(&vec![("step", step.into())]);
        for outcome in ["allowed", "denied", "failed"] {
            self.steps.remove(&vec![("step", step.into()), ("outcome", outcome.into())]);
        }
    }

    pub(super) fn count_reaped(&self, outcome: &str) {
        self.reaped.get_or_create(&vec![("outcome", outcome.into())]).inc();
    }
}
