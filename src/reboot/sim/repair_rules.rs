//! The seventh safety rule, and the limits of a repair.

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{NodeReboot, node_power::PowerStage, node_reboot::Action};

use super::timeline::{SECOND, Sim};
use crate::{
    cluster::meta::Meta,
    power::{cycle::PowerStep, executor::Reset},
    reboot::schedule::idle_nodes::NodeIndex,
};

/// In this time a change reaches every decision, unless watches are slow or the operator is frozen.
const NOTICED_WITHIN: u64 = 3 * SECOND;

#[derive(Default)]
pub struct RepairRecord {
    /// By node: the repairs that have acted on it, since its NodeAgent was made.
    pub attempts: BTreeMap<String, BTreeSet<String>>,
    /// By node: when a request with a turn was last written.
    pub last_in_turn: BTreeMap<String, u64>,
    /// By turn: whether its node was not Ready at its order.
    undrained: BTreeMap<String, bool>,
    pub has_slow_watches: bool,
}

impl Sim {
    fn request_of(&self, name: &str, turn: &str) -> Option<std::sync::Arc<NodeReboot>> {
        self.truth.requests(name).into_iter().find(|request| request.turn().is_some_and(|it| it.id == turn))
    }

    /// At the moment at which the machine was read.
    pub fn judge_power_step(&mut self, host: usize, step: &PowerStep) {
        if let PowerStep::Record(status) = step
            && let Some(cycle) = status.cycle.as_ref().filter(|cycle| cycle.stage == PowerStage::Refused)
        {
            // Its reset did nothing, and the node is well again.
            self.judge.repair.attempts.entry(self.hosts[host].name.clone()).or_default().remove(&cycle.turn);
        }
        if matches!(step, PowerStep::Taint(_) | PowerStep::DeletePods(..)) {
            let power = self.truth.power(&self.hosts[host].name).unwrap();
            let is_recorded = power.cycle().is_some_and(|cycle| cycle.stage != PowerStage::PoweringOff);
            self.require(self.hosts[host].power.is_off && is_recorded, || {
                format!("7 Off before out of service: n{host} was tainted or lost its pods while it may have run")
            });
        }
    }

    /// The operator has decided on a power cycle.
    pub fn judge_power_order(&mut self, name: &str, turn: &str, is_undrained: bool, began: u64) {
        self.judge.repair.undrained.insert(turn.into(), is_undrained);
        let is_fresh = self.operators.iter().flatten().all(|it| it.frozen_until + NOTICED_WITHIN < began);
        let is_of_operator = self.request_of(name, turn).is_some_and(|it| it.is_repair());
        let is_lasting_fault = |(node, since): &(&String, &u64)| {
            let has_turn = self.truth.requests(node).iter().any(|request| request.turn().is_some());
            let is_after_turn = self.judge.repair.last_in_turn.get(*node).is_none_or(|at| at + NOTICED_WITHIN < began);
            *node != name
                && **since + NOTICED_WITHIN < began
                && self.truth.node(node).is_some()
                && !has_turn
                && is_after_turn
        };
        let unhealthy = self.judge.unready.iter().filter(is_lasting_fault).count() + usize::from(is_undrained);
        let is_judged = is_of_operator && is_fresh && !self.judge.repair.has_slow_watches;
        self.require(!is_judged || unhealthy <= self.repair.unwrap().max_unhealthy, || {
            format!("maxUnhealthy: {name} was repaired although {unhealthy} nodes are down")
        });
    }

    /// The reset is about to be sent to the host `at`.
    pub fn judge_reset(&mut self, host: usize, at: usize, reset: Reset, turn: &str) {
        let name = self.hosts[host].name.clone();
        self.require(at == host, || format!("7 Off before out of service: n{at} was reset for {name}"));
        let is_fenced = self.truth.agent(&name).is_some_and(|agent| agent.spec.turn.as_deref() == Some(turn));
        self.require(is_fenced, || format!("2 Fenced: {name} was reset after its turn"));
        if reset == Reset::On {
            let is_tainted = self.truth.node(&name).is_some_and(|node| !node.spec.taints.is_empty());
            let has_volume = !self.truth.attachments.by_index(&name).is_empty();
            let is_first =
                self.truth.power(&name).is_some_and(|it| it.cycle().unwrap().stage == PowerStage::PoweringOn);
            let was_undrained = self.judge.repair.undrained[turn];
            return self.require(
                !(is_tainted && has_volume && is_first && was_undrained && !self.was_reopened(&name, turn)),
                || format!("7 Off before out of service: {name} was switched on with its volume attached"),
            );
        }
        if !self.judge.repair.undrained[turn] {
            self.judge_drained_with_slot(&name, turn);
        } else {
            let node = self.truth.node(&name).unwrap();
            self.require(!node.status.ready, || format!("4 Drained: {} was switched off while Ready", node.name()));
        }
        self.judge_attempt(&name, turn, true);
    }

    /// The turn has acted on its machine.
    pub fn judge_attempt(&mut self, name: &str, turn: &str, is_power_cycle: bool) {
        let is_repair = |it: &NodeReboot| it.is_repair() || (is_power_cycle && it.spec.action == Action::Reboot);
        let Some(limits) = self.repair.filter(|_| self.request_of(name, turn).is_some_and(|it| is_repair(&it))) else {
            return;
        };
        let attempts = self.judge.repair.attempts.entry(name.into()).or_default();
        attempts.insert(turn.into());
        let is_within = attempts.len() <= limits.max_attempts;
        self.require(is_within, || format!("maxAttempts: {name} was repaired once too often"));
    }

    pub fn power_left(&self) -> Option<String> {
        let is_guarded =
            |name: &str| self.truth.power(name).is_some_and(|it| it.metadata.finalizers.iter().flatten().count() > 0);
        let host = self
            .hosts
            .iter()
            .find(|host| host.power.is_off || is_guarded(&host.name) || (self.repair.is_some() && !host.is_up))?;
        Some(format!("{} is down or off, or its NodePower has a finalizer", host.name))
    }
}
