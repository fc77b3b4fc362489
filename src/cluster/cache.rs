//! A watched collection, held in memory as slim types.
//!
//! The cache never goes back in time: a write's answer is put in at once, and the watch's older events are dropped.
//! An object that cannot be read is set aside by name and stops nothing.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    api::{ApiResource, DynamicObject, ObjectMeta},
    runtime::watcher::{self, Event},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::{sync::watch, task::AbortHandle};

use super::{ApiError, Cluster, Target, backoff::Backoff, error::Cause};

const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// Also the longest that a silently dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 120;

/// Rung by caches when something that they hold has changed.
pub type Bell = watch::Sender<()>;

pub trait Cached: Resource + DeserializeOwned + PartialEq + Send + Sync + 'static {
    /// What [`Cache::shelf`] finds this object by. It must never change.
    fn shelf(&self) -> &str {
        self.meta().namespace.as_deref().unwrap_or_default()
    }

    fn from_object(object: DynamicObject) -> Result<Self, Unreadable> {
        parse(object)
    }

    /// What the cache holds in place of the object once it is deleted, until the next list.
    fn remains(self) -> Option<Self> {
        None
    }
}

/// Told the namespace and name of an object that changed, or `None` if anything may have.
pub type Listener = Arc<dyn Fn(Option<(&str, &str)>) + Send + Sync>;

#[derive(Clone, Debug)]
pub struct Unreadable {
    pub object: Arc<DynamicObject>,
    pub error: String,
}

/// Parses an object, keeping it whole if that fails.
pub fn parse<K: DeserializeOwned>(mut object: DynamicObject) -> Result<K, Unreadable> {
    object.metadata.managed_fields = None;
    serde_path_to_error::deserialize(json!(object))
        .map_err(|error| Unreadable { error: error.to_string(), object: Arc::new(object) })
}

struct Contents<K> {
    objects: BTreeMap<(String, String), Arc<K>>,
    unreadable: BTreeMap<String, Unreadable>,
    watched_version: u64,
}

impl<K> Default for Contents<K> {
    fn default() -> Self {
        Self { objects: BTreeMap::new(), unreadable: BTreeMap::new(), watched_version: 0 }
    }
}

fn version(meta: &ObjectMeta) -> u64 {
    meta.resource_version.as_deref().and_then(|version| version.parse().ok()).unwrap_or(0)
}

fn address(meta: &ObjectMeta) -> (String, String) {
    (meta.namespace.clone().unwrap_or_default(), meta.name.clone().unwrap_or_default())
}

fn key<K: Cached>(object: &K) -> (String, String) {
    (object.shelf().to_owned(), object.meta().name.clone().unwrap_or_default())
}

impl<K: Cached> Contents<K> {
    /// Returns whether anything but the resourceVersion changed.
    fn put(&mut self, mut object: K) -> bool {
        let key = key(&object);
        let mut changed = true;
        if let Some(old) = self.objects.get(&key) {
            if version(old.meta()) > version(object.meta()) {
                return false;
            }
            let new_version =
                std::mem::replace(&mut object.meta_mut().resource_version, old.meta().resource_version.clone());
            changed = **old != object;
            object.meta_mut().resource_version = new_version;
        }
        self.objects.insert(key, Arc::new(object));
        changed
    }

    fn observe(&mut self, object: DynamicObject, deleted: bool) -> bool {
        let (uid, seen) = (object.metadata.uid.clone(), version(&object.metadata));
        self.watched_version = self.watched_version.max(seen);
        let was_unreadable = self.unreadable.remove(uid.as_deref().unwrap_or_default());
        match K::from_object(object) {
            Ok(object) if deleted => {
                let key = key(&object);
                if self.objects.get(&key).is_some_and(|held| version(held.meta()) <= seen) {
                    self.objects.remove(&key);
                    self.objects.extend(object.remains().map(|remains| (key, Arc::new(remains))));
                }
            }
            Ok(object) => return self.put(object),
            Err(unreadable) => {
                self.objects.retain(|_, held| held.meta().uid != uid);
                if !deleted {
                    if was_unreadable.is_none() {
                        let name = unreadable.object.metadata.name.as_deref();
                        tracing::warn!(
                            name,
                            error = unreadable.error,
                            "an object cannot be read; correct or delete it"
                        );
                    }
                    self.unreadable.insert(uid.unwrap_or_default(), unreadable);
                }
            }
        }
        true
    }
}

