//! The surge controller: how soon it lets the old pod go, and what it costs beside 30,000 pods.

use std::time::{Duration, Instant};

use futures::{StreamExt, stream};
use keelson_testbed::{
    World,
    api::{NODES, items, name, text},
    fake_nodes::FakeNodes,
    surge::evict,
    wait::until,
};
use serde_json::{Value, json};

use crate::{
    Scores,
    calls::Calls,
    controller::{measure_rest, until_quiet},
    largest,
    surge_load::{App, REPLICAS},
};

const SURGES: usize = 20;
const APPS_PER_NODE: usize = 10;
const APPS_PER_NAMESPACE: usize = 100;
/// Of each kind: with the webhook, and without.
const EVICTIONS: usize = 300;
const ALLOWED: &str = "keelson_surge_reviews_total{answer=\"allowed\"}";

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

fn is_ready(pod: &Value) -> bool {
    items(&pod["status"]["conditions"]).iter().any(|it| it["type"] == "Ready" && it["status"] == "True")
}

async fn set_cordon(world: &World, node: &str, is_cordoned: bool) {
    world.api.patch(&format!("{NODES}/{node}"), json!({"spec": {"unschedulable": is_cordoned}})).await;
}

/// The caller asks only once, so it is Keelson that evicts the old pod.
pub async fn handover(binary: &str, scores: &mut Scores) {
    let world = World::with_surge_alone(binary, 2).await;
    world.deploy("lone", 1, json!({})).await;
    // So that the watch is being read again by the time a replacement is ready.
    world.set_pod_start_time(Duration::from_millis(500));
    let _replica = world.start_surge_controller(&[]).await;
    let mut changes = world.api.watch_where("v1", "pods", &format!("metadata.namespace={}", world.namespace));
    let mut next = async || {
        tokio::time::timeout(Duration::from_secs(60), changes.next()).await.expect("the surge to go on").unwrap().0
    };
    let (mut old, mut waits) = (next().await, Vec::new());
    for _ in 0..SURGES {
        let node = text(&old["spec"]["nodeName"]).to_owned();
        set_cordon(&world, &node, true).await;
        let answer = evict(&world.api, &old, "v1", json!({})).await;
        assert_eq!(answer.expect_err("the eviction to be held").code, 429);
        let mut replacement = None;
        loop {
            let pod = next().await;
            let is_leaving = pod["metadata"]["deletionTimestamp"].is_string();
            if name(&pod) == name(&old) && is_leaving {
                break;
            } else if name(&pod) != name(&old) && !is_leaving && is_ready(&pod) {
                replacement.get_or_insert((pod, Instant::now()));
            }
        }
        let (new, available) = replacement.expect("the replacement to be available first");
        waits.push(available.elapsed().as_secs_f64());
        set_cordon(&world, &node, false).await;
        until("the old pod to go", async || world.pods("lone").await.len() == 1).await;
        old = new;
    }
    scores.at_most("From an available replacement to the eviction, median", median(waits.clone()), "s", 0.5);
    scores.at_most(&format!("  worst of {SURGES}"), largest(waits), "s", 0.5);
}

pub async fn beside_many_pods(binary: &str, scores: &mut Scores) {
    let (nodes, began) = (crate::node_count(), Instant::now());
    let mut world = World::with_surge_alone(binary, 0).await;
    let fake_nodes = FakeNodes::start(&mut world, Duration::ZERO);
    let app = |number| App { namespace: format!("team-{}", number / APPS_PER_NAMESPACE), number };
    let apps = Vec::from_iter((0..nodes * APPS_PER_NODE).map(app));
    // Those that are evicted come from all over the cluster. Each has a twin where the webhook is not called.
    let plain = Vec::from_iter(apps.iter().filter(|app| !app.has_budget()));
    let sample = Vec::from_iter(plain.iter().copied().step_by((plain.len() / EVICTIONS).max(2)));
    let twins = Vec::from_iter(sample.iter().map(|app| App { namespace: "kube-system".into(), number: app.number }));

    let namespaces = stream::iter(apps.iter().step_by(APPS_PER_NAMESPACE));
    namespaces.for_each_concurrent(8, |app| world.add_namespace(&app.namespace)).await;
    for component in ["kube-controller-manager", "kube-scheduler"] {
        world.plane().set_frozen(component, true);
    }
    fake_nodes.add(0..nodes, 0).await;
    fake_nodes.accept_pods(&world, 0..nodes).await;
    stream::iter(apps.iter().chain(&twins)).for_each_concurrent(16, |app| app.create(&world.api, nodes)).await;
    let pods = (apps.len() + twins.len()) * REPLICAS;
    println!("{nodes} nodes and {pods} pods were written after {:.0?}", began.elapsed());

    let replica = world.start_surge_controller(&[]).await;
    until_quiet(&world).await;
    measure_rest(&world, &fake_nodes, &replica, nodes, scores).await;
    scores.at_most(
        &format!("Surge controller beside {pods} pods, resident"),
        replica.process.memory("VmRSS"),
        "MiB",
        32.0,
    );

    let evict_first = async |app: &App| {
        let pod = json!({"metadata": {"namespace": app.namespace, "name": app.pod_name(0)}});
        let began = Instant::now();
        evict(&world.api, &pod, "v1", json!({})).await.map(|_| began.elapsed().as_secs_f64() * 1000.0)
    };
    let (mark, reviews) = (world.plane().audit_mark(), replica.metric(ALLOWED).unwrap_or_default());
    let (mut with, mut without) = (Vec::new(), Vec::new());
    for (app, twin) in sample.iter().zip(&twins) {
        for (times, app) in [(&mut with, *app), (&mut without, twin)] {
            times.push(evict_first(app).await.unwrap());
            // What an eviction sets off must not fall on the next one.
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
    let reviewed = replica.metric(ALLOWED).unwrap() - reviews;
    assert_eq!(reviewed, sample.len() as f64, "the webhook must review one half of the evictions, and not the other");
    let [with, without] = [with, without].map(median);
    let what = format!("The webhook adds, median ({with:.1} ms against {without:.1} ms)");
    scores.at_most(&what, with - without, "ms", 5.0);
    // It reads live whatever it does not hold, so this shows that the pods are in the memory that was measured.
    let calls = Calls::since(&world, mark).besides_watches();
    scores.at_most(&format!("  its calls for those {} evictions", sample.len()), calls as f64, "", 0.0);

    // Nor does it allow them for want of interest: the same kind of pod is held once its siblings' nodes are cordoned.
    let last = plain[1];
    for replica in 0..REPLICAS {
        set_cordon(&world, &last.node(replica, nodes), true).await;
    }
    until_quiet(&world).await;
    assert_eq!(evict_first(last).await.expect_err("the eviction to be held").code, 429);
    scores.at_most("Surge controller, peak resident", replica.process.memory("VmHWM"), "MiB", 32.0);
}
