//! A roll of 1,000 nodes with 30,000 pods and 3,000 budgets: first by a bare client, then by Keelson.
//!
//! The controller manager and the scheduler are real. Pods start and stop at once, so that waiting for them hides none
//! of Keelson's own time. `KEELSON_BENCH_NODES` scales all the numbers down for a trial.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use http::Method;
use keelson_testbed::{
    World,
    api::{Api, NODES, name, text},
    fake_nodes::{FakeNodes, node_name},
    workloads::{deployment, merged},
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    Scores,
    calls::Calls,
    controller::{STALL_LIMIT, SUCCEEDED, measure_rest, reach, start},
};

const BOOT_TIME: Duration = Duration::from_secs(30);
const NODES_PER_NAMESPACE: usize = 10;
const APPS_PER_NAMESPACE: usize = 30;
const REPLICAS: usize = 10;

pub async fn roll(binary: &str, scores: &mut Scores) {
    let nodes = crate::node_count();
    let (at_once, namespaces) =
        (nodes / 10, Vec::from_iter((0..nodes / NODES_PER_NAMESPACE).map(|n| format!("team-{n}"))));

    let began = Instant::now();
    let mut world = World::new(binary, 0).await;
    let mut fake_nodes = FakeNodes::start(&mut world, BOOT_TIME);
    // Their rate limits would set the pace of both rolls, and hide any difference.
    for component in ["kube-controller-manager", "kube-scheduler"] {
        world.plane().restart(component, "--kube-api-qps=5000 --kube-api-burst=5000").unwrap();
    }
    fake_nodes.add(0..nodes, 0).await;
    fake_nodes.run_pods(&world, 0..nodes).await;
    stream::iter(&namespaces).for_each_concurrent(4, |namespace| add_apps(&world, namespace)).await;
    until_available(&world.api, &namespaces).await;
    let apps = namespaces.len() * APPS_PER_NAMESPACE;
    println!("{nodes} nodes, {} pods and {apps} budgets were ready after {:.0?}", apps * REPLICAS, began.elapsed());

    let began = Instant::now();
    let turns = stream::iter(0..nodes).map(|number| bare_turn(&world.api, &fake_nodes, number));
    let bare_evictions: usize = turns.buffer_unordered(at_once).collect::<Vec<_>>().await.iter().sum();
    until_available(&world.api, &namespaces).await;
    let bare_time = began.elapsed().as_secs_f64();
    scores.beside(&format!("Roll by a bare client, {at_once} at once, 30 s boots"), bare_time, "s");
    scores.beside("  evictions", bare_evictions as f64, "");

    world.policy("all", json!({"maxConcurrent": "10%"})).await;
    let operator = start(&world).await;
    measure_rest(&world, &fake_nodes, &operator, nodes, scores).await;

    let (mark, cpu, began) = (world.plane().audit_mark(), operator.process.cpu_time(), Instant::now());
    fake_nodes.need_reboot(0..nodes).await;
    reach(&operator, SUCCEEDED, nodes).await;
    until_available(&world.api, &namespaces).await;
    let (time, calls) = (began.elapsed().as_secs_f64(), Calls::since(&world, mark));
    let aborted = operator.metric("keelson_turns_ended_total{outcome=\"aborted\"}").unwrap_or_default();
    scores.beside("The same roll by Keelson", time, "s");
    scores.at_most("  against the bare client", time / bare_time, "x", 1.2);
    scores.at_most("  peak resident", operator.process.memory("VmHWM"), "MiB", 48.0);
    scores.at_most("  most nodes cordoned at once", world.peak_cordoned() as f64, "", at_once as f64);
    scores.beside("  evictions", calls.count("create pods/eviction") as f64, "");
    scores.beside("  turns that were undone and tried again", aborted, "");
    scores.beside("  the controller's processor time", operator.process.cpu_time() - cpu, "s");
    scores.beside("  calls per turn", calls.per_turn(nodes), "");
    calls.print_per_turn(nodes);
}

/// Deployments, each with a budget that lets one pod go at a time.
async fn add_apps(world: &World, namespace: &str) {
    world.add_namespace(namespace).await;
    for app in (0..APPS_PER_NAMESPACE).map(|number| format!("app-{number}")) {
        let container =
            json!({"name": "app", "image": "app", "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}}});
        let template = json!({"spec": {"terminationGracePeriodSeconds": 0, "containers": [container]}});
        let metadata = json!({"name": app, "namespace": namespace});
        let extra = json!({"metadata": metadata, "spec": {"template": template}});
        world.api.apply(merged(deployment(&app, REPLICAS), extra)).await;
        let spec = json!({"selector": {"matchLabels": {"app": app}}, "maxUnavailable": 1});
        let budget =
            json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec});
        world.api.apply(budget).await;
    }
}

/// Until every Deployment and every budget counts all its pods as ready.
async fn until_available(api: &Api, namespaces: &[String]) {
    for (group, plural, count) in
        [("apps", "deployments", "availableReplicas"), ("policy", "poddisruptionbudgets", "currentHealthy")]
    {
        for namespace in namespaces {
            let (path, began) = (format!("/apis/{group}/v1/namespaces/{namespace}/{plural}"), Instant::now());
            while api.list(&path).await.iter().any(|object| object["status"][count] != REPLICAS) {
                // A controller's queue has no order, so one namespace may wait for all the others.
                assert!(began.elapsed() < 4 * STALL_LIMIT, "the pods of {namespace} did not become ready");
                sleep(Duration::from_secs(1)).await;
            }
        }
    }
}

/// Cordons, evicts, reboots and uncordons, and checks nothing. Returns the number of evictions.
async fn bare_turn(api: &Api, fake_nodes: &FakeNodes, number: usize) -> usize {
    let node = node_name(number);
    let set_cordon = async |cordoned: bool| {
        let patch = json!({"spec": {"unschedulable": cordoned}});
        assert!(api.send_blindly(Method::PATCH, &format!("{NODES}/{node}"), &patch).await);
    };
    set_cordon(true).await;
    let mut evictions = 0;
    // The scheduler may have bound one more pod just before it saw the cordon.
    // Keelson's own pods tolerate the cordon, and would come back for ever.
    let fields = format!("spec.nodeName%3D{node},metadata.namespace!%3Dkeelson-system");
    loop {
        let pods = api.list(&format!("/api/v1/pods?fieldSelector={fields}")).await;
        if pods.is_empty() {
            break;
        }
        evictions += evict_all(api, pods).await;
    }
    fake_nodes.reboot(number).await;
    set_cordon(false).await;
    evictions
}

/// Asks again every second for the pods that a budget refuses.
async fn evict_all(api: &Api, mut pods: Vec<Value>) -> usize {
    let (mut evictions, began) = (0, Instant::now());
    loop {
        for pod in std::mem::take(&mut pods) {
            let (namespace, name) = (text(&pod["metadata"]["namespace"]), name(&pod));
            let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}});
            match api.try_create(&format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), eviction).await {
                Ok(_) => evictions += 1,
                Err(refusal) if refusal.code == 404 => {}
                Err(refusal) => {
                    assert!(began.elapsed() < STALL_LIMIT, "{namespace}/{name} cannot be evicted: {refusal:?}");
                    pods.push(pod);
                }
            }
        }
        if pods.is_empty() {
            return evictions;
        }
        sleep(Duration::from_secs(1)).await;
    }
}
