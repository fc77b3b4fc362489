//! Runs the product's own decisions against simulated faults: seeded, and on a virtual clock.
//!
//! `KEELSON_SEED=7` replays one run. `KEELSON_TURNS` and `KEELSON_SETS` say how long to go on.

mod caches;
mod host;
mod judge;
mod mischief;
mod operator;
mod sets;
mod store;
mod timeline;
mod worker;
mod workloads;

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::testing::setting;

/// Gives seeds to `run` until it has counted `enough`, on every core if that is much.
fn explore(what: &str, enough: u64, run: impl Fn(u64) -> Result<u64, String> + Sync) {
    let replay = setting("KEELSON_SEED");
    let (next, count, failure) = (AtomicU64::new(replay.unwrap_or(0)), AtomicU64::new(0), OnceLock::new());
    let work = || {
        while count.load(Relaxed) < enough && failure.get().is_none() {
            let seed = next.fetch_add(1, Relaxed);
            if replay.is_some_and(|only| seed != only) {
                return;
            }
            match run(seed) {
                Ok(done) => _ = count.fetch_add(done, Relaxed),
                Err(trace) => _ = failure.set(format!("{trace}\nKEELSON_SEED={seed} replays this")),
            }
        }
    };
    let cores = if enough > 10_000 { std::thread::available_parallelism().map_or(1, Into::into) } else { 1 };
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    failure.get().inspect(|failure| panic!("{failure}"));
    println!("{} {what} under {} seeds broke no rule", count.load(Relaxed), next.load(Relaxed));
}

#[test]
fn turns_break_no_safety_rule_and_all_finish() {
    explore("turns", setting("KEELSON_TURNS").unwrap_or(300), |seed| timeline::Sim::new(seed).run());
}

#[test]
fn sets_lose_track_of_nothing_and_prune_only_their_own() {
    explore("runs of a set", setting("KEELSON_SETS").unwrap_or(300), sets::run);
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
