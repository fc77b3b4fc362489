//! What goes wrong, and what people do. Each run draws its own mix, since a fault can hide behind another.

use keelson_api::{marks, node_reboot::Phase, reboot_ledger};
use serde_json::json;

use super::timeline::{FAULTS_LAST, SECOND, Sim, Who};
use crate::{cluster::meta::Meta, reboot::schedule::idle_nodes::NodeIndex};

/// With the index of a host.
type Deed = fn(&mut Sim, usize);

/// Chances are in percent.
#[derive(Default)]
pub struct Faults {
    pub slow_watches: u8,
    pub slow_calls: u8,
    pub lost_calls: u8,
    pub lost_answers: u8,
    pub bad_boots: u8,
    most_skew: i64,
    deeds: Vec<Deed>,
    /// To be done right after one of the operator's next writes.
    pub pending: Option<(Deed, usize)>,
}

impl Faults {
    pub fn drawn(rng: &mut fastrand::Rng) -> Self {
        let mut chance = |most: u8| if rng.bool() { rng.u8(1..=most) } else { 0 };
        Self {
            slow_watches: chance(4),
            slow_calls: chance(4),
            lost_calls: chance(10),
            lost_answers: chance(20),
            bad_boots: chance(8),
            pending: None,
            most_skew: i64::from(chance(150)) * 1000,
            deeds: DEEDS.into_iter().filter(|_| rng.u8(..5) < 2).chain([Sim::stage_update as Deed]).collect(),
        }
    }

    pub fn skew(&self, rng: &mut fastrand::Rng) -> i64 {
        rng.i64(-self.most_skew..=self.most_skew)
    }
}

