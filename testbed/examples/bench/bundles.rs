//! Bundles, `keelson apply` and `keelson check` with many objects.

use std::{
    process::Command,
    time::{Duration, Instant},
};

use futures::StreamExt;
use keelson_testbed::{
    World,
    api::{name, path_of, text},
    process::{ProcessGroup, output_of},
    tenant::Tenant,
    wait::until,
    workloads::{config_map, deployment, merged, service},
};
use serde_json::{Value, json};

use crate::Scores;

const TEAMS: usize = 20;
const BUNDLES: usize = 1000;

/// As in Flux's own benchmark, the Deployment is scaled to zero.
fn app(index: usize) -> [Value; 4] {
    let name = format!("app-{index}");
    let account = json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}});
    [account, config_map(&name, "value"), service(&name), deployment(&name, 0)]
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

pub async fn thousand_bundles(binary: &str, scores: &mut Scores) {
    let mut world = World::new(binary, 0).await;
    world.discard_plane_afterwards();
    let mut tenants = Vec::new();
    for team in 0..TEAMS {
        world.add_namespace(&format!("team-{team}")).await;
        tenants.push(world.tenant(&format!("team-{team}")).await);
    }
    let controller = world.start_bundle_controller().await;
    let began = Instant::now();
    for index in 0..BUNDLES {
        tenants[index % TEAMS].bundle(&format!("app-{index}"), json!({"resources": app(index)})).await;
    }
    for ready in (100..=BUNDLES).step_by(100) {
        until("the Bundles", async || controller.metric("keelson_bundles{condition=\"Ready\"}") >= Some(ready as f64))
            .await;
    }
    println!("1,000 Bundles in 20 namespaces were Ready after {:.0} s", began.elapsed().as_secs_f64());

    tokio::time::sleep(Duration::from_secs(10)).await;
    let mark = world.plane().audit_mark();
    tokio::time::sleep(Duration::from_secs(30)).await;
    let is_call = |call: &&Value| call["verb"] != "watch" && call["objectRef"]["resource"] != "leases";
    scores.at_most(
        "Calls in 30 s at rest, besides watches and the Lease",
        world.plane().audit_since(mark).iter().filter(is_call).count() as f64,
        "",
        0.0,
    );

    scores.at_most(
        "Drift repaired, p99 of 200 among those Bundles",
        drift_repair(&world, &tenants, 0, Duration::ZERO).await,
        "s",
        1.0,
    );
    scores.at_most(
        "Bundle controller with 1,000 Bundles, peak resident",
        controller.process.memory("VmHWM"),
        "MiB",
        64.0,
    );

    world.add_namespace("hostile").await;
    hostile_bundles(&world, &world.tenant("hostile").await).await;
    let beside_hostile = drift_repair(&world, &tenants, 1, Duration::from_millis(150)).await;
    scores.at_most("Drift repaired, p99 of 200 beside hostile Bundles", beside_hostile, "s", 1.0);
    scores.at_most(
        "Bundle controller with hostile Bundles too, peak resident",
        controller.process.memory("VmHWM"),
        "MiB",
        512.0,
    );
}

/// The 99th percentile of 200 repairs, in seconds, with this pause after each.
async fn drift_repair(world: &World, tenants: &[Tenant], first: usize, pause: Duration) -> f64 {
    let mut times = Vec::new();
    let mut maps = world.api.watch("v1", "configmaps");
    for index in (first..BUNDLES).step_by(5) {
        let (map, namespace) = (format!("app-{index}"), &tenants[index % TEAMS].namespace);
        let began = Instant::now();
        let edited = world
            .api
            .patch(&format!("/api/v1/namespaces/{namespace}/configmaps/{map}"), json!({"data": {"key": "drifted"}}))
            .await;
        let version = |object: &Value| text(&object["metadata"]["resourceVersion"]).parse::<u64>().unwrap();
        while !maps.next().await.is_some_and(|(seen, _)| name(&seen) == map && version(&seen) > version(&edited)) {}
        times.push(began.elapsed().as_secs_f64());
        tokio::time::sleep(pause).await;
    }
    times.sort_by(f64::total_cmp);
    times[times.len() * 99 / 100 - 1]
}

