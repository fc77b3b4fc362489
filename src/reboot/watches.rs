//! The cluster-wide caches of the reboot controller. A standby keeps them too, so that it can act at once.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    fleet::{Fleet, Ledger},
    news::News,
    objects::{Attachment, BalancedService, Budget, Node, Pod, Webhooks},
    policy::Policies,
    quorum,
    rivals::Rivals,
    roster::Shelves,
};
use crate::{
    api::{NodeAgent, NodeReboot, RebootLedger, RebootPolicy, reboot_ledger},
    cluster::{
        Cluster, Target,
        cache::{Bell, Cache},
        judge::WatchedRules,
    },
};

pub struct Watches {
    pub news: News,
    pub rule_bell: Bell,
    pub nodes: Cache<Node>,
    pub agents: Cache<NodeAgent>,
    pub requests: Cache<NodeReboot>,
    pub policies: Cache<RebootPolicy>,
    pub ledger: Cache<RebootLedger>,
    pub budgets: Cache<Budget>,
    pub attachments: Cache<Attachment>,
    pub surged: Cache<Pod>,
    pub static_pods: Cache<Pod>,
    pub balanced: Cache<BalancedService>,
    pub webhooks: [Cache<Webhooks>; 2],
    pub rules: WatchedRules,
    pub rivals: Rivals,
}

impl Watches {
    pub fn start(cluster: &Cluster) -> Self {
        let (news, rule_bell) = (News::default(), Bell::default());
        Self {
            nodes: Cache::watch_with(cluster, &Target::all::<Node>(), news.of_nodes()),
            agents: Cache::watch_with(cluster, &Target::all::<NodeAgent>(), news.of_nodes()),
            requests: Cache::watch_with(cluster, &Target::all::<NodeReboot>(), news.of_nodes()),
            policies: Cache::watch_with(cluster, &Target::all::<RebootPolicy>(), news.for_dispatcher()),
            ledger: Cache::watch_with(cluster, &Ledger::target(), news.for_dispatcher()),
            budgets: Cache::watch_with(cluster, &Target::all::<Budget>(), news.of_budgets()),
            attachments: Cache::watch_with(cluster, &Target::all::<Attachment>(), news.of_attachments()),
            surged: Cache::watch_with(cluster, &Pod::surged(), news.of_surged_pods()),
            static_pods: Cache::watch_with(cluster, &quorum::static_pods(), news.for_dispatcher()),
            balanced: Cache::watch_with(cluster, &BalancedService::target(), news.for_workers()),
            webhooks: Webhooks::targets().map(|target| Cache::watch_with(cluster, &target, news.for_workers())),
            rules: WatchedRules::start(cluster, &rule_bell),
            rivals: Rivals::watch(cluster, &news),
            rule_bell,
            news,
        }
    }

    /// An unreadable ledger is not an empty one.
    pub fn fleet_is_current(&self) -> bool {
        self.nodes.is_current()
            && self.agents.is_current()
            && self.requests.is_current()
            && self.policies.is_current()
            && self.ledger.is_current()
            && self.ledger.unreadable().is_empty()
    }

    pub fn are_current(&self) -> bool {
        self.fleet_is_current() && self.budgets.is_current() && self.attachments.is_current()
    }

    pub fn policies(&self) -> Policies {
        Policies::parse(self.policies.all(), &self.policies.unreadable())
    }

    pub fn ledger(&self) -> Ledger {
        Ledger(self.ledger.get(reboot_ledger::NAME))
    }

    pub fn whole_fleet(&self) -> Fleet {
        Fleet::new(self.nodes.all(), self.agents.all(), self.requests.all(), self.policies(), self.ledger())
    }
}

impl Shelves for Watches {
    fn node(&self, name: &str) -> Option<Arc<Node>> {
        self.nodes.get(name)
    }

    fn agent(&self, name: &str) -> Option<Arc<NodeAgent>> {
        self.agents.get(name)
    }

    fn requests(&self, name: &str) -> Vec<Arc<NodeReboot>> {
        self.requests.shelf(name)
    }

    fn names(&self) -> BTreeSet<String> {
        self.whole_fleet().names()
    }
}
