//! The first six safety rules, judged from what really is, and never by the product's own functions.
//!
//! No read and write of two objects are atomic. So a decision answers for what was so throughout its reads.

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{
    NodeAgent, NodeReboot, RebootLedger, marks,
    node_agent::Order,
    node_reboot::{Action, Outcome, Phase},
    reboot_policy::RebootPolicySpec,
    values::AmountText,
};

use super::{
    caches::Object,
    repair_rules::RepairRecord,
    timeline::{Sim, Who},
    workloads::{app, ready},
};
use crate::{
    cluster::meta::Meta,
    disruption::pod::Pod,
    reboot::{model::objects::Node, schedule::idle_nodes::NodeIndex, turn::Step},
};

#[derive(Default)]
pub struct TurnRecord {
    pub node_uid: String,
    pub verify: Option<String>,
    pub has_upgraded: bool,
    request: String,
    /// The boot in which it began.
    boot: u32,
    reboots: u32,
    pub is_abandoned: bool,
    was_fenced: bool,
}

#[derive(Default)]
pub struct Invariants {
    pub verdict: Option<String>,
    pub turns: BTreeMap<String, TurnRecord>,
    pub repair: RepairRecord,
    /// The highest maxConcurrent so far. A cache may still hold it.
    limit: usize,
    ledger_was_deleted: bool,
    /// Node UIDs.
    pub cordoned_by_person: BTreeSet<String>,
    /// By node: when a person last lifted its cordon, when it last became unready, and when it last got a hold.
    uncordoned: BTreeMap<String, u64>,
    pub unready: BTreeMap<String, u64>,
    held: BTreeMap<String, u64>,
    paused: Option<u64>,
    /// By turn: when the reads behind its order began.
    ordered: BTreeMap<String, u64>,
    /// The turns whose failure has been recorded.
    failed: BTreeSet<String>,
    /// By request: the turn that has rebooted for it.
    rebooted_requests: BTreeMap<String, String>,
    /// The UIDs of the pods that a turn has meant to evict.
    evictable: BTreeSet<String>,
}

impl Invariants {
    pub fn turns(&self) -> u64 {
        self.turns.len() as u64
    }
}

pub fn describe(object: &Object) -> String {
    match object {
        Object::Node(it) => {
            let state = (it.uid(), it.boot_id(), it.status.ready, it.spec.unschedulable, it.marked_by(), it.is_held());
            format!("node {} (uid, boot, ready, cordoned, turn, held) = {state:?}", it.name())
        }
        Object::Agent(it) => {
            let report = it.status.as_ref().map(|status| (&status.boot_id, status.need, &status.claim));
            format!(
                "agent {} turn {:?} order {} report {report:?}",
                it.name(),
                it.spec.turn,
                it.spec.order.is_some() || it.spec.power_order.is_some()
            )
        }
        Object::Power(it) => {
            format!("power {} {:?}", it.name(), it.cycle().map(|it| (&it.turn, it.stage, &it.message)))
        }
        Object::Request(it) => {
            let turn = it.turn().map(|turn| (&turn.id, turn.stage, turn.ending.as_ref().map(|ending| &ending.reason)));
            let (reason, cancelled) =
                (it.status.as_ref().map_or("", |it| &it.reason), if it.is_cancelled() { " cancelled" } else { "" });
            format!("request {} of {} {:?} {reason} {turn:?}{cancelled}", it.name(), it.spec.node_name, it.phase())
        }
        Object::Policy(it) => {
            format!("policy {:?} {:?}", it.status.as_ref().map(|it| &it.state), it.metadata.annotations)
        }
        Object::Ledger(it) => {
            let slots =
                Vec::from_iter(it.spec.slots.values().map(|slot| (&slot.node_name, &slot.turn, &slot.request_uid)));
            format!("ledger {slots:?} failures {:?}", it.spec.failures.keys())
        }
        Object::Pod(it) => {
            format!("pod {} on {} serving {} {:?}", it.name(), it.spec.node_name, it.is_serving(), it.metadata.labels)
        }
        Object::Attachment(it) => format!("volume on {}", it.spec.node_name),
        Object::Upgrade(it) => format!("upgrade {:?} {:?}", it.spec, it.status.as_ref().map(|it| &it.state)),
        Object::Job(it) => format!("job {} started {}", it.name(), it.has_started()),
        Object::JobPod(it) => format!("pod {} finalizers {:?}", it.name(), it.metadata.finalizers),
    }
}