struct State<K> {
    contents: Contents<K>,
    relisting: Contents<K>,
    /// `None` until the first list has ended.
    health: Option<Result<(), ApiError>>,
    has_listed: bool,
}

/// Dropping it ends the watch.
pub struct Cache<K> {
    state: Arc<Mutex<State<K>>>,
    listener: Listener,
    task: AbortHandle,
}

impl<K> Drop for Cache<K> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl<K: Cached> Cache<K> {
    pub fn watch(cluster: &Cluster, target: &Target, bell: &Bell) -> Self {
        let bell = bell.clone();
        Self::watch_with(cluster, target, Arc::new(move |_| bell.send_replace(())))
    }

    pub fn watch_with(cluster: &Cluster, target: &Target, listener: Listener) -> Self {
        let state =
            State { contents: Contents::default(), relisting: Contents::default(), health: None, has_listed: false };
        let state = Arc::new(Mutex::new(state));
        let (shared, tell) = (state.clone(), listener.clone());
        let sink = Box::new(move |event: Result<Event<DynamicObject>, ApiError>| {
            let subject = match &event {
                Ok(Event::Apply(object) | Event::Delete(object)) => Some(address(&object.metadata)),
                _ => None,
            };
            if lock(&shared).apply(event) {
                tell(subject.as_ref().map(|(namespace, name)| (namespace.as_str(), name.as_str())));
            }
        });
        let task = tokio::spawn(follow(cluster.clone(), target.as_collection(), sink)).abort_handle();
        Self { state, listener, task }
    }

    /// Listed, and watched without a fault since.
    pub fn is_current(&self) -> bool {
        matches!(lock(&self.state).health, Some(Ok(())))
    }

    /// It has been listed at some time, whatever has happened since.
    pub fn has_listed(&self) -> bool {
        lock(&self.state).has_listed
    }

    pub fn fault(&self) -> Option<ApiError> {
        lock(&self.state).health.clone()?.err()
    }

    /// For cluster-scoped kinds on the default shelf.
    pub fn get(&self, name: &str) -> Option<Arc<K>> {
        self.get_in("", name)
    }

    pub fn get_in(&self, shelf: &str, name: &str) -> Option<Arc<K>> {
        lock(&self.state).contents.objects.get(&(shelf.to_owned(), name.to_owned())).cloned()
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        lock(&self.state).contents.objects.values().cloned().collect()
    }

    pub fn len(&self) -> usize {
        lock(&self.state).contents.objects.len()
    }

    pub fn shelf(&self, shelf: &str) -> Vec<Arc<K>> {
        let state = lock(&self.state);
        let from = state.contents.objects.range((shelf.to_owned(), String::new())..);
        from.take_while(|((held, _), _)| held == shelf).map(|(_, object)| object.clone()).collect()
    }

    pub fn unreadable(&self) -> Vec<Unreadable> {
        lock(&self.state).contents.unreadable.values().cloned().collect()
    }

    /// Takes in the answer to a write, so that the next decision does not repeat it.
    pub fn remember(&self, mut object: K) {
        object.meta_mut().managed_fields = None;
        let ((namespace, name), mut state) = (address(object.meta()), lock(&self.state));
        let contents = &mut state.contents;
        // If the watch is already past this version, it may have seen the object deleted.
        if version(object.meta()) > contents.watched_version && contents.put(object) {
            drop(state);
            (self.listener)(Some((&namespace, &name)));
        }
    }
}

impl<K: Cached> State<K> {
    fn apply(&mut self, event: Result<Event<DynamicObject>, ApiError>) -> bool {
        match event {
            Ok(Event::Apply(object)) => return self.contents.observe(object, false),
            Ok(Event::Delete(object)) => return self.contents.observe(object, true),
            Ok(Event::Init) => {
                self.relisting = Contents::default();
                return false;
            }
            Ok(Event::InitApply(object)) => {
                self.relisting.observe(object, false);
                return false;
            }
            Ok(Event::InitDone) => {
                self.contents = std::mem::take(&mut self.relisting);
                (self.health, self.has_listed) = (Some(Ok(())), true);
            }
            Err(error) => self.health = Some(Err(error)),
        }
        true
    }
}

type Sink = Box<dyn FnMut(Result<Event<DynamicObject>, ApiError>) + Send>;

