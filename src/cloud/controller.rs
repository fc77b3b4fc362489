//! The leader's loop: one worker for each provider that exists, or that a Service names.

use std::{collections::BTreeSet, convert::Infallible, sync::Arc};

use futures::{StreamExt, stream::FuturesUnordered};

use super::{
    metrics::CloudMetrics,
    objects::{Node, Service},
    worker,
};
use crate::{
    api::CloudProvider,
    cluster::{
        Cluster, Target,
        cache::{Bell, Cache},
        events::Recorder,
        metrics::ControllerMetrics,
        stored::Stored,
    },
};

pub struct Caches {
    pub services: Cache<Service>,
    pub(super) nodes: Cache<Node>,
    pub(super) providers: Cache<CloudProvider>,
    pub bell: Bell,
}

impl Caches {
    pub fn start(cluster: &Cluster) -> Self {
        let bell = Bell::default();
        Self {
            services: Cache::watch(cluster, &Target::all::<Service>(), &bell),
            nodes: Cache::watch(cluster, &Target::all::<Node>(), &bell),
            providers: Cache::watch(cluster, &Target::all::<CloudProvider>(), &bell),
            bell,
        }
    }

    pub fn are_current(&self) -> bool {
        self.services.is_current() && self.nodes.is_current() && self.providers.is_current()
    }

    pub(super) fn services_of(&self, provider: &str) -> Vec<Arc<Service>> {
        let mut services = self.services.all();
        services.retain(|service| service.provider() == Some(provider) || service.is_held_by(provider));
        services
    }

    pub(super) fn provider_names(&self) -> BTreeSet<String> {
        let services = self.services.all();
        let named = services.iter().flat_map(|service| service.holders().chain(service.provider()));
        named.map(String::from).chain(self.providers.all().iter().map(|provider| provider.title().into())).collect()
    }
}

pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub caches: &'a Caches,
    pub recorder: &'a Recorder,
    pub metrics: &'a ControllerMetrics,
    pub cloud_metrics: &'a CloudMetrics,
    /// The controller's own.
    pub namespace: &'a str,
}

pub async fn run(context: &Context<'_>) -> Infallible {
    let (mut running, mut workers) = (BTreeSet::new(), FuturesUnordered::new());
    let mut changes = context.caches.bell.subscribe();
    loop {
        for name in context.caches.provider_names().into_iter().filter(|name| running.insert(name.clone())) {
            workers.push(async move {
                worker::run(context, &name).await;
                name
            });
        }
        tokio::select! {
            Some(ended) = workers.next() => drop(running.remove(&ended)),
            _ = changes.changed() => {}
        }
    }
}
