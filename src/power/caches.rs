//! What the power controller watches.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use k8s_openapi::api::core::v1::Secret;
use keelson_api::{NodeAgent, NodePower, node_power::SECRETS_NAMESPACE};

use super::node::PowerNode;
use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, ChangeSignal, Listener, lock},
        meta::Meta,
    },
    disruption::{attachment::Attachment, out_of_service},
};

pub struct PowerCaches {
    pub signal: ChangeSignal,
    /// The nodes whose objects have changed. `None`: any may have.
    pub changed: Arc<Mutex<Option<BTreeSet<String>>>>,
    pub powers: Cache<NodePower>,
    pub nodes: Cache<PowerNode>,
    pub agents: Cache<NodeAgent>,
    pub secrets: Cache<Secret>,
    pub attachments: Cache<Attachment>,
}

pub fn secrets() -> ResourceRef {
    ResourceRef::all::<Secret>().within(SECRETS_NAMESPACE)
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

    pub fn all_names(&self) -> BTreeSet<String> {
        let (powers, nodes) = (self.powers.all(), self.nodes.all());
        powers.iter().map(|it| it.name()).chain(nodes.iter().map(|it| it.name())).map(Into::into).collect()
    }
}
