//! Watches that are made as a Bundle's account. Bundles of one account share them; two accounts never do.
//! A watch stops when its last Bundle lets go.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::{Rc, Weak},
    sync::{Arc, Mutex},
};

use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::Value;
use tokio::{sync::Notify, time::Instant};

use super::{fields, identity::SetId};
use crate::{
    api::bundle::Inline,
    cluster::{
        Cluster, Target,
        cache::{Cache, Cached, Raw, Unreadable, lock},
    },
};

/// A Bundle's namespace and name.
pub type Address = (String, String);

/// The Bundles that need a look. Each is in it once, which bounds it.
#[derive(Default)]
pub struct Agenda {
    due: Mutex<BTreeSet<Address>>,
    pub changed: Notify,
}

impl Agenda {
    pub fn add(&self, bundles: impl IntoIterator<Item = Address>) {
        lock(&self.due).extend(bundles);
        self.changed.notify_one();
    }

    pub fn take(&self) -> BTreeSet<Address> {
        std::mem::take(&mut lock(&self.due))
    }
}

/// A watched object, as compact as judging it allows.
#[derive(Clone, Debug, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::ConfigMap)]
pub struct Seen {
    pub metadata: ObjectMeta,
    /// Of the fields that its owning set has.
    pub fingerprint: String,
    pub owner: Option<String>,
    /// A Job with a TTL that has been deleted. It is kept as it was then.
    pub is_gone: bool,
    expires: bool,
    body: Inline,
}

impl Seen {
    pub fn of(mut object: Value) -> Self {
        let owner = SetId::owning(&object);
        let fingerprint =
            owner.as_ref().map(|owner| fields::fingerprint(&object, &owner.manager())).unwrap_or_default();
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

impl Cached for Seen {
    fn from_raw(raw: &Raw) -> Result<Self, Unreadable> {
        raw.parse_whole().map(Self::of)
    }

    fn remains(self) -> Option<Self> {
        self.expires.then_some(Self { is_gone: true, ..self })
    }
}

/// Which Bundles care about which names. Under `None` are those that care about all.
type Audience = BTreeMap<Option<String>, BTreeSet<Address>>;

struct Shared {
    cache: Cache<Seen>,
    audience: Arc<Mutex<Audience>>,
}

/// One Bundle's share in a watch.
pub struct Subscription {
    shared: Rc<Shared>,
    bundle: Address,
    names: BTreeSet<Option<String>>,
    pub since: Instant,
}

impl Subscription {
    pub fn cache(&self) -> &Cache<Seen> {
        &self.shared.cache
    }

    pub fn follow(&mut self, names: BTreeSet<Option<String>>) {
        let mut audience = lock(&self.shared.audience);
        for name in self.names.difference(&names) {
            if audience.get_mut(name).is_some_and(|bundles| bundles.remove(&self.bundle) && bundles.is_empty()) {
                audience.remove(name);
            }
        }
        for name in names.difference(&self.names) {
            audience.entry(name.clone()).or_default().insert(self.bundle.clone());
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
    pub agenda: Arc<Agenda>,
    /// By the account's namespace and name, and what is watched.
    running: RefCell<BTreeMap<(String, String, Target), Weak<Shared>>>,
}

impl Watches {
    /// `cluster` must impersonate `account`, of the Bundle's namespace.
    pub fn subscribe(&self, cluster: &Cluster, bundle: &Address, account: &str, target: &Target) -> Subscription {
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

    fn start(&self, cluster: &Cluster, target: &Target) -> Shared {
        let audience = Arc::new(Mutex::new(Audience::new()));
        let (listening, agenda) = (audience.clone(), self.agenda.clone());
        let listener = move |changed: Option<(&str, &str)>| {
            let audience = lock(&listening);
            match changed {
                Some((_, name)) => agenda
                    .add([None, Some(name.into())].iter().filter_map(|name| audience.get(name)).flatten().cloned()),
                None => agenda.add(audience.values().flatten().cloned()),
            }
        };
        Shared { cache: Cache::watch_with(cluster, target, Arc::new(listener)), audience }
    }

    pub fn count(&self) -> usize {
        self.running.borrow().values().filter(|watch| watch.strong_count() > 0).count()
    }
}
