//! The reboot controller and the agent in small clusters.

use std::time::{Duration, Instant};

use keelson_testbed::{
    World,
    bus::Bus,
    process::{Signal, free_port},
    wait::until,
    world::http_get,
};
use serde_json::json;

use crate::{Scores, largest};

/// Pods and boots take no time here, so all of a roll's time is counted as Keelson's, the control plane's included.
pub async fn overhead(binary: &str, scores: &mut Scores) {
    const NODES: usize = 10;
    let world = World::new(binary, NODES).await;
    world.policy("all", json!({})).await;
    let operator = world.start_operator().await;
    world.workload("Deployment", "web", 3 * NODES, json!({})).await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;

    let began = Instant::now();
    world.machines.iter().for_each(|machine| machine.need_reboot());
    until("the roll", async || {
        operator.metric("keelson_turns_ended_total{outcome=\"succeeded\"}") == Some(NODES as f64)
    })
    .await;
    scores.at_most(
        "Overhead per node (10 nodes, 30 pods under a budget)",
        began.elapsed().as_secs_f64() / NODES as f64,
        "s",
        1.0,
    );
}

/// How often a pod moves in a full roll: ten Deployments of nine pods on 30 nodes.
pub async fn steering(binary: &str, scores: &mut Scores) {
    const NODES: usize = 30;
    for steering in ["Auto", "Never"] {
        let world = World::new(binary, NODES).await;
        let operator = world.start_operator().await;
        for app in 0..10 {
            world.deploy(&format!("app{app}"), 9, json!({})).await;
        }
        for machine in &world.machines {
            machine.need_reboot();
            machine.reported("Required").await;
        }
        world.policy("all", json!({"drain": {"steering": steering}})).await;
        for done in 1..=NODES {
            until("the next turn", async || {
                operator.metric("keelson_turns_ended_total{outcome=\"succeeded\"}") >= Some(done as f64)
            })
            .await;
        }
        let is_move = |call: &&serde_json::Value| {
            call["objectRef"]["subresource"] == "eviction"
                && call["objectRef"]["namespace"] == world.namespace
                && call["responseStatus"]["code"] == 201
        };
        let (what, moves) = (
            format!("Moves per pod in a roll of 30 nodes, steering {steering}"),
            world.audit().iter().filter(is_move).count() as f64 / 90.0,
        );
        if steering == "Auto" { scores.at_most(&what, moves, "", 1.3) } else { scores.beside(&what, moves, "") }
    }
}

pub async fn failover(binary: &str, scores: &mut Scores) {
    let world = World::new(binary, 1).await;
    let mut leader = world.start_operator().await;
    for (name, signal, target) in [("SIGTERM", Signal::TERM, 2.0), ("SIGKILL", Signal::KILL, 20.0)] {
        let mut times = Vec::new();
        for _ in 0..3 {
            let standby = world.spawn_operator("reboot", &world.account("reboot").await, &[]);
            until("the standby", async || standby.is_ready()).await;
            let began = Instant::now();
            leader.process.signal(signal);
            until("the takeover", async || standby.leads()).await;
            times.push(began.elapsed().as_secs_f64());
            leader = standby;
        }
        scores.at_most(&format!("Failover after {name} (worst of 3)"), largest(times), "s", target);
    }
}

/// With all that an agent can have at once: three triggers, a bus connection and a port that has been scraped.
pub async fn agent_memory(binary: &str, scores: &mut Scores) {
    let world = World::new(binary, 1).await;
    let (machine, port) = (world.node(1), free_port());
    let _bus = Bus::start(&world, machine).await;
    let listen = format!("--listen=127.0.0.1:{port}");
    machine
        .restart_agent_with(&["--sentinel=reboot-required", "--sentinel-command=false", "--update-engine", &listen])
        .await;
    let _operator = world.start_operator().await;
    machine.reported("NotRequired").await;
    http_get(port, "/metrics").unwrap();
    tokio::time::sleep(Duration::from_secs(35)).await;
    scores.at_most("Agent at rest, resident", machine.with_agent(|agent| agent.memory("VmRSS")), "MiB", 16.0);
    scores.at_most("Agent at rest, heap and stacks", machine.with_agent(|agent| agent.memory("RssAnon")), "MiB", 4.0);
}
