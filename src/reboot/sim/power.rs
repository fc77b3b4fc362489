//! Machines that hang or are cut off, their management controllers, and the power controller's process.

use std::{ops::Range, sync::Arc, time::Duration};

use keelson_api::{NodePower, node_power::PowerState};
use serde::Deserialize;
use serde_json::{Value, json};

use super::timeline::{SECOND, Sim, Who};
use crate::{
    cluster::{meta::Meta, write::Write},
    power::{
        cycle::{self, PowerStep},
        executor::{Machine, PowerReason, Reset},
        uuid::MachineUuid,
        view::PowerView,
    },
    reboot::{model::objects::Node, schedule::idle_nodes::NodeIndex},
};

/// The policy's limits, which stay the same through a run.
#[derive(Clone, Copy)]
pub struct RepairLimits {
    pub max_unhealthy: usize,
    pub max_attempts: usize,
}

#[derive(Default)]
pub struct HostPower {
    pub is_off: bool,
    /// Its controller gives no answer, or accepts resets and does nothing.
    pub is_unreachable: bool,
    pub is_deaf: bool,
    /// Changes with the power, which voids a reset that has not landed.
    switches: u32,
    /// Changes whenever the worker's process ends.
    life: u32,
    is_acting: bool,
    is_woken: bool,
    next_reset_at: u64,
    last_reset_at: u64,
    polls_at: u64,
}

pub fn uuid_of(host: usize) -> String {
    format!("4c4c4544-0042-3510-8052-{host:012x}")
}

impl Sim {
    pub fn repair_spec(&mut self) -> Value {
        let Some(RepairLimits { max_unhealthy, max_attempts }) = self.repair else { return Value::Null };
        let conditions = json!([
            {"type": "Ready", "status": "Unknown", "for": "5s", "action": "PowerCycle"},
            {"type": "KernelDeadlock", "status": "True", "action": (["Drain", "Reboot", "PowerCycle"][self.rng.usize(..3)])},
        ]);
        json!({"conditions": conditions, "maxUnhealthy": max_unhealthy, "maxAttempts": max_attempts})
    }

    /// Its address is the number of a host.
    pub fn point_node_power(&mut self, host: usize, at: usize) {
        let (name, spec) = (format!("n{host}"), json!({"redfish": {"url": at.to_string(), "credentialsSecret": ""}}));
        match self.truth.power(&name) {
            _ if self.repair.is_none() => {}
            Some(_) => self.merge(Who::Person, "nodepowers", &name, json!({"spec": spec})),
            None => self.create(Who::Person, "nodepowers", json!({"metadata": {"name": name}, "spec": spec})),
        }
    }

    /// To Kubernetes, a machine that is only cut off looks the same. That one is heard from again.
    pub fn hang(&mut self, host: usize, is_cut_off: bool) {
        if self.repair.is_none() || !self.hosts[host].is_up {
            return;
        }
        self.power_off(host);
        let boot = self.hosts[host].boot;
        self.after(30 * SECOND..70 * SECOND, move |sim| {
            if is_cut_off && sim.hosts[host].boot == boot && !sim.hosts[host].power.is_off {
                sim.hosts[host].is_up = true;
                sim.set_conditions(host, &[("Ready", "True")]);
                sim.restart_agent(host);
            }
        });
    }

    pub fn set_conditions(&mut self, host: usize, conditions: &[(&str, &str)]) {
        let condition = |(kind, status): &(&str, &str)| json!({"type": kind, "status": status, "lastTransitionTime": self.clock(0)});
        let status = json!({"conditions": Vec::from_iter(conditions.iter().map(condition))});
        self.merge(Who::Kubernetes, "nodes", &format!("n{host}"), json!({"status": status}));
    }

    pub fn switch(&mut self, host: usize, is_on: bool) {
        if self.hosts[host].power.is_off != is_on {
            return;
        }
        self.note(Who::Kubernetes, format!("n{host} is switched {}", if is_on { "on" } else { "off" }), None);
        let power = &mut self.hosts[host].power;
        (power.is_off, power.switches) = (!is_on, power.switches + 1);
        if is_on { self.boot_later(host) } else { self.power_off(host) }
    }

    pub fn restart_power_controller(&mut self) {
        for host in 0..self.hosts.len() {
            let power = &mut self.hosts[host].power;
            (power.life, power.is_acting, power.next_reset_at) = (power.life + 1, true, 0);
            power.last_reset_at = self.now;
            self.in_power_worker(host, 0..30 * SECOND, move |sim| sim.take_power_step(host));
        }
    }

    fn in_power_worker(&mut self, host: usize, wait: Range<u64>, act: impl FnOnce(&mut Self) + 'static) {
        let life = self.hosts[host].power.life;
        self.after(wait, move |sim| _ = (sim.hosts[host].power.life == life).then(|| act(sim)));
    }

    pub fn wake_power_worker(&mut self, host: usize, wait: Range<u64>) {
        if self.repair.is_some() {
            self.in_power_worker(host, wait, move |sim| {
                let power = &mut sim.hosts[host].power;
                power.is_woken = true;
                if !std::mem::replace(&mut power.is_acting, true) {
                    sim.take_power_step(host);
                }
            });
        }
    }

