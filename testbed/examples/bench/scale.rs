//! The reboot controller with thousands of nodes.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use keelson_testbed::{
    World,
    api::{NODES, POLICIES, text},
    crowd::{Crowd, node_name},
    world::Operator,
};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::{Scores, largest};

const TURNS: usize = 100;
const SUCCEEDED: &str = "keelson_turns_ended_total{outcome=\"succeeded\"}";

/// A scrape reads the whole fleet, so this one looks seldom.
async fn reach(operator: &Operator, series: &str, value: usize) {
    let began = Instant::now();
    while !operator.is_ready() || operator.metric(series) != Some(value as f64) {
        assert!(began.elapsed().as_secs() < 900, "{series} is {:?}, not {value}", operator.metric(series));
        sleep(Duration::from_secs(1)).await;
    }
}

/// The controller's, without the Lease.
fn calls(world: &World, mark: u64) -> Vec<Value> {
    let mut calls = world.plane().audit_since(mark);
    calls.retain(|call| call["objectRef"]["resource"] != "leases" && call["stage"] == "ResponseComplete");
    calls
}

/// Until nothing has been written for two seconds.
async fn lull(world: &World) {
    loop {
        let mark = world.plane().audit_mark();
        sleep(Duration::from_secs(2)).await;
        if calls(world, mark).iter().all(|call| call["verb"] == "watch") {
            return;
        }
    }
}

async fn start(world: &World) -> Operator {
    world.vacate_lease("reboot").await;
    let operator = world.start_operator().await;
    reach(&operator, "keelson_nodes_need_unknown", 0).await;
    lull(world).await;
    operator
}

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

/// Returns the 99th percentile from a report to its cordon, and the calls per turn.
async fn take_turns(world: &World, crowd: &Crowd, operator: &Operator, first: usize) -> (f64, f64) {
    let (mark, mut reports) = (world.plane().audit_mark(), Vec::new());
    let done = operator.metric(SUCCEEDED).unwrap() as usize;
    for number in first..first + TURNS {
        reports.push((node_name(number), Timestamp::now()));
        tokio::join!(crowd.need_reboot(number..number + 1), sleep(Duration::from_millis(400)));
    }
    reach(operator, SUCCEEDED, done + TURNS).await;
    sleep(Duration::from_secs(2)).await;
    let calls = calls(world, mark);
    let wait = |(node, reported): &(String, Timestamp)| {
        let is_cordon = |call: &&Value| {
            (&call["verb"], &call["objectRef"]["resource"]) == (&json!("patch"), &json!("nodes"))
                && call["objectRef"]["name"] == *node
                && call["responseStatus"]["code"] == 200
        };
        let cordoned: Timestamp = text(&calls.iter().find(is_cordon).unwrap()["stageTimestamp"]).parse().unwrap();
        cordoned.duration_since(*reported).as_secs_f64()
    };
    let mut waits: Vec<_> = reports.iter().map(wait).collect();
    waits.sort_by(f64::total_cmp);
    (waits[TURNS * 99 / 100 - 1], calls.len() as f64 / TURNS as f64)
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
    let crowd = Crowd::start(&mut world, Duration::ZERO);
    let (mut had, mut per_turn) = (0, Vec::new());
    for (nodes, memory) in [(100, 32.0), (1000, 32.0), (5000, 80.0)] {
        // With no steering, a node's first patch is its cordon.
        world.policy("all", json!({"maxConcurrent": 10, "drain": {"steering": "Never"}})).await;
        crowd.add(had..nodes, 2).await;
        let operator = start(&world).await;

        let (mark, cpu, began) = (world.plane().audit_mark(), operator.process.cpu_time(), Instant::now());
        for number in 0..300 {
            tokio::join!(crowd.heartbeat(number % nodes), sleep(Duration::from_millis(50)));
        }
        let at_rest = calls(&world, mark).iter().filter(|call| call["verb"] != "watch").count();
        let share = 100.0 * (operator.process.cpu_time() - cpu) / began.elapsed().as_secs_f64();
        scores.at_most(&format!("{nodes} nodes: calls at rest, under 20 heartbeats a second"), at_rest as f64, "", 0.0);
        scores.beside(&format!("{nodes} nodes: share of a core meanwhile"), share, "%");

        let (wait, calls) = take_turns(&world, &crowd, &operator, had).await;
        scores.at_most(&format!("{nodes} nodes: from a report to the cordon, p99"), wait, "s", 1.0);
        scores.beside(&format!("{nodes} nodes: calls per turn, Events included"), calls, "");
        per_turn.push(calls);
        if nodes == 5000 {
            scores.at_most("5000 nodes: `keelson status`", status_time(&world).await, "s", 2.0);
            let (wait, _) = tokio::select! {
                taken = take_turns(&world, &crowd, &operator, had + TURNS) => taken,
                never = disturb(&world) => match never {},
            };
            scores.at_most("5000 nodes: the same p99 beside flapping, edits and a huge node", wait, "s", 1.0);
            let later = json!([{"from": "2020-01-01T00:00:00Z", "until": "2120-01-01T00:00:00Z"}]);
            world.api.patch(&format!("{POLICIES}/all"), json!({"spec": {"freezes": later}})).await;
            crowd.need_reboot(0..nodes).await;
            reach(&operator, "keelson_turns{phase=\"Pending\"}", nodes).await;
            lull(&world).await;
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
    let crowd = Crowd::start(&mut world, Duration::from_secs(30));
    world.policy("all", json!({"maxConcurrent": "10%"})).await;
    crowd.add(0..FLEET, 0).await;
    let operator = start(&world).await;

    let (mark, began) = (world.plane().audit_mark(), Instant::now());
    crowd.need_reboot(0..FLEET).await;
    reach(&operator, SUCCEEDED, FLEET).await;
    scores.at_most("Roll of 1,000 nodes, 100 at once, 30 s boots", began.elapsed().as_secs_f64(), "s", 360.0);
    scores.at_most("  most nodes cordoned at once", world.peak_cordoned() as f64, "", 100.0);
    scores.at_most("  peak resident", operator.process.memory("VmHWM"), "MiB", 32.0);
    scores.beside("  the controller's processor time", operator.process.cpu_time(), "s");
    let calls = calls(&world, mark);
    let is_contention = |call: &&Value| {
        call["objectRef"]["resource"] == "rebootledgers"
            && matches!(call["responseStatus"]["code"].as_u64(), Some(409 | 422))
    };
    scores.beside("  calls per turn", calls.len() as f64 / FLEET as f64, "");
    scores.at_most("  conflicts on the ledger", calls.iter().filter(is_contention).count() as f64, "", 10.0);
}
