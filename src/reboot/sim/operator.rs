//! An operator process: caches that are behind, the dispatcher, and calls that are late, lost or left unanswered.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    sync::Arc,
};

use super::{
    caches::{KINDS, Object, SimCaches, Via},
    timeline::{SECOND, Sim, Who},
    worker::SimWorker,
};
use crate::{
    cluster::write::{Verb, Write},
    disruption::surge::surged_by,
    reboot::{
        model::ledger::{self, Ledger},
        schedule::{
            actions::{self, Actions, FleetContext},
            fleet::Fleet,
            idle_nodes::{IdleNodes, NodeIndex},
            pass::Pass,
            pdb_usage::PdbUsage,
            policy_status,
            tasks::{self, Housekeeping},
        },
    },
};

#[derive(Default)]
pub struct Operator {
    pub id: usize,
    pub caches: SimCaches,
    /// For each watch, the events on their way, and when the last arrives.
    inboxes: [(VecDeque<(Object, bool)>, u64); KINDS.len()],
    pub skew: i64,
    pub frozen_until: u64,
    pub workers: BTreeMap<String, SimWorker>,
    pub fleet_context: FleetContext,
    idle_nodes: IdleNodes,
    pdb_usages: BTreeMap<String, Arc<PdbUsage>>,
    was_busy: BTreeSet<String>,
    last_ledger: Ledger,
    under_way: BTreeSet<String>,
    surveys_at: Option<u64>,
    turns_given: u32,
}

/// How long changes gather before a pass.
pub const REST: u64 = 400;
/// No answer, which says nothing of whether the write was made.
pub const SILENCE: u16 = 0;

impl Sim {
    pub fn start_operator(&mut self) {
        let (id, skew) = (self.operators.len(), self.faults.skew(&mut self.rng));
        let mut operator = Operator { id, skew, ..Operator::default() };
        for (plural, json) in KINDS.iter().flat_map(|plural| self.store.list(plural).map(move |json| (plural, json))) {
            operator.caches.take_in(&Object::parse(plural, json), Via::Watch { is_gone: false });
        }
        self.note(Who::Operator(id), "leads".into(), None);
        operator.pass_in(self, 0);
        self.operators.push(Some(operator));
    }

    /// Unless the process has been killed by then, and only once it is thawed.
    pub fn in_operator(&mut self, id: usize, wait: Range<u64>, act: impl FnOnce(&mut Operator, &mut Self) + 'static) {
        self.after(wait, move |sim| sim.enter(id, Box::new(act)));
    }

    #[expect(clippy::type_complexity, reason = "boxed, so that deferring it is no endless type")]
    fn enter(&mut self, id: usize, act: Box<dyn FnOnce(&mut Operator, &mut Self)>) {
        let Some(mut operator) = self.operators[id].take() else { return };
        match operator.frozen_until.checked_sub(self.now).filter(|left| *left > 0) {
            Some(left) => self.after(left..left + 200, move |sim| sim.enter(id, act)),
            None => act(&mut operator, self),
        }
        self.operators[id] = Some(operator);
    }

    pub fn notify_operators(&mut self, plural: &str, object: &Object, is_gone: bool) {
        let kind = KINDS.iter().position(|kind| *kind == plural).unwrap();
        for id in 0..self.operators.len() {
            if self.operators[id].is_none() {
                continue;
            }
            let lag = self.lag(self.faults.slow_watches);
            let (inbox, last) = &mut self.operators[id].as_mut().unwrap().inboxes[kind];
            inbox.push_back((object.clone(), is_gone));
            *last = (self.now + self.rng.u64(lag)).max(*last);
            let wait = *last - self.now;
            self.in_operator(id, wait..wait + 1, move |operator, sim| {
                let (object, is_gone) = operator.inboxes[kind].0.pop_front().unwrap();
                operator.take_in(sim, &object, Via::Watch { is_gone });
            });
        }
    }
}

impl Operator {
    /// The write lands even if the process has died since it was sent.
    pub fn send(&self, sim: &mut Sim, write: Write, then: impl FnOnce(&mut Self, &mut Sim, Result<(), u16>) + 'static) {
        let (id, lag) = (self.id, sim.lag(sim.faults.slow_calls));
        let is_timed_out = lag.end > 15 * SECOND && sim.rng.bool();
        let answer = move |sim: &mut Sim, wait, result: Result<Option<Object>, u16>| {
            sim.in_operator(id, wait, |operator, sim| {
                let result = result.map(|object| object.iter().for_each(|it| operator.take_in(sim, it, Via::Answer)));
                then(operator, sim, result);
            });
        };
        let land = move |sim: &mut Sim| {
            let has_answer = write.verb != Verb::Delete && write.target.subresource != Some("eviction");
            let is_lost = sim.chance(sim.faults.lost_calls);
            let result = if is_lost { Err(SILENCE) } else { sim.serve(Who::Operator(id), write) };
            if sim.chance(sim.faults.lost_answers) { Err(SILENCE) } else { result.map(|it| has_answer.then_some(it)) }
        };
        if is_timed_out {
            sim.after(lag, |sim| drop(land(sim)));
            return answer(sim, 15 * SECOND..15 * SECOND + 1, Err(SILENCE));
        }
        sim.after(lag, |sim| {
            let result = land(sim);
            answer(sim, 1..20, result);
        });
    }