const DEEDS: [Deed; 31] = [
    |sim, host| sim.hang(host, false),
    |sim, host| sim.hang(host, true),
    |sim, _| _ = sim.chance(20).then(|| (1..sim.hosts.len()).for_each(|host| sim.hang(host, false))),
    |sim, host| {
        if sim.repair.is_some() && sim.truth.node(&sim.hosts[host].name).is_some_and(|node| node.status.ready) {
            sim.set_conditions(host, &[("Ready", "True"), ("KernelDeadlock", "True")]);
        }
    },
    |sim, _| sim.restart_power_controller(),
    |sim, host| sim.switch(host, true),
    |sim, host| {
        let is_deaf = sim.rng.bool();
        (sim.hosts[host].power.is_deaf, sim.hosts[host].power.is_unreachable) = (is_deaf, !is_deaf);
        sim.after(0..200 * SECOND, move |sim| {
            (sim.hosts[host].power.is_deaf, sim.hosts[host].power.is_unreachable) = (false, false);
        });
    },
    |sim, host| {
        sim.point_node_power(host, (host + 1) % sim.hosts.len());
        sim.after(0..60 * SECOND, move |sim| sim.point_node_power(host, host));
    },
    |sim, _| sim.edit_upgrade(),
    |sim, _| sim.withdraw_upgrade(),
    |sim, _| sim.meddle_with_a_job(),
    |sim, host| {
        sim.set_inhibited(host, true);
        sim.after(0..200 * SECOND, move |sim| sim.set_inhibited(host, false));
    },
    |sim, _| sim.keep_one_operator(),
    |sim, _| {
        sim.operators.iter_mut().for_each(|operator| *operator = None);
        sim.start_operator();
    },
    // The old leader goes on as if it still led.
    |sim, _| {
        sim.keep_one_operator();
        let (now, length) = (sim.now, if sim.rng.bool() { sim.rng.u64(..90 * SECOND) } else { 0 });
        sim.operators.iter_mut().flatten().for_each(|operator| operator.frozen_until = now + length);
        sim.start_operator();
    },
    Sim::restart_agent,
    |sim, host| {
        if sim.chance(30) {
            sim.power_off(host);
            sim.boot_later(host);
        }
    },
    |sim, host| _ = sim.chance(20).then(|| sim.replace_host(host)),
    |sim, host| sim.hosts[host].is_stuck = sim.chance(20),
    |sim, host| sim.set_cordon(host, true),
    |sim, host| sim.set_cordon(host, false),
    |sim, host| {
        let reboot = if sim.repair.is_some() && sim.rng.bool() { "PowerCycle" } else { "Reboot" };
        let (action, name) = (if sim.chance(30) { "Drain" } else { reboot }, format!("asked-{}", sim.now));
        let spec = json!({"nodeName": sim.hosts[host].name, "action": action});
        _ = sim
            .chance(40)
            .then(|| sim.create(Who::Person, "nodereboots", json!({"metadata": {"name": name}, "spec": spec})));
    },
    |sim, host| {
        for request in sim.truth.requests(&sim.hosts[host].name) {
            sim.delete(Who::Person, "nodereboots", request.name(), false);
        }
    },
    |sim, host| {
        let (name, force) = (sim.hosts[host].name.clone(), sim.chance(30));
        sim.delete(Who::Person, "nodeagents", &name, force);
    },
    |sim, _| _ = sim.chance(30).then(|| sim.delete(Who::Person, "rebootledgers", reboot_ledger::NAME, false)),
    |sim, _| sim.edit_policy(),
    |sim, _| {
        sim.set_paused(true);
        sim.after(0..10 * SECOND, |sim| sim.set_paused(false));
    },
    |sim, host| {
        sim.set_held(host, true);
        sim.after(0..20 * SECOND, move |sim| sim.set_held(host, false));
    },
    |sim, host| {
        if let Some(pod) = sim.truth.pods_on(&sim.hosts[host].name).first() {
            sim.delete(Who::Person, "pods", pod.name(), false);
        }
    },
    |sim, _| {
        let replicas = sim.rng.i64(1..=3);
        sim.workloads.wanted.entry("web").and_modify(|wanted| *wanted = replicas);
        sim.note(Who::Person, format!("scales web to {replicas}"), None);
        sim.run_controllers_soon();
        sim.hear_of_workloads();
    },
    |sim, host| {
        let name = sim.hosts[host].name.clone();
        if let Some(turn) = sim.truth.agent(&name).and_then(|agent| agent.spec.turn.clone()).filter(|_| sim.chance(30))
        {
            sim.merge(Who::Person, "nodeagents", &name, json!({"metadata": {"annotations": {marks::ABANDONED: turn}}}));
        }
    },
];

impl Sim {
    pub fn inject_faults(&mut self) {
        let (host, deeds) = (self.rng.usize(..self.hosts.len()), self.faults.deeds.clone());
        let Some(fault) = self.rng.choice(deeds) else { return };
        // Most of a turn is waiting, and races need a deed right after a write.
        if self.rng.bool() {
            self.faults.pending = Some((fault, host));
        } else {
            fault(self, host);
        }
        _ = self.chance(60).then(|| self.stage_update(host));
        _ = self.chance(30).then(|| self.help());
        self.after(0..16 * SECOND, Self::inject_faults);
    }

    fn stage_update(&mut self, host: usize) {
        if !self.faults.deeds.is_empty() {
            self.hosts[host].needs_reboot = true;
            self.in_agent(host, 0..1, |_| ());
        }
    }

    fn hear_of_workloads(&mut self) {
        (0..self.operators.len()).for_each(|id| self.in_operator(id, 1..20, |it, sim| it.wake_workers(sim, |_| true)));
    }

    pub fn keep_one_operator(&mut self) {
        self.operators.iter_mut().rev().skip(1).for_each(|operator| *operator = None);
    }

