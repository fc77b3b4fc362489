//! `--wait`: follows NodeReboots by watch until each has reached its goal or failed.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_api::{
    NodeReboot,
    node_reboot::{NodeRebootStatus, Phase},
    values::{parse_duration, show_duration},
};
use kube::Resource;
use serde::Deserialize;

use super::{
    error::CliError,
    options::ClusterOptions,
    output::{self, ProgressTable, row},
};
use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, Cached, ChangeSignal},
        lease,
        meta::{Meta, slim_metadata},
    },
    operator,
    reboot::model::{ledger::Ledger, reasons::Reason},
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

/// A NodeReboot with its whole status. The operator's cached form drops the message of a success.
#[derive(Clone, Debug, PartialEq, Deserialize, Resource)]
#[resource(inherit = NodeReboot)]
struct RequestProgress {
    #[serde(deserialize_with = "slim_metadata")]
    metadata: ObjectMeta,
    status: Option<NodeRebootStatus>,
}

impl Cached for RequestProgress {}

pub async fn wait(
    cluster: &Cluster,
    cluster_options: &ClusterOptions,
    options: &WaitOptions,
    requests: &[NodeReboot],
    goal: Phase,
) -> Result<(), CliError> {
    if requests.is_empty() {
        return Ok(());
    }
    if lease::has_leader(cluster, cluster_options.operator_namespace(), operator::reboot::NAME)
        .await
        .is_ok_and(|leads| !leads)
    {
        output::warn(&format!(
            "no operator holds the Lease in {}; no node is drained or rebooted until one does",
            cluster_options.operator_namespace()
        ));
    }
    if !options.wait {
        return Ok(());
    }
    let limit = options.timeout.unwrap_or(Duration::MAX);
    tokio::time::timeout(limit, follow(cluster, requests, goal)).await.unwrap_or_else(|_| {
        Err(CliError::Failed(format!(
            "not done after {}; the requests stay, see `keelson status`",
            show_duration(limit)
        )))
    })
}

async fn follow(cluster: &Cluster, requests: &[NodeReboot], goal: Phase) -> Result<(), CliError> {
    let signal = ChangeSignal::default();
    let mut changes = signal.subscribe();
    let cache = Cache::<RequestProgress>::watch(cluster, &ResourceRef::all::<NodeReboot>(), &signal);
    let mut progress = ProgressTable::new(row(["NODE", "PHASE", "DETAIL"]));
    let mut states: Vec<_> = requests.iter().map(|request| request.status.clone().unwrap_or_default()).collect();
    loop {
        let _ = changes.changed().await;
        if let Some(error) = cache.error().filter(|error| matches!(error.code(), 403 | 404)) {
            return Err(error.into());
        }
        if !cache.is_current() {
            continue;
        }
        for (request, state) in requests.iter().zip(&mut states).filter(|(_, state)| !state.phase.is_finished()) {
            match cache.get(request.name()).filter(|seen| seen.uid() == request.uid()) {
                Some(seen) => *state = seen.status.clone().unwrap_or_default(),
                None => (state.phase, state.message) = (Phase::Failed, "the NodeReboot was deleted".into()),
            }
        }
        let nodes = || requests.iter().map(|request| request.spec.node_name.as_str()).zip(&states);
        progress
            .show(nodes().map(|(node, state)| row([node, &format!("{:?}", state.phase), &state.message])).collect());

        // Behind a halt the rest would wait for ever, and a script should hear of it. A status can lag a resume.
        let halted = states.iter().any(|state| Reason::of(&state.reason) == Some(Reason::Halted))
            && Ledger::read(cluster).await?.failures().next().is_some();

        let is_settled = |phase: Phase, reason: &str| {
            phase == goal || phase.is_finished() || (Reason::of(reason) == Some(Reason::Halted) && halted)
        };
        if states.iter().all(|state| is_settled(state.phase, &state.reason)) {
            let unmet = nodes().filter(|(_, state)| state.phase != goal);
            let unmet: Vec<_> =
                unmet.map(|(node, state)| format!("{node}: {}", crate::text::one_line(&state.message))).collect();
            return if unmet.is_empty() { Ok(()) } else { Err(CliError::Failed(unmet.join("\n"))) };
        }
    }
}
