//! Wakes only those whom a change concerns: the dispatcher, and the worker of that node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use crate::cluster::cache::{ChangeSignal, Listener, lock};

/// A standby never collects its changes, so past this many names it only remembers that something has changed.
const NAMES_KEPT: usize = 1000;

/// What wakes one worker, besides its node's own objects.
#[derive(Default)]
pub struct Interest {
    /// Those of its pods, whose budgets and surges it follows.
    pub namespaces: BTreeSet<String>,
    /// It waits for a webhook's backend, which may be on another busy node.
    pub follows_other_turns: bool,
}

#[derive(Default)]
struct Subscribers {
    /// The nodes whose objects have changed. `None`: any may have.
    changed: Option<BTreeSet<String>>,
    workers: BTreeMap<String, (ChangeSignal, Interest)>,
}

#[derive(Clone, Default)]
pub struct Wakeups {
    subscribers: Arc<Mutex<Subscribers>>,
    /// The dispatcher's.
    pub signal: ChangeSignal,
}

impl Wakeups {
    pub fn collect(&self) -> Option<BTreeSet<String>> {
        lock(&self.subscribers).changed.replace(BTreeSet::new())
    }

    pub fn follow(&self, node: &str, signal: &ChangeSignal, interest: Interest) {
        lock(&self.subscribers).workers.insert(node.into(), (signal.clone(), interest));
    }

    pub fn unfollow(&self, node: &str) {
        lock(&self.subscribers).workers.remove(node);
    }

    pub fn wake_worker(&self, node: &str) {
        lock(&self.subscribers).workers.get(node).inspect(|(signal, _)| signal.send_replace(()));
    }

    pub fn wake_workers(&self, cares: impl Fn(&Interest) -> bool) {
        let subscribers = lock(&self.subscribers);
        subscribers
            .workers
            .values()
            .filter(|(_, interest)| cares(interest))
            .for_each(|(signal, _)| signal.send_replace(()));
    }

    /// `on_change` gets the index key and name of the one object that changed. Anything more wakes everybody.
    fn listener(&self, on_change: impl Fn(&Self, &str, &str) + Send + Sync + 'static) -> Listener {
        let wakeups = self.clone();
        Arc::new(move |change| match change {
            Some((index_key, name)) => on_change(&wakeups, index_key, name),
            None => {
                lock(&wakeups.subscribers).changed = None;
                wakeups.signal.send_replace(());
                wakeups.wake_workers(|_| true);
            }
        })
    }

    /// For a kind that is named after its node, or indexed by it.
    pub fn of_nodes(&self) -> Listener {
        self.listener(|wakeups, index_key, name| {
            let node = if index_key.is_empty() { name } else { index_key };
            lock(&wakeups.subscribers).changed.take_if(|names| names.insert(node.into()) && names.len() > NAMES_KEPT);
            wakeups.signal.send_replace(());
            wakeups.wake_worker(node);
        })
    }

    /// The dispatcher passes on what turns need of these.
    pub fn for_dispatcher(&self) -> Listener {
        self.listener(|wakeups, _, _| wakeups.signal.send_replace(()))
    }

    pub fn of_attachments(&self) -> Listener {
        self.listener(|wakeups, node, _| wakeups.wake_worker(node))
    }

    pub fn of_pdbs(&self) -> Listener {
        self.listener(|wakeups, namespace, _| wakeups.wake_workers(|interest| interest.namespaces.contains(namespace)))
    }

    pub fn of_surged_pods(&self) -> Listener {
        self.listener(|wakeups, namespace, _| {
            wakeups.signal.send_replace(());
            wakeups.wake_workers(|interest| interest.namespaces.contains(namespace));
        })
    }

    pub fn for_all_active(&self) -> Listener {
        self.listener(|wakeups, _, _| {
            wakeups.signal.send_replace(());
            wakeups.wake_workers(|_| true);
        })
    }

    pub fn for_workers(&self) -> Listener {
        self.listener(|wakeups, _, _| wakeups.wake_workers(|_| true))
    }
}
