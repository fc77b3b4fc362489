//! The reboot controller with thousands of nodes.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use futures::StreamExt;
use keelson_testbed::{
    World,
    api::{NODES, POLICIES, name},
    fake_nodes::{FakeNodes, node_name},
    world::Operator,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{
    Scores,
    calls::{self, Calls},
    controller::{SUCCEEDED, measure_rest, reach, start, until_quiet},
    largest,
};

const TURNS: usize = 100;
const CALLS_PER_TURN: f64 = 60.0;

/// An API server that restarts makes every cache list again.
async fn peak_after_relist(world: &World, operator: &Operator) -> f64 {
    world.plane().kill_api_server();
    world.plane().start_api_server().await.unwrap();
    reach(operator, "keelson_leader", 1).await;
    operator.process.memory("VmHWM")
}

async fn status_time(world: &World) -> f64 {
    let mut times = Vec::new();
    for _ in 0..3 {
        let began = Instant::now();
        assert_eq!(world.keelson(&["status"]).await.code, 0);
        times.push(began.elapsed().as_secs_f64());
    }
    times.sort_by(f64::total_cmp);
    times[1]
}

/// Returns the 99th percentile from a report until a watch shows its cordon, and the calls of all the turns.
async fn take_turns(world: &World, fake_nodes: &FakeNodes, operator: &Operator, first: usize) -> (f64, Calls) {
    let (mark, done) = (world.plane().audit_mark(), operator.metric(SUCCEEDED).unwrap() as usize);
    let (mut cordoned, api) = (BTreeMap::new(), world.api.clone());
    let cordons = tokio::spawn(async move {
        let mut nodes = api.watch_where("v1", "nodes", "spec.unschedulable=true");
        while cordoned.len() < TURNS {
            let (node, _) = nodes.next().await.unwrap();
            cordoned.entry(name(&node).to_owned()).or_insert_with(Instant::now);
        }
        cordoned
    });
    // The watch must be open before the first cordon, which lasts only a moment.
    sleep(Duration::from_secs(5)).await;

    let mut reports = Vec::new();
    for number in first..first + TURNS {
        reports.push((node_name(number), Instant::now()));
        tokio::join!(fake_nodes.need_reboot(number..number + 1), sleep(Duration::from_millis(400)));
    }
    reach(operator, SUCCEEDED, done + TURNS).await;
    sleep(Duration::from_secs(2)).await;
    let cordoned = tokio::time::timeout(Duration::from_secs(60), cordons).await.expect("every cordon").unwrap();
    let mut waits = Vec::from_iter(reports.iter().map(|(node, reported)| (cordoned[node] - *reported).as_secs_f64()));
    waits.sort_by(f64::total_cmp);
    (waits[TURNS * 99 / 100 - 1], Calls::since(world, mark))
}

/// A node that flaps, edits of the policy, and updates of a node of 1 MB.
async fn disturb(world: &World) -> std::convert::Infallible {
    let (flapping, huge) = (format!("{NODES}/{}/status", node_name(0)), format!("{NODES}/{}/status", node_name(1)));
    world.api.patch(&huge, json!({"status": {"images": [{"names": ["x".repeat(1 << 20)]}]}})).await;
    let send = async |path: &str, patch| assert!(world.api.send_blindly(http::Method::PATCH, path, &patch).await);
    for round in 0.. {
        let ready = json!({"status": {"conditions": [{"type": "Ready", "status": if round % 2 == 0 { "False" } else { "True" }}]}});
        send(&flapping, ready).await;
        send(&format!("{POLICIES}/all"), json!({"spec": {"priority": round}})).await;
        if round % 20 == 0 {
            send(&huge, json!({"status": {"nodeInfo": {"machineID": round.to_string()}}})).await;
        }
        sleep(Duration::from_millis(100)).await;
    }
    unreachable!()
}

pub async fn sizes(binary: &str, scores: &mut Scores) {
    let mut world = World::new(binary, 0).await;
    let fake_nodes = FakeNodes::start(&mut world, Duration::ZERO);
    let (mut had, mut per_turn) = (0, Vec::new());
    for (nodes, memory) in [(100, 32.0), (1000, 32.0), (5000, 80.0)] {
        world.policy("all", json!({"maxConcurrent": 10})).await;
        fake_nodes.add(had..nodes, 2).await;
        let operator = start(&world).await;
        measure_rest(&world, &fake_nodes, &operator, nodes, scores).await;

        let (wait, calls) = take_turns(&world, &fake_nodes, &operator, had).await;
        scores.at_most(&format!("{nodes} nodes: from a report to the cordon, p99"), wait, "s", 1.0);
        let what = format!("{nodes} nodes: calls per turn, Events included");
        scores.at_most(&what, calls.per_turn(TURNS), "", CALLS_PER_TURN);
        calls.print_per_turn(TURNS);
        per_turn.push(calls.per_turn(TURNS));
        if nodes == 5000 {
            scores.at_most("5000 nodes: `keelson status`", status_time(&world).await, "s", 2.0);
            let (wait, _) = tokio::select! {
                taken = take_turns(&world, &fake_nodes, &operator, had + TURNS) => taken,
                never = disturb(&world) => match never {},
            };
            scores.at_most("5000 nodes: the same p99 beside flapping, edits and a huge node", wait, "s", 1.0);
            let later = json!([{"from": "2020-01-01T00:00:00Z", "until": "2120-01-01T00:00:00Z"}]);
            world.api.patch(&format!("{POLICIES}/all"), json!({"spec": {"freezes": later}})).await;
            fake_nodes.need_reboot(0..nodes).await;
            reach(&operator, "keelson_turns{phase=\"Pending\"}", nodes).await;
            until_quiet(&world).await;
            scores.at_most("5000 nodes: `keelson status` while all wait", status_time(&world).await, "s", 2.0);
        }
        let peak = peak_after_relist(&world, &operator).await;
        scores.at_most(&format!("{nodes} nodes: peak resident, a second list included"), peak, "MiB", memory);
        had = nodes;
    }
    scores.at_most("Calls per turn, against those at 100 nodes", largest(per_turn.clone()) / per_turn[0], "x", 1.05);
}

pub async fn roll(binary: &str, scores: &mut Scores) {
    const FLEET: usize = 1000;
    let mut world = World::new(binary, 0).await;
    let fake_nodes = FakeNodes::start(&mut world, Duration::from_secs(30));
    world.policy("all", json!({"maxConcurrent": "10%"})).await;
    fake_nodes.add(0..FLEET, 0).await;
    let operator = start(&world).await;

    let (mark, began) = (world.plane().audit_mark(), Instant::now());
    fake_nodes.need_reboot(0..FLEET).await;
    reach(&operator, SUCCEEDED, FLEET).await;
    scores.at_most("Roll of 1,000 nodes, 100 at once, 30 s boots", began.elapsed().as_secs_f64(), "s", 360.0);
    scores.at_most("  most nodes cordoned at once", world.peak_cordoned() as f64, "", 100.0);
    scores.at_most("  peak resident", operator.process.memory("VmHWM"), "MiB", 32.0);
    scores.beside("  the controller's processor time", operator.process.cpu_time(), "s");
    let is_contention = |call: &Value| {
        call["objectRef"]["resource"] == "rebootledgers"
            && matches!(call["responseStatus"]["code"].as_u64(), Some(409 | 422))
    };
    let conflicts = calls::entries(&world, mark).filter(is_contention).count();
    scores.at_most("  conflicts on the ledger", conflicts as f64, "", 10.0);
    let calls = Calls::since(&world, mark);
    scores.beside("  calls per turn, with those of its wait in the queue", calls.per_turn(FLEET), "");
    calls.print_per_turn(FLEET);
}
