//! Shared by the unit tests.

mod crds;
pub mod fuzz;
pub mod seeds;
pub mod store;

use jiff::Timestamp;
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::Value;

/// The same cases on every run, unless `PROPTEST_RNG_SEED` asks for others.
pub fn seeded() -> Config {
    let config = Config { failure_persistence: None, ..Config::default() };
    match config.rng_seed {
        RngSeed::Random => Config { rng_seed: RngSeed::Fixed(1), ..config },
        RngSeed::Fixed(_) => config,
    }
}

/// JSON of any shape, rich in the keys and words that Keelson looks for.
pub fn any_json() -> impl Strategy<Value = Value> {
    let words = "Ready|True|Failed|yes|0644|1e3|~|[ -~é\n]{0,8}";
    let keys = "conditions|type|status|phase|replicas|readyReplicas|observedGeneration|[a-m]{1,3}";
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        words.prop_map(Value::from)
    ];
    leaf.prop_recursive(4, 32, 5, move |inner| {
        prop_oneof![vec(inner.clone(), 0..4).prop_map(Value::from), vec((keys, inner), 0..5).prop_map(Value::from_iter)]
    })
}

/// A number from the environment.
pub fn setting(name: &str) -> Option<u64> {
    Some(std::env::var(name).ok()?.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

pub const NOW: Timestamp = Timestamp::constant(1_800_000_000, 0);
