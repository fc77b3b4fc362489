//! The caches and clients that all of the cloud controller's workers share.

use std::{collections::BTreeSet, sync::Arc};

use keelson_api::CloudProvider;

use super::{
    metrics::CloudMetrics,
    objects::{BackendNode, CloudService},
};
use crate::cluster::{
    Cluster, ResourceRef,
    cache::{Cache, ChangeSignal},
    events::Recorder,
    meta::Meta,
    metrics::ControllerMetrics,
};

pub struct CloudCaches {
    pub services: Cache<CloudService>,
    pub(super) nodes: Cache<BackendNode>,
    pub(super) providers: Cache<CloudProvider>,
    pub signal: ChangeSignal,
}

impl CloudCaches {
    pub fn start(cluster: &Cluster) -> Self {
        let signal = ChangeSignal::default();
        Self {
            services: Cache::watch(cluster, &ResourceRef::all::<CloudService>(), &signal),
            nodes: Cache::watch(cluster, &ResourceRef::all::<BackendNode>(), &signal),
            providers: Cache::watch(cluster, &ResourceRef::all::<CloudProvider>(), &signal),
            signal,
        }
    }

    pub fn are_current(&self) -> bool {
        self.services.is_current() && self.nodes.is_current() && self.providers.is_current()
    }

    pub(super) fn services_of(&self, provider: &str) -> Vec<Arc<CloudService>> {
        let mut services = self.services.all();
        services.retain(|service| service.provider() == Some(provider) || service.has_finalizer_of(provider));
        services
    }

    pub(super) fn provider_names(&self) -> BTreeSet<String> {
        let services = self.services.all();
        let named = services.iter().flat_map(|service| service.finalizer_owners().chain(service.provider()));
        named.map(String::from).chain(self.providers.all().iter().map(|provider| provider.name().into())).collect()
    }
}

pub struct CloudContext<'a> {
    pub cluster: &'a Cluster,
    pub caches: &'a CloudCaches,
    pub recorder: &'a Recorder,
    pub metrics: &'a ControllerMetrics,
    pub cloud_metrics: &'a CloudMetrics,
    /// The namespace that the controller runs in.
    pub namespace: &'a str,
}
