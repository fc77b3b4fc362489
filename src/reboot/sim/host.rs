//! A machine: its kubelet, its agent, and reboots that take a while, are refused, or never end.

use std::sync::Arc;

use keelson_api::{
    NodeAgent, marks,
    node_agent::{Need, Order, TriggerAnswer},
};
use serde_json::json;

use super::{
    caches::Object,
    power::{HostPower, uuid_of},
    timeline::{SECOND, Sim, Who},
};
use crate::{
    agent::{
        boot::Boot,
        logind::Obstacles,
        report::{self, ClaimedOrder, HostState},
    },
    cluster::{ResourceRef, meta::Meta, write::Write},
    reboot::schedule::idle_nodes::NodeIndex,
};

#[derive(Default)]
pub struct Host {
    pub name: String,
    is_control_plane: bool,
    pub boot: u32,
    pub is_up: bool,
    pub needs_reboot: bool,
    /// No reboot clears the need.
    pub is_stuck: bool,
    pub is_inhibited: bool,
    /// The kernel that the next boot starts.
    pub installed: u32,
    /// It is down because an order said so.
    pub obeys: Option<Order>,
    skew: i64,
    /// Changes whenever the agent's process ends, which voids what that process had planned.
    life: u32,
    pub agent: Option<Process>,
    pub power: HostPower,
}

#[derive(Default)]
pub struct Process {
    seen: Option<Arc<NodeAgent>>,
    last_event: u64,
    errand: Option<ClaimedOrder>,
    is_writing: bool,
}

impl Host {
    pub fn boot_id(&self) -> String {
        format!("b{}", self.boot)
    }
}

impl Sim {
    pub fn add_host(&mut self, is_control_plane: bool) {
        let name = format!("n{}", self.hosts.len());
        self.hosts.push(Host { name, is_control_plane, ..Host::default() });
        self.boot(self.hosts.len() - 1);
        self.point_node_power(self.hosts.len() - 1, self.hosts.len() - 1);
    }

    /// Another machine takes the name.
    pub fn replace_host(&mut self, index: usize) {
        let name = self.hosts[index].name.clone();
        self.power_off(index);
        self.delete(Who::Person, "nodes", &name, false);
        self.delete(Who::Kubernetes, "nodeagents", &name, false);
        self.truth.pods_on(&name).iter().for_each(|pod| self.delete(Who::Kubernetes, "pods", pod.name(), true));
        self.remove_job_pods(index);
        (self.hosts[index].is_stuck, self.hosts[index].obeys, self.hosts[index].power.is_off) = (false, None, false);
        self.boot_later(index);
    }

    pub fn power_off(&mut self, index: usize) {
        self.kill_agent(index);
        self.note(Who::Kubernetes, format!("n{index} goes down"), None);
        let boot = self.hosts[index].boot;
        self.hosts[index].is_up = false;
        self.after(40 * SECOND..41 * SECOND, move |sim| {
            let is_ready = sim
                .truth
                .node(&sim.hosts[index].name)
                .is_some_and(|node| node.status.conditions.is_empty() || node.status.ready);
            if sim.hosts[index].boot == boot && !sim.hosts[index].is_up && is_ready {
                sim.set_conditions(index, &[("Ready", "Unknown")]);
            }
        });
    }

    pub fn boot_later(&mut self, index: usize) {
        let (boot, longest) = (self.hosts[index].boot, if self.chance(self.faults.bad_boots) { 600 } else { 20 });
        self.after(2 * SECOND..longest * SECOND, move |sim| {
            if sim.hosts[index].boot == boot && !sim.hosts[index].power.is_off {
                sim.boot(index);
            }
        });
    }

    pub fn boot(&mut self, index: usize) {
        self.kill_agent(index);
        let (is_slow, skew) = (self.chance(30), self.faults.skew(&mut self.rng));
        let host = &mut self.hosts[index];
        (host.boot, host.is_up, host.obeys, host.skew) = (host.boot + 1, true, None, skew);
        host.needs_reboot &= host.is_stuck;
        host.power.is_off = false;
        let (name, boot, ready) = (host.name.clone(), host.boot, json!([{"type": "Ready", "status": "True"}]));
        let status = json!({"nodeInfo": {"bootID": host.boot_id(), "systemUUID": uuid_of(index)}, "conditions": if is_slow { json!([]) } else { ready.clone() }});
        let mut labels = if host.is_control_plane { json!({marks::CONTROL_PLANE_ROLES[0]: ""}) } else { json!({}) };
        labels["kernel"] = host.installed.to_string().into();
        match self.truth.node(&name) {
            Some(_) => {
                self.merge(Who::Kubernetes, "nodes", &name, json!({"metadata": {"labels": labels}, "status": status}))
            }
            None => self.create(
                Who::Kubernetes,
                "nodes",
                json!({"metadata": {"name": name, "labels": labels}, "status": status}),
            ),
        }
        self.after(0..5 * SECOND, move |sim| {
            if is_slow && sim.hosts[index].boot == boot && sim.hosts[index].is_up {
                sim.merge(Who::Kubernetes, "nodes", &name, json!({"status": {"conditions": ready}}));
            }
        });
        self.fail_pods_of_last_boot(index);
        self.restart_agent(index);
    }

