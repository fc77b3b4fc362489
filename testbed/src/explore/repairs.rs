//! Seeds in which machines hang, are cut off or report faults, while the controllers are killed and the policy is paused.
//!
//! The judge sees what kubectl could watch, and what each machine really did.

use std::{
    cell::RefCell,
    path::Path,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures::{FutureExt, StreamExt};
use serde_json::{Value, json};
use tokio::time::sleep;

use super::{Outcome, Promise};
use crate::{
    World,
    api::{LEDGERS, POLICIES, POWERS, REQUESTS, items, name, text},
    bmc::Bmc,
    machine::Machine,
    process::Signal,
    repair::is_out_of_service,
    wait::deadline,
    world::Operator,
};

const CONTROLLERS: [&str; 2] = ["reboot", "power"];
/// No check can win a race against what changed this recently, beyond the time that a reset takes to land.
const RACE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, Debug)]
enum Disturbance {
    Hang(usize),
    /// It goes on running, and is heard from again after this many milliseconds.
    CutOff(usize, u64),
    Condition(usize, &'static str),
    NeedReboot(usize),
    AskForPowerCycle(usize),
    Kill(usize),
    Pause(u64),
}

#[derive(Default)]
struct HostRecord {
    /// The times between which it was off.
    off: Vec<(Instant, Option<Instant>)>,
    /// When its Node became Ready, while it is.
    ready_since: Option<Instant>,
    is_silent: bool,
}

#[derive(Default)]
struct Record {
    hosts: Vec<HostRecord>,
    log: Vec<String>,
    broken: Vec<(Promise, String)>,
}

#[derive(Clone)]
struct Judge {
    began: Instant,
    record: Arc<Mutex<Record>>,
}

impl Judge {
    fn with<T>(&self, use_it: impl FnOnce(&mut Record) -> T) -> T {
        use_it(&mut self.record.lock().unwrap())
    }

    fn note(&self, what: String) {
        self.with(|record| record.log.push(format!("{:>7.2} {what}", self.began.elapsed().as_secs_f64())));
    }

    fn require(&self, holds: bool, promise: Promise, what: String) {
        if !holds {
            self.note(format!("BROKEN: {what}"));
            self.with(|record| record.broken.push((promise, what)));
        }
    }

    /// A watch reports a change a moment after it was made.
    fn was_just_off(&self, host: usize) -> bool {
        self.with(|record| {
            record.hosts[host].off.last().is_some_and(|(_, until)| until.is_none_or(|it| it.elapsed() < RACE))
        })
    }

    async fn start_bmc(&self, world: &World, host: usize, delay: Duration) -> Bmc {
        let (judge, machine) = (self.clone(), world.machines[host].clone());
        let switch = move |is_on: bool| judge.clone().switch(machine.clone(), host, is_on, delay).boxed();
        let bmc = Bmc::start("127.0.0.1", None, &world.machines[host].uuid(), Arc::new(switch)).await;
        bmc.state().delay = delay;
        world.api.node_power(&world.machines[host].name, json!({"url": bmc.url})).await;
        bmc
    }

    async fn switch(self, machine: Arc<Machine>, host: usize, is_on: bool, delay: Duration) {
        self.note(format!("{} is switched {}", machine.name, if is_on { "on" } else { "off" }));
        if is_on {
            self.with(|record| {
                record.hosts[host].is_silent = false;
                record.hosts[host].off.last_mut().unwrap().1 = Some(Instant::now());
            });
            return machine.boot(true).await;
        }
        let was_ready =
            self.with(|record| record.hosts[host].ready_since.is_some_and(|it| it.elapsed() > RACE + delay));
        let snapshot = machine.take_snapshot().await.unwrap();
        let is_drained = snapshot.cordoned && (!was_ready || snapshot.pods.is_empty());
        self.require(is_drained, Promise::Drained, format!("{} was switched off as {snapshot:?}", machine.name));
        machine.power_off();
        self.with(|record| record.hosts[host].off.push((Instant::now(), None)));
    }

