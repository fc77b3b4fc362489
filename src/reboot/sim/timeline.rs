//! One run: a virtual clock, what is due on it, and the cluster that it all acts on.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
};

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{
    caches::{Object, SimCaches, Via},
    faults::Faults,
    host::Host,
    invariants::{self, Invariants},
    jobs::Jobs,
    operator::Operator,
    power::RepairLimits,
    workloads::Workloads,
};
use crate::{
    cluster::{
        ResourceRef,
        write::{Verb, Write},
    },
    testing::store::Store,
};

pub const SECOND: u64 = 1000;
pub const FAULTS_LAST: u64 = 900 * SECOND;
const ALL_DONE_WITHIN: u64 = 4 * 3600 * SECOND;
const TRACE: u64 = 60;

type Event = Box<dyn FnOnce(&mut Sim)>;

/// Who makes a write.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Who {
    Operator(usize),
    Agent,
    Power,
    Person,
    Kubernetes,
}

pub struct Sim {
    pub rng: fastrand::Rng,
    /// In milliseconds.
    pub now: u64,
    due: BTreeMap<(u64, u64), Event>,
    events: u64,
    trace: VecDeque<(u64, Who, String, Option<Object>)>,
    trace_length: usize,
    pub store: Store,
    pub truth: SimCaches,
    pub faults: Faults,
    pub operators: Vec<Option<Operator>>,
    pub hosts: Vec<Host>,
    pub workloads: Workloads,
    pub jobs: Jobs,
    /// `None` in a run whose policy repairs nothing.
    pub repair: Option<RepairLimits>,
    pub judge: Invariants,
}

impl Sim {
    pub fn new(seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (faults, workloads) = (Faults::drawn(&mut rng), Workloads::drawn(&mut rng));
        let (due, trace, store, truth, operators, hosts, judge) = Default::default();
        let trace_length = crate::testing::setting("KEELSON_TRACE").unwrap_or(TRACE) as usize;
        let repair =
            rng.bool().then(|| RepairLimits { max_unhealthy: rng.usize(1..=2), max_attempts: rng.usize(1..=3) });
        Self {
            repair,
            rng,
            now: 0,
            due,
            events: 0,
            trace,
            trace_length,
            store,
            truth,
            faults,
            operators,
            hosts,
            workloads,
            jobs: Jobs::default(),
            judge,
        }
    }

    /// Returns how many turns began.
    pub fn run(&mut self) -> Result<u64, String> {
        self.judge.repair.has_slow_watches = self.faults.slow_watches > 0;
        self.edit_policy();
        let members = if self.rng.u8(..4) == 0 { 3 } else { 0 };
        (0..self.rng.usize(3..=5)).for_each(|number| self.add_host(number < members));
        _ = self.rng.bool().then(|| self.edit_upgrade());
        self.start_operator();
        self.inject_faults();
        self.at(FAULTS_LAST, |sim| {
            sim.faults = Faults::default();
            sim.keep_one_operator();
            sim.put_things_right();
        });
        while self.judge.verdict.is_none()
            && let Some(((time, _), event)) = self.due.pop_first()
        {
            self.now = time;
            event(self);
            if time > FAULTS_LAST + ALL_DONE_WITHIN || self.events > 2_000_000 {
                break;
            }
        }
        match self.judge.verdict.clone().or_else(|| Some(format!("it never came to rest: {}", self.leftover()?))) {
            Some(verdict) => Err(format!("{}\n{verdict}", self.trace())),
            None => Ok(self.judge.turns()),
        }
    }

    pub fn at(&mut self, time: u64, event: impl FnOnce(&mut Self) + 'static) {
        self.events += 1;
        self.due.insert((time, self.events), Box::new(event));
    }

    pub fn after(&mut self, millis: Range<u64>, event: impl FnOnce(&mut Self) + 'static) {
        let time = self.now + self.rng.u64(millis);
        self.at(time, event);
    }

    pub fn is_still(&self) -> bool {
        self.due.is_empty()
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        percent > 0 && self.rng.u8(..100) < percent
    }

    /// How long a message is on its way.
    pub fn lag(&mut self, percent_slow: u8) -> Range<u64> {
        if self.chance(percent_slow) { 0..[2, 20, 120][self.rng.usize(..3)] * SECOND } else { 1..20 }
    }

    pub fn clock(&self, skew: i64) -> Timestamp {
        Timestamp::constant(1_800_000_000, 0) + SignedDuration::from_millis(self.now as i64 + skew)
    }

    pub fn note(&mut self, who: Who, what: String, object: Option<Object>) {
        if self.trace.len() >= self.trace_length {
            self.trace.pop_front();
        }
        self.trace.push_back((self.now, who, what, object));
    }

    pub fn trace(&self) -> String {
        let line = |(time, who, what, object): &(u64, Who, String, Option<Object>)| {
            let state = object.as_ref().map(invariants::describe).unwrap_or_default();
            format!("{:>9.3} {who:?} {what} {state}\n", *time as f64 / 1000.0)
        };
        self.trace.iter().map(line).collect()
    }

    /// Stores it, judges it, and tells the watches. The error is the status code.
    pub fn write(&mut self, who: Who, write: Write) -> Result<Object, u16> {
        let (plural, now) = (write.target.plural.clone(), self.clock(0));
        let stored = self.store.apply(write, now)?;
        let (object, is_gone) = (Object::parse(&plural, &stored.object), stored.is_gone);
        self.note(who, if is_gone { "removes" } else { "writes" }.into(), Some(object.clone()));
        self.judge_write(who, &object, is_gone);
        self.truth.take_in(&object, Via::Watch { is_gone });
        self.notify_operators(&plural, &object, is_gone);
        if matches!(object, Object::Agent(_) | Object::Node(_) | Object::Power(_))
            && let Some(host) = self.hosts.iter().position(|host| Some(&*host.name) == object.node())
            && self.repair.is_some()
        {
            let lag = self.lag(self.faults.slow_watches);
            self.wake_power_worker(host, lag);
        }
        match &object {
            Object::Agent(agent) => self.notify_agent(agent, is_gone),
            Object::Node(_) | Object::Pod(_) => self.run_controllers_soon(),
            Object::Job(job) => self.run_job_controller(job, is_gone),
            _ => {}
        }
        if matches!(who, Who::Operator(_) | Who::Power)
            && self.chance(15)
            && let Some((fault, host)) = self.faults.pending.take()
        {
            let host = self.hosts.iter().position(|host| Some(&*host.name) == object.node()).unwrap_or(host);
            self.after(0..60, move |sim| fault(sim, host));
        }
        Ok(object)
    }

    pub fn create(&mut self, who: Who, plural: &str, body: Value) {
        let _ = self.write(who, Write { verb: Verb::Create, target: ResourceRef::new("v1", plural), body });
    }

    pub fn merge(&mut self, who: Who, plural: &str, name: &str, body: Value) {
        let _ = self.write(who, Write { verb: Verb::Merge, target: ResourceRef::new("v1", plural).named(name), body });
    }

    /// With `force`, past its finalizers.
    pub fn delete(&mut self, who: Who, plural: &str, name: &str, force: bool) {
        let body = if force { json!({"finalizers": null}) } else { json!({}) };
        let _ = self.write(who, Write { verb: Verb::Delete, target: ResourceRef::new("v1", plural).named(name), body });
    }
}
