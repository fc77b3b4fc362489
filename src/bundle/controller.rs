//! The leader's loop: reconciles each Bundle when it, or something that it watches, has changed.
//!
//! Bundles are served in the order in which they became due, and no Bundle is reconciled twice at once.
//! kube's `Controller` is not used, because it needs `Send + 'static` futures and a store of its own.

use std::{collections::BTreeMap, convert::Infallible, pin::pin, time::Duration};

use futures::{StreamExt, channel::mpsc, stream::FuturesUnordered};
use kube::runtime::scheduler::{ScheduleRequest, scheduler};
use tokio::time::Instant;

use super::{
    context::{BundleContext, LeaderState},
    dirty_set::{BundleKey, key_of},
    reconcile::{self, BundleSession},
    watches::Watches,
};
use crate::cluster::{discovery::DiscoveryCache, readiness_check::ReadinessCheck};

/// In all, and of one namespace. A large Bundle's run can hold hundreds of MiB.
const BUNDLES_AT_ONCE: (usize, usize) = (32, 8);
const LARGE_BUNDLES_AT_ONCE: (usize, usize) = (2, 1);

/// `running` says of each Bundle whether it is large. No namespace can take all the places.
fn may_start(key: &BundleKey, is_large: bool, running: &BTreeMap<BundleKey, bool>) -> bool {
    let has_room = |only_large: bool, (in_all, in_namespace): (usize, usize)| {
        let counted = || running.iter().filter(|(_, is_large)| **is_large || !only_large);
        counted().count() < in_all && counted().filter(|(other, _)| other.0 == key.0).count() < in_namespace
    };
    !running.contains_key(key)
        && has_room(false, BUNDLES_AT_ONCE)
        && (!is_large || has_room(true, LARGE_BUNDLES_AT_ONCE))
}

struct Reconciled {
    key: BundleKey,
    /// `None` if the Bundle is gone.
    session: Option<BundleSession>,
    requeue: Option<Duration>,
}

pub async fn run(context: &BundleContext<'_>) -> Infallible {
    let caches = context.caches;
    let shared = LeaderState {
        context,
        discovery_cache: DiscoveryCache::new(context.cluster),
        readiness: ReadinessCheck::default(),
        watches: Watches::default(),
    };
    let (sender, requests) = mpsc::unbounded();
    let mut queue = pin!(scheduler(requests));
    let schedule = |key: BundleKey, after: Duration| {
        // The receiver lives as long as this loop.
        let _ = sender.unbounded_send(ScheduleRequest { message: key, run_at: Instant::now() + after });
    };
    let mut sessions = BTreeMap::<BundleKey, BundleSession>::new();
    let (mut running, mut reconciles) = (BTreeMap::<BundleKey, bool>::new(), FuturesUnordered::new());
    let mut relisted = caches.signal.subscribe();
    relisted.mark_changed();
    loop {
        let mut changed = caches.take_changed();
        changed.extend(shared.watches.dirty.take());
        if relisted.has_changed().unwrap_or_default() {
            relisted.mark_unchanged();
            // A Bundle that was deleted while the watch was down is known only by its session.
            changed.extend(caches.bundles.all().iter().map(|bundle| key_of(bundle)).chain(sessions.keys().cloned()));
        }
        changed.into_iter().for_each(|key| schedule(key, Duration::ZERO));
        context.bundle_metrics.watches.set(shared.watches.count() as i64);

        let is_large = |key: &BundleKey| sessions.get(key).is_some_and(BundleSession::is_large);
        let may_start = |key: &BundleKey| may_start(key, is_large(key), &running) && caches.are_current();
        tokio::select! {
            Some(key) = async { queue.as_mut().hold_unless(may_start).next().await } => {
                let session = sessions.remove(&key);
                running.insert(key.clone(), session.as_ref().is_some_and(BundleSession::is_large));
                reconciles.push(reconcile_bundle(&shared, key, session));
            }
            Some(Reconciled { key, session, requeue }) = reconciles.next() => {
                running.remove(&key);
                if let Some(after) = requeue {
                    schedule(key.clone(), after);
                }
                sessions.extend(session.map(|session| (key, session)));
            }
            _ = relisted.changed() => relisted.mark_changed(),
            () = caches.changed_bundles.changed.notified() => {}
            () = shared.watches.dirty.changed.notified() => {}
        }
    }
}

// The span has the highest level so that warnings name their Bundle whatever `--log-level` is.
// `skip_all`, because a Bundle's spec and its session may hold a Secret's data.
#[tracing::instrument(name = "bundle", level = "error", skip_all, fields(namespace = %key.0, name = %key.1))]
async fn reconcile_bundle(shared: &LeaderState<'_>, key: BundleKey, session: Option<BundleSession>) -> Reconciled {
    let Some(bundle) = shared.context.caches.bundles.get_in(&key.0, &key.1) else {
        return Reconciled { key, session: None, requeue: None };
    };
    let mut session = session.filter(|session| session.is_for(&bundle)).unwrap_or_else(|| BundleSession::new(&bundle));
    let requeue = Box::pin(reconcile::run(shared, &mut session, bundle)).await;
    Reconciled { key, session: Some(session), requeue }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_namespace_leaves_room_for_another() {
        let key = |namespace: &str, index: usize| (namespace.to_owned(), index.to_string());
        for (is_large, most) in [(false, 8), (true, 1)] {
            let mut running = BTreeMap::new();
            for key in (0..100).map(|index| key("greedy", index)) {
                if may_start(&key, is_large, &running) {
                    running.insert(key, is_large);
                }
            }
            assert_eq!(running.len(), most);
            assert!(may_start(&key("other", 0), true, &running) && may_start(&key("other", 0), false, &running));
        }
    }
}
