//! Keeps idle nodes out of every decision, so that one node's change costs the same in any fleet. Pure.
//!
//! A node is idle when nothing is due for it and nobody else depends on it. It is then only counted, until its Node,
//! its NodeAgent or one of its NodeReboots changes, or the rules do.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_api::{NodeAgent, NodePower, NodeReboot, node_agent::Need, peers::Interface, reboot_policy::Mode};

use super::{
    fleet::{FinishedTurn, Fleet, IdleSummary, Multiset, NodeCounts, UpgradeCounts, by_name},
    pass::{Pass, RESULT_KEPT_FOR},
    roll_order::RollOrder,
    tasks::Housekeeping,
    upgrade_status::{self, NodeProgress},
};
use crate::{
    cluster::meta::Meta,
    reboot::model::{
        ledger::Ledger,
        node_marks,
        objects::Node,
        policy::{Policies, Policy},
        repair::ParsedRepair,
        upgrade::Upgrades,
        verify::VerifyResults,
    },
};

/// Longer than the time between two passes over every node.
const DUE_SOON: Duration = Duration::from_secs(150);

/// The caches, by node name.
pub trait NodeIndex {
    fn node(&self, name: &str) -> Option<Arc<Node>>;
    fn agent(&self, name: &str) -> Option<Arc<NodeAgent>>;
    fn power(&self, name: &str) -> Option<Arc<NodePower>>;
    fn requests(&self, name: &str) -> Vec<Arc<NodeReboot>>;
    fn verify_results(&self, name: &str) -> Option<Arc<VerifyResults>>;
    /// Every name that has any of them.
    fn names(&self) -> BTreeSet<String>;
}

struct IdleNode {
    /// The UID of its policy, and whether it needs a reboot and an upgrade. `None` if only its history is left.
    governed: Option<(String, bool, bool)>,
    /// For each upgrade that selects it, whether that is done.
    upgrades: Box<[Option<bool>]>,
    history: Box<[FinishedTurn]>,
}

#[derive(Clone, Debug, PartialEq)]
struct PolicyInputs {
    uid: String,
    is_paused: bool,
    selector: Option<LabelSelector>,
    mode: Mode,
    history_limit: i32,
    interfaces: Vec<Interface>,
    max_uptime: Option<Duration>,
    repair: Option<ParsedRepair>,
}

/// The fields of policies, and the ledger's failures, on which it depends whether a node is idle.
#[derive(Clone, Debug, PartialEq)]
struct IdleInputs {
    /// By priority.
    policies: Vec<PolicyInputs>,
    /// Each one's UID and generation, and whether it may start Jobs.
    upgrades: Vec<(String, Option<i64>, bool)>,
    failures: Vec<String>,
}

impl IdleInputs {
    fn of(policies: &Policies, upgrades: &Upgrades, ledger: &Ledger) -> Self {
        let policy_inputs = |policy: &Policy| {
            let spec = policy.spec();
            PolicyInputs {
                uid: policy.uid().into(),
                is_paused: policy.is_paused(),
                selector: spec.node_selector.clone(),
                mode: spec.mode,
                history_limit: spec.history_limit,
                interfaces: spec.interfaces.clone(),
                max_uptime: policy.max_uptime,
                repair: policy.repair.clone(),
            }
        };
        Self {
            policies: policies.declared.iter().map(policy_inputs).collect(),
            upgrades: upgrades
                .declared
                .iter()
                .map(|it| (it.source.uid().into(), it.source.metadata.generation, it.is_active()))
                .collect(),
            failures: ledger.failures().map(|(turn, _)| turn.clone()).collect(),
        }
    }
}

#[derive(Default)]
pub struct IdleNodes {
    /// `None` makes the next pass take in every node.
    inputs: Option<IdleInputs>,
    active: BTreeSet<String>,
    idle: BTreeMap<String, IdleNode>,
    idle_summary: IdleSummary,
    ends: BTreeMap<String, Multiset<Timestamp>>,
    changes: BTreeMap<String, Multiset<Timestamp>>,
}