/// Costly rules, 32 MB of sources that are a hundred times that when parsed, and 16 watches of those sources.
async fn hostile_bundles(world: &World, tenant: &Tenant) {
    let (mut sources, path) = (Vec::new(), format!("/api/v1/namespaces/{}/configmaps", tenant.namespace));
    for index in 0..32 {
        let thing = json!({"apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"name": format!("t{index}")}, "spec": vec![json!({"a": 0}); 120_000]});
        world.api.try_create(&path, config_map(&format!("source-{index}"), &thing.to_string())).await.unwrap();
        sources.push(json!({"configMap": format!("source-{index}")}));
    }
    let list = json!(Vec::from_iter(0..300));
    let rule = json!({"group": "", "kind": "ConfigMap", "ready": format!("{list}.all(i, !self.data.key.matches('(a|b)*a(a|b){{20}}c'))")});
    let selector =
        |index: usize| json!({"matchExpressions": [{"key": format!("absent-{index}"), "operator": "DoesNotExist"}]});
    let observe = Vec::from_iter(
        (0..16).map(|index| json!({"apiVersion": "v1", "kind": "ConfigMap", "selector": selector(index)})),
    );
    for index in 0..3 {
        let text = String::from_iter(std::iter::repeat_with(|| if fastrand::bool() { 'a' } else { 'b' }).take(400_000));
        tenant.bundle(&format!("large-{index}"), json!({"sources": sources})).await;
        tenant
            .bundle(
                &format!("costly-{index}"),
                json!({"resources": [config_map(&format!("text-{index}"), &text)], "readinessRules": [rule]}),
            )
            .await;
    }
    tenant.bundle("observer", json!({"observe": observe})).await;
}

/// Three rounds, each tool in a namespace of its own and each taking its turn to go first.
pub async fn apply_speed(binary: &str, scores: &mut Scores) {
    let mut world = World::new(binary, 0).await;
    world.discard_plane_afterwards();
    // Deployments last, as Keelson orders them anyway, so that every tool shares the server with the same controllers.
    let objects: Vec<_> = (0..4).flat_map(|kind| (0..250).map(move |index| app(index)[kind].clone())).collect();
    let file = world.file(&objects);
    let tools = ["bare", "keelson", "kubectl"];
    let (mut first, mut again) = (tools.map(|_| Vec::new()), tools.map(|_| Vec::new()));
    for round in 0..3 {
        for index in (0..3).map(|turn| (turn + round) % 3) {
            let namespace = format!("{}-{round}", tools[index]);
            world.add_namespace(&namespace).await;
            let placed =
                objects.iter().map(|object| merged(object.clone(), json!({"metadata": {"namespace": namespace}})));
            let requests: Vec<_> = placed.map(|object| (path_of(&object), object.to_string())).collect();
            for times in [&mut first[index], &mut again[index]] {
                let began = Instant::now();
                match tools[index] {
                    "bare" => {
                        futures::stream::iter(&requests)
                            .for_each_concurrent(16, |(path, body)| world.api.apply_text(path, body))
                            .await
                    }
                    "keelson" => {
                        assert_eq!(world.keelson(&["apply", "all", "-n", &namespace, "-f", &file]).await.code, 0)
                    }
                    _ => {
                        drop(world.plane().kubectl(&["apply", "--server-side", "-n", &namespace, "-f", &file]).unwrap())
                    }
                }
                times.push(began.elapsed().as_secs_f64());
                settle(&world, &namespace).await;
            }
        }
    }
    let (first, again) = (first.map(median), again.map(median));
    println!("1,000 objects, median seconds for {tools:?}: first {first:.2?}, again {again:.2?}");
    // No target: Keelson sends each new object twice, first as a dry run.
    scores.beside("First apply, against a bare concurrent client", first[1] / first[0], "x");
    scores.at_least("Unchanged apply, speed against kubectl apply --server-side", again[2] / again[1], "x", 10.0);
}

/// The controller manager's work on one tool's objects must not be billed to the next tool.
async fn settle(world: &World, namespace: &str) {
    let path = path_of(&merged(deployment("", 0), json!({"metadata": {"namespace": namespace}})));
    until("the Deployments", async || {
        world
            .api
            .list(&path)
            .await
            .iter()
            .all(|one| one["status"]["conditions"].to_string().contains("NewReplicaSetAvailable"))
    })
    .await;
    tokio::time::sleep(Duration::from_secs(1)).await;
}

pub fn linear_growth(binary: &str, scores: &mut Scores) {
    let processes = ProcessGroup::new().unwrap();
    let seconds = |apps: usize| {
        let file = processes.folder().join("objects.yaml");
        let documents = (0..apps).flat_map(app).map(|object| serde_saphyr::to_string(&object).unwrap());
        std::fs::write(&file, documents.collect::<Vec<_>>().join("---\n")).unwrap();
        let run = |_| {
            let began = Instant::now();
            output_of(Command::new(binary).args(["check", "-o", "json", "-f"]).arg(&file)).unwrap();
            began.elapsed().as_secs_f64()
        };
        median((0..5).map(run).collect())
    };
    let (small, large) = (seconds(1250), seconds(12_500));
    println!("Parsing and judging 5,000 objects takes {small:.2} s, and 50,000 take {large:.2} s");
    scores.at_most("Time at ten times the size", large / small, "x", 13.0);
}
