//! One node's worker. A live view is several reads, and anything may happen between them.

use std::{collections::BTreeMap, sync::Arc};

use keelson_api::{
    NodeReboot,
    node_reboot::{Stage, Turn},
    values::Stamp,
};
use serde_json::json;

use super::{
    operator::{Operator, REST},
    timeline::{SECOND, Sim, Who},
};
use crate::{
    cluster::{ApiError, ResourceRef, error::ErrorKind, meta::Meta},
    disruption::{
        deployment::SurgeState,
        eviction::{self, Attempts, EvictionResult},
        pod::Pod,
        surge::Detachment,
        workload::Owner,
        writes,
    },
    reboot::{
        schedule::idle_nodes::NodeIndex,
        turn::{
            self, Clock, NodeObjects, NodeView, Step, patches,
            recheck::{self, MissingRead},
            traces,
        },
    },
};

#[derive(Default)]
pub struct SimWorker {
    attempts: Attempts,
    /// As they were when this turn first saw them.
    owners: (String, BTreeMap<String, Owner>),
    is_acting: bool,
    steps_at: Option<u64>,
}

fn interpret(result: Result<(), u16>) -> EvictionResult {
    eviction::interpret(&result.map_err(|code| {
        let details = json!({"name": "pod", "causes": [{"reason": if code == 429 { "DisruptionBudget" } else { "" }}]});
        let status = serde_json::from_value(json!({"code": code, "message": "UID", "details": details})).unwrap();
        ApiError::new("create", &ResourceRef::default(), ErrorKind::Refused(status))
    }))
}

fn is_waiting_for_job(turn: &Turn) -> bool {
    turn.stage == Stage::Starting && turn.jobs.iter().any(|job| !job.has_succeeded)
}

impl Operator {
    pub fn start_worker(&mut self, sim: &mut Sim, name: String) {
        if !self.workers.contains_key(&name) {
            self.workers.insert(name.clone(), SimWorker::default());
            self.step_in(sim, name, 0);
        }
    }

    pub fn wake_workers(&mut self, sim: &mut Sim, is_concerned: impl Fn(&str) -> bool) {
        let waiting = self.workers.iter().filter(|(name, worker)| !worker.is_acting && is_concerned(name));
        Vec::from_iter(waiting.map(|(name, _)| name.clone())).into_iter().for_each(|name| self.step_in(sim, name, 5));
    }

    fn step_in(&mut self, sim: &mut Sim, name: String, wait: u64) {
        let (worker, time) = (self.workers.get_mut(&name).unwrap(), sim.now + wait);
        worker.is_acting = false;
        if worker.steps_at.is_none_or(|planned| planned > time) {
            worker.steps_at = Some(time);
            sim.in_operator(self.id, wait..wait + 1, move |operator, sim| {
                let Some(worker) = operator.workers.get_mut(&name) else { return };
                if worker.steps_at.take_if(|planned| *planned == time).is_some() {
                    worker.is_acting = true;
                    operator.step(sim, name);
                }
            });
        }
    }

    fn step(&mut self, sim: &mut Sim, name: String) {
        let caches = &self.caches;
        let mut objects = NodeObjects {
            verify_results: caches.verify_results(&name),
            jobs: Default::default(),
            node: caches.node(&name),
            agent: caches.agent(&name),
            power: caches.power(&name),
            ledger: caches.ledger(),
            requests: caches.requests(&name),
            surged: caches.surged().filter(|pod| pod.spec.node_name == name).collect(),
            name: name.clone(),
        };
        objects.jobs = caches.jobs_of(&objects.turns_with_jobs());
        let step = self.decide(sim, objects.clone(), false);
        if step.needs_live_view() { self.confirm(sim, objects) } else { self.act(sim, name, step, sim.now) }
    }

    /// In the order of `live_read::confirm`.
    fn confirm(&mut self, sim: &mut Sim, known: NodeObjects) {
        let (name, began, lag) = (known.name.clone(), sim.now, sim.lag(sim.faults.slow_calls));
        let (jobs, agent) = (sim.truth.jobs_of(&known.turns_with_jobs()), sim.truth.agent(&name));
        sim.in_operator(self.id, lag, move |operator, sim| {
            let (node, ledger, lag) = (sim.truth.node(&name), sim.truth.ledger(), sim.lag(sim.faults.slow_calls));
            let verify_results = sim.truth.verify_results(&name);
            let surged = sim.truth.surged().filter(|pod| pod.spec.node_name == name).collect();
            sim.in_operator(operator.id, lag, move |operator, sim| {
                let all = sim.truth.requests(&name);
                let is_known = |it: &&Arc<NodeReboot>| known.open_requests().any(|old| old.name() == it.name());
                let requests = all.iter().filter(is_known).cloned().collect();
                let mut objects = NodeObjects {
                    name: name.clone(),
                    node,
                    agent,
                    power: known.power.clone(),
                    ledger,
                    requests,
                    surged: known.surged.clone(),
                    jobs,
                    verify_results,
                };
                if recheck::missing_read(&objects, false).is_some() {
                    objects.surged = surged;
                }
                if recheck::missing_read(&objects, true) == Some(MissingRead::AllRequests) {
                    objects.requests = all;
                    let of_strays = sim.truth.jobs_of(&Vec::from_iter(traces::strays(&objects)));
                    objects.jobs.jobs.extend(of_strays.jobs);
                    objects.jobs.pods.extend(of_strays.pods);
                }
                if !objects.has_same_turns_as(&known) {
                    return operator.confirm(sim, objects);
                }
                if objects.involves_power() {
                    objects.power = sim.truth.power(&name);
                }
                let step = operator.decide(sim, objects, true);
                operator.act(sim, name, step, began);
            });
        });
    }