    pub fn set_clock_right(&mut self, index: usize) {
        self.hosts[index].skew = 0;
    }

    fn kill_agent(&mut self, index: usize) {
        let host = &mut self.hosts[index];
        (host.life, host.agent) = (host.life + 1, None);
    }

    pub fn restart_agent(&mut self, index: usize) {
        self.kill_agent(index);
        let lag = self.lag(self.faults.bad_boots);
        self.in_agent(index, lag, move |sim| {
            let seen = sim.truth.agent(&sim.hosts[index].name);
            sim.hosts[index].agent = Some(Process { seen, ..Process::default() });
        });
    }

    /// Unless its process has ended by then. The agent looks around afterwards.
    pub fn in_agent(&mut self, index: usize, wait: std::ops::Range<u64>, act: impl FnOnce(&mut Self) + 'static) {
        let life = self.hosts[index].life;
        self.after(wait, move |sim| {
            if sim.hosts[index].life == life && sim.hosts[index].is_up {
                act(sim);
                sim.run_agent(index);
            }
        });
    }

    pub fn notify_agent(&mut self, object: &Arc<NodeAgent>, is_gone: bool) {
        let (index, lag) = (object.name()[1..].parse::<usize>().unwrap(), self.lag(self.faults.slow_watches));
        let Some(process) = &mut self.hosts[index].agent else { return };
        process.last_event = (self.now + self.rng.u64(lag)).max(process.last_event);
        let (wait, object) = (process.last_event - self.now, object.clone());
        self.in_agent(index, wait..wait + 1, move |sim| sim.hosts[index].agent.as_mut().unwrap().see(object, is_gone));
    }

    fn run_agent(&mut self, index: usize) {
        let (now, lag) = (self.clock(self.hosts[index].skew), self.lag(self.faults.slow_calls));
        let host = &mut self.hosts[index];
        let (boot, life) = (Ok(Boot { id: host.boot_id(), began: None }), host.life);
        let Some(process) = host.agent.as_mut().filter(|process| !process.is_writing) else { return };
        let Some(seen) = process.seen.clone() else { return };
        let need = if host.needs_reboot { Need::Required } else { Need::NotRequired };
        let answers = vec![TriggerAnswer { name: "sentinel".into(), need, message: String::new() }];
        let errand = process.errand.as_ref();
        let is_seen = host.is_inhibited && report::needs_obstacles(&seen, &answers, errand);
        let obstacles = Obstacles { inhibited_by: is_seen.then(|| "apt".into()), cannot_reboot: None };
        let (status, claims) =
            report::decide(&seen, HostState { boot: &boot, answers, claimed_order: errand, obstacles, now });
        process.is_writing = seen.status.as_ref() != Some(&status);
        if !process.is_writing {
            return;
        }
        let write = Write::replace_status_if_unchanged(
            &ResourceRef::of(&*seen),
            seen.metadata.resource_version.as_deref(),
            &status,
        );
        self.after(lag, move |sim| {
            let answer = sim.write(Who::Agent, write).ok().filter(|_| !sim.chance(sim.faults.lost_answers));
            if sim.hosts[index].life != life {
                return;
            }
            sim.in_agent(index, if answer.is_some() { 1..20 } else { 50..4 * SECOND }, move |sim| {
                let process = sim.hosts[index].agent.as_mut().unwrap();
                process.is_writing = false;
                let Some(Object::Agent(written)) = answer else { return };
                process.see(written, false);
                if let Some((claim, order)) = status.claim.zip(seen.spec.order.clone()).filter(|_| claims) {
                    process.errand = Some(ClaimedOrder { turn: claim.turn, refusal: None });
                    sim.call_reboot(index, order, claim.attempts > 1);
                }
            });
        });
    }

    /// The command outlives the agent, but not the boot.
    fn call_reboot(&mut self, index: usize, order: Order, is_repeat: bool) {
        let is_inhibited = self.hosts[index].is_inhibited;
        if is_inhibited || self.chance(self.faults.bad_boots) {
            let errand = self.hosts[index].agent.as_mut().and_then(|process| process.errand.as_mut()).unwrap();
            errand.refusal = (!is_repeat).then(|| if is_inhibited { "a block inhibitor" } else { "no" }.into());
            return;
        }
        let (boot, lag) = (self.hosts[index].boot, self.lag(20));
        self.after(lag, move |sim| {
            if sim.hosts[index].boot == boot && sim.hosts[index].is_up {
                sim.power_off(index);
                sim.hosts[index].obeys = Some(order.clone());
                sim.judge_reboot(index, &order);
                sim.boot_later(index);
            }
        });
    }
}

impl Process {
    fn see(&mut self, object: Arc<NodeAgent>, is_gone: bool) {
        let version =
            |object: &NodeAgent| object.metadata.resource_version.as_ref().and_then(|it| it.parse::<u64>().ok());
        if self.seen.as_ref().is_none_or(|seen| version(seen) <= version(&object)) {
            self.seen = (!is_gone).then_some(object);
        }
    }
}