    pub fn edit_policy(&mut self) {
        let stage = ["BeforeDrain", "BeforeReboot", "AfterReboot"][self.rng.usize(..3)];
        let hooks = [
            json!({"stage": "BeforeReboot", "annotation": "a/done", "timeout": "1m"}),
            json!({"stage": stage, "podTemplate": "install", "timeout": "1m"}),
        ];
        let hooks = Vec::from_iter(hooks.into_iter().filter(|_| self.chance(10)));
        let spec = json!({
            "maxConcurrent": self.rng.usize(1..=3), "maxUnavailable": 3, "maxFailures": self.rng.usize(1..=2),
            "historyLimit": self.rng.usize(0..=1), "rebootTimeout": "3m", "recovery": {"timeout": "2m"},
            "drain": {"mode": "Evict", "timeout": "2m", "retryAfter": "5s", "surgeTimeout": "30s"}, "hooks": hooks,
            "repair": self.repair_spec(),
        });
        match self.truth.policies.get("", "all").is_none() {
            true => self.create(Who::Person, "rebootpolicies", json!({"metadata": {"name": "all"}, "spec": spec})),
            false => self.merge(Who::Person, "rebootpolicies", "all", json!({"spec": spec})),
        }
    }

    fn set_paused(&mut self, is_paused: bool) {
        let annotations = json!({marks::PAUSED: is_paused.then_some("true")});
        self.merge(Who::Person, "rebootpolicies", "all", json!({"metadata": {"annotations": annotations}}));
    }

    fn set_inhibited(&mut self, host: usize, is_inhibited: bool) {
        self.hosts[host].is_inhibited = is_inhibited;
        self.in_agent(host, 0..SECOND, |_| ());
    }

    fn set_held(&mut self, host: usize, is_held: bool) {
        let (name, labels) = (self.hosts[host].name.clone(), json!({marks::HOLD: is_held.then_some("true")}));
        self.merge(Who::Person, "nodes", &name, json!({"metadata": {"labels": labels}}));
    }

    fn set_cordon(&mut self, host: usize, is_cordoned: bool) {
        let name = self.hosts[host].name.clone();
        self.merge(Who::Person, "nodes", &name, json!({"spec": {"unschedulable": is_cordoned}}));
    }

    /// What Keelson's messages ask of people, and what hooks do.
    fn help(&mut self) {
        if self.truth.ledger().failures().next().is_some() {
            self.merge(Who::Person, "rebootledgers", reboot_ledger::NAME, json!({"spec": {"failures": null}}));
            self.merge(Who::Person, "rebootledgers", reboot_ledger::NAME, json!({"spec": {"failures": {}}}));
        }
        for host in 0..self.hosts.len() {
            let name = self.hosts[host].name.clone();
            self.help_with_power(host, self.now >= FAULTS_LAST);
            let Some(node) = self.truth.node(&name) else { continue };
            if marks::label(&node.metadata, marks::STAGE).is_some() {
                self.merge(Who::Person, "nodes", &name, json!({"metadata": {"annotations": {"a/done": "true"}}}));
            }
            if self.judge.cordoned_by_person.contains(node.uid()) || node.failed_check().is_some() {
                self.set_cordon(host, false);
            }
            let is_quarantined = self.truth.agent(&name).is_some_and(|it| it.spec.quarantined_boot_id.is_some());
            let requests = self.truth.requests(&name);
            let is_stuck =
                is_quarantined || requests.iter().any(|it| it.phase() == Phase::Failed && it.turn().is_some());
            if is_stuck && !self.hosts[host].power.is_off {
                self.hosts[host].is_stuck = false;
                self.boot(host);
            }
            for request in requests.iter().filter(|request| request.phase() == Phase::Drained) {
                let released = json!({"metadata": {"annotations": {marks::RELEASED: "true"}}});
                self.merge(Who::Person, "nodereboots", request.name(), released);
            }
        }
    }

    /// Once the faults have stopped, until nothing is left to do.
    pub fn put_things_right(&mut self) {
        self.operators.iter_mut().flatten().for_each(|operator| operator.skew = operator.skew.clamp(-60_000, 60_000));
        (0..self.hosts.len()).for_each(|host| self.set_clock_right(host));
        self.help();
        // A call can be on its way for minutes.
        self.after(40 * SECOND..50 * SECOND, |sim| {
            if sim.leftover().is_some() || !sim.is_still() {
                sim.put_things_right();
            }
        });
    }
}