    /// In the order of the product's worker: the NodePower, and then the rest.
    fn read_for_power(&mut self, host: usize, lag: Range<u64>, then: impl FnOnce(&mut Self, PowerView) + 'static) {
        let name = format!("n{host}");
        let Some(power) = self.truth.power(&name) else { return self.hosts[host].power.is_acting = false };
        self.in_power_worker(host, lag, move |sim| {
            let view = PowerView {
                power,
                agent: sim.truth.agent(&name),
                node: sim.store.get("nodes", &name).map(|node| Arc::new(Deserialize::deserialize(node).unwrap())),
                nodes_with_same_uuid: Vec::new(),
                pods: sim.truth.pods_on(&name),
                volumes: sim.truth.attachments.by_index(&name).iter().map(|_| "disk".into()).collect(),
                machine: Err(PowerReason::Unreachable.because("no answer")),
                may_reset: sim.hosts[host].power.next_reset_at <= sim.now,
                since_last_reset: Duration::from_millis(sim.now - sim.hosts[host].power.last_reset_at),
                reset_error: None,
                write_error: None,
                now: sim.clock(0),
            };
            then(sim, view);
        });
    }

    fn take_power_step(&mut self, host: usize) {
        self.hosts[host].power.is_woken = false;
        let lag = self.lag(self.faults.slow_calls);
        self.read_for_power(host, lag, move |sim, mut view| {
            sim.in_power_worker(host, 1..500, move |sim| {
                let (at, power) = (address(&view.power), &sim.hosts[address(&view.power)].power);
                if !power.is_unreachable {
                    let state = if power.is_off { PowerState::Off } else { PowerState::On };
                    view.machine = Ok(Machine { uuid: MachineUuid::parse(&uuid_of(at)), state });
                }
                view.now = sim.clock(0);
                sim.act_on_power(host, view);
            });
        });
    }

    fn act_on_power(&mut self, host: usize, view: PowerView) {
        let step = cycle::next(&view);
        self.judge_power_step(host, &step);
        let (pods, write) = match step {
            PowerStep::Record(status) => (Vec::new(), Write::status_of(&*view.power, &status)),
            PowerStep::DeletePods(pods, status) => (pods, Write::status_of(&*view.power, &status)),
            PowerStep::Finalizer(write) | PowerStep::Taint(write) | PowerStep::Untaint(write) => (Vec::new(), write),
            PowerStep::Reset(reset) => return self.confirm_reset(host, reset, view),
            PowerStep::Wait(wait) => {
                self.hosts[host].power.is_acting = false;
                let is_idle = cycle::open_cycle(&view.power).is_none() && view.state() == Ok(PowerState::On);
                // Only the check of every few minutes is left out, so that the run can end.
                let is_at_rest = is_idle && wait > Duration::from_secs(60);
                let wait = if self.hosts[host].power.is_woken {
                    0
                } else {
                    (wait.as_millis() as u64).clamp(2 * SECOND, 60 * SECOND)
                };
                if wait == 0 || !is_at_rest {
                    self.poll_power(host, wait);
                }
                return;
            }
        };
        let (life, lag) = (self.hosts[host].power.life, self.lag(self.faults.slow_calls));
        self.after(lag, move |sim| {
            if !sim.chance(sim.faults.lost_calls) {
                for pod in pods {
                    let body = json!({"uid": pod.uid(), "finalizers": null});
                    let _ = sim.write(Who::Power, Write { body, ..Write::delete(&*pod) });
                }
                let _ = sim.write(Who::Power, write);
            }
            if sim.hosts[host].power.life == life {
                sim.take_power_step(host);
            }
        });
    }

    /// Only the latest of these counts, so that polls do not pile up.
    fn poll_power(&mut self, host: usize, wait: u64) {
        let due = self.now + wait;
        self.hosts[host].power.polls_at = due;
        self.at(due, move |sim| _ = (sim.hosts[host].power.polls_at == due).then(|| sim.wake_power_worker(host, 0..1)));
    }

    fn confirm_reset(&mut self, host: usize, reset: Reset, before: PowerView) {
        self.read_for_power(host, 1..200, move |sim, view| {
            let view = PowerView { machine: before.machine, ..view };
            if view.power.spec == before.power.spec && matches!(cycle::next(&view), PowerStep::Reset(it) if it == reset)
            {
                let at = address(&view.power);
                sim.judge_reset(host, at, reset, &view.power.cycle().unwrap().turn);
                sim.hosts[host].power.next_reset_at = sim.now + 15 * SECOND;
                sim.hosts[host].power.last_reset_at = sim.now;
                let HostPower { switches, is_deaf, .. } = sim.hosts[at].power;
                sim.after(0..11 * SECOND, move |sim| {
                    if !is_deaf && sim.hosts[at].power.switches == switches {
                        sim.switch(at, reset == Reset::On);
                    }
                });
            }
            sim.take_power_step(host);
        });
    }

    /// What a person does about a machine that Keelson says it has left, and in the end about any that is down.
    pub fn help_with_power(&mut self, host: usize, are_faults_over: bool) {
        let Some(power) = self.truth.power(&self.hosts[host].name) else { return };
        if power.condition("Stalled").is_some_and(|it| it.status == "True" && ["LeftOff", "On"].contains(&&*it.reason))
        {
            self.switch(host, true);
        }
        let is_faulty = |node: Arc<Node>| !node.status.conditions.is_empty();
        let is_down = !self.hosts[host].is_up || self.truth.node(&self.hosts[host].name).is_some_and(is_faulty);
        if is_down && !self.hosts[host].power.is_off && (are_faults_over || self.chance(4)) {
            self.boot(host);
        }
    }
}

fn address(power: &NodePower) -> usize {
    power.spec.redfish.url.parse().unwrap()
}
