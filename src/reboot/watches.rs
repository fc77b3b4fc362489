//! The cluster-wide caches of the reboot controller. A standby keeps them too, so that it can act at once.

use super::{
    fleet::{Fleet, Ledger, by_name, oldest_first},
    objects::{Attachment, BalancedService, Budget, Node, Pod, Webhooks},
    policy::Policies,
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
    /// Rung by the caches that make up the [`Fleet`].
    pub fleet_bell: Bell,
    /// Rung by what only turns care about.
    pub tenant_bell: Bell,
    pub rule_bell: Bell,
    pub nodes: Cache<Node>,
    pub agents: Cache<NodeAgent>,
    pub requests: Cache<NodeReboot>,
    pub policies: Cache<RebootPolicy>,
    pub ledger: Cache<RebootLedger>,
    pub budgets: Cache<Budget>,
    pub attachments: Cache<Attachment>,
    pub surged: Cache<Pod>,
    pub balanced: Cache<BalancedService>,
    pub webhooks: [Cache<Webhooks>; 2],
    pub rules: WatchedRules,
}

impl Watches {
    pub fn start(cluster: &Cluster) -> Self {
        let (fleet_bell, tenant_bell, rule_bell) = (Bell::default(), Bell::default(), Bell::default());
        Self {
            nodes: Cache::watch(cluster, &Target::all::<Node>(), &fleet_bell),
            agents: Cache::watch(cluster, &Target::all::<NodeAgent>(), &fleet_bell),
            requests: Cache::watch(cluster, &Target::all::<NodeReboot>(), &fleet_bell),
            policies: Cache::watch(cluster, &Target::all::<RebootPolicy>(), &fleet_bell),
            ledger: Cache::watch(cluster, &Ledger::target(), &fleet_bell),
            budgets: Cache::watch(cluster, &Target::all::<Budget>(), &tenant_bell),
            attachments: Cache::watch(cluster, &Target::all::<Attachment>(), &tenant_bell),
            surged: Cache::watch(cluster, &Pod::surged(), &fleet_bell),
            balanced: Cache::watch(cluster, &BalancedService::target(), &tenant_bell),
            webhooks: Webhooks::targets().map(|target| Cache::watch(cluster, &target, &tenant_bell)),
            rules: WatchedRules::start(cluster, &rule_bell),
            rule_bell,
            fleet_bell,
            tenant_bell,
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

    pub fn fleet(&self, missing_rights: Option<String>) -> Fleet {
        Fleet {
            nodes: by_name(self.nodes.all()),
            agents: by_name(self.agents.all()),
            requests: oldest_first(self.requests.all()),
            policies: self.policies(),
            ledger: self.ledger(),
            missing_rights,
            surged: self.surged.all(),
            gates: Default::default(),
            censuses: Default::default(),
        }
    }
}