impl IdleNodes {
    pub fn wake(&mut self, name: &str) {
        if let Some(idle) = self.idle.remove(name) {
            self.count(&idle, -1);
        }
        if !self.active.contains(name) {
            self.active.insert(name.into());
        }
    }

    fn count(&mut self, idle: &IdleNode, by: isize) {
        if let Some((policy, needs_reboot, needs_upgrade)) = &idle.governed {
            let NodeCounts { nodes, need_reboot, need_upgrade } =
                self.idle_summary.counts.entry(policy.clone()).or_default();
            *nodes = nodes.saturating_add_signed(by);
            *need_reboot = need_reboot.saturating_add_signed(by * isize::from(*needs_reboot));
            *need_upgrade = need_upgrade.saturating_add_signed(by * isize::from(*needs_upgrade));
        }
        for (UpgradeCounts { done, waiting }, is_done) in self.idle_summary.upgrades.iter_mut().zip(&idle.upgrades) {
            is_done
                .map(|is_done| if is_done { done } else { waiting })
                .into_iter()
                .for_each(|it| *it = it.saturating_add_signed(by));
        }
        for FinishedTurn { policy, ended, is_change, took } in &idle.history {
            if *is_change {
                self.changes.entry(policy.clone()).or_default().change(*ended, by);
            }
            self.ends.entry(policy.clone()).or_default().change(*ended, by);
            took.inspect(|took| self.idle_summary.turns.entry(policy.clone()).or_default().change(*took, by));
        }
    }

    /// The active nodes, and the sum of the idle ones.
    pub fn fleet(&mut self, index: &impl NodeIndex, policies: Policies, upgrades: Upgrades, ledger: Ledger) -> Fleet {
        let inputs = Some(IdleInputs::of(&policies, &upgrades, &ledger));
        if self.inputs != inputs {
            *self = Self { inputs, active: index.names(), ..Self::default() };
            self.idle_summary.upgrades = vec![UpgradeCounts::default(); upgrades.declared.len()];
        }
        ledger.slots().for_each(|(_, slot)| self.wake(&slot.node_name));
        // A turn asks whether there is any other available node, so two stand in for those that are idle.
        let with_nodes = self.idle.iter().filter(|(_, idle)| idle.governed.is_some());
        Vec::from_iter(with_nodes.take(2).map(|(name, _)| name.clone())).iter().for_each(|name| self.wake(name));

        let last_end = |(policy, ends): (&String, &Multiset<Timestamp>)| Some((policy.clone(), ends.max()?));
        self.idle_summary.last_ends = self.ends.iter().filter_map(last_end).collect();
        self.idle_summary.last_changes = self.changes.iter().filter_map(last_end).collect();
        let verify_results = self
            .active
            .iter()
            .filter_map(|name| Some((index.verify_results(name)?, name)))
            .map(|(results, name)| (name.clone(), results))
            .collect();
        let nodes = self.active.iter().filter_map(|name| index.node(name)).collect();
        let agents = self.active.iter().filter_map(|name| index.agent(name)).collect();
        let requests = self.active.iter().flat_map(|name| index.requests(name)).collect();
        Fleet {
            idle_summary: self.idle_summary.clone(),
            upgrades,
            verify_results,
            powers: by_name(self.active.iter().filter_map(|name| index.power(name)).collect()),
            ..Fleet::new(nodes, agents, requests, policies, ledger)
        }
    }

