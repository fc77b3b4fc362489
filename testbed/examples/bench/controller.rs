//! Starts the reboot controller of a large cluster, and observes it or the surge controller.

use std::time::{Duration, Instant};

use keelson_testbed::{World, fake_nodes::FakeNodes, world::Operator};
use tokio::time::sleep;

use crate::{Scores, calls::Calls};

pub const SUCCEEDED: &str = "keelson_turns_ended_total{outcome=\"succeeded\"}";
/// A wait fails once nothing has moved for this long.
pub const STALL_LIMIT: Duration = Duration::from_secs(900);

/// Waits until a metric has this value. A scrape reads the whole fleet, so there is only one a second.
pub async fn reach(operator: &Operator, series: &str, value: usize) {
    let (mut last, mut changed) = (None, Instant::now());
    loop {
        let current = operator.is_ready().then(|| operator.metric(series)).flatten();
        if current == Some(value as f64) {
            return;
        } else if current.is_some() && current != last {
            (last, changed) = (current, Instant::now());
        }
        assert!(changed.elapsed() < STALL_LIMIT, "{series} is {current:?}, not {value}");
        sleep(Duration::from_secs(1)).await;
    }
}

/// Until the controller has made no call for two seconds.
pub async fn until_quiet(world: &World) {
    loop {
        let mark = world.plane().audit_mark();
        sleep(Duration::from_secs(2)).await;
        if Calls::since(world, mark).besides_watches() == 0 {
            return;
        }
    }
}

pub async fn start(world: &World) -> Operator {
    world.vacate_lease("reboot").await;
    let operator = world.start_operator().await;
    reach(&operator, "keelson_nodes_need_unknown", 0).await;
    until_quiet(world).await;
    operator
}

/// For 15 s, in which only the kubelets write.
pub async fn measure_rest(
    world: &World,
    fake_nodes: &FakeNodes,
    operator: &Operator,
    nodes: usize,
    scores: &mut Scores,
) {
    let (mark, cpu, began) = (world.plane().audit_mark(), operator.process.cpu_time(), Instant::now());
    for number in 0..300 {
        tokio::join!(fake_nodes.heartbeat(number % nodes), sleep(Duration::from_millis(50)));
    }
    let calls = Calls::since(world, mark).besides_watches();
    let share = 100.0 * (operator.process.cpu_time() - cpu) / began.elapsed().as_secs_f64();
    scores.at_most(&format!("{nodes} nodes: calls at rest, under 20 heartbeats a second"), calls as f64, "", 0.0);
    scores.beside(&format!("{nodes} nodes: share of a core meanwhile"), share, "%");
}
