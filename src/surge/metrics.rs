//! The surge controller's own metrics.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use super::answer::EvictionAnswer;
use crate::cluster::metrics::Labels;

#[derive(Clone, Default)]
pub struct SurgeMetrics {
    reviews: Family<Labels, Counter>,
    surges: Family<Labels, Counter>,
    pub(super) pods_waiting: Gauge,
    pub(super) webhook_reachable: Gauge,
}

impl SurgeMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register("surge_reviews", "Evictions that the webhook answered", metrics.reviews.clone());
        registry.register("surges", "Surges for other drainers' evictions", metrics.surges.clone());
        registry.register("surge_pods_waiting", "Pods whose eviction waits for a surge", metrics.pods_waiting.clone());
        registry.register(
            "surge_webhook_reachable",
            "1 on the leader once the API server has reached the webhook",
            metrics.webhook_reachable.clone(),
        );
        // A series that starts at zero lets `increase` see its first count.
        for answer in ["allowed", "held", "skipped", "failed"] {
            drop(metrics.reviews.get_or_create(&vec![("answer", answer.into())]));
        }
        for outcome in ["started", "succeeded", "aborted"] {
            drop(metrics.surges.get_or_create(&vec![("outcome", outcome.into())]));
        }
        metrics
    }

    pub(super) fn count_review(&self, answer: &EvictionAnswer) {
        let answer = match answer {
            EvictionAnswer::Allowed => "allowed",
            EvictionAnswer::Held(_) => "held",
            EvictionAnswer::Skipped(_) => "skipped",
            EvictionAnswer::Failed(_) => "failed",
        };
        self.reviews.get_or_create(&vec![("answer", answer.into())]).inc();
    }

    pub(super) fn count_surge(&self, outcome: &str) {
        self.surges.get_or_create(&vec![("outcome", outcome.into())]).inc();
    }
}
