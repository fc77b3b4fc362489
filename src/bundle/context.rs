//! The caches and clients that the Bundle controller works with.

use std::{collections::BTreeSet, sync::Arc};

use keelson_api::Bundle;

use super::{
    dirty_set::{BundleKey, DirtySet, key_of},
    metrics::BundleMetrics,
    watches::Watches,
};
use crate::cluster::{
    Cluster, ResourceRef,
    cache::{Cache, Cached, ChangeSignal},
    discovery::DiscoveryCache,
    events::Recorder,
    metrics::ControllerMetrics,
    readiness_check::{ReadinessCheck, WatchedRules},
};

impl Cached for Bundle {}

/// What the controller watches with its own account. A standby keeps these too.
pub struct BundleCaches {
    pub bundles: Cache<Bundle>,
    pub(super) rules: WatchedRules,
    /// Sent when the rules change, and when either cache is listed.
    pub signal: ChangeSignal,
    pub(super) changed_bundles: Arc<DirtySet>,
}

impl BundleCaches {
    pub fn start(cluster: &Cluster) -> Self {
        let (signal, changed_bundles) = (ChangeSignal::default(), Arc::<DirtySet>::default());
        let (relisted, changed) = (signal.clone(), changed_bundles.clone());
        let listener = move |bundle: Option<(&str, &str)>| match bundle {
            Some((namespace, name)) => changed.add([(namespace.into(), name.into())]),
            None => relisted.send_replace(()),
        };
        let bundles = Cache::watch_with(cluster, &ResourceRef::all::<Bundle>(), Arc::new(listener));
        Self { bundles, rules: WatchedRules::start(cluster, &signal), signal, changed_bundles }
    }

    pub fn are_current(&self) -> bool {
        self.bundles.is_current() && self.rules.cache.is_current()
    }

    /// The Bundles that changed, and those that depend on them.
    pub(super) fn take_changed(&self) -> Vec<BundleKey> {
        let changed = self.changed_bundles.take();
        let namespaces: BTreeSet<_> = changed.iter().map(|(namespace, _)| namespace).collect();
        let in_same_namespace = namespaces.into_iter().flat_map(|namespace| self.bundles.by_index(namespace));
        let depends = |bundle: &Arc<Bundle>| {
            bundle.spec.depends_on.iter().any(|name| changed.contains(&(key_of(bundle).0, name.clone())))
        };
        in_same_namespace.filter(depends).map(|bundle| key_of(&bundle)).chain(changed.iter().cloned()).collect()
    }
}

pub struct BundleContext<'a> {
    pub cluster: &'a Cluster,
    pub caches: &'a BundleCaches,
    pub recorder: &'a Recorder,
    pub metrics: &'a ControllerMetrics,
    pub bundle_metrics: &'a BundleMetrics,
    /// The controller's own.
    pub namespace: &'a str,
}

/// What all reconciles share. It is dropped when this replica stops leading.
pub(super) struct LeaderState<'a> {
    pub context: &'a BundleContext<'a>,
    pub discovery_cache: DiscoveryCache,
    pub readiness: ReadinessCheck,
    pub watches: Watches,
}
