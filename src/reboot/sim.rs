//! Runs the product's own decisions against simulated faults: seeded, and on a virtual clock.
//!
//! `KEELSON_SEED=7` replays one run. `KEELSON_TURNS` says how long to go on.

mod caches;
mod faults;
mod host;
mod invariants;
mod jobs;
mod operator;
mod power;
mod repair_rules;
mod timeline;
mod upgrade_rules;
mod worker;
mod workloads;

use crate::testing::{seeds::explore, setting};

#[test]
fn turns_break_no_safety_rule_and_all_finish() {
    explore("turns", setting("KEELSON_TURNS").unwrap_or(300), |seed| timeline::Sim::new(seed).run());
}

/// A pod reaches the node while its upgrade runs, and the pod's replacement then fails.
#[test]
fn a_surge_that_fails_after_an_upgrade_leaves_the_node_cordoned() {
    let mut sim = timeline::Sim::new(25553);
    sim.run().unwrap_or_else(|trace| panic!("{trace}"));
}

#[test]
fn a_seed_decides_the_whole_run() {
    let trace = || {
        let mut sim = timeline::Sim::new(3);
        sim.run().unwrap();
        sim.trace()
    };
    assert_eq!(trace(), trace());
}
