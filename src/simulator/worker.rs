//! One node's worker. A live view is several reads, and anything may happen between them.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use serde_json::json;

use super::{
    operator::{Operator, REST},
    timeline::{SECOND, Sim},
};
use crate::{
    api::{NodeReboot, node_reboot::Stamp},
    cluster::{ApiError, Target, error::Cause, stored::Stored},
    reboot::{
        eviction::{self, Answer, Attempts},
        objects::Pod,
        owners::Owner,
        patches,
        roster::Shelves,
        surge::{Detachment, Progress},
        turn::{self, Clock, Records, Step, View, teardown},
    },
};

#[derive(Default)]
pub struct Worker {
    attempts: Attempts,
    /// As they were when this turn first saw them.
    owners: (String, BTreeMap<String, Owner>),
    is_acting: bool,
    looks_at: Option<u64>,
}

fn interpret(result: Result<(), u16>) -> Answer {
    eviction::interpret(&result.map_err(|code| {
        let details = json!({"name": "pod", "causes": [{"reason": if code == 429 { "DisruptionBudget" } else { "" }}]});
        let status = serde_json::from_value(json!({"code": code, "message": "UID", "details": details})).unwrap();
        ApiError::new("create", &Target::default(), Cause::Refused(status))
    }))
}

impl Operator {
    pub fn start_worker(&mut self, sim: &mut Sim, name: String) {
        if !self.workers.contains_key(&name) {
            self.workers.insert(name.clone(), Worker::default());
            self.look_in(sim, name, 0);
        }
    }

    pub fn wake_workers(&mut self, sim: &mut Sim, is_concerned: impl Fn(&str) -> bool) {
        let waiting = self.workers.iter().filter(|(name, worker)| !worker.is_acting && is_concerned(name));
        Vec::from_iter(waiting.map(|(name, _)| name.clone())).into_iter().for_each(|name| self.look_in(sim, name, 5));
    }

    fn look_in(&mut self, sim: &mut Sim, name: String, wait: u64) {
        let (worker, time) = (self.workers.get_mut(&name).unwrap(), sim.now + wait);
        worker.is_acting = false;
        if worker.looks_at.is_none_or(|planned| planned > time) {
            worker.looks_at = Some(time);
            sim.in_operator(self.id, wait..wait + 1, move |operator, sim| {
                let Some(worker) = operator.workers.get_mut(&name) else { return };
                if worker.looks_at.take_if(|planned| *planned == time).is_some() {
                    worker.is_acting = true;
                    operator.look(sim, name);
                }
            });
        }
    }

    fn look(&mut self, sim: &mut Sim, name: String) {
        let caches = &self.caches;
        let records = Records {
            node: caches.node(&name),
            agent: caches.agent(&name),
            ledger: caches.ledger(),
            requests: caches.requests(&name),
            surged: caches.surged().filter(|pod| pod.spec.node_name == name).collect(),
            name: name.clone(),
        };
        let step = self.decide(sim, records.clone(), false);
        if step.needs_live_view() { self.confirm(sim, records) } else { self.act(sim, name, step, sim.now, false) }
    }

    /// In the order of `records::confirm`.
    fn confirm(&mut self, sim: &mut Sim, known: Records) {
        let (name, began, lag) = (known.name.clone(), sim.now, sim.lag(sim.faults.slow_calls));
        let agent = sim.truth.agent(&name);
        sim.in_operator(self.id, lag, move |operator, sim| {
            let (node, ledger, lag) = (sim.truth.node(&name), sim.truth.ledger(), sim.lag(sim.faults.slow_calls));
            let surged = sim.truth.surged().filter(|pod| pod.spec.node_name == name).collect();
            sim.in_operator(operator.id, lag, move |operator, sim| {
                let all = sim.truth.requests(&name);
                let is_known = |it: &&Arc<NodeReboot>| {
                    known.requests.iter().any(|old| old.title() == it.title() && !old.is_history())
                };
                let requests = all.iter().filter(is_known).cloned().collect();
                let mut records =
                    Records { name: name.clone(), node, agent, ledger, requests, surged: known.surged.clone() };
                if teardown::undoes_a_drain(&records) || !teardown::strays(&records).is_empty() {
                    (records.requests, records.surged) = (all, surged);
                }
                if !records.has_same_turns_as(&known) {
                    return operator.confirm(sim, records);
                }
                let step = operator.decide(sim, records, true);
                operator.act(sim, name, step, began, true);
            });
        });
    }