impl Sim {
    pub fn require(&mut self, holds: bool, rule: impl FnOnce() -> String) {
        if !holds {
            self.judge.verdict.get_or_insert_with(rule);
        }
    }

    /// Whether the turn's node may yet go down on its order.
    fn may_go_down(&self, node: &str, turn: &str) -> bool {
        let (Some(agent), Some(node)) = (self.truth.agent(node), self.truth.node(node)) else { return false };
        let is_live =
            |order: &Order| order.turn == turn && order.node_uid == node.uid() && order.boot_id == node.boot_id();
        let claim = agent.status.as_ref().and_then(|status| status.claim.as_ref());
        agent.spec.order.as_ref().is_some_and(is_live)
            && claim.is_none_or(|claim| claim.turn != turn || claim.refusal.is_none())
            && !self.judge.turns.get(turn).is_some_and(|turn| turn.is_abandoned)
    }

    /// Before it takes effect.
    pub fn judge_write(&mut self, who: Who, object: &Object, is_gone: bool) {
        let is_operator = matches!(who, Who::Operator(_));
        if let Object::Agent(agent) = object
            && is_gone
        {
            self.judge.repair.attempts.remove(agent.name());
        }
        match object {
            Object::Ledger(_) if is_gone => self.judge.ledger_was_deleted = true,
            Object::Ledger(ledger) if is_operator => self.judge_ledger(ledger),
            Object::Node(node) => self.judge_node(who, node),
            Object::Agent(agent) if is_gone && who == Who::Person => self.note_lost_order(agent),
            Object::Agent(agent) => self.judge_agent(is_operator, agent),
            Object::Request(request) => self.judge_request(request, is_gone),
            Object::Policy(policy) => {
                let RebootPolicySpec { max_concurrent: AmountText::Number(limit), .. } = policy.spec else { panic!() };
                self.judge.limit = self.judge.limit.max(limit as usize);
                let is_paused = marks::annotation(&policy.metadata, marks::PAUSED).is_some();
                self.judge.paused = is_paused.then(|| self.judge.paused.unwrap_or(self.now));
            }
            Object::Pod(pod) if is_operator => {
                self.require(
                    !pod.is_terminating() || self.truth.pods.get("", pod.name()).is_some_and(|it| it.is_terminating()),
                    || "4 Drained: a pod was deleted instead of evicted".into(),
                );
            }
            _ => {}
        }
    }

    fn judge_ledger(&mut self, ledger: &RebootLedger) {
        let (before, slots) = (self.truth.ledger(), &ledger.spec.slots);
        self.judge.failed.extend(ledger.spec.failures.keys().cloned());
        let undrained = slots.values().filter(|slot| slot.is_undrained).count();
        let is_within = undrained <= 1 && slots.len() - undrained <= self.judge.limit;
        self.require(is_within, || "1 Budget: more slots than maxConcurrent, and one for a dead node".into());
        let members =
            self.truth.nodes.all().filter(|node| node.is_control_plane() && slots.contains_key(node.uid())).count();
        self.require(members <= 1, || "1 Budget: two control-plane nodes at once".into());
        for (_, slot) in before.slots().filter(|(uid, slot)| slots.get(*uid).is_none_or(|now| now.turn != slot.turn)) {
            self.require(!self.may_go_down(&slot.node_name, &slot.turn) && !self.is_upgrading(&slot.turn), || {
                format!("1 Budget: {} lost its slot under an order", slot.turn)
            });
            let has_failed = |request: &NodeReboot| {
                request.turn().is_some_and(|it| {
                    it.id == slot.turn && it.ending.as_ref().is_some_and(|it| it.outcome == Outcome::Failed)
                })
            };
            let is_unrecorded =
                !self.judge.failed.contains(&slot.turn) && self.truth.requests.all().any(|it| has_failed(it));
            self.require(!is_unrecorded, || format!("1 Budget: the failure of {} was not recorded", slot.turn));
        }
    }