    /// Sets aside the nodes that are idle now. `housekeeping` is all that the pass has led to.
    pub fn set_aside<'a>(&mut self, pass: &'a Pass, housekeeping: impl Iterator<Item = &'a Housekeeping>) {
        let fleet = pass.fleet;
        let is_over = |request: &NodeReboot| {
            let ended = request.status.as_ref().and_then(|status| status.finished_at.as_ref());
            request.is_history() && ended.is_none_or(|ended| pass.now.duration_since(ended.0) >= RESULT_KEPT_FOR)
        };
        let open = fleet.requests.iter().filter(|request| !is_over(request)).map(|request| &*request.spec.node_name);
        let is_snoozed = |agent: &NodeAgent| agent.spec.snoozed_until.as_ref().is_some_and(|end| end.0 > pass.now);
        let by_node = if fleet.upgrades.declared.is_empty() { BTreeMap::new() } else { fleet.requests_by_node() };
        let progress = |node: &'a Node| {
            let requests = by_node.get(node.name()).map_or(&[][..], Vec::as_slice);
            let upgrades = fleet.upgrades.declared.iter();
            upgrades.map(move |upgrade| upgrade_status::progress(upgrade, &pass.node_state(node), requests))
        };
        let order = RollOrder::new(pass);
        let matters = |node: &&'a Arc<Node>| {
            !node.is_available()
                || node.is_control_plane()
                || pass.node_state(node).faults().next().is_some()
                || node_marks::has_soft_taint(node)
                || fleet.agent_of(node).is_some_and(is_snoozed)
                || pass.node_state(node).next_due().is_some_and(|at| at < pass.now + DUE_SOON)
                || progress(node).flatten().any(|it| ![NodeProgress::Done, NodeProgress::Waiting].contains(&it))
        };
        let mut staying: BTreeSet<&str> =
            (open.chain(housekeeping.filter_map(Housekeeping::node)).chain(pass.busy.keys().copied()))
                .chain(fleet.nodes.values().filter(matters).map(|node| node.name()))
                .collect();
        staying.extend(order.canary_nodes());

        let mut histories: BTreeMap<&str, Vec<FinishedTurn>> = BTreeMap::new();
        for request in fleet.requests.iter().filter(|request| !staying.contains(&*request.spec.node_name)) {
            histories.entry(&request.spec.node_name).or_default().extend(FinishedTurn::of(request));
        }
        for name in Vec::from_iter(self.active.extract_if(.., |name| !staying.contains(name.as_str()))) {
            let governed = fleet.nodes.get(&name).map(|node| pass.node_state(node)).map(|node_state| {
                (
                    node_state.policy_match.policy.uid().into(),
                    node_state.need() == Some(Need::Required),
                    node_state.due_upgrades().next().is_some(),
                )
            });
            let upgrades = fleet.nodes.get(&name).into_iter().flat_map(|node| progress(node));
            let upgrades = upgrades.map(|progress| progress.map(|it| it == NodeProgress::Done)).collect();
            let idle =
                IdleNode { governed, upgrades, history: histories.remove(name.as_str()).unwrap_or_default().into() };
            if idle.governed.is_some() || !idle.history.is_empty() {
                self.count(&idle, 1);
                self.idle.insert(name, idle);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::reboot::fixtures::policy;

    #[test]
    fn only_an_edit_that_can_concern_a_node_at_rest_wakes_the_fleet() {
        let inputs = |spec: Value| {
            let policies = vec![policy("edited", spec), policy("other", json!({"priority": -5}))];
            IdleInputs::of(&Policies::parse(policies, &[]), &Upgrades::default(), &Ledger::default())
        };
        let window = json!([{"start": "22:00", "duration": "1h"}]);
        for spec in [json!({"priority": 9}), json!({"maxConcurrent": 3}), json!({"windows": window})] {
            assert_eq!(inputs(spec.clone()), inputs(json!({})), "{spec}");
        }
        for spec in [
            json!({"priority": -6}),
            json!({"mode": "Observe"}),
            json!({"historyLimit": 0}),
            json!({"nodeSelector": {"matchLabels": {"a": "b"}}}),
        ] {
            assert_ne!(inputs(spec.clone()), inputs(json!({})), "{spec}");
        }
    }
}