    fn decide(&mut self, sim: &Sim, records: Records, is_live: bool) -> Step {
        let (seen, worker) =
            (if is_live { &sim.truth } else { &self.caches }, self.workers.get_mut(&records.name).unwrap());
        let served = Stamp { lease: "lease".into(), millis: sim.now as i64 };
        let clock = Clock { now: sim.clock(self.skew), stage_seen: served.millis, served };
        let mut view =
            View::new(records, seen.policies(), &self.surroundings.nodes, &[], "keelson", &worker.attempts, clock);
        if let Some(request) = view.records.current().filter(|it| it.turn().is_none_or(|turn| turn.ending.is_none())) {
            let mut tenants = sim.workloads.tenants(&view.records.name, seen, &sim.truth);
            if is_live || view.needs_live_pods() {
                (tenants.pods, tenants.are_pods_live) = (sim.truth.pods_on(&view.records.name), true);
            }
            if let Some(turn) = request.turn().filter(|it| it.is_draining()) {
                if worker.owners.0 != turn.id || turn.hook.is_some() {
                    worker.owners = (turn.id.clone(), sim.workloads.owners(&sim.truth));
                }
                tenants.owners = worker.owners.1.clone();
            }
            view.tenants = Ok(tenants);
        }
        turn::next(&view)
    }

    fn act(&mut self, sim: &mut Sim, name: String, step: Step, began: u64, was_live: bool) {
        sim.judge_step(&name, &step, began);
        let again = was_live.then_some(Duration::from_secs(2));
        match step {
            Step::Idle if !was_live => {
                self.workers.remove(&name);
                self.survey_in(sim, REST);
            }
            Step::Idle => self.look_in(sim, name, 2 * SECOND),
            Step::Wait(longest) => match longest.into_iter().chain(again).min() {
                Some(wait) => self.look_in(sim, name, wait.as_millis() as u64 + 1),
                None => self.workers.get_mut(&name).unwrap().is_acting = false,
            },
            Step::Evict(mut pods) => {
                let (pod, circumstances) = pods.swap_remove(sim.rng.usize(..pods.len()));
                self.send(sim, patches::eviction(&pod), move |operator, sim, result| {
                    let attempts = &mut operator.workers.get_mut(&name).unwrap().attempts;
                    attempts.note(&pod, circumstances, interpret(result), sim.now as i64);
                    operator.look_in(sim, name, 0);
                });
            }
            Step::Unsurge(pod) => self.unsurge(sim, name, &pod),
            step => match patches::of_step(&step) {
                Some(write) => self.send(sim, write, |operator, sim, result| operator.go_on(sim, name, result)),
                None => self.look_in(sim, name, 0),
            },
        }
    }

    fn unsurge(&mut self, sim: &mut Sim, name: String, pod: &Arc<Pod>) {
        let family = |detachment: Detachment| {
            sim.workloads.families(&sim.truth)[&detachment.deployment.uid].progress(pod, &detachment, sim.clock(0))
        };
        let (eviction, otherwise) = patches::unsurge(pod, Detachment::of(pod).map_or(Progress::Starting, family));
        let go_on = move |operator: &mut Self, sim: &mut Sim, result| operator.go_on(sim, name, result);
        let Some(eviction) = eviction else { return self.send(sim, otherwise, go_on) };
        sim.note(super::timeline::Who::Operator(self.id), format!("rolls {} forward", pod.title()), None);
        self.send(sim, eviction, |operator, sim, result| match interpret(result) {
            Answer::Leaving => go_on(operator, sim, Ok(())),
            _ => operator.send(sim, otherwise, go_on),
        });
    }

    fn go_on(&mut self, sim: &mut Sim, name: String, result: Result<(), u16>) {
        let wait = if result.is_ok() { 0 } else { sim.rng.u64(50..4 * SECOND) };
        self.look_in(sim, name, wait);
    }
}