    fn judge_node(&mut self, who: Who, node: &Node) {
        let (name, before) = (node.name(), self.truth.node(node.name()).unwrap_or_default());
        for (times, is_so) in [(&mut self.judge.unready, !node.status.ready), (&mut self.judge.held, node.is_held())] {
            if is_so { _ = times.entry(name.into()).or_insert(self.now) } else { _ = times.remove(name) }
        }
        match (who, before.spec.unschedulable, node.spec.unschedulable) {
            (Who::Person, false, true) if !before.has_our_cordon() => {
                _ = self.judge.cordoned_by_person.insert(node.uid().into())
            }
            (Who::Person, true, false) => {
                self.judge.cordoned_by_person.remove(node.uid());
                self.judge.uncordoned.insert(name.into(), self.now);
            }
            (Who::Operator(_), false, true) => {
                let was_fenced =
                    node.marked_by().and_then(|turn| self.judge.turns.get(turn)).is_some_and(|it| it.was_fenced);
                self.require(was_fenced || node.failed_check().is_some(), || {
                    format!("2 Fenced: {name} was cordoned before its NodeAgent had the turn")
                });
            }
            (Who::Operator(_), true, false) => {
                self.judge_uncordon_after_upgrade(&before);
                self.require(!self.judge.cordoned_by_person.contains(node.uid()), || {
                    format!("6 Tidy: a person's cordon on {name} was lifted")
                });
                let order = self.truth.agent(name).and_then(|agent| agent.spec.order.clone());
                self.require(!order.is_some_and(|it| self.may_go_down(name, &it.turn)), || {
                    format!("2 Fenced: {name} was uncordoned under an order")
                });
            }
            _ => {}
        }
    }

    /// Whoever strips the finalizer before the request has noted the order destroys its only record.
    fn note_lost_order(&mut self, agent: &NodeAgent) {
        let Some(order) = &agent.spec.order else { return };
        let is_noted = self
            .truth
            .requests
            .all()
            .filter_map(|it| it.turn())
            .any(|it| it.id == order.turn && it.boot_id.is_some() && it.ending.is_none());
        self.judge.turns.get_mut(&order.turn).unwrap().is_abandoned |= !is_noted;
    }

    fn judge_agent(&mut self, is_operator: bool, agent: &NodeAgent) {
        if let Some(turn) = agent.spec.turn.as_ref().and_then(|turn| self.judge.turns.get_mut(turn)) {
            turn.was_fenced = true;
            turn.is_abandoned |= marks::annotation(&agent.metadata, marks::ABANDONED) == agent.spec.turn.as_deref();
        }
        let Some(before) = self.truth.agent(agent.name()).filter(|_| is_operator) else { return };
        match (&before.spec.order, &agent.spec.order) {
            (None, Some(order)) => {
                self.require(before.spec.turn.as_ref() == Some(&order.turn), || {
                    "2 Fenced: an order came after its turn".into()
                });
            }
            (Some(order), None) => {
                let is_claimed = before.status.iter().flat_map(|it| &it.claim).any(|claim| claim.turn == order.turn);
                self.require(!is_claimed || !self.may_go_down(agent.name(), &order.turn), || {
                    "3 Once: a claimed order was taken back".into()
                });
            }
            _ => {}
        }
    }