    /// Never returns.
    async fn watch(&self, world: &World) {
        let host_of = |node: &str| world.machines.iter().position(|machine| machine.name == node);
        let tainted = RefCell::new(vec![false; world.machines.len()]);
        let nodes = world.api.watch("v1", "nodes").for_each(async |(node, _)| {
            let (host, is_tainted) = (host_of(name(&node)).unwrap(), is_out_of_service(&node));
            self.with(|record| {
                let since = &mut record.hosts[host].ready_since;
                *since = is_ready(&node).then(|| since.unwrap_or_else(Instant::now));
            });
            if std::mem::replace(&mut tainted.borrow_mut()[host], is_tainted) != is_tainted {
                self.note(format!("{} is out of service: {is_tainted}", name(&node)));
                let holds = !is_tainted || self.was_just_off(host);
                self.require(holds, Promise::OffBeforeOutOfService, format!("{} was tainted while on", name(&node)));
            }
        });
        let pods = world.api.watch("v1", "pods").for_each(async |(pod, is_gone)| {
            let Some(host) = host_of(text(&pod["spec"]["nodeName"])).filter(|_| is_gone) else { return };
            let is_taken = self.with(|record| record.hosts[host].is_silent && record.hosts[host].ready_since.is_none());
            let holds = !is_taken || self.was_just_off(host) || pod["metadata"]["labels"]["app"] != "db";
            self.require(
                holds,
                Promise::OffBeforeOutOfService,
                format!("{} went while its machine was on", name(&pod)),
            );
        });
        let slots = world.api.watch("keelson.dev/v1alpha1", "rebootledgers").for_each(async |(ledger, _)| {
            let slots = Vec::from_iter(ledger["spec"]["slots"].as_object().into_iter().flatten().map(|(_, slot)| slot));
            let undrained = slots.iter().filter(|slot| slot["isUndrained"] == true).count();
            self.require(
                undrained <= 1 && slots.len() - undrained <= 1,
                Promise::MaxConcurrent,
                format!("slots {slots:?}"),
            );
        });
        let requests = world.api.watch("keelson.dev/v1alpha1", "nodereboots").for_each(async |(request, _)| {
            let [action, reason, message] =
                [&request["spec"]["action"], &request["status"]["reason"], &request["status"]["message"]];
            self.note(format!("{} {} {}: {}", name(&request), text(action), text(reason), text(message)));
        });
        futures::join!(nodes, pods, slots, requests);
    }
}

fn is_ready(node: &Value) -> bool {
    items(&node["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

fn draw_disturbance(rng: &mut fastrand::Rng, nodes: usize) -> (u64, Disturbance) {
    let host = rng.usize(..nodes);
    let disturbance = match rng.u8(..10) {
        0..=1 => Disturbance::Hang(host),
        2..=3 => Disturbance::CutOff(host, rng.u64(200..5000)),
        4 => Disturbance::Condition(host, ["KernelDeadlock", "ReadonlyFilesystem"][rng.usize(..2)]),
        5 => Disturbance::NeedReboot(host),
        6 => Disturbance::AskForPowerCycle(host),
        7..=8 => Disturbance::Kill(rng.usize(..2)),
        _ => Disturbance::Pause(rng.u64(100..3000)),
    };
    (rng.u64(..9000), disturbance)
}

struct Run<'a> {
    world: &'a World,
    judge: Judge,
    operators: RefCell<Vec<Operator>>,
}

impl Run<'_> {
    async fn spawn(world: &World, controller: &str) -> Operator {
        world.spawn_operator(controller, &world.account(controller).await, &["--lease-duration=4s"])
    }

    async fn cause(&self, disturbance: Disturbance) {
        let (world, api, judge) = (self.world, &self.world.api, &self.judge);
        let cycles = |host: usize| judge.with(|record| record.hosts[host].off.len());
        judge.note(format!("{disturbance:?}"));
        match disturbance {
            // A machine that is off or booting has no fault to add.
            Disturbance::Hang(host) | Disturbance::CutOff(host, _) | Disturbance::Condition(host, _)
                if judge.was_just_off(host) || !world.machines[host].has_agent() => {}
            Disturbance::Hang(host) | Disturbance::CutOff(host, _) => {
                let (machine, before) = (&world.machines[host], cycles(host));
                judge.with(|record| record.hosts[host].is_silent = true);
                machine.hang(api).await;
                let Disturbance::CutOff(_, lasts) = disturbance else { return };
                sleep(Duration::from_millis(lasts)).await;
                if cycles(host) == before {
                    judge.with(|record| record.hosts[host].is_silent = false);
                    machine.resume().await;
                    // Its power may have gone meanwhile.
                    if judge.with(|record| record.hosts[host].off.last().is_some_and(|(_, until)| until.is_none())) {
                        machine.power_off();
                    }
                }
            }
            Disturbance::Condition(host, kind) => world.machines[host].set_condition(api, kind, "True").await,
            Disturbance::NeedReboot(host) => world.machines[host].need_reboot(),
            Disturbance::AskForPowerCycle(host) => {
                _ = world.keelson(&["reboot", &world.machines[host].name, "--power-cycle"]).await
            }
            Disturbance::Kill(index) => {
                self.operators.borrow()[index].process.signal(Signal::KILL);
                let successor = Self::spawn(world, CONTROLLERS[index]).await;
                self.operators.borrow_mut()[index] = successor;
            }
            Disturbance::Pause(lasts) => {
                let (path, paused) = (
                    format!("{POLICIES}/all"),
                    |value: Value| json!({"metadata": {"annotations": {"keelson.dev/paused": value}}}),
                );
                api.patch(&path, paused(json!("true"))).await;
                sleep(Duration::from_millis(lasts)).await;
                api.patch(&path, paused(Value::Null)).await;
            }
        }
    }

    /// What is not at rest. A node may stay down only where Keelson says why.
    async fn unsettled(&self, bmcs: &[Bmc]) -> Option<String> {
        let (api, ledger) = (&self.world.api, self.world.api.get(&format!("{LEDGERS}/cluster")).await);
        let (requests, policy) = (api.list(REQUESTS).await, api.get(&format!("{POLICIES}/all")).await);
        let waits_for_a_person = |request: &Value| {
            let reasons = [
                "TooManyUnhealthy",
                "TooManyUnavailable",
                "Halted",
                "NodeNotReady",
                "NoAgent",
                "DrainTimedOut",
                "SurgeFailed",
            ];
            request["status"]["turn"].is_null() && reasons.contains(&text(&request["status"]["reason"]))
        };
        let is_open =
            |it: &&Value| !["Succeeded", "Failed"].contains(&text(&it["status"]["phase"])) && !waits_for_a_person(it);
        if let Some(request) = requests.iter().find(is_open) {
            return Some(format!("{} is open", name(request)));
        }
        for (machine, bmc) in self.world.machines.iter().zip(bmcs) {
            let (node, power) = (machine.node().await, api.get(&format!("{POWERS}/{}", machine.name)).await);
            let is_excused = node["metadata"]["annotations"]["keelson.dev/failed"].is_string();
            let is_well = is_ready(&node) || policy["status"]["state"] == "TooManyUnhealthy";
            let is_clean =
                !is_out_of_service(&node) && !bmc.state().is_off && power["metadata"]["finalizers"].is_null();
            if !is_clean || !(is_excused || (is_well && node["spec"]["unschedulable"] != true)) {
                return Some(format!("{} is left as {} {}", machine.name, node["spec"], power["status"]["cycle"]));
            }
        }
        ledger["spec"]["slots"].as_object().filter(|slots| !slots.is_empty()).map(|slots| format!("slots {slots:?}"))
    }
}

pub async fn run(binary: &Path, seed: u64) -> Outcome {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (nodes, max_attempts) = (rng.usize(3..=5), rng.usize(1..=2));
    let world = &World::new(binary, nodes).await;
    let hosts = (0..nodes).map(|_| HostRecord::default()).collect();
    let judge = Judge { began: Instant::now(), record: Arc::new(Mutex::new(Record { hosts, ..Record::default() })) };
    let conditions = json!([
        {"type": "Ready", "status": "Unknown", "for": format!("{}s", rng.u8(..3)), "action": "PowerCycle"},
        {"type": "KernelDeadlock", "status": "True", "action": "PowerCycle"},
        {"type": "ReadonlyFilesystem", "status": "True", "action": "Reboot"},
    ]);
    let repair = json!({"conditions": conditions, "maxUnhealthy": rng.usize(1..=3), "maxAttempts": max_attempts});
    let drain = json!({"timeout": "12s", "surgeTimeout": "5s"});
    let timeouts = json!({"rebootTimeout": "40s", "recovery": {"timeout": "15s"}, "drain": drain, "maxUnavailable": 2, "historyLimit": 20, "repair": repair});
    world.policy("all", timeouts).await;
    let mut bmcs = Vec::new();
    for host in 0..nodes {
        bmcs.push(judge.start_bmc(world, host, Duration::from_millis(rng.u64(..2000))).await);
    }
    let operators = futures::future::join_all(CONTROLLERS.map(|controller| Run::spawn(world, controller))).await;
    let run = Run { world, judge: judge.clone(), operators: operators.into() };
    world.workload("StatefulSet", "db", 2, json!({})).await;
    world.workload("Deployment", "web", rng.usize(1..=3), json!({})).await;
    for machine in &world.machines {
        machine.reported("NotRequired").await;
        world.api.power_reaches(&machine.name, "Matched").await;
    }

    let mut disturbances = Vec::from_iter((0..rng.usize(2..=6)).map(|_| draw_disturbance(&mut rng, nodes)));
    disturbances.push((0, Disturbance::Hang(rng.usize(..nodes))));
    let disturb = async {
        let at_its_time = async |(at, disturbance): &(u64, Disturbance)| {
            sleep(Duration::from_millis(*at)).await;
            run.cause(*disturbance).await;
        };
        futures::future::join_all(disturbances.iter().map(at_its_time)).await;
        // Longer than a failover and a rule's `for` together.
        let (began, mut calm_since) = (Instant::now(), Instant::now());
        while calm_since.elapsed() < Duration::from_secs(7) {
            if let Some(what) = run.unsettled(&bmcs).await {
                calm_since = Instant::now();
                if began.elapsed() > deadline() {
                    return judge.require(false, Promise::EndsOrSaysWhy, what);
                }
            }
            sleep(Duration::from_millis(400)).await;
        }
    };
    tokio::select! {
        () = judge.watch(world) => unreachable!(),
        () = disturb => {}
    }

    let requests = world.api.list(REQUESTS).await;
    for machine in &world.machines {
        let is_attempt = |it: &&Value| {
            it["spec"]["nodeName"] == machine.name
                && it["spec"]["fault"].is_object()
                && it["metadata"]["labels"]["keelson.dev/automatic"].is_string()
                && it["status"]["phase"] == "Succeeded"
        };
        let attempts = requests.iter().filter(is_attempt).count();
        judge.require(attempts <= max_attempts, Promise::Once, format!("{} had {attempts} repairs", machine.name));
    }
    judge.with(|record| Outcome {
        turns: requests.iter().map(|request| text(&request["status"]["reason"]).into()).collect(),
        reboots: world.machines.iter().map(|machine| machine.orders()).sum(),
        power_cycles: record.hosts.iter().map(|host| host.off.len()).sum(),
        broken: Vec::from_iter(
            record
                .broken
                .first()
                .map(|(promise, what)| (*promise, format!("seed {seed}: {what}\n{}", record.log.join("\n")))),
        ),
        ..Outcome::default()
    })
}
