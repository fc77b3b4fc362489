//! The Bundle controller's own metrics.

use std::sync::Arc;

use keelson_api::Bundle;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::cluster::metrics::Labels;

#[derive(Clone, Default)]
pub struct BundleMetrics {
    bundles: Family<Labels, Gauge>,
    pub(super) watches: Gauge,
    pub(super) repairs: Counter,
}

impl BundleMetrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register("bundles", "Bundles for which each condition is true", metrics.bundles.clone());
        registry.register("bundle_watches", "Watches that are open on behalf of Bundles", metrics.watches.clone());
        registry.register("bundle_repairs", "Objects whose drift was repaired", metrics.repairs.clone());
        metrics
    }

    pub fn refresh(&self, bundles: &[Arc<Bundle>]) {
        for kind in ["Ready", "Reconciling", "Stalled", "Drifted"] {
            let conditions = bundles.iter().flat_map(|bundle| &bundle.status).flat_map(|status| &status.conditions);
            let count = conditions.filter(|condition| condition.type_ == kind && condition.status == "True").count();
            self.bundles.get_or_create(&vec![("condition", kind.into())]).set(count as i64);
        }
    }
}
