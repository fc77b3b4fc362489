//! The leader's loop: looks at each Bundle when it, or something that it watches, has changed.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use futures::{StreamExt, stream::FuturesUnordered};
use tokio::time::Instant;

use super::{
    metrics::BundleMetrics,
    reconcile::Session,
    watches::{Address, Agenda, Watches},
};
use crate::{
    api::Bundle,
    cluster::{
        Cluster, Target,
        cache::{Bell, Cache, Cached},
        discovery::Directory,
        events::Recorder,
        judge::{Judge, WatchedRules},
        metrics::ControllerMetrics,
    },
};

const BUNDLES_AT_ONCE: usize = 16;

impl Cached for Bundle {}

/// What the controller watches in its own name. A standby keeps these too.
pub struct Caches {
    pub bundles: Cache<Bundle>,
    pub(super) rules: WatchedRules,
    /// Rung when the rules change, and when either cache is listed.
    pub bell: Bell,
    changed_bundles: Arc<Agenda>,
}

impl Caches {
    pub fn start(cluster: &Cluster) -> Self {
        let (bell, changed_bundles) = (Bell::default(), Arc::<Agenda>::default());
        let (ring, changed) = (bell.clone(), changed_bundles.clone());
        let listener = move |bundle: Option<(&str, &str)>| match bundle {
            Some((namespace, name)) => changed.add([(namespace.into(), name.into())]),
            None => ring.send_replace(()),
        };
        let bundles = Cache::watch_with(cluster, &Target::all::<Bundle>(), Arc::new(listener));
        Self { bundles, rules: WatchedRules::start(cluster, &bell), bell, changed_bundles }
    }

    pub fn are_current(&self) -> bool {
        self.bundles.is_current() && self.rules.cache.is_current()
    }

    /// The Bundles that changed, and those that depend on them.
    fn take_changed(&self) -> Vec<Address> {
        let changed = self.changed_bundles.take();
        let namespaces: BTreeSet<_> = changed.iter().map(|(namespace, _)| namespace).collect();
        let neighbours = namespaces.into_iter().flat_map(|namespace| self.bundles.shelf(namespace));
        let depends = |bundle: &Arc<Bundle>| {
            bundle.spec.depends_on.iter().any(|name| changed.contains(&(address(bundle).0, name.clone())))
        };
        neighbours.filter(depends).map(|bundle| address(&bundle)).chain(changed.iter().cloned()).collect()
    }
}

pub(super) fn address(bundle: &Bundle) -> Address {
    (bundle.metadata.namespace.clone().unwrap_or_default(), bundle.metadata.name.clone().unwrap_or_default())
}

pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub caches: &'a Caches,
    pub recorder: &'a Recorder,
    pub metrics: &'a ControllerMetrics,
    pub bundle_metrics: &'a BundleMetrics,
    /// The controller's own.
    pub namespace: &'a str,
}

/// What the looks of one spell of leadership share.
pub(super) struct Shared<'a> {
    pub context: &'a Context<'a>,
    pub directory: Directory,
    pub judge: Judge,
    pub watches: Watches,
}

/// First come, first served, and never two looks at one Bundle at once.
#[derive(Default)]
struct Queue {
    order: VecDeque<Address>,
    queued: BTreeSet<Address>,
    running: BTreeSet<Address>,
    alarms: BTreeMap<Address, Instant>,
}

impl Queue {
    fn add(&mut self, bundles: impl IntoIterator<Item = Address>) {
        self.order.extend(bundles.into_iter().filter(|bundle| self.queued.insert(bundle.clone())));
    }

    fn next(&mut self) -> Option<Address> {
        let index = self
            .order
            .iter()
            .position(|bundle| !self.running.contains(bundle))
            .filter(|_| self.running.len() < BUNDLES_AT_ONCE)?;
        let bundle = self.order.remove(index)?;
        self.queued.remove(&bundle);
        self.alarms.remove(&bundle);
        self.running.insert(bundle.clone());
        Some(bundle)
    }
}

pub async fn run(context: &Context<'_>) -> std::convert::Infallible {
    let caches = context.caches;
    let shared = Shared {
        context,
        directory: Directory::new(context.cluster),
        judge: Judge::default(),
        watches: Watches::default(),
    };
    let (mut queue, mut sessions, mut looks) =
        (Queue::default(), BTreeMap::<Address, Session>::new(), FuturesUnordered::new());
    let mut relisted = caches.bell.subscribe();
    relisted.mark_changed();
    loop {
        let now = Instant::now();
        let rung: Vec<_> = queue.alarms.extract_if(.., |_, at| *at <= now).map(|(bundle, _)| bundle).collect();
        queue.add(rung.into_iter().chain(caches.take_changed()).chain(shared.watches.agenda.take()));
        if relisted.has_changed().unwrap_or_default() {
            relisted.mark_unchanged();
            queue.add(caches.bundles.all().iter().map(|bundle| address(bundle)).chain(sessions.keys().cloned()));
        }
        while let Some(address) = caches.are_current().then(|| queue.next()).flatten() {
            let (bundle, session, shared) =
                (caches.bundles.get_in(&address.0, &address.1), sessions.remove(&address), &shared);
            looks.push(async move {
                let Some(bundle) = bundle else { return (address, None, None) };
                let mut session =
                    session.filter(|session| session.serves(&bundle)).unwrap_or_else(|| Session::new(&bundle));
                let again = Box::pin(session.look(shared, bundle)).await;
                (address, Some(session), again)
            });
        }
        context.bundle_metrics.watches.set(shared.watches.count() as i64);

        let alarm = queue.alarms.values().min().copied();
        tokio::select! {
            Some((address, session, again)) = looks.next() => {
                queue.running.remove(&address);
                queue.alarms.extend(again.map(|again| (address.clone(), Instant::now() + again)));
                sessions.extend(session.map(|session| (address, session)));
            }
            _ = relisted.changed() => relisted.mark_changed(),
            () = caches.changed_bundles.changed.notified() => {}
            () = shared.watches.agenda.changed.notified() => {}
            () = tokio::time::sleep_until(alarm.unwrap_or(now)), if alarm.is_some() => {}
        }
    }
}
