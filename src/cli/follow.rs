//! `--wait`: follows NodeReboots by watch until each has reached its goal or failed.

use std::time::Duration;

use super::{
    Access, Failure,
    output::{self, Progress, row},
};
use crate::{
    api::{
        NodeReboot,
        node_reboot::Phase,
        values::{parse_duration, show_duration},
    },
    cluster::{
        Cluster, Target,
        cache::{Bell, Cache},
        lease,
        stored::Stored,
    },
    operator,
    reboot::{fleet::Ledger, reasons},
};

#[derive(clap::Args)]
pub struct WaitOptions {
    /// Show progress until it is done
    #[arg(long)]
    pub wait: bool,
    /// Stop waiting after this long. The requests stay
    #[arg(long, requires = "wait", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

pub async fn wait(
    cluster: &Cluster,
    access: &Access,
    options: &WaitOptions,
    requests: &[NodeReboot],
    goal: Phase,
) -> Result<(), Failure> {
    if requests.is_empty() {
        return Ok(());
    }
    if lease::has_leader(cluster, access.operator_namespace(), operator::reboot::NAME).await.is_ok_and(|leads| !leads) {
        output::warn(&format!(
            "no operator holds the Lease in {}; nothing moves until one does",
            access.operator_namespace()
        ));
    }
    if !options.wait {
        return Ok(());
    }
    let limit = options.timeout.unwrap_or(Duration::MAX);
    tokio::time::timeout(limit, follow(cluster, requests, goal)).await.unwrap_or_else(|_| {
        Err(Failure::Failed(format!(
            "not done after {}; the requests stay, see `keelson status`",
            show_duration(limit)
        )))
    })
}

async fn follow(cluster: &Cluster, requests: &[NodeReboot], goal: Phase) -> Result<(), Failure> {
    let bell = Bell::default();
    let mut changes = bell.subscribe();
    let cache = Cache::<NodeReboot>::watch(cluster, &Target::all::<NodeReboot>(), &bell);
    let mut progress = Progress::new(row(["NODE", "PHASE", "DETAIL"]));
    let mut states: Vec<_> = requests.iter().map(|request| request.status.clone().unwrap_or_default()).collect();
    loop {
        let _ = changes.changed().await;
        if let Some(fault) = cache.fault().filter(|fault| matches!(fault.code(), 403 | 404)) {
            return Err(fault.into());
        }
        if !cache.is_current() {
            continue;
        }
        for (request, state) in requests.iter().zip(&mut states).filter(|(_, state)| !state.phase.is_finished()) {
            match cache.shelf(&request.spec.node_name).into_iter().find(|seen| seen.id() == request.id()) {
                Some(seen) => *state = seen.status.clone().unwrap_or_default(),
                None => (state.phase, state.message) = (Phase::Failed, "the NodeReboot was deleted".into()),
            }
        }
        let nodes = || requests.iter().map(|request| request.spec.node_name.as_str()).zip(&states);
        progress
            .show(nodes().map(|(node, state)| row([node, &format!("{:?}", state.phase), &state.message])).collect());

        // Behind a halt the rest would wait for ever, and a script should hear of it. A status can lag a resume.
        let halted = states.iter().any(|state| state.reason == reasons::HALTED)
            && Ledger::read(cluster).await?.failures().next().is_some();

        let is_settled =
            |phase: Phase, reason: &str| phase == goal || phase.is_finished() || (reason == reasons::HALTED && halted);
        if states.iter().all(|state| is_settled(state.phase, &state.reason)) {
            let unmet = nodes().filter(|(_, state)| state.phase != goal);
            let unmet: Vec<_> =
                unmet.map(|(node, state)| format!("{node}: {}", crate::text::one_line(&state.message))).collect();
            return if unmet.is_empty() { Ok(()) } else { Err(Failure::Failed(unmet.join("\n"))) };
        }
    }
}
