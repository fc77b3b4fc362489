//! Builds a scenario's cluster, starts the roll and the foreign drains, and disturbs them.

use std::{
    cell::RefCell,
    path::{Path, PathBuf},
    time::Duration,
};

use http::Method;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Finding, drainers, ending,
    history::{History, Recorder, Write, app, is_available, now},
    hosts, manifests,
    scenario::{Disturbance, Kind, Return, Scenario},
    surge_replicas::Replicas,
    upgrades,
};
use crate::{
    World,
    api::{NODES, POLICIES, name, path_of},
    process::Signal,
    wait::until,
    world::Operator,
};

struct Roll<'a> {
    world: &'a World,
    scenario: &'a Scenario,
    recorder: &'a Recorder,
    account: PathBuf,
    operators: RefCell<Vec<Operator>>,
}

/// What was seen, and what was wrong with the end.
pub async fn run(binary: &Path, scenario: &Scenario) -> (History, Vec<Finding>) {
    let world = &World::new(binary, scenario.nodes.len()).await;
    let recorder = Recorder::start(&world.api, &world.namespace);
    let account = world.account("reboot").await;
    let roll = Roll { world, scenario, recorder: &recorder, account, operators: RefCell::default() };
    roll.build().await;
    let replicas = match &scenario.foreign {
        Some(foreign) => Some(Replicas::start(world, foreign, &recorder).await),
        None => None,
    };
    let before = world.api.list(NODES).await;

    let hosts = world.machines.iter().zip(&scenario.nodes).map(|(host, node)| hosts::run(world, host, node, &recorder));
    let ending = async {
        roll.disturb(replicas.as_ref()).await;
        // With a lasting cause, short waits between attempts would never let the roll come to rest.
        world.api.patch(&format!("{POLICIES}/all"), json!({"spec": {"drain": {"retryAfter": "1h"}}})).await;
        ending::check(world, scenario, &recorder, &before).await
    };
    let restart_replicas = futures::future::join_all(replicas.iter().map(Replicas::restart));
    let finding = tokio::select! {
        finding = ending => finding,
        _ = futures::future::join4(futures::future::join_all(hosts), upgrades::run_jobs(world, scenario, &recorder), roll.restart_operators(), restart_replicas) => unreachable!(),
    };
    drop(roll);
    if let Some(replicas) = replicas {
        replicas.uninstall().await;
    }
    recorder.amend(|history| history.writes = world.audit().iter().filter_map(Write::of).collect());
    (recorder.finish().await, Vec::from_iter(finding))
}