    fn judge_request(&mut self, request: &NodeReboot, is_gone: bool) {
        let before = self.truth.requests.get(&request.spec.node_name, request.name());
        if request.turn().is_some() || before.is_some_and(|before| before.turn().is_some()) {
            self.judge.repair.last_in_turn.insert(request.spec.node_name.clone(), self.now);
        }
        let boot = self.hosts.iter().find(|host| host.name == request.spec.node_name).map_or(0, |host| host.boot);
        if let Some(turn) = request.turn() {
            self.require(!is_gone, || "6 Tidy: a request went before its turn was undone".into());
            let new = || TurnRecord {
                request: request.uid().into(),
                node_uid: request.status.as_ref().and_then(|it| it.node_uid.clone()).unwrap(),
                verify: turn.upgrade.as_ref().and_then(|it| it.verify.clone()),
                boot,
                ..TurnRecord::default()
            };
            self.judge.turns.entry(turn.id.clone()).or_insert_with(new);
        }
    }

    pub fn judge_eviction(&mut self, pod: &Pod) {
        let node = &pod.spec.node_name;
        let was_there = self.judge.evictable.contains(pod.uid());
        self.require(was_there, || {
            format!("4 Drained: {} on {node} was evicted in place of another {}", pod.name(), app(pod))
        });
    }

    pub fn judge_step(&mut self, name: &str, step: &Step, began: u64) {
        let since = |times: &BTreeMap<String, u64>| times.get(name).is_some_and(|time| *time < began);
        match step {
            Step::Evict(pods) => self.judge.evictable.extend(pods.iter().map(|(pod, _)| pod.uid().into())),
            Step::EndSurge(pod) => _ = self.judge.evictable.insert(pod.uid().into()),
            Step::Order { order, .. } => self.judge_order(name, &order.turn, began),
            Step::OrderPowerCycle { order, .. } => {
                self.judge_order(name, &order.turn, began);
                self.judge_power_order(name, &order.turn, order.is_not_ready, began);
            }
            Step::StartJob(job) if job.name().ends_with("-run") => {
                self.judge_order(name, marks::label(&job.metadata, marks::TURN).unwrap(), began)
            }
            Step::Report { request, status, .. } => {
                let ends = |turn: Option<&keelson_api::node_reboot::Turn>| {
                    turn.and_then(|it| it.ending.as_ref()).map(|it| it.outcome)
                };
                let (Some(Outcome::Succeeded), None) = (ends(status.turn.as_deref()), ends(request.turn())) else {
                    return;
                };
                let (turn, is_unready) = (status.turn.as_ref().unwrap(), since(&self.judge.unready));
                let host = self.hosts.iter().find(|host| host.name == name).unwrap();
                let has_booted = request.spec.action == Action::Drain || host.boot > self.judge.turns[&turn.id].boot;
                let is_back = |it: &keelson_api::workload::Workload| {
                    ready(&self.truth, &it.name) >= it.ready.min(self.workloads.wanted[&*it.name])
                };
                let is_proved = self.has_been_upgraded(turn, has_booted).unwrap_or(has_booted)
                    && !is_unready
                    && turn.displaced.iter().all(is_back);
                self.require(is_proved, || {
                    format!("5 Proved: {} succeeded without a new boot, a Ready node and its workloads", turn.id)
                });
            }
            _ => {}
        }
    }

    /// A turn whose upgrade has run does not step back.
    fn judge_order(&mut self, name: &str, turn: &str, began: u64) {
        let is_held = self.judge.held.get(name).into_iter().chain(&self.judge.paused).any(|time| *time < began);
        self.require(!is_held || self.judge.turns[turn].has_upgraded, || {
            format!("4 Drained: {name} was ordered under a hold or a pause")
        });
        let earliest = self.judge.ordered.entry(turn.into()).or_insert(began);
        *earliest = began.min(*earliest);
    }

    pub fn was_reopened(&self, name: &str, turn: &str) -> bool {
        self.judge.uncordoned.get(name).is_some_and(|time| *time >= self.judge.ordered[turn])
    }

