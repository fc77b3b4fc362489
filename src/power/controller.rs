//! The power controller's rights, and the leader's loop, which keeps a worker on each NodePower.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
};

use futures::{StreamExt, stream::FuturesUnordered};
use keelson_api::{NodeAgent, NodePower};
use tokio::sync::Semaphore;

pub use super::worker::PowerContext;
use super::{caches::secrets, node::PowerNode, worker};
use crate::{
    cluster::{
        ResourceRef,
        access_review::{Right, rights},
        cache::{ChangeSignal, lock},
    },
    disruption::{attachment::Attachment, pod::Pod},
};

/// Of NodePowers that have no cycle. Those that do wait for nobody.
const CHECKS_AT_ONCE: usize = 16;

pub fn needed_rights() -> Vec<Right> {
    [
        rights(&["get", "watch", "patch"], &ResourceRef::all::<NodePower>()),
        rights(&["patch"], &ResourceRef::all::<NodePower>().subresource("status")),
        rights(&["get", "watch", "patch"], &ResourceRef::all::<PowerNode>()),
        rights(&["get", "watch"], &ResourceRef::all::<NodeAgent>()),
        rights(&["list", "delete"], &ResourceRef::all::<Pod>()),
        rights(&["watch"], &ResourceRef::all::<Attachment>()),
        rights(&["watch"], &secrets()),
    ]
    .concat()
}

pub async fn run(context: &PowerContext<'_>) -> Infallible {
    let (caches, checks) = (context.caches, &Semaphore::new(CHECKS_AT_ONCE));
    let (mut changes, mut signals) = (caches.signal.subscribe(), BTreeMap::<String, ChangeSignal>::new());
    let (mut workers, mut ended) = (FuturesUnordered::new(), None);
    *lock(&caches.changed) = None;
    loop {
        changes.mark_unchanged();
        let changed = lock(&caches.changed).replace(BTreeSet::new());
        let all = || caches.all_names().into_iter().chain(signals.keys().cloned()).collect();
        for name in changed.unwrap_or_else(all).into_iter().chain(ended.take()) {
            if let Some(signal) = signals.get(&name) {
                signal.send_replace(());
            } else if caches.has_work(&name) {
                let changes = signals.entry(name.clone()).or_default().subscribe();
                workers.push(async move {
                    worker::run(context, &name, changes, checks).await;
                    name
                });
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            Some(name) = workers.next() => ended = signals.remove_entry(&name).map(|(name, _)| name),
        }
    }
}
