//! Rolls or drains a cluster that is drawn from a seed, disturbs it meanwhile, and checks what was seen against the promises.
//!
//! Every fourth seed draws repairs instead. A seed fixes what is drawn and when it is disturbed. It does not fix the scheduler's choices, nor any race.

mod availability;
mod budgets;
mod drainers;
mod ending;
mod history;
mod hosts;
mod manifests;
mod proof;
mod quorum;
mod repairs;
mod roll;
mod scenario;
mod surge_replicas;
mod surges;
mod timeline;
mod turns;
mod upgrades;

use std::path::Path;

use scenario::Scenario;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Promise {
    Drained,
    ReplacementFirst,
    StaysInBalancer,
    Proved,
    FailedStaysCordoned,
    Quorum,
    MaxConcurrent,
    Once,
    EndsOrSaysWhy,
    LeavesNothing,
    Budget,
    WorkloadUntouched,
    OneSurge,
    DrainNoWorse,
    OffBeforeOutOfService,
}

#[derive(Debug)]
struct Finding {
    promise: Promise,
    /// When the promise was broken.
    revision: u64,
    /// The workload whose pods belong in the timeline, if any.
    app: String,
    what: String,
}

#[derive(Default)]
pub struct Outcome {
    /// The reason with which each turn ended, whether it rebooted its node or stepped back.
    pub turns: Vec<String>,
    pub reboots: usize,
    pub power_cycles: usize,
    /// How many run Jobs of an upgrade there were.
    pub upgrades: usize,
    /// Who drained a node besides Keelson.
    pub drainers: Vec<String>,
    /// How many pods' evictions the webhook held.
    pub held: usize,
    /// Each with the timeline of its first breach.
    pub broken: Vec<(Promise, String)>,
}

/// Runs one seed against this binary. It panics if the testbed itself fails.
pub fn run(binary: &Path, seed: u64) -> Outcome {
    // The watches have threads of their own, so that starting a process does not delay what they see.
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
    if seed.is_multiple_of(4) {
        return runtime.block_on(repairs::run(binary, seed));
    }
    let scenario = Scenario::draw(seed);
    let (history, mut findings) = runtime.block_on(roll::run(binary, &scenario));
    let turns = turns::of(&scenario, &history);
    for check in [proof::check, upgrades::check, availability::check, quorum::check, surges::check, budgets::check] {
        findings.extend(check(&scenario, &history, &turns));
    }
    findings.sort_by_key(|finding| (finding.promise, finding.revision));
    findings.dedup_by_key(|finding| finding.promise);
    let broken =
        findings.iter().map(|finding| (finding.promise, timeline::describe(&scenario, &history, finding))).collect();
    Outcome {
        turns: turns.into_iter().map(|turn| turn.reason).collect(),
        reboots: history.orders.len(),
        power_cycles: 0,
        upgrades: history.runs.len(),
        drainers: scenario.foreign.iter().flat_map(|it| &it.drains).map(|it| format!("{:?}", it.drainer)).collect(),
        held: history.all("pods").filter(|pod| history.holds(pod).next().is_some()).count(),
        broken,
    }
}
