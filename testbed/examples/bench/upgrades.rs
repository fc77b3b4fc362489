//! What a NodeUpgrade costs: in a roll, and once it is done.

use std::time::{Duration, Instant};

use futures::StreamExt;
use keelson_testbed::{World, fake_nodes::FakeNodes, wait::until};
use serde_json::json;

use crate::{
    Scores,
    controller::{SUCCEEDED, measure_rest, start, until_quiet},
};

/// In the cluster of `reboots::overhead`. Each Job's pod ends as soon as it exists, so all of the time counts.
pub async fn overhead(binary: &str, scores: &mut Scores) {
    const NODES: usize = 10;
    let world = World::new(binary, NODES).await;
    world.policy("all", json!({})).await;
    let operator = world.start_operator().await;
    world.workload("Deployment", "web", 3 * NODES, json!({})).await;
    world.budget("web", "web", json!({"maxUnavailable": 1})).await;

    let jobs = world.job_pods().for_each(async |pod| world.end_job_pod(&pod, 0).await);
    let rolls = async {
        for (round, spec) in [(1, json!({})), (2, json!({"revision": "2", "reboot": "Always"}))] {
            let began = Instant::now();
            world.upgrade("packages", spec).await;
            until("the roll", async || operator.metric(SUCCEEDED) == Some((round * NODES) as f64)).await;
            let each = began.elapsed().as_secs_f64() / NODES as f64;
            match round {
                1 => scores.at_most("An upgrade's time per node, drain included", each, "s", 1.0),
                _ => scores.beside("  with a reboot too", each, "s"),
            }
        }
    };
    tokio::select! {
        () = jobs => unreachable!(),
        () = rolls => {}
    }
}

pub async fn done_on_many_nodes(binary: &str, scores: &mut Scores) {
    const NODES: usize = 5000;
    let mut world = World::new(binary, 0).await;
    let fake_nodes = FakeNodes::start(&mut world, Duration::ZERO);
    world.policy("all", json!({})).await;
    fake_nodes.add(0..NODES, 2).await;
    // The first operator also writes what later ones only read.
    drop(start(&world).await);
    let operator = start(&world).await;
    measure_rest(&world, &fake_nodes, &operator, NODES, scores).await;
    let before = operator.process.memory("VmRSS");
    scores.beside("5000 nodes: resident with no upgrade", before, "MiB");

    world.upgrade("kubelet", json!({"verify": "self.status.nodeInfo.kubeletVersion.startsWith('v1.')"})).await;
    assert_eq!(world.upgrade_reaches("kubelet", "Done").await["done"], NODES);
    until_quiet(&world).await;
    println!("With a NodeUpgrade that is done:");
    measure_rest(&world, &fake_nodes, &operator, NODES, scores).await;
    scores.at_most(
        "5000 nodes: resident grows by",
        100.0 * (operator.process.memory("VmRSS") / before - 1.0),
        "%",
        10.0,
    );
}
