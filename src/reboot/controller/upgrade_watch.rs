//! Watches NodeUpgrades, and only while something needs them, the PodTemplates and what `verify` says of each Node.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use keelson_api::NodeUpgrade;

use super::wakeups::Wakeups;
use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, Raw, lock, summaries::Summaries},
    },
    reboot::model::{
        objects::Node,
        templates::{JobTemplates, PodTemplate},
        upgrade::Upgrades,
        verify::{Verifier, VerifyResults},
    },
};

/// The cache of nodes holds too little of each for an expression, so this watches them again, and keeps only the results.
struct VerifyWatch {
    verifier: Verifier,
    results: Summaries<Arc<VerifyResults>>,
}

pub struct UpgradeWatch {
    cluster: Cluster,
    wakeups: Wakeups,
    pub upgrades: Cache<NodeUpgrade>,
    templates: Mutex<Option<Cache<PodTemplate>>>,
    verify: Mutex<Option<VerifyWatch>>,
}

impl UpgradeWatch {
    pub fn start(cluster: &Cluster, wakeups: &Wakeups) -> Self {
        let upgrades = Cache::watch_with(cluster, &ResourceRef::all::<NodeUpgrade>(), wakeups.for_dispatcher());
        let (cluster, wakeups) = (cluster.clone(), wakeups.clone());
        Self { cluster, wakeups, upgrades, templates: Mutex::default(), verify: Mutex::default() }
    }

    /// Starts and ends the further watches. Returns whether they have answered.
    ///
    /// `of_turns` are the expressions that turns under way began with.
    pub fn keep_up(&self, has_job_hooks: bool, of_turns: &[String]) -> bool {
        let (upgrades, mut templates, mut verify) = (self.upgrades.all(), lock(&self.templates), lock(&self.verify));
        if has_job_hooks || !upgrades.is_empty() {
            templates.get_or_insert_with(|| {
                Cache::watch_with(&self.cluster, &JobTemplates::target(), self.wakeups.for_dispatcher())
            });
        } else {
            *templates = None;
        }
        let sources =
            || upgrades.iter().filter_map(|it| it.spec.verify.as_deref()).chain(of_turns.iter().map(String::as_str));
        let verifier = verify.as_ref().map(|watch| watch.verifier.clone()).unwrap_or_default();
        if sources().next().is_none() {
            *verify = None;
        } else if !sources().all(|source| verifier.has(source)) {
            *verify = Some(self.watch_nodes(verifier.for_sources(sources())));
        }
        templates.as_ref().is_none_or(Cache::has_tried)
            && verify.as_ref().is_none_or(|watch| watch.results.is_current())
    }

    fn watch_nodes(&self, verifier: Verifier) -> VerifyWatch {
        let (own, distinct) = (verifier.clone(), Mutex::new(BTreeSet::new()));
        // Thousands of nodes have a handful of different results, and share them.
        let summarize = move |node: &Raw| {
            let (results, mut distinct) = (Arc::new(own.evaluate_raw(node)), lock(&distinct));
            distinct.insert(Arc::clone(&results));
            distinct.get(&results).cloned()
        };
        let results =
            Summaries::watch_with(&self.cluster, ResourceRef::all::<Node>(), summarize, self.wakeups.of_nodes());
        VerifyWatch { verifier, results }
    }

    pub fn verifier(&self) -> Verifier {
        lock(&self.verify).as_ref().map(|watch| watch.verifier.clone()).unwrap_or_default()
    }

    pub fn verify_results(&self, node: &str) -> Option<Arc<VerifyResults>> {
        lock(&self.verify).as_ref()?.results.get("", node)
    }

    /// Once they have been listed, a watch that breaks stalls nothing.
    pub fn templates(&self) -> JobTemplates {
        match lock(&self.templates).as_ref().map(|cache| (cache, cache.error())) {
            Some((cache, Some(error))) if error.lacks_right() || !cache.has_listed() => {
                JobTemplates::unreadable(&error)
            }
            Some((cache, _)) if cache.has_listed() => JobTemplates::of(cache.all()),
            _ => JobTemplates::Unread,
        }
    }

    pub fn parsed(&self) -> Upgrades {
        Upgrades::parse(self.upgrades.all(), self.templates(), &self.verifier())
    }
}
