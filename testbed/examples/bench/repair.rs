//! What Keelson adds between a node's death and its pod's replacement.

use std::time::{Duration, Instant};

use futures::StreamExt;
use keelson_testbed::{World, api::text, repair::power_cycling, wait::until};
use serde_json::json;

use crate::{Scores, largest};

/// The machine's controller obeys at once, and pods start at once, so all of the time but the rule's `for` counts.
pub async fn death_to_replacement(binary: &str, scores: &mut Scores) {
    const NODES: usize = 5;
    const FOR: Duration = Duration::from_secs(2);
    let world = World::new(binary, NODES).await;
    let conditions = [json!({"type": "Ready", "status": "Unknown", "for": "2s", "action": "PowerCycle"})];
    world.policy("all", power_cycling(json!({"conditions": conditions, "maxAttempts": 10}))).await;
    let _operators = (world.start_operator().await, world.start_power_controller().await);
    let mut bmcs = Vec::new();
    for number in 1..=NODES {
        bmcs.push(world.add_bmc(number).await);
        // A real controller does not report Off at the first read either.
        bmcs[number - 1].state().delay = Duration::from_millis(50);
        world.api.power_reaches(&world.node(number).name, "Matched").await;
    }
    world.workload("StatefulSet", "db", 1, json!({})).await;

    let mut times = Vec::new();
    for round in 1..=10 {
        let old = world.pods("db").await.remove(0);
        let pods = world.api.watch("v1", "pods").map(|(pod, _)| pod);
        let mut replacements = pods.filter(|pod| {
            let is_new = pod["metadata"]["labels"]["app"] == "db" && pod["metadata"]["uid"] != old["metadata"]["uid"];
            std::future::ready(is_new && pod["status"]["containerStatuses"][0]["ready"] == true)
        });
        let began = Instant::now();
        world.host_of(&old).hang(&world.api).await;
        replacements.next().await;
        times.push((began.elapsed() - FOR).as_secs_f64());
        until("the repair to end", async || {
            let requests = world.api.list(keelson_testbed::api::REQUESTS).await;
            requests.iter().all(|it| text(&it["status"]["phase"]) == "Succeeded")
                && bmcs.iter().map(|it| it.resets().len()).sum::<usize>() == 2 * round
        })
        .await;
    }
    times.sort_by(f64::total_cmp);
    scores.beside("From a dead node to its pod's replacement, median", times[times.len() / 2], "s");
    scores.at_most("  worst of 10", largest(times), "s", 3.0);
}