    pub fn judge_drained_with_slot(&mut self, name: &str, turn: &str) {
        let is_cordoned = self.truth.node(name).is_some_and(|node| node.spec.unschedulable);
        let is_empty = self.truth.pods_on(name).is_empty() && self.truth.attachments.by_index(name).is_empty();
        self.require(self.was_reopened(name, turn) || (is_cordoned && is_empty), || {
            format!("4 Drained: {name} obeyed {turn} uncordoned or with pods")
        });
        let has_slot = self.judge.ledger_was_deleted || self.truth.ledger().slot_of(turn).is_some();
        self.require(has_slot, || format!("1 Budget: {name} obeyed {turn} without a slot"));
    }

    /// The host has just gone down on this order.
    pub fn judge_reboot(&mut self, index: usize, order: &Order) {
        let (name, turn) = (self.hosts[index].name.clone(), self.judge.turns.get_mut(&order.turn).unwrap());
        turn.reboots += 1;
        let (is_abandoned, request) = (turn.is_abandoned, turn.request.clone());
        let (reboots, earlier) = (turn.reboots, self.judge.rebooted_requests.insert(request, order.turn.clone()));
        let is_first = reboots == 1 && earlier.is_none_or(|earlier| self.judge.turns[&earlier].is_abandoned);
        self.require(is_first && order.boot_id == self.hosts[index].boot_id(), || {
            format!("3 Once: {name} rebooted again")
        });
        if is_abandoned {
            return;
        }
        self.judge_attempt(&name, &order.turn, false);
        self.judge_drained_with_slot(&name, &order.turn);
        let is_counted = |order: &&Order| !self.judge.turns[&order.turn].is_abandoned;
        let down = self.hosts.iter().filter_map(|host| host.obeys.as_ref()).filter(is_counted).count();
        let is_within = self.judge.ledger_was_deleted || down <= self.judge.limit;
        self.require(is_within, || format!("1 Budget: {name} rebooted as one too many"));
    }

    /// What is not finished, or not tidy.
    pub fn leftover(&self) -> Option<String> {
        let is_marked = |meta: &kube::api::ObjectMeta| {
            let keys = meta.labels.iter().chain(&meta.annotations).flatten().map(|(key, _)| &**key);
            keys.into_iter().any(|key| {
                !["app", "kernel", marks::TEMPLATE_HASH, marks::CONTROL_PLANE_ROLES[0], "a/done"].contains(&key)
            })
        };
        let is_guarded = |meta: &kube::api::ObjectMeta| meta.finalizers.iter().flatten().next().is_some();
        let truth = &self.truth;
        let nodes = truth
            .nodes
            .all()
            .filter(|it| it.spec.unschedulable || !it.spec.taints.is_empty() || is_marked(&it.metadata));
        let agents = truth
            .agents
            .all()
            .filter(|it| it.spec.turn.is_some() || it.spec.order.is_some() || is_guarded(&it.metadata));
        let is_open = |it: &NodeReboot| !matches!(it.phase(), Phase::Succeeded | Phase::Failed) || it.turn().is_some();
        let requests = truth.requests.all().filter(|it| is_open(it) || is_guarded(&it.metadata));
        let pods = truth
            .pods
            .all()
            .filter(|it| is_marked(&it.metadata) || it.controller().is_none_or(|it| it.kind != "ReplicaSet"));
        let mut left = (requests.cloned().map(Object::Request))
            .chain(agents.cloned().map(Object::Agent))
            .chain(nodes.cloned().map(Object::Node))
            .chain(pods.cloned().map(Object::Pod))
            .chain(truth.ledger().0.filter(|it| !it.spec.slots.is_empty()).map(Object::Ledger));
        let needy =
            || self.hosts.iter().find(|host| host.needs_reboot).map(|host| format!("{} needs a reboot", host.name));
        left.next()
            .as_ref()
            .map(describe)
            .or_else(needy)
            .or_else(|| self.upgrade_left())
            .or_else(|| self.power_left())
            .map(|what| format!("6 Tidy: {what}"))
    }
}
