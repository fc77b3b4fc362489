//! Watches that are made as a Bundle's account. Bundles of one account share them; two accounts never do.
//! A watch stops when its last Bundle unsubscribes.

mod object;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::{Rc, Weak},
    sync::{Arc, Mutex},
};

use tokio::time::Instant;

pub use self::object::WatchedObject;
use super::dirty_set::{BundleKey, DirtySet};
use crate::cluster::{
    Cluster, ResourceRef,
    cache::{Budget, Cache, lock},
};

/// For all the watches of one namespace's Bundles. 64 MiB of sources take 86 MiB as Secrets, and up to 30 MiB more for
/// their connections. That leaves room for the largest set.
const NAMESPACE_BYTES: usize = 160 << 20;

/// Which Bundles care about which names. Under `None` are those that care about all.
type BundlesByName = BTreeMap<Option<String>, BTreeSet<BundleKey>>;

struct SharedWatch {
    cache: Cache<WatchedObject>,
    subscribers: Arc<Mutex<BundlesByName>>,
}

/// One Bundle's use of a watch.
pub struct Subscription {
    shared: Rc<SharedWatch>,
    bundle: BundleKey,
    names: BTreeSet<Option<String>>,
    pub since: Instant,
}

impl Subscription {
    pub fn cache(&self) -> &Cache<WatchedObject> {
        &self.shared.cache
    }

    pub fn follow(&mut self, names: BTreeSet<Option<String>>) {
        let mut subscribers = lock(&self.shared.subscribers);
        for name in self.names.difference(&names) {
            if subscribers.get_mut(name).is_some_and(|bundles| bundles.remove(&self.bundle) && bundles.is_empty()) {
                subscribers.remove(name);
            }
        }
        for name in names.difference(&self.names) {
            subscribers.entry(name.clone()).or_default().insert(self.bundle.clone());
            self.since = Instant::now();
        }
        self.names = names;
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.follow(BTreeSet::new());
    }
}

#[derive(Default)]
pub struct Watches {
    pub dirty: Arc<DirtySet>,
    /// By the account's namespace and name, and what is watched.
    running: RefCell<BTreeMap<(String, String, ResourceRef), Weak<SharedWatch>>>,
    /// By the Bundles' namespace.
    budgets: RefCell<BTreeMap<String, Arc<Budget>>>,
}

impl Watches {
    /// `cluster` must impersonate `account`, of the Bundle's namespace.
    pub fn subscribe(
        &self,
        cluster: &Cluster,
        bundle: &BundleKey,
        account: &str,
        target: &ResourceRef,
    ) -> Subscription {
        let key = (bundle.0.clone(), account.to_owned(), target.clone());
        let running = self.running.borrow().get(&key).and_then(Weak::upgrade);
        let shared = running.unwrap_or_else(|| {
            let shared = Rc::new(self.start(cluster, target, &self.budget(&bundle.0)));
            let mut running = self.running.borrow_mut();
            running.retain(|_, watch| watch.strong_count() > 0);
            running.insert(key, Rc::downgrade(&shared));
            shared
        });
        Subscription { shared, bundle: bundle.clone(), names: BTreeSet::new(), since: Instant::now() }
    }

    fn budget(&self, namespace: &str) -> Arc<Budget> {
        let refusal = || {
            format!(
                "the watches of the Bundles in namespace {namespace} need more than the limit of {} MiB; narrow spec.observe, use fewer or smaller sources and objects, or move Bundles to another namespace",
                NAMESPACE_BYTES >> 20
            )
        };
        let mut budgets = self.budgets.borrow_mut();
        budgets.retain(|_, budget| Arc::strong_count(budget) > 1);
        budgets.entry(namespace.into()).or_insert_with(|| Budget::new(NAMESPACE_BYTES, refusal())).clone()
    }

    fn start(&self, cluster: &Cluster, target: &ResourceRef, budget: &Arc<Budget>) -> SharedWatch {
        let subscribers = Arc::new(Mutex::new(BundlesByName::new()));
        let (listening, dirty) = (subscribers.clone(), self.dirty.clone());
        let listener = move |changed: Option<(&str, &str)>| {
            let subscribers = lock(&listening);
            match changed {
                Some((_, name)) => dirty
                    .add([None, Some(name.into())].iter().filter_map(|name| subscribers.get(name)).flatten().cloned()),
                None => dirty.add(subscribers.values().flatten().cloned()),
            }
        };
        SharedWatch { cache: Cache::watch_within(cluster, target, Arc::new(listener), budget), subscribers }
    }

    pub fn count(&self) -> usize {
        self.running.borrow().values().filter(|watch| watch.strong_count() > 0).count()
    }
}
