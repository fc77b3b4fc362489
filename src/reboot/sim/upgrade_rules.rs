//! The safety rules as they apply to an upgrade's Job, which is an order like a reboot.

use keelson_api::{node_reboot::Turn, node_upgrade::RebootAfterUpgrade};

use super::{
    jobs::{RunningPod, kernel_of, verify_of},
    timeline::Sim,
};
use crate::{
    cluster::meta::Meta,
    reboot::{model::objects::Node, schedule::idle_nodes::NodeIndex},
};

impl Sim {
    pub fn judge_job_pod(&mut self, pod: &RunningPod) {
        if !pod.is_upgrade {
            return;
        }
        let (name, turn) = (self.hosts[pod.host].name.clone(), self.judge.turns.get_mut(&pod.turn).unwrap());
        let is_first = !std::mem::replace(&mut turn.has_upgraded, true);
        let is_same_node = self.truth.node(&name).is_some_and(|node| node.uid() == turn.node_uid);
        let is_counted = is_same_node && !turn.is_abandoned;
        self.require(is_first, || format!("3 Once: {} ran its upgrade again", pod.turn));
        if is_counted {
            self.judge_drained_with_slot(&name, &pod.turn);
        }
    }

    /// Whether the turn's upgrade is at work on the machine that it was meant for.
    pub fn is_upgrading(&self, turn: &str) -> bool {
        let is_at_work = |pod: &RunningPod| {
            let (record, node) = (&self.judge.turns[turn], self.truth.node(&self.hosts[pod.host].name));
            !record.is_abandoned && node.is_some_and(|node| node.uid() == record.node_uid)
        };
        self.jobs.running.values().any(|pod| pod.is_upgrade && pod.turn == turn && is_at_work(pod))
    }

    /// The operator is about to lift its cordon.
    pub fn judge_uncordon_after_upgrade(&mut self, node: &Node) {
        let Some((turn, record)) = node.marked_by().and_then(|turn| self.judge.turns.get_key_value(turn)) else {
            return;
        };
        let is_proved = record.verify.as_ref().is_none_or(|it| *it == verify_of(kernel_of(node)));
        let holds = !self.is_upgrading(turn) && (is_proved || !record.has_upgraded || record.is_abandoned);
        self.require(holds, || {
            format!("5 Proved: {} was uncordoned during its upgrade, or without verify", node.name())
        });
    }

    /// For a turn with an upgrade that is about to succeed.
    pub fn has_been_upgraded(&self, turn: &Turn, has_booted: bool) -> Option<bool> {
        let needs_boot = turn.upgrade.as_ref()?.reboot == RebootAfterUpgrade::Always;
        Some(self.judge.turns[&turn.id].has_upgraded && (has_booted || !needs_boot))
    }

    pub fn upgrade_left(&self) -> Option<String> {
        let upgrade = self.truth.upgrades.all().next()?;
        let is_old = |node: &Node| upgrade.spec.verify.as_ref().is_some_and(|it| *it != verify_of(kernel_of(node)));
        let says_done = upgrade.status.as_ref().is_some_and(|status| status.state == "Done");
        (!says_done || self.truth.nodes.all().any(|node| is_old(node))).then(|| format!("{:?}", upgrade.status))
    }
}
