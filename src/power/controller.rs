//! The power controller's caches, and the leader's loop, which keeps a worker on each NodePower.

use std::{
    collections::{BTreeMap, BTreeSet},
    convert::Infallible,
    sync::{Arc, Mutex},
};

use futures::{StreamExt, stream::FuturesUnordered};
use k8s_openapi::api::core::v1::Secret;
use keelson_api::{NodeAgent, NodePower, node_power::SECRETS_NAMESPACE};
use tokio::sync::Semaphore;

pub use super::worker::PowerContext;
use super::{node::PowerNode, worker};
use crate::{
    cluster::{
        Cluster, ResourceRef,
        access_review::{Right, rights},
        cache::{Cache, ChangeSignal, Listener, lock},
        meta::Meta,
    },
    disruption::{attachment::Attachment, out_of_service, pod::Pod},
};

/// Of NodePowers that have no cycle. Those that do wait for nobody.
const CHECKS_AT_ONCE: usize = 16;

pub struct PowerCaches {
    pub signal: ChangeSignal,
    /// The nodes whose objects have changed. `None`: any may have.
    changed: Arc<Mutex<Option<BTreeSet<String>>>>,
    pub powers: Cache<NodePower>,
    pub nodes: Cache<PowerNode>,
    pub agents: Cache<NodeAgent>,
    pub secrets: Cache<Secret>,
    pub attachments: Cache<Attachment>,
}

fn secrets() -> ResourceRef {
    ResourceRef::all::<Secret>().within(SECRETS_NAMESPACE)
}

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

impl PowerCaches {
    pub fn start(cluster: &Cluster) -> Self {
        let (signal, changed) = (ChangeSignal::default(), Arc::<Mutex<Option<BTreeSet<String>>>>::default());
        let listener = |is_named_after_node: bool| -> Listener {
            let (signal, changed) = (signal.clone(), changed.clone());
            Arc::new(move |change| {
                match change.filter(|_| is_named_after_node) {
                    Some((_, name)) => lock(&changed).iter_mut().for_each(|names| _ = names.insert(name.into())),
                    None => *lock(&changed) = None,
                }
                signal.send_replace(());
            })
        };
        Self {
            powers: Cache::watch_with(cluster, &ResourceRef::all::<NodePower>(), listener(true)),
            nodes: Cache::watch_with(cluster, &ResourceRef::all::<PowerNode>(), listener(true)),
            agents: Cache::watch_with(cluster, &ResourceRef::all::<NodeAgent>(), listener(true)),
            secrets: Cache::watch_with(cluster, &secrets(), listener(false)),
            attachments: Cache::watch(cluster, &ResourceRef::all::<Attachment>(), &ChangeSignal::default()),
            signal,
            changed,
        }
    }

    pub fn are_current(&self) -> bool {
        self.powers.is_current() && self.nodes.is_current() && self.agents.is_current() && self.secrets.is_current()
    }

    /// A taint outlives a NodePower that was deleted by force.
    pub fn has_work(&self, name: &str) -> bool {
        self.powers.get(name).is_some() || self.nodes.get(name).is_some_and(|it| out_of_service::is_ours(&it.metadata))
    }

    fn all_names(&self) -> BTreeSet<String> {
        let (powers, nodes) = (self.powers.all(), self.nodes.all());
        powers.iter().map(|it| it.name()).chain(nodes.iter().map(|it| it.name())).map(Into::into).collect()
    }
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
