//! Tells each change only to those whom it concerns: the dispatcher, and the worker of that node.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use crate::cluster::cache::{Bell, Listener, lock};

/// A standby never collects its news, so past this many names it only remembers that there is some.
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
struct Board {
    /// The nodes whose objects have changed. `None`: any may have.
    changed: Option<BTreeSet<String>>,
    workers: BTreeMap<String, (Bell, Interest)>,
}

#[derive(Clone, Default)]
pub struct News {
    board: Arc<Mutex<Board>>,
    /// The dispatcher's.
    pub bell: Bell,
}

impl News {
    pub fn collect(&self) -> Option<BTreeSet<String>> {
        lock(&self.board).changed.replace(BTreeSet::new())
    }

    pub fn follow(&self, node: &str, bell: &Bell, interest: Interest) {
        lock(&self.board).workers.insert(node.into(), (bell.clone(), interest));
    }

    pub fn unfollow(&self, node: &str) {
        lock(&self.board).workers.remove(node);
    }

    pub fn tell_worker(&self, node: &str) {
        lock(&self.board).workers.get(node).inspect(|(bell, _)| bell.send_replace(()));
    }

    pub fn tell_workers(&self, cares: impl Fn(&Interest) -> bool) {
        let board = lock(&self.board);
        board.workers.values().filter(|(_, interest)| cares(interest)).for_each(|(bell, _)| bell.send_replace(()));
    }

    /// `hear` gets the shelf and name of the one object that changed. Anything more is told to everybody.
    fn listener(&self, hear: impl Fn(&Self, &str, &str) + Send + Sync + 'static) -> Listener {
        let news = self.clone();
        Arc::new(move |change| match change {
            Some((shelf, name)) => hear(&news, shelf, name),
            None => {
                lock(&news.board).changed = None;
                news.bell.send_replace(());
                news.tell_workers(|_| true);
            }
        })
    }

    /// For a kind that is named after its node, or shelved by it.
    pub fn of_nodes(&self) -> Listener {
        self.listener(|news, shelf, name| {
            let node = if shelf.is_empty() { name } else { shelf };
            lock(&news.board).changed.take_if(|names| names.insert(node.into()) && names.len() > NAMES_KEPT);
            news.bell.send_replace(());
            news.tell_worker(node);
        })
    }

    /// The dispatcher passes on what turns need of these.
    pub fn for_dispatcher(&self) -> Listener {
        self.listener(|news, _, _| news.bell.send_replace(()))
    }

    pub fn of_attachments(&self) -> Listener {
        self.listener(|news, node, _| news.tell_worker(node))
    }

    pub fn of_budgets(&self) -> Listener {
        self.listener(|news, namespace, _| news.tell_workers(|interest| interest.namespaces.contains(namespace)))
    }

    pub fn of_surged_pods(&self) -> Listener {
        self.listener(|news, namespace, _| {
            news.bell.send_replace(());
            news.tell_workers(|interest| interest.namespaces.contains(namespace));
        })
    }

    pub fn for_all_awake(&self) -> Listener {
        self.listener(|news, _, _| {
            news.bell.send_replace(());
            news.tell_workers(|_| true);
        })
    }

    pub fn for_workers(&self) -> Listener {
        self.listener(|news, _, _| news.tell_workers(|_| true))
    }
}
