//! Follows the Secrets and ConfigMaps that `caBundleFrom` names.
//!
//! Each is watched by its name, so that its owner can grant the right to that one object.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use keelson_api::admission_step::KeyReference;
use tokio::time::Instant;

use super::{
    NAME,
    error::StepProblem,
    plan::{AdmissionPlan, CaBundle, CaBundleKind, PlannedStep},
};
use crate::cluster::{
    ApiError, Cluster, ResourceRef,
    cache::{Cache, Cached, ChangeSignal, lock},
};

const FIRST_READ_WITHIN: Duration = Duration::from_secs(2);
/// Otherwise each request that a step matches would cost the API server a list.
const ONE_RESTART_EVERY: Duration = Duration::from_secs(1);

/// Kind, namespace, name and key.
type SourceKey = (CaBundleKind, String, String, String);

enum SourceCache {
    Secret(Cache<Secret>),
    ConfigMap(Cache<ConfigMap>),
}

struct Source {
    cache: SourceCache,
    /// So that a request parses no certificate.
    parsed: Option<Arc<CaBundle>>,
    restarted: Option<Instant>,
}

struct WatchHealth {
    has_listed: bool,
    error: Option<ApiError>,
}

impl WatchHealth {
    fn of<K: Cached>(cache: &Cache<K>) -> Self {
        Self { has_listed: cache.has_listed(), error: cache.error() }
    }
}

impl SourceCache {
    fn health(&self) -> WatchHealth {
        match self {
            Self::Secret(cache) => WatchHealth::of(cache),
            Self::ConfigMap(cache) => WatchHealth::of(cache),
        }
    }

    fn value(&self, KeyReference { namespace, name, key }: &KeyReference) -> Option<Vec<u8>> {
        match self {
            Self::Secret(cache) => Some(cache.get_in(namespace, name)?.data.as_ref()?.get(key)?.0.clone()),
            Self::ConfigMap(cache) => {
                let map = cache.get_in(namespace, name)?;
                let text = map.data.as_ref().and_then(|data| data.get(key)).map(|text| text.as_bytes().to_vec());
                text.or_else(|| Some(map.binary_data.as_ref()?.get(key)?.0.clone()))
            }
        }
    }
}

pub struct CaBundles {
    cluster: Cluster,
    own_namespace: String,
    signal: ChangeSignal,
    sources: Mutex<BTreeMap<SourceKey, Source>>,
}

fn source_key((kind, reference): (CaBundleKind, &KeyReference)) -> SourceKey {
    (kind, reference.namespace.clone(), reference.name.clone(), reference.key.clone())
}

fn describe((kind, namespace, name, _): &SourceKey) -> String {
    format!("{kind:?} {namespace}/{name}")
}

impl CaBundles {
    pub fn new(cluster: &Cluster, own_namespace: &str, signal: &ChangeSignal) -> Self {
        let (cluster, own_namespace, signal) = (cluster.clone(), own_namespace.into(), signal.clone());
        Self { cluster, own_namespace, signal, sources: Mutex::default() }
    }

    fn watch(&self, (kind, namespace, name, _): &SourceKey) -> Source {
        let target = ResourceRef::new("v1", kind.plural()).within(namespace).named(name);
        let cache = match kind {
            CaBundleKind::Secret => SourceCache::Secret(Cache::watch(&self.cluster, &target, &self.signal)),
            CaBundleKind::ConfigMap => SourceCache::ConfigMap(Cache::watch(&self.cluster, &target, &self.signal)),
        };
        Source { cache, parsed: None, restarted: None }
    }

    pub fn follow(&self, plan: &AdmissionPlan) {
        let wanted = Vec::from_iter(plan.steps.iter().filter_map(PlannedStep::ca_bundle_source).map(source_key));
        let mut sources = lock(&self.sources);
        sources.retain(|key, _| wanted.contains(key));
        for key in wanted {
            sources.entry(key).or_insert_with_key(|key| self.watch(key));
        }
    }

