//! The leader's loop: reconciles each Bundle when it, or something that it watches, has changed.
//!
//! Bundles are served in the order in which they became due, and no Bundle is reconciled twice at once.
//! kube's `Controller` is not used, because it needs `Send + 'static` futures and a store of its own.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    pin::pin,
    time::Duration,
};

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

const BUNDLES_AT_ONCE: usize = 16;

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
    let (mut running, mut reconciles) = (BTreeSet::<BundleKey>::new(), FuturesUnordered::new());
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

        let may_start =
            |key: &BundleKey| running.len() < BUNDLES_AT_ONCE && !running.contains(key) && caches.are_current();
        tokio::select! {
            Some(key) = async { queue.as_mut().hold_unless(may_start).next().await } => {
                running.insert(key.clone());
                let session = sessions.remove(&key);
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
