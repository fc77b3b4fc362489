//! Watches that are made as a Bundle's account. Bundles of one account share them; two accounts never do.
//! A watch stops when its last Bundle unsubscribes.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::{Rc, Weak},
    sync::{Arc, Mutex},
};

use keelson_api::bundle::Inline;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;
use tokio::time::Instant;

use super::{
    dirty_set::{BundleKey, DirtySet},
    managed_fields,
    set_id::SetId,
};
use crate::cluster::{
    Cluster, ResourceRef,
    cache::{Cache, Cached, Raw, Unreadable, lock},
};

/// A watched object, with only what readiness and drift detection need.
#[derive(Clone, Debug, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::ConfigMap)]
pub struct WatchedObject {
    pub metadata: ObjectMeta,
    /// Of the fields that its owning set has.
    pub fingerprint: String,
    pub owner: Option<String>,
    /// A Job with a TTL that has been deleted. It is kept as it was then.
    pub is_gone: bool,
    expires: bool,
    body: Inline,
}

impl WatchedObject {
    pub fn of(mut object: Value) -> Self {
        let owner = SetId::owning(&object);
        let fingerprint =
            owner.as_ref().map(|owner| managed_fields::fingerprint(&object, &owner.manager())).unwrap_or_default();
        let text = |field: &str| object["metadata"][field].as_str().map(String::from);
        let (name, namespace, uid, resource_version) =
            (text("name"), text("namespace"), text("uid"), text("resourceVersion"));
        object["metadata"]["managedFields"].take();
        object["metadata"]["annotations"].get_mut(super::desired::LAST_APPLIED).map(Value::take);
        let expires = object["spec"]["ttlSecondsAfterFinished"].is_number() && object["spec"]["template"].is_object();
        // The deletion is not such a Job's verdict; how it ended is.
        let is_gone = expires && object["metadata"]["deletionTimestamp"].take().is_string();
        Self {
            metadata: ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() },
            fingerprint,
            owner: owner.map(|owner| owner.to_string()),
            is_gone,
            expires,
            body: object.into(),
        }
    }

    pub fn object(&self) -> Value {
        self.body.parsed()
    }
}

impl Cached for WatchedObject {
    fn from_raw(raw: &Raw) -> Result<Self, Unreadable> {
        raw.parse_whole().map(Self::of)
    }

    fn remains(self) -> Option<Self> {
        self.expires.then_some(Self { is_gone: true, ..self })
    }
}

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
            let shared = Rc::new(self.start(cluster, target));
            let mut running = self.running.borrow_mut();
            running.retain(|_, watch| watch.strong_count() > 0);
            running.insert(key, Rc::downgrade(&shared));
            shared
        });
        Subscription { shared, bundle: bundle.clone(), names: BTreeSet::new(), since: Instant::now() }
    }

    fn start(&self, cluster: &Cluster, target: &ResourceRef) -> SharedWatch {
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
        SharedWatch { cache: Cache::watch_with(cluster, target, Arc::new(listener)), subscribers }
    }

    pub fn count(&self) -> usize {
        self.running.borrow().values().filter(|watch| watch.strong_count() > 0).count()
    }
}
