//! Runs a simulation under one seed after another.

use std::sync::{
    OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use super::setting;

/// Gives seeds to `run` until it has counted `enough`, on every core if that is much.
pub fn explore(what: &str, enough: u64, run: impl Fn(u64) -> Result<u64, String> + Sync) {
    let replay = setting("KEELSON_SEED");
    let first = replay.or(setting("KEELSON_FIRST_SEED")).unwrap_or(0);
    let (next, count, failure) = (AtomicU64::new(first), AtomicU64::new(0), OnceLock::new());
    let work = || {
        while count.load(Relaxed) < enough && failure.get().is_none() {
            let seed = next.fetch_add(1, Relaxed);
            if replay.is_some_and(|only| seed != only) {
                return;
            }
            match run(seed) {
                Ok(done) => _ = count.fetch_add(done, Relaxed),
                Err(trace) => {
                    _ = failure
                        .set(format!("{trace}\nKEELSON_SEED={seed} replays this, after {} {what}", count.load(Relaxed)))
                }
            }
        }
    };
    let cores = if enough > 10_000 { std::thread::available_parallelism().map_or(1, Into::into) } else { 1 };
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(work))));
    failure.get().inspect(|failure| panic!("{failure}"));
    println!("{} {what} under {} seeds broke no rule", count.load(Relaxed), next.load(Relaxed) - first);
}
