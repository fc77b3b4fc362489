//! Runs seeds of the explorer against a binary, and tallies the promises that it breaks.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    process::ExitCode,
    sync::Mutex,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use keelson_testbed::explore;

const USAGE: &str = "usage: explore BINARY [--minutes=N] [--seed=S] [--from=S] [--jobs=N]";

struct Options {
    binary: PathBuf,
    /// No seed starts after this.
    time: Duration,
    only_seed: Option<u64>,
    from: u64,
    jobs: u64,
}

#[derive(Default)]
struct Tally {
    seeds: usize,
    /// By the reason with which they ended.
    turns: BTreeMap<String, usize>,
    reboots: usize,
    power_cycles: usize,
    upgrades: usize,
    foreign_drains: usize,
    held: usize,
    /// The seeds that broke each promise.
    broken: BTreeMap<String, Vec<u64>>,
}

fn options() -> Result<Options> {
    let mut arguments = std::env::args().skip(1);
    let binary = PathBuf::from(arguments.next().context("no binary")?);
    let binary = binary.canonicalize().with_context(|| format!("cannot find {}", binary.display()))?;
    let mut options = Options { binary, time: Duration::from_secs(300), only_seed: None, from: 1, jobs: 1 };
    for argument in arguments {
        let (flag, value) = argument.split_once('=').unwrap_or((&argument, ""));
        let number = || value.parse::<u64>().with_context(|| format!("{flag} takes a whole number"));
        match flag {
            "--minutes" => options.time = Duration::from_secs(number()?.saturating_mul(60)),
            "--seed" => options.only_seed = Some(number()?),
            "--from" => options.from = number()?,
            "--jobs" => options.jobs = number()?.max(1),
            _ => bail!("unknown argument {argument}"),
        }
    }
    Ok(options)
}

fn run_seed(options: &Options, seed: u64, tally: &Mutex<Tally>) {
    let began = Instant::now();
    let outcome = std::panic::catch_unwind(|| explore::run(&options.binary, seed));
    let mut tally = tally.lock().unwrap();
    tally.seeds += 1;
    let Ok(outcome) = outcome else {
        println!("seed {seed}: the testbed failed");
        return tally.broken.entry("Not checked".into()).or_default().push(seed);
    };
    let (turns, reboots) = (outcome.turns, outcome.reboots);
    let mut line = format!("seed {seed}: {} s", began.elapsed().as_secs());
    if !turns.is_empty() {
        line += &format!("; the turns ended as {}", turns.join(", "));
    }
    if !outcome.drainers.is_empty() {
        line += &format!("; drained by {}, with {} pods held", outcome.drainers.join(", "), outcome.held);
    }
    println!("{line}");
    tally.foreign_drains += outcome.drainers.len();
    tally.held += outcome.held;
    turns.into_iter().for_each(|reason| *tally.turns.entry(reason).or_default() += 1);
    tally.reboots += reboots;
    tally.power_cycles += outcome.power_cycles;
    tally.upgrades += outcome.upgrades;
    for (promise, timeline) in outcome.broken {
        println!("{timeline}\n");
        tally.broken.entry(format!("{promise:?}")).or_default().push(seed);
    }
}

fn main() -> ExitCode {
    let Ok(options) = options().inspect_err(|error| eprintln!("{error:#}\n{USAGE}")) else { return ExitCode::from(2) };
    let (began, tally) = (Instant::now(), Mutex::default());
    if let Some(seed) = options.only_seed {
        run_seed(&options, seed, &tally);
    } else {
        let seeds = Mutex::new(options.from..=u64::MAX);
        let next_seed = || seeds.lock().unwrap().next().filter(|_| began.elapsed() < options.time);
        std::thread::scope(|scope| {
            for _ in 0..options.jobs {
                scope.spawn(|| std::iter::from_fn(next_seed).for_each(|seed| run_seed(&options, seed, &tally)));
            }
        });
    }
    let Tally { seeds, turns, reboots, power_cycles, upgrades, foreign_drains, held, broken } =
        tally.into_inner().unwrap();
    let all: usize = turns.values().sum();
    println!(
        "\n{seeds} seeds, {all} turns, {reboots} reboots, {power_cycles} power cycles and {upgrades} upgrades in {} s",
        began.elapsed().as_secs()
    );
    println!(
        "The turns ended as {}",
        Vec::from_iter(turns.iter().map(|(reason, count)| format!("{reason} ({count})"))).join(", ")
    );
    println!("In {foreign_drains} foreign drains, the webhook held {held} pods");
    if broken.is_empty() {
        println!("No promise was broken");
    }
    for (promise, seeds) in &broken {
        println!("{promise}: {}, by seeds {seeds:?}", seeds.len());
    }
    ExitCode::from(u8::from(!broken.is_empty()))
}
