//! A watched collection, held in memory as slim types.

mod cached;
pub mod contents;
mod raw;

use std::{
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures::StreamExt;
use kube::{
    Api,
    api::ApiResource,
    runtime::watcher::{self, Event},
};
use tokio::{sync::watch, task::AbortHandle};

use self::contents::{CacheKey, Contents};
pub use self::{
    cached::Cached,
    raw::{Raw, Unreadable},
};
use super::{
    backoff::Backoff,
    client::Cluster,
    error::{ApiError, ErrorKind},
    resource_ref::ResourceRef,
};

const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// Also the longest that a silently dead connection goes unnoticed.
const WATCH_SECONDS: u32 = 120;

/// Sent by a cache when something that they hold has changed.
pub type ChangeSignal = watch::Sender<()>;

/// Told the index key and name of an object that changed, or `None` if anything may have.
pub type Listener = Arc<dyn Fn(Option<(&str, &str)>) + Send + Sync>;

struct CacheState<K> {
    contents: Contents<K>,
    relisting: Contents<K>,
    /// `None` until the first list has ended.
    health: Option<Result<(), ApiError>>,
    has_listed: bool,
}

/// Dropping it ends the watch.
pub struct Cache<K> {
    state: Arc<Mutex<CacheState<K>>>,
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
    pub fn watch(cluster: &Cluster, target: &ResourceRef, signal: &ChangeSignal) -> Self {
        let signal = signal.clone();
        Self::watch_with(cluster, target, Arc::new(move |_| signal.send_replace(())))
    }

    pub fn watch_with(cluster: &Cluster, target: &ResourceRef, listener: Listener) -> Self {
        let state = CacheState {
            contents: Contents::default(),
            relisting: Contents::default(),
            health: None,
            has_listed: false,
        };
        let state = Arc::new(Mutex::new(state));
        let (shared, notify) = (state.clone(), listener.clone());
        let sink = Box::new(move |event| {
            let change = lock(&shared).apply(event);
            match change {
                Some(Change::Object((index_key, name))) => notify(Some((&index_key, &name))),
                Some(Change::Anything) => notify(None),
                None => {}
            }
        });
        let task = tokio::spawn(follow(cluster.clone(), target.as_collection(), sink)).abort_handle();
        Self { state, listener, task }
    }

    /// Listed, and watched without an error since.
    pub fn is_current(&self) -> bool {
        matches!(lock(&self.state).health, Some(Ok(())))
    }

    /// It has been listed at some time, whatever has happened since.
    pub fn has_listed(&self) -> bool {
        lock(&self.state).has_listed
    }

    /// Its first list has ended, one way or the other.
    pub fn has_tried(&self) -> bool {
        lock(&self.state).health.is_some()
    }

    pub fn error(&self) -> Option<ApiError> {
        lock(&self.state).health.clone()?.err()
    }

    /// For cluster-scoped kinds with the default index key.
    pub fn get(&self, name: &str) -> Option<Arc<K>> {
        self.get_in("", name)
    }

    pub fn get_in(&self, index_key: &str, name: &str) -> Option<Arc<K>> {
        lock(&self.state).contents.get(index_key, name)
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        lock(&self.state).contents.all().cloned().collect()
    }

    pub fn len(&self) -> usize {
        lock(&self.state).contents.all().len()
    }

    pub fn by_index(&self, index_key: &str) -> Vec<Arc<K>> {
        lock(&self.state).contents.by_index(index_key)
    }

    pub fn unreadable(&self) -> Vec<Unreadable> {
        lock(&self.state).contents.unreadable()
    }

    /// Takes in the answer to a write, so that the next decision does not repeat it.
    pub fn remember(&self, object: K) {
        let change = lock(&self.state).contents.remember(object);
        if let Some((index_key, name)) = change {
            (self.listener)(Some((&index_key, &name)));
        }
    }
}

enum Change {
    Object(CacheKey),
    Anything,
}

impl<K: Cached> CacheState<K> {
    fn apply(&mut self, event: Result<Event<Raw>, ApiError>) -> Option<Change> {
        match event {
            Ok(Event::Apply(object)) => return self.contents.observe_raw(&object, false).map(Change::Object),
            Ok(Event::Delete(object)) => return self.contents.observe_raw(&object, true).map(Change::Object),
            Ok(Event::Init) => {
                self.relisting = Contents::default();
                return None;
            }
            Ok(Event::InitApply(object)) => {
                self.relisting.relist(&object, &mut self.contents);
                return None;
            }
            Ok(Event::InitDone) => {
                self.contents = std::mem::take(&mut self.relisting);
                (self.health, self.has_listed) = (Some(Ok(())), true);
            }
            Err(error) => self.health = Some(Err(error)),
        }
        Some(Change::Anything)
    }
}

type Sink = Box<dyn FnMut(Result<Event<Raw>, ApiError>) + Send>;

/// Lists and watches for ever. Any error starts over with a list, which gives a definite moment of being current again.
async fn follow(cluster: Cluster, target: ResourceRef, mut sink: Sink) {
    let resource = ApiResource {
        group: target.group.clone(),
        version: target.version.clone(),
        api_version: target.api_version(),
        kind: String::new(),
        plural: target.plural.clone(),
    };
    let api: Api<Raw> = match &target.namespace {
        Some(namespace) => Api::namespaced_with(cluster.client(), namespace, &resource),
        None => Api::all_with(cluster.client(), &resource),
    };
    let mut config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(100);
    (config.label_selector, config.field_selector) = (target.labels.clone(), target.fields.clone());

    let mut backoff = Backoff::default();
    loop {
        let began = tokio::time::Instant::now();
        let (verb, cause) = follow_until_error(api.clone(), config.clone(), &mut sink).await;
        // A list that succeeds is no progress if its watch is refused at once.
        if began.elapsed() > PAGE_DEADLINE {
            backoff.reset();
        }
        let error = ApiError::new(verb, &target, cause);
        if error.code() != 410 && backoff.is_new_error(&error.to_string()) {
            tracing::warn!("{error}");
        }
        sink(Err(error));
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

async fn follow_until_error(api: Api<Raw>, config: watcher::Config, sink: &mut Sink) -> (&'static str, ErrorKind) {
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
            Ok(Some(Err(watcher::Error::WatchError(status)))) => return ("watch", ErrorKind::Refused(status)),
            Ok(Some(Err(error))) => return ("watch", ErrorKind::Unreadable(error.to_string())),
            Ok(None) | Err(_) => return ("list", ErrorKind::timeout(PAGE_DEADLINE)),
        }
    }
}