    fn take_in(&mut self, sim: &mut Sim, object: &Object, via: Via) {
        if !self.caches.take_in(object, via) {
            return;
        }
        match (object, object.node()) {
            (Object::Pod(_) | Object::Job(_) | Object::JobPod(_), _) => self.wake_workers(sim, |_| true),
            (_, Some(node)) => {
                self.idle_nodes.wake(node);
                self.wake_workers(sim, |name| name == node);
            }
            _ => {}
        }
        if !matches!(object, Object::Pod(pod) if surged_by(pod).is_none()) {
            self.pass_in(sim, REST);
        }
    }

    pub fn pass_in(&mut self, sim: &mut Sim, wait: u64) {
        let time = sim.now + wait;
        if self.surveys_at.is_none_or(|planned| planned > time) {
            self.surveys_at = Some(time);
            sim.in_operator(self.id, wait..wait + 1, move |operator, sim| {
                if operator.surveys_at.take_if(|planned| *planned == time).is_some() {
                    operator.pass(sim);
                }
            });
        }
    }

    fn pass(&mut self, sim: &mut Sim) {
        let mut fleet =
            self.idle_nodes.fleet(&self.caches, self.caches.policies(), self.caches.upgrades(), self.caches.ledger());
        let busy: BTreeSet<String> = fleet.busy_nodes().into_keys().map(Into::into).collect();
        actions::forget_old(&mut self.pdb_usages, &fleet, &busy, &self.was_busy);
        (self.was_busy, fleet.pdb_usages, fleet.surged) =
            (busy, self.pdb_usages.clone(), self.caches.surged().collect());

        let earlier = std::mem::replace(&mut self.fleet_context, FleetContext::of(&fleet));
        let last_ledger = std::mem::replace(&mut self.last_ledger, fleet.ledger.clone());
        let (concerns_all, moved) =
            (self.fleet_context.differs_for_turns(&earlier), fleet.ledger.nodes_changed_since(&last_ledger));
        self.wake_workers(sim, |name| concerns_all || moved.contains(&name));

        let pass = Pass::new(&fleet, sim.clock(self.skew));
        if sim.chance(1) {
            let whole = Fleet {
                pdb_usages: fleet.pdb_usages.clone(),
                surged: fleet.surged.clone(),
                ..self.caches.whole_fleet()
            };
            let (by_roster, by_all) = (summary(&pass), summary(&Pass::new(&whole, pass.now)));
            sim.require(by_roster == by_all, || format!("resting nodes changed a decision: {by_roster} {by_all}"));
        }
        let (queue, id, given) = (pass.queue(), self.id, &mut self.turns_given);
        let new_turn = || {
            *given += 1;
            Some(format!("t{id}-{given}"))
        };
        let Actions { workers, housekeeping, slots, forgotten } = Actions::of(&pass, &queue, |_| false, new_turn);
        self.idle_nodes.set_aside(&pass, housekeeping.iter());
        workers.into_iter().for_each(|name| self.start_worker(sim, name));
        pass.to_count(&queue).into_iter().for_each(|node| self.count_pdb_usage(sim, node.into()));
        if (!slots.is_empty() || !forgotten.is_empty()) && self.under_way.insert("ledger".into()) {
            let seen = fleet.ledger.clone();
            sim.in_operator(id, 0..50, move |operator, sim| {
                let write = ledger::amend_ledger(&seen, &operator.caches.ledger(), slots, &forgotten);
                operator
                    .send(sim, write, |operator, sim, result| operator.finish(sim, "ledger".into(), result.is_ok()));
            });
        }
        housekeeping.into_iter().for_each(|task| self.start_chore(sim, task));
        if let Some(change) = pass.next_change_of(&queue) {
            self.pass_in(sim, change.duration_since(pass.now).as_millis() as u64 + 1);
        }
    }

    fn count_pdb_usage(&mut self, sim: &mut Sim, node: String) {
        if self.under_way.insert(format!("census/{node}")) {
            sim.in_operator(self.id, 1..20, |operator, sim| {
                let usage = PdbUsage::of(&sim.truth.pods_on(&node), &sim.workloads.pdbs(&sim.truth), None);
                operator.finish(sim, format!("census/{node}"), true);
                operator.pdb_usages.insert(node, Arc::new(PdbUsage { taken: Some(sim.clock(operator.skew)), ..usage }));
            });
        }
    }

    fn start_chore(&mut self, sim: &mut Sim, task: Housekeeping) {
        let key = task.key();
        if !self.under_way.insert(key.clone()) {
            return;
        }
        let live = task.rests_on_absence_of().and_then(|name| sim.truth.node(name));
        if live.is_some_and(|node| task.is_refuted_by(&node)) {
            return self.finish(sim, key, false);
        }
        let write = tasks::write_of(&task, "operator", sim.clock(self.skew));
        let is_cached = write.verb != Verb::Delete;
        self.send(sim, write, move |operator, sim, result| operator.finish(sim, key, is_cached && result.is_ok()));
    }

    fn finish(&mut self, sim: &mut Sim, key: String, is_cached: bool) {
        sim.in_operator(self.id, if is_cached { 0..1 } else { 50..4 * SECOND }, move |operator, sim| {
            operator.under_way.remove(&key);
            operator.pass_in(sim, REST);
        });
    }
}

/// All that a pass decides.
fn summary(pass: &Pass) -> String {
    let queue = pass.queue();
    let Actions { workers, housekeeping, slots, forgotten } =
        Actions::of(pass, &queue, |_| false, || Some(String::new()));
    let statuses: Vec<_> =
        policy_status::statuses(pass, &queue).into_iter().map(|(it, status)| (pass.typical_turn(it), status)).collect();
    format!(
        "{workers:?} {:?} {slots:?} {forgotten:?} {statuses:?}",
        Vec::from_iter(housekeeping.iter().map(Housekeeping::key))
    )
}
