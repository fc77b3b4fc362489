//! A watched collection, held in memory as slim types.

mod budget;
mod budgeted;
mod cached;
pub mod contents;
mod follow;
mod object_set;
mod raw;
mod sink;
mod splitter;
pub mod summaries;

use std::sync::{Arc, Mutex, MutexGuard};

use kube::runtime::watcher::Event;
use tokio::{sync::watch, task::AbortHandle};

pub use self::{
    budget::Budget,
    cached::Cached,
    raw::{Raw, Unreadable},
};
use self::{
    budget::Charge,
    contents::{CacheKey, Contents},
    follow::follow,
    sink::Sink,
};
use super::{
    answer::TOO_LARGE,
    client::Cluster,
    error::{ApiError, ErrorKind},
    resource_ref::ResourceRef,
};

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
    recovered_at: Option<jiff::Timestamp>,
    charge: Option<Charge>,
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
        Self::start(cluster, target, listener, None)
    }

    /// If it passes the budget, it drops what it holds and has an error with code 413 until there is room again.
    pub fn watch_within(cluster: &Cluster, target: &ResourceRef, listener: Listener, budget: &Arc<Budget>) -> Self {
        Self::start(cluster, target, listener, Some(budget.clone()))
    }

    fn start(cluster: &Cluster, target: &ResourceRef, listener: Listener, budget: Option<Arc<Budget>>) -> Self {
        let state = CacheState {
            contents: Contents::default(),
            relisting: Contents::default(),
            health: None,
            has_listed: false,
            recovered_at: None,
            charge: budget.as_ref().map(Charge::new),
        };
        let state = Arc::new(Mutex::new(state));
        let sink = Box::new(Updater { state: state.clone(), listener: listener.clone() });
        let task = tokio::spawn(follow(cluster.clone(), target.as_collection(), budget, sink)).abort_handle();
        Self { state, listener, task }
    }

    /// Listed, and watched without an error since.
    pub fn is_current(&self) -> bool {
        matches!(lock(&self.state).health, Some(Ok(())))
    }

    /// When it last became current again after an error.
    pub fn recovered_at(&self) -> Option<jiff::Timestamp> {
        lock(&self.state).recovered_at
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
        let change = lock(&self.state).remember(object);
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
    fn apply(&mut self, event: Event<Raw>) -> Option<Change> {
        match event {
            Event::Apply(object) => return self.contents.observe_raw(&object, false).map(Change::Object),
            Event::Delete(object) => return self.contents.observe_raw(&object, true).map(Change::Object),
            Event::Init => self.abandon_list(),
            Event::InitApply(object) => self.relisting.relist(&object, &mut self.contents),
            Event::InitDone => {
                self.contents = std::mem::take(&mut self.relisting);
                // An expired watch is routine.
                if matches!(&self.health, Some(Err(error)) if error.code() != 410) {
                    self.recovered_at = Some(jiff::Timestamp::now());
                }
                (self.health, self.has_listed) = (Some(Ok(())), true);
                return Some(Change::Anything);
            }
        }
        None
    }

    fn fail(&mut self, error: ApiError) {
        if error.code() == TOO_LARGE {
            self.contents = Contents::default();
        }
        self.abandon_list();
        self.health = Some(Err(error));
        self.update_charge();
    }

    fn abandon_list(&mut self) {
        self.relisting = Contents::default();
        self.contents.recount();
    }

    /// The budget is checked when the write's own event arrives.
    fn remember(&mut self, object: K) -> Option<CacheKey> {
        if matches!(&self.health, Some(Err(error)) if error.code() == TOO_LARGE) {
            return None;
        }
        let change = self.contents.remember(object);
        self.update_charge();
        change
    }

    fn update_charge(&mut self) {
        if let Some(charge) = &mut self.charge {
            charge.set(self.contents.bytes() + self.relisting.bytes());
        }
    }
}

struct Updater<K> {
    state: Arc<Mutex<CacheState<K>>>,
    listener: Listener,
}

impl<K: Cached> Sink for Updater<K> {
    fn event(&mut self, event: Event<Raw>) -> Result<(), ErrorKind> {
        let mut state = lock(&self.state);
        let change = state.apply(event);
        state.update_charge();
        state.charge.as_ref().map_or(Ok(()), Charge::check)?;
        drop(state);
        match change {
            Some(Change::Object((index_key, name))) => (self.listener)(Some((&index_key, &name))),
            Some(Change::Anything) => (self.listener)(None),
            None => {}
        }
        Ok(())
    }

    fn failure(&mut self, error: ApiError) {
        lock(&self.state).fail(error);
        (self.listener)(None);
    }
}

#[cfg(test)]
mod tests;
