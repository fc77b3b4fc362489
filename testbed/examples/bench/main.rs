//! `make bench`: measures a release build on a real control plane. It exits 1 if a figure misses its target.
//!
//! Keelson runs with its default settings, apart from those that a figure names.

mod admission;
mod bundles;
mod calls;
mod cloud;
mod controller;
mod pods;
mod reboots;
mod repair;
mod scale;
mod surge;
mod surge_load;
mod upgrades;

use std::process::ExitCode;

#[derive(Default)]
pub struct Scores {
    missed: usize,
}

impl Scores {
    pub fn at_most(&mut self, what: &str, value: f64, unit: &str, target: f64) {
        self.print(what, value, unit, &format!("at most {target}"), value <= target);
    }

    pub fn at_least(&mut self, what: &str, value: f64, unit: &str, target: f64) {
        self.print(what, value, unit, &format!("at least {target}"), value >= target);
    }

    /// For comparison, with no target.
    pub fn beside(&mut self, what: &str, value: f64, unit: &str) {
        println!("{what:<64} {value:>8.2} {unit}");
    }

    fn print(&mut self, what: &str, value: f64, unit: &str, target: &str, met: bool) {
        self.missed += usize::from(!met);
        println!("{what:<64} {value:>8.2} {unit:<4} {:<7} ({target})", if met { "ok" } else { "MISSED" });
    }
}

pub fn largest(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(0.0, f64::max)
}

/// How many nodes the benchmarks with pods have.
pub fn node_count() -> usize {
    let nodes = std::env::var("KEELSON_BENCH_NODES").map_or(1000, |nodes| nodes.parse::<usize>().expect("a number"));
    assert!(nodes > 0 && nodes.is_multiple_of(10), "KEELSON_BENCH_NODES must be a multiple of 10");
    nodes
}

#[tokio::main]
async fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (binary, mut scores) = (&arguments[0], Scores::default());
    let wanted = |name: &str| arguments.len() == 1 || arguments.iter().any(|argument| argument == name);
    if wanted("overhead") {
        reboots::overhead(binary, &mut scores).await;
    }
    if wanted("steering") {
        reboots::steering(binary, &mut scores).await;
    }
    if wanted("failover") {
        reboots::failover(binary, &mut scores).await;
    }
    if wanted("agent") {
        reboots::agent_memory(binary, &mut scores).await;
    }
    if wanted("bundles") {
        bundles::thousand_bundles(binary, &mut scores).await;
    }
    if wanted("apply") {
        bundles::apply_speed(binary, &mut scores).await;
    }
    if wanted("linear") {
        bundles::linear_growth(binary, &mut scores);
    }
    if wanted("cloud") {
        cloud::balancers(binary, &mut scores).await;
    }
    if wanted("admission") {
        admission::latency(binary, &mut scores).await;
    }
    if wanted("surge") {
        surge::handover(binary, &mut scores).await;
        surge::beside_many_pods(binary, &mut scores).await;
    }
    if wanted("upgrade") {
        upgrades::overhead(binary, &mut scores).await;
        upgrades::done_on_many_nodes(binary, &mut scores).await;
    }
    if wanted("repair") {
        repair::death_to_replacement(binary, &mut scores).await;
    }
    if wanted("scale") {
        scale::sizes(binary, &mut scores).await;
    }
    if wanted("roll") {
        scale::roll(binary, &mut scores).await;
    }
    if wanted("pods") {
        pods::roll(binary, &mut scores).await;
    }
    ExitCode::from(u8::from(scores.missed > 0))
}