    /// The step's authorities, as they were last read. `None`: the system's.
    pub fn of(&self, step: &PlannedStep) -> Result<Option<Arc<CaBundle>>, StepProblem> {
        let Some((kind, reference)) = step.ca_bundle_source() else { return Ok(step.ca_bundle.clone()) };
        let (key, mut sources) = (source_key((kind, reference)), lock(&self.sources));
        let source = sources.get_mut(&key).ok_or(StepProblem::CaBundleNotReadYet)?;
        if let WatchHealth { has_listed: false, error } = source.cache.health() {
            return Err(error.map_or(StepProblem::CaBundleNotReadYet, |error| self.problem(&key, &error)));
        }
        let absent = || StepProblem::CaBundleAbsent { source_object: describe(&key), key: reference.key.clone() };
        let pem = source.cache.value(reference).ok_or_else(absent)?;
        if source.parsed.as_ref().is_none_or(|parsed| parsed.pem != pem) {
            source.parsed = CaBundle::parse(pem).map(Arc::new);
        }
        let unusable = || StepProblem::CaBundleUnusable { source_object: describe(&key), key: reference.key.clone() };
        source.parsed.clone().map(Some).ok_or_else(unusable)
    }

    /// A right that is missing although the object was read. The step runs, but would miss a renewal.
    pub fn lost_right(&self, step: &PlannedStep) -> Option<StepProblem> {
        let key = source_key(step.ca_bundle_source()?);
        let health = lock(&self.sources).get(&key)?.cache.health();
        health.error.filter(|error| health.has_listed && error.lacks_right()).map(|error| self.problem(&key, &error))
    }

    /// The leader may have read the object, and called the step `Active`, while this replica still waits to try again.
    pub async fn catch_up(&self, step: &PlannedStep) {
        let Some(key) = step.ca_bundle_source().map(source_key) else { return };
        let mut changes = self.signal.subscribe();
        self.restart_failing_watch(&key);
        let first_read = async {
            while matches!(self.of(step), Err(StepProblem::CaBundleNotReadYet)) && changes.changed().await.is_ok() {}
        };
        let _ = tokio::time::timeout(FIRST_READ_WITHIN, first_read).await;
    }

    fn restart_failing_watch(&self, key: &SourceKey) {
        if let Some(source) = lock(&self.sources).get_mut(key)
            && matches!(source.cache.health(), WatchHealth { has_listed: false, error: Some(_) })
            && source.restarted.is_none_or(|time| time.elapsed() >= ONE_RESTART_EVERY)
        {
            *source = Source { restarted: Some(Instant::now()), ..self.watch(key) };
        }
    }

    fn problem(&self, key: &SourceKey, error: &ApiError) -> StepProblem {
        match error.lacks_right() {
            true => StepProblem::CaBundleForbidden {
                source_object: describe(key),
                account: format!("{}/{NAME}", self.own_namespace),
                rule: format!(
                    r#"{{apiGroups: [""], resources: [{}], resourceNames: [{}], verbs: [list, watch]}}"#,
                    key.0.plural(),
                    key.2
                ),
            },
            false => StepProblem::CaBundleUnreadable(error.to_string()),
        }
    }
}

#[tokio::test(start_paused = true)]
async fn requests_restart_a_failing_watch_at_most_once_a_second() {
    let refuse = tower::service_fn(|_: http::Request<kube::client::Body>| {
        std::future::ready(http::Response::builder().status(403).body(kube::client::Body::empty()))
    });
    let signal = ChangeSignal::default();
    let bundles = CaBundles::new(&Cluster::new(kube::Client::new(refuse, "a")), "a", &signal);
    let key: SourceKey = (CaBundleKind::Secret, "a".into(), "b".into(), "c".into());
    lock(&bundles.sources).insert(key.clone(), bundles.watch(&key));
    let has_failed = || lock(&bundles.sources)[&key].cache.health().error.is_some();
    let mut restarts = Vec::new();
    for _ in 0..7 {
        signal.subscribe().wait_for(|()| has_failed()).await.unwrap();
        bundles.restart_failing_watch(&key);
        restarts.push(!has_failed());
        tokio::time::advance(Duration::from_millis(400)).await;
    }
    assert_eq!(restarts, [true, false, false, true, false, false, true]);
}
