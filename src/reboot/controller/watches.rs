//! The cluster-wide caches of the reboot controller. A standby keeps them too, so that it can act at once.

use std::{collections::BTreeSet, sync::Arc};

use keelson_api::{NodeAgent, NodePower, NodeReboot, RebootLedger, RebootPolicy, reboot_ledger};

use super::{other_tool_watch::OtherToolWatch, upgrade_watch::UpgradeWatch, wakeups::Wakeups};
use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, ChangeSignal},
        readiness_check::WatchedRules,
    },
    disruption::{attachment::Attachment, pdb::Pdb, pod::Pod},
    reboot::{
        model::{
            ledger::Ledger,
            objects::{BalancedService, Node, Webhooks},
            policy::Policies,
            quorum,
            verify::VerifyResults,
        },
        schedule::{fleet::Fleet, idle_nodes::NodeIndex},
    },
};

pub struct RebootWatches {
    pub wakeups: Wakeups,
    pub rule_signal: ChangeSignal,
    pub nodes: Cache<Node>,
    pub agents: Cache<NodeAgent>,
    pub powers: Cache<NodePower>,
    pub requests: Cache<NodeReboot>,
    pub policies: Cache<RebootPolicy>,
    pub ledger: Cache<RebootLedger>,
    pub pdbs: Cache<Pdb>,
    pub attachments: Cache<Attachment>,
    pub surged: Cache<Pod>,
    pub static_pods: Cache<Pod>,
    pub balanced: Cache<BalancedService>,
    pub webhooks: [Cache<Webhooks>; 2],
    pub rules: WatchedRules,
    pub other_tools: OtherToolWatch,
    pub upgrades: UpgradeWatch,
}

impl RebootWatches {
    pub fn start(cluster: &Cluster) -> Self {
        let (wakeups, rule_signal) = (Wakeups::default(), ChangeSignal::default());
        Self {
            nodes: Cache::watch_with(cluster, &ResourceRef::all::<Node>(), wakeups.of_nodes()),
            agents: Cache::watch_with(cluster, &ResourceRef::all::<NodeAgent>(), wakeups.of_nodes()),
            powers: Cache::watch_with(cluster, &ResourceRef::all::<NodePower>(), wakeups.of_nodes()),
            requests: Cache::watch_with(cluster, &ResourceRef::all::<NodeReboot>(), wakeups.of_nodes()),
            policies: Cache::watch_with(cluster, &ResourceRef::all::<RebootPolicy>(), wakeups.for_dispatcher()),
            ledger: Cache::watch_with(cluster, &Ledger::target(), wakeups.for_dispatcher()),
            pdbs: Cache::watch_with(cluster, &ResourceRef::all::<Pdb>(), wakeups.of_pdbs()),
            attachments: Cache::watch_with(cluster, &ResourceRef::all::<Attachment>(), wakeups.of_attachments()),
            surged: Cache::watch_with(cluster, &Pod::surged(), wakeups.of_surged_pods()),
            static_pods: Cache::watch_with(cluster, &quorum::static_pods(), wakeups.for_dispatcher()),
            balanced: Cache::watch_with(cluster, &BalancedService::target(), wakeups.for_workers()),
            webhooks: Webhooks::targets().map(|target| Cache::watch_with(cluster, &target, wakeups.for_workers())),
            rules: WatchedRules::start(cluster, &rule_signal),
            other_tools: OtherToolWatch::watch(cluster, &wakeups),
            upgrades: UpgradeWatch::start(cluster, &wakeups),
            rule_signal,
            wakeups,
        }
    }

    /// An unreadable ledger is not an empty one.
    pub fn fleet_is_current(&self) -> bool {
        self.nodes.is_current()
            && self.agents.is_current()
            && self.powers.is_current()
            && self.requests.is_current()
            && self.policies.is_current()
            && self.upgrades.upgrades.is_current()
            && self.ledger.is_current()
            && self.ledger.unreadable().is_empty()
    }

    pub fn are_current(&self) -> bool {
        self.fleet_is_current() && self.pdbs.is_current() && self.attachments.is_current()
    }

    pub fn policies(&self) -> Policies {
        Policies::parse(self.policies.all(), &self.policies.unreadable()).checked_against(&self.upgrades.templates())
    }

    /// Returns whether all that upgrades and Jobs need has been read.
    pub fn keep_up_with_upgrades(&self) -> bool {
        let has_job_hooks =
            self.policies.all().iter().flat_map(|it| &it.spec.hooks).any(|hook| hook.pod_template.is_some());
        let requests =
            Vec::from_iter(self.ledger().slots().flat_map(|(_, slot)| self.requests.by_index(&slot.node_name)));
        let of_turns = requests.iter().filter_map(|request| request.turn()?.upgrade.as_ref()?.verify.clone());
        self.upgrades.keep_up(has_job_hooks, &Vec::from_iter(of_turns))
    }

    pub fn ledger(&self) -> Ledger {
        Ledger(self.ledger.get(reboot_ledger::NAME))
    }

    pub fn whole_fleet(&self) -> Fleet {
        Fleet::new(self.nodes.all(), self.agents.all(), self.requests.all(), self.policies(), self.ledger())
    }
}

impl NodeIndex for RebootWatches {
    fn node(&self, name: &str) -> Option<Arc<Node>> {
        self.nodes.get(name)
    }

    fn agent(&self, name: &str) -> Option<Arc<NodeAgent>> {
        self.agents.get(name)
    }

    fn power(&self, name: &str) -> Option<Arc<NodePower>> {
        self.powers.get(name)
    }

    fn requests(&self, name: &str) -> Vec<Arc<NodeReboot>> {
        self.requests.by_index(name)
    }

    fn verify_results(&self, name: &str) -> Option<Arc<VerifyResults>> {
        self.upgrades.verify_results(name)
    }

    fn names(&self) -> BTreeSet<String> {
        self.whole_fleet().names()
    }
}