/// Lists and watches for ever. Any fault starts over with a list, which gives a definite moment of being current again.
async fn follow(cluster: Cluster, target: Target, mut sink: Sink) {
    let resource = ApiResource {
        group: target.group.clone(),
        version: target.version.clone(),
        api_version: target.api_version(),
        kind: String::new(),
        plural: target.plural.clone(),
    };
    let api: Api<DynamicObject> = match &target.namespace {
        Some(namespace) => Api::namespaced_with(cluster.client(), namespace, &resource),
        None => Api::all_with(cluster.client(), &resource),
    };
    let mut config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(100);
    (config.label_selector, config.field_selector) = (target.labels.clone(), target.fields.clone());

    let mut backoff = Backoff::default();
    loop {
        let began = tokio::time::Instant::now();
        let (verb, cause) = follow_until_fault(api.clone(), config.clone(), &mut sink).await;
        // A list that succeeds is no progress if its watch is refused at once.
        if began.elapsed() > PAGE_DEADLINE {
            backoff.reset();
        }
        let error = ApiError::new(verb, &target, cause);
        if error.code() != 410 && backoff.is_news(&error.to_string()) {
            tracing::warn!("{error}");
        }
        sink(Err(error));
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

async fn follow_until_fault(
    api: Api<DynamicObject>,
    config: watcher::Config,
    sink: &mut Sink,
) -> (&'static str, Cause) {
    let mut events = watcher::watcher(api, config).boxed();
    let mut listing = true;
    loop {
        // The watcher bounds its watches but not its lists.
        let next =
            if listing { tokio::time::timeout(PAGE_DEADLINE, events.next()).await } else { Ok(events.next().await) };
        match next {
            Ok(Some(Ok(event))) => {
                listing = matches!(event, Event::Init | Event::InitApply(_));
                sink(Ok(event));
            }
            Ok(Some(Err(watcher::Error::InitialListFailed(error)))) => return ("list", error.into()),
            Ok(Some(Err(watcher::Error::WatchStartFailed(error) | watcher::Error::WatchFailed(error)))) => {
                return ("watch", error.into());
            }
            Ok(Some(Err(watcher::Error::WatchError(status)))) => return ("watch", Cause::Refused(status)),
            Ok(Some(Err(error))) => return ("watch", Cause::Unreadable(error.to_string())),
            Ok(None) | Err(_) => return ("list", Cause::silence(PAGE_DEADLINE)),
        }
    }
}

impl Cached for DynamicObject {}
impl Cached for k8s_openapi::api::core::v1::Secret {}
impl Cached for crate::api::NodeAgent {}
impl Cached for crate::api::ReadinessRule {}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    impl Cached for ConfigMap {}

    fn map(version: u64, data: serde_json::Value) -> DynamicObject {
        let metadata = json!({"name": "a", "uid": "1", "resourceVersion": version.to_string()});
        serde_json::from_value(json!({"metadata": metadata, "data": data})).unwrap()
    }

    #[test]
    fn a_late_event_does_not_undo_a_newer_write() {
        let mut contents = Contents::<ConfigMap>::default();
        contents.put(parse(map(9, json!({"v": "new"}))).unwrap());
        assert!(!contents.observe(map(8, json!({"v": "old"})), false));
        contents.observe(map(8, json!({})), true);
        assert_eq!(contents.objects.values().next().unwrap().data.as_ref().unwrap()["v"], "new");
    }

    #[test]
    fn a_change_to_nothing_that_is_held_wakes_nobody() {
        let mut contents = Contents::<ConfigMap>::default();
        assert!(contents.observe(map(1, json!({})), false));
        assert!(!contents.observe(map(2, json!({})), false));
        assert_eq!(version(&contents.objects.values().next().unwrap().metadata), 2);
    }

    #[test]
    fn an_unreadable_object_is_set_aside_with_its_field_until_corrected() {
        let mut contents = Contents::<ConfigMap>::default();
        contents.observe(map(1, json!({})), false);
        contents.observe(map(2, json!({"v": 5})), false);
        assert!(contents.objects.is_empty());
        assert!(contents.unreadable["1"].error.starts_with("data.v:"));
        contents.observe(map(3, json!({})), false);
        assert_eq!((contents.objects.len(), contents.unreadable.len()), (1, 0));
    }
}