    fn decide(&mut self, sim: &Sim, objects: NodeObjects, is_live: bool) -> Step {
        let (seen, worker) =
            (if is_live { &sim.truth } else { &self.caches }, self.workers.get_mut(&objects.name).unwrap());
        let served = Stamp { lease: "lease".into(), millis: sim.now as i64 };
        let clock = Clock { now: sim.clock(self.skew), stage_seen: served.millis, served };
        let mut view =
            NodeView::new(objects, seen.policies(), &self.fleet_context.nodes, &[], "keelson", &worker.attempts, clock);
        view.health = self.fleet_context.health.clone();
        view.upgrades = if is_live { seen.upgrades() } else { self.fleet_context.upgrades.clone() };
        if let Some(request) = view.objects.current().filter(|it| it.turn().is_none_or(|turn| turn.ending.is_none())) {
            let mut workloads = sim.workloads.workloads(&view.objects.name, seen, &sim.truth);
            if is_live || view.needs_live_pods() {
                (workloads.pods, workloads.are_pods_live) = (sim.truth.pods_on(&view.objects.name), true);
            }
            if let Some(turn) = request.turn().filter(|it| it.is_draining()) {
                if worker.owners.0 != turn.id || turn.hook.is_some() || is_waiting_for_job(turn) {
                    worker.owners = (turn.id.clone(), sim.workloads.owners(&sim.truth));
                }
                workloads.owners = worker.owners.1.clone();
            }
            view.workloads = Ok(workloads);
        }
        recheck::with_timers(turn::next(&view), &view, is_live)
    }

    fn act(&mut self, sim: &mut Sim, name: String, step: Step, began: u64) {
        sim.judge_step(&name, &step, began);
        match step {
            Step::Idle => {
                self.workers.remove(&name);
                self.pass_in(sim, REST);
            }
            Step::Wait(longest) => match longest {
                Some(wait) => self.step_in(sim, name, wait.as_millis() as u64 + 1),
                None => self.workers.get_mut(&name).unwrap().is_acting = false,
            },
            Step::Evict(mut pods) => {
                let (pod, pdb_state) = pods.swap_remove(sim.rng.usize(..pods.len()));
                self.send(sim, writes::eviction_of(&pod), move |operator, sim, result| {
                    let attempts = &mut operator.workers.get_mut(&name).unwrap().attempts;
                    attempts.note(&pod, pdb_state, interpret(result), sim.now as i64);
                    operator.step_in(sim, name, 0);
                });
            }
            Step::EndSurge(pod) => self.end_surge(sim, name, &pod),
            step => match patches::of_step(&step) {
                Some(write) => self.send(sim, write, |operator, sim, result| operator.go_on(sim, name, result)),
                None => self.step_in(sim, name, 0),
            },
        }
    }

    fn end_surge(&mut self, sim: &mut Sim, name: String, pod: &Arc<Pod>) {
        let deployment_pods = |detachment: Detachment| {
            sim.workloads.deployments(&sim.truth)[&detachment.deployment.uid].surge_state(
                pod,
                &detachment,
                sim.clock(0),
            )
        };
        let (eviction, otherwise) =
            writes::end_surge_writes(pod, Detachment::of(pod).map_or(SurgeState::Starting, deployment_pods));
        let go_on = move |operator: &mut Self, sim: &mut Sim, result| operator.go_on(sim, name, result);
        let Some(eviction) = eviction else { return self.send(sim, otherwise, go_on) };
        sim.note(Who::Operator(self.id), format!("rolls {} forward", pod.name()), None);
        self.send(sim, eviction, |operator, sim, result| match interpret(result) {
            EvictionResult::Leaving => go_on(operator, sim, Ok(())),
            _ => operator.send(sim, otherwise, go_on),
        });
    }

    fn go_on(&mut self, sim: &mut Sim, name: String, result: Result<(), u16>) {
        let wait = if result.is_ok() { 0 } else { sim.rng.u64(50..4 * SECOND) };
        self.step_in(sim, name, wait);
    }
}