impl Roll<'_> {
    async fn build(&self) {
        let Self { world, scenario, .. } = *self;
        let (api, namespace) = (&world.api, &world.namespace);
        for (machine, node) in world.machines.iter().zip(&scenario.nodes) {
            machine.boot_by_hand();
            let object = api.patch(&machine.path(), manifests::node_patch(node)).await;
            for (component, _) in &node.static_pods {
                api.apply(manifests::mirror_pod(component, &object)).await;
            }
        }
        for workload in &scenario.workloads {
            api.apply(manifests::workload(workload, namespace)).await;
            if let Some(budget) = manifests::budget(workload, namespace) {
                api.apply(budget).await;
            }
            if let Some(service) = manifests::local_service(workload, namespace) {
                let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}}});
                api.patch(&format!("{}/status", path_of(&api.apply(service).await)), status).await;
            }
        }
        world.policy("all", manifests::policy(scenario)).await;
        let fails_over = scenario.disturbances.iter().any(|(_, it)| matches!(it, Disturbance::FailOver { .. }));
        self.operators.replace((0..=usize::from(fails_over)).map(|_| self.spawn_operator()).collect());

        until("the drawn pods", async || self.is_up(&api.list("/api/v1/pods").await)).await;
        until("a leader", async || self.operators.borrow().iter().any(Operator::leads)).await;
        for workload in &scenario.workloads {
            if workload.kind == Kind::FinishedJob {
                world.finish_pod(&workload.name, "Succeeded").await;
            }
            let [start, stop] = [workload.start_time, workload.stop_time].map(Duration::from_millis);
            world.set_pod_times(&workload.name, start, stop);
        }
        for (machine, node) in world.machines.iter().zip(&scenario.nodes) {
            until("the agent", async || machine.node_agent().await["status"]["running"] == true).await;
            for (component, comes_back) in &node.static_pods {
                let app = format!("{component}-{}", node.name);
                match *comes_back {
                    Return::After(delay) => world.set_pod_times(&app, Duration::from_millis(delay), Duration::ZERO),
                    Return::Never => world.crash_pods(&app, true),
                }
            }
        }
        self.draw_deletion_costs().await;
        self.recorder.catch_up().await;
    }

    /// Or else the pods that outlive a scale-down would tend to be the first by name.
    async fn draw_deletion_costs(&self) {
        let (api, mut rng) = (&self.world.api, fastrand::Rng::with_seed(self.scenario.seed));
        let pods = format!("/api/v1/namespaces/{}/pods", self.world.namespace);
        for pod in api.list(&pods).await {
            let annotations = json!({"controller.kubernetes.io/pod-deletion-cost": rng.u8(..4).to_string()});
            api.patch(&format!("{pods}/{}", name(&pod)), json!({"metadata": {"annotations": annotations}})).await;
        }
    }

    /// The checks trust availability only once it has lasted a moment.
    fn is_up(&self, pods: &[Value]) -> bool {
        let count = |of: &str, min_ready| {
            let own = pods.iter().filter(|pod| app(pod) == of);
            own.filter(|pod| is_available(pod, min_ready, now() - 2.0)).count()
        };
        let nodes = &self.scenario.nodes;
        let mut static_pods = nodes.iter().flat_map(|node| node.static_pods.iter().map(move |(it, _)| (it, node)));
        static_pods.all(|(component, node)| count(&format!("{component}-{}", node.name), 0) == 1)
            && self.scenario.workloads.iter().all(|workload| {
                let wanted = if workload.kind == Kind::DaemonSet { nodes.len() } else { workload.replicas };
                count(&workload.name, workload.min_ready_seconds) == wanted
            })
    }

    fn spawn_operator(&self) -> Operator {
        self.world.spawn_operator("reboot", &self.account, &["--lease-duration=4s"])
    }

    /// As their kubelets would. Never returns.
    async fn restart_operators(&self) {
        loop {
            sleep(Duration::from_millis(250)).await;
            let ended = |(index, operator): (usize, &Operator)| Some((index, operator.process.exit_status()?));
            let Some((index, status)) = self.operators.borrow().iter().enumerate().find_map(ended) else { continue };
            self.operators.borrow_mut()[index] = self.spawn_operator();
            self.recorder.note(format!("an operator is restarted after {status}")).await;
        }
    }

    async fn disturb(&self, replicas: Option<&Replicas<'_>>) {
        let disturbances = &self.scenario.disturbances;
        let (first, began) = (disturbances.first().map_or(0, |(at, _)| *at).min(0), Instant::now());
        let reach = |at: i64| sleep_until(began + Duration::from_millis((at - first) as u64));
        let (before, during) = disturbances.split_at(disturbances.partition_point(|(at, _)| *at < 0));
        for (at, disturbance) in before {
            reach(*at).await;
            self.cause(disturbance).await;
        }
        reach(0).await;
        self.recorder.amend(|history| history.began = now());
        let hosts = self.world.machines.iter().zip(&self.scenario.nodes);
        match &self.scenario.upgrade {
            Some(upgrade) => upgrades::start(self.world, upgrade).await,
            None => hosts.filter(|(_, node)| node.needs_reboot).for_each(|(machine, _)| machine.need_reboot()),
        }
        let disturb = async {
            for (at, disturbance) in during {
                reach(*at).await;
                self.cause(disturbance).await;
            }
        };
        let drain = async {
            if let Some((foreign, replicas)) = self.scenario.foreign.as_ref().zip(replicas) {
                futures::join!(drainers::run(self.world, foreign, self.recorder), replicas.kill());
            }
        };
        futures::join!(disturb, drain);
    }

    /// One that finds its workload deleted does nothing.
    async fn cause(&self, disturbance: &Disturbance) {
        let (world, api) = (self.world, &self.world.api);
        let path = |app| path_of(&manifests::workload(self.scenario.workload(app).unwrap(), &world.namespace));
        let delete = async |path: String| {
            _ = api.send(Method::DELETE, &path, "application/json", &json!({"propagationPolicy": "Background"})).await;
        };
        self.recorder.note(format!("{disturbance:?}")).await;
        match disturbance {
            Disturbance::Scale(app, to) => _ = api.try_patch(&path(app), json!({"spec": {"replicas": to}})).await,
            Disturbance::RollOut(app) => {
                let metadata = json!({"annotations": {"restarted": now().to_string()}});
                _ = api.try_patch(&path(app), json!({"spec": {"template": {"metadata": metadata}}})).await;
            }
            Disturbance::Delete(app) => delete(path(app)).await,
            Disturbance::DeletePod(app) => {
                if let Some(pod) = world.pods(app).await.first() {
                    delete(format!("/api/v1/namespaces/{}/pods/{}", world.namespace, name(pod))).await;
                }
            }
            Disturbance::Crash(app, crashing) => world.crash_pods(app, *crashing),
            Disturbance::FailOver { gracefully } => {
                if let Some(leader) = self.operators.borrow().iter().find(|operator| operator.leads()) {
                    leader.process.signal(if *gracefully { Signal::TERM } else { Signal::KILL });
                }
            }
            Disturbance::Freeze(binary, frozen) => world.plane().set_frozen(binary, *frozen),
        }
    }
}
