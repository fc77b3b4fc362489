//! Looks for input whose reading time grows faster than its size. It is timed, so only `make soak` runs it.

use std::time::{Duration, Instant};

use super::Manifests;

/// `@@` stands for the run.
const SURROUNDINGS: [&str; 16] = [
    "@@",
    "kind: A\n@@",
    "kind: A\na: @@\n",
    "kind: A\na: b@@c\n",
    "kind: A\na: \"@@\"\n",
    "kind: A\na: '@@'\n",
    "kind: A\na: |\n  @@\n",
    "kind: A\na: >\n  b\n@@",
    "kind: A\na: [@@]\n",
    "kind: A\na: [-, @@]\n",
    "kind: A\na: {@@}\n",
    "kind: A\na: &a {b: c}\nd:\n@@",
    "kind: AList\nitems:\n@@",
    "# \u{a0}\n@@",
    "{\"kind\": \"A\"}@@",
    "{\"kind\": \"AList\", \"items\": [@@{}]}",
];

/// `$` stands for a number that is new each time.
const UNITS: &str = " ¦\t¦\n¦\r¦\r\n¦\u{a0}¦\u{85}¦\u{2028}¦\u{3000}¦\u{feff}¦\u{1a}¦\u{1b}¦é¦𝄞¦a¦0¦_¦.¦-¦- ¦-,¦:¦: ¦?¦? ¦,¦#¦ #¦#\n¦&¦*¦!¦%¦|¦>¦'¦''¦\"¦\\¦\\n¦\\\n¦\
    [¦]¦{¦}¦[]¦{}¦[],¦{},¦a ¦a\n¦ \n¦  a\n¦a,¦a: ¦---\n¦...\n¦--- a\n¦--- [\n¦--- *a\n¦--- [-]\n¦a\n...\n¦- a\n¦- {}\n¦k$: v\n¦k$,¦k: v\n¦&a$ b,¦&a ¦- *a\n¦ <<: *a\n¦\
    !t ¦!!binary ¦%TAG !t$! a\n¦%YAML 1.1\n¦{\"a\":0},¦{\"kind\":\"A\"}¦[[[[[[[[[[[[[[[[a]]]]]]]]]]]]]]]],";

const SHORT: usize = 16 << 10;
const GROWTH: u32 = 8;

fn input(surrounding: &str, units: &[String], bytes: usize) -> String {
    let mut run = String::new();
    for unit in units {
        let end = run.len() + bytes / units.len();
        while run.len() < end {
            run += &unit.replace('$', &run.len().to_string());
        }
    }
    surrounding.replace("@@", &run)
}

fn time(text: &str) -> Duration {
    let began = Instant::now();
    Manifests::default().read("f", text.as_bytes());
    began.elapsed()
}

/// Only if it is so on every try, since a busy machine can delay any one.
fn is_worse_than_linear(surrounding: &str, units: &[String]) -> bool {
    let [short, long] = [SHORT, SHORT * GROWTH as usize].map(|bytes| input(surrounding, units, bytes));
    (0..5).all(|_| {
        let taken = time(&long);
        taken > Duration::from_millis(20) && taken > time(&short) * GROWTH * 3
    })
}

/// Each unit in each surrounding, and then this many random mixtures: one run, or one after another.
pub fn slow_inputs(seed: u64, mixtures: u64) -> Vec<String> {
    let (units, mut rng) = (Vec::from_iter(UNITS.split('¦')), fastrand::Rng::with_seed(seed));
    let singles =
        SURROUNDINGS.iter().flat_map(|around| units.iter().map(move |unit| (*around, vec![unit.to_string()])));
    let mixed = (0..mixtures).map(|_| {
        let (around, runs) = (SURROUNDINGS[rng.usize(..SURROUNDINGS.len())], rng.usize(1..=2));
        let mut unit = || (0..rng.usize(1..=3)).map(|_| units[rng.usize(..units.len())]).collect::<String>();
        (around, (0..runs).map(|_| unit()).collect())
    });
    let slow = singles.chain(mixed).filter(|(around, units)| is_worse_than_linear(around, units));
    slow.map(|(around, units)| format!("{units:?} in {around:?}")).collect()
}

#[test]
fn fuzz_reading_time() {
    use crate::testing::setting;
    let Some(inputs) = setting("KEELSON_FUZZ") else { return };
    assert_eq!(slow_inputs(setting("KEELSON_SEED").unwrap_or(0), inputs / 200), [""; 0]);
}
