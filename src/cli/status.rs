//! `keelson status`. It runs the operator's own decisions on a live read, so it is right even while no operator runs.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    NodeReboot,
    node_agent::Need,
    node_reboot::{BlockedPod, Phase},
    reboot_policy::RebootPolicyStatus,
};
use serde::Serialize;

use super::{
    error::CliError,
    options::ClusterOptions,
    output::{self, OutputFormat, row},
};
use crate::{
    cluster::{ApiError, Cluster, lease, meta::Meta},
    operator,
    reboot::{
        commands::plan::{Planner, PodOutcome, PodPlan},
        controller::reads,
        model::reasons::Reason,
        schedule::{
            blockers::NodeState,
            fleet::Fleet,
            pass::Pass,
            policy_status,
            queue::{QueueEntry, QueueState},
        },
    },
    text::counted,
};

const NODES_PLANNED: usize = 10;

#[derive(clap::Args)]
pub struct StatusOptions {
    /// How to print
    #[arg(short, long, value_enum, default_value = "table")]
    output: OutputFormat,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusReport {
    /// Absent if the Lease may not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    operator_running: Option<bool>,
    policies: Vec<PolicyReport>,
    nodes: Vec<NodeReport>,
    next: Option<String>,
    nodes_without_agent: Vec<String>,
}

#[derive(Serialize)]
struct PolicyReport {
    name: String,
    #[serde(flatten)]
    status: RebootPolicyStatus,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct NodeReport {
    name: String,
    policy: Option<String>,
    agent_running: bool,
    need: Need,
    need_since: Option<Time>,
    request: Option<String>,
    phase: Option<Phase>,
    /// From 1, among the nodes that wait.
    position: Option<usize>,
    reason: String,
    message: String,
    blocked_pods: Vec<BlockedPod>,
    /// As `keelson plan` predicts them, for the front of the queue.
    would_block: Vec<PodPlan>,
}

pub async fn run(cluster_options: &ClusterOptions, options: StatusOptions) -> Result<(), CliError> {
    let report = read(&cluster_options.connect().await?, cluster_options.operator_namespace(), None).await?;
    match options.output {
        OutputFormat::Json => output::print_json(&report),
        OutputFormat::Table => print(&report, cluster_options.operator_namespace()),
    }
    Ok(())
}

/// What one node's reboot waits for, as lines. None if it needs none.
pub async fn of_node(cluster: &Cluster, namespace: &str, name: &str) -> Result<Vec<String>, ApiError> {
    let report = read(cluster, namespace, Some(name)).await?;
    let Some(node) = report.nodes.iter().find(|node| node.name == name && !node.message.is_empty()) else {
        return Ok(Vec::new());
    };
    let head = match (&node.request, node.phase) {
        (Some(request), Some(phase)) => format!("NodeReboot/{request} is {phase:?}: {}", node.message),
        _ => format!("reboot: {}", node.message),
    };
    let blocked = node
        .blocked_pods
        .iter()
        .skip(1)
        .map(|pod| format!("pod {}/{} cannot leave: {}", pod.namespace, pod.name, pod.message));
    let absent = (report.operator_running == Some(false) && node.request.is_some()).then(|| no_operator(namespace));
    Ok([head]
        .into_iter()
        .chain(blocked.chain(node.expected_blockers()).chain(absent).map(|line| format!("  ! {line}")))
        .collect())
}

/// Pods are read for the front of the queue, or else for the one node.
async fn read(cluster: &Cluster, namespace: &str, only: Option<&str>) -> Result<StatusReport, ApiError> {
    let (fleet, leader) =
        futures::join!(Fleet::read_cached(cluster), lease::has_leader(cluster, namespace, operator::reboot::NAME));
    let mut fleet = fleet?;
    let blockers = plan_front_of_queue(cluster, namespace, &mut fleet, only).await.unwrap_or_else(|error| {
        output::warn(&format!("the order and the blockers of waiting nodes are not known: {error}"));
        BTreeMap::new()
    });
    let report = report(&fleet, blockers, leader.ok(), Timestamp::now());
    // The command is about to end, and freeing thousands of nodes would only hold up its answer.
    std::mem::forget(fleet);
    Ok(report)
}

type Blockers = BTreeMap<String, Vec<PodPlan>>;

async fn plan_front_of_queue(
    cluster: &Cluster,
    namespace: &str,
    fleet: &mut Fleet,
    only: Option<&str>,
) -> Result<Blockers, ApiError> {
    let pass = Pass::new(fleet, Timestamp::now());
    let waiting = pass.queue().into_iter().map(|entry| entry.request.clone());
    let front: Vec<_> =
        waiting.filter(|request| only.is_none_or(|only| request.spec.node_name == only)).take(NODES_PLANNED).collect();
    if front.is_empty() {
        return Ok(Blockers::new());
    }
    let planner = Planner::read(cluster, namespace).await?;
    let leader = lease::leading_pod(cluster, namespace, operator::reboot::NAME).await.unwrap_or_default();
    let nodes = front
        .iter()
        .map(|request| request.spec.node_name.as_str())
        .chain(pass.busy.keys().copied().take(NODES_PLANNED));
    let pods =
        try_join_all(nodes.map(async |node| reads::pods_on(cluster, node).await.map(|pods| (node.to_owned(), pods))))
            .await?;
    let pods = BTreeMap::from_iter(pods);
    fleet.pdb_usages = pods.iter().map(|(node, pods)| (node.clone(), planner.usage(pods, leader.as_deref()))).collect();
    let blockers = front.iter().map(async |request| {
        let node = &request.spec.node_name;
        let mut pod_plans = planner.plan(fleet, request, pods[node].clone()).await?;
        pod_plans.retain(|pod| pod.outcome == PodOutcome::Blocked);
        Ok((node.clone(), pod_plans))
    });
    try_join_all(blockers).await.map(Blockers::from_iter)
}

impl NodeReport {
    fn expected_blockers(&self) -> impl Iterator<Item = String> {
        let is_unreported = |pod: &&PodPlan| {
            !self.blocked_pods.iter().any(|known| (&known.namespace, &known.name) == (&pod.namespace, &pod.name))
        };
        self.would_block
            .iter()
            .filter(is_unreported)
            .map(|pod| format!("pod {}/{} would block: {}", pod.namespace, pod.name, pod.message))
    }
}

fn no_operator(namespace: &str) -> String {
    format!("no operator holds the Lease in {namespace}, so no node is drained or rebooted; check its pods, or pass -n")
}

fn report(fleet: &Fleet, mut blockers: Blockers, operator_running: Option<bool>, now: Timestamp) -> StatusReport {
    let pass = Pass::new(fleet, now);
    let queue = pass.queue();
    let mut waiting = BTreeMap::new();
    for (index, entry) in queue.iter().enumerate() {
        waiting.entry(entry.node_state.node.name()).or_insert((index + 1, entry));
    }
    // Of a node's requests, the one in its turn, or else the latest.
    let mut latest: Vec<&NodeReboot> = fleet.requests.iter().map(|request| &**request).collect();
    latest.sort_by_key(|request| request.turn().is_some());
    let latest: BTreeMap<_, _> = latest.into_iter().map(|request| (request.spec.node_name.as_str(), request)).collect();

    let node_report = |(name, node): (&String, &std::sync::Arc<_>)| {
        node_report(&pass.node_state(node), latest.get(name.as_str()).copied(), waiting.get(name.as_str()).copied())
    };
    let mut nodes: Vec<_> = fleet.nodes.iter().map(node_report).collect();
    nodes.iter_mut().for_each(|node| node.would_block = blockers.remove(&node.name).unwrap_or_default());
    let can_go = |entry: &&QueueEntry| match &entry.state {
        QueueState::Starts | QueueState::Undecided => true,
        QueueState::Held(blocker) => blocker.fleet_wide || blocker.reason == Reason::Queued,
        QueueState::SetBack => false,
    };
    let policies = policy_status::statuses(&pass, &queue).into_iter();
    StatusReport {
        operator_running,
        policies: policies.map(|(policy, status)| PolicyReport { name: policy.source.name().into(), status }).collect(),
        next: queue.iter().find(can_go).map(|entry| entry.node_state.node.name().into()),
        nodes_without_agent: nodes.iter().filter(|node| !node.agent_running).map(|node| node.name.clone()).collect(),
        nodes,
    }
}

fn node_report(
    node_state: &NodeState,
    latest: Option<&NodeReboot>,
    waiting: Option<(usize, &QueueEntry)>,
) -> NodeReport {
    let needs = node_state.needs();
    let absence = node_state.agent_absence();
    let mut report = NodeReport {
        name: node_state.node.name().into(),
        policy: node_state.policy_match.policy.name().map(Into::into),
        agent_running: absence.is_none(),
        need: node_state.need().unwrap_or_default(),
        need_since: needs.and_then(|needs| needs.since().cloned()),
        ..NodeReport::default()
    };
    let failed = |request: &&NodeReboot| request.phase() == Phase::Failed && request.is_for_node(node_state.node.uid());
    let in_turn = latest.filter(|request| request.turn().is_some());
    let waiting = waiting.filter(|_| in_turn.is_none());
    match in_turn.or(waiting.map(|(_, entry)| &**entry.request)).or(latest.filter(failed)) {
        Some(request) => {
            let status = request.status.clone().unwrap_or_default();
            (report.request, report.phase) = (Some(request.name().into()), Some(status.phase));
            (report.reason, report.message, report.blocked_pods) = (status.reason, status.message, status.blocked_pods);
        }
        None => {
            let note = needs.map(|needs| needs.agent_message().into());
            let why_not_automatic = node_state.why_not_automatic().filter(|_| report.need == Need::Required);
            let conflict = node_state.conflict().map(|blocker| blocker.message);
            let release = format!("It stays cordoned until `keelson release {}`", report.name);
            let failure = node_state.node.failed_check().map(|check| format!("{check}. {release}"));
            report.message = failure.or(absence).or(why_not_automatic).or(conflict).or(note).unwrap_or_default();
        }
    }
    if let Some((position, entry)) = waiting {
        report.position = Some(position);
        match &entry.state {
            QueueState::Held(blocker) => {
                (report.reason, report.message) = (blocker.reason.into(), blocker.message.clone())
            }
            QueueState::Undecided if !entry.node_state.policy_match.policy.gates.is_empty() => {
                report.message = "it starts if its policy's gates are open".into()
            }
            QueueState::Starts | QueueState::Undecided => report.message = "nothing blocks it".into(),
            QueueState::SetBack => {}
        }
    }
    report
}

fn print(report: &StatusReport, namespace: &str) {
    if report.operator_running == Some(false) {
        output::warn(&no_operator(namespace));
    }
    let mut policies = vec![row(["POLICY", "NODES", "NEED REBOOT", "IN TURN", "NEXT WINDOW", "STATE", "DETAIL"])];
    policies.extend(report.policies.iter().map(|PolicyReport { name, status }| {
        let window = status.next_window.as_ref().map_or_else(
            || if Reason::of(&status.state) == Some(Reason::Stalled) { "-" } else { "now" }.into(),
            |opens| opens.0.to_string(),
        );
        let counts = [status.nodes, status.need_reboot, status.in_turn].map(|count| count.to_string());
        row([name, &counts[0], &counts[1], &counts[2], &window, &status.state, &status.message])
    }));
    match report.policies.is_empty() {
        true => output::print("There is no RebootPolicy, so nodes reboot only on request."),
        false => output::table(&policies).into_iter().for_each(output::print),
    }

    /// Past this many, nodes with nothing to report are only counted.
    const QUIET_NODES_LISTED: usize = 20;
    let (quiet, mut listed): (Vec<_>, Vec<_>) =
        report.nodes.iter().partition(|node| node.message.is_empty() && node.phase.is_none());
    listed.sort_by_key(|node| (node.phase.is_none(), node.position));
    let unlisted = if quiet.len() > QUIET_NODES_LISTED { quiet.len() } else { 0 };
    listed.extend(quiet.into_iter().skip(unlisted));
    let mut nodes = vec![row(["NODE", "POLICY", "REBOOT", "AGENT", "PHASE", "DETAIL"])];
    nodes.extend(listed.iter().map(|node| {
        let need = match node.need {
            Need::Required => "required",
            Need::NotRequired => "no",
            Need::Unknown => "cannot tell",
        };
        let phase = match (node.phase, node.position) {
            (Some(phase), Some(position)) => format!("{phase:?} #{position}"),
            (Some(phase), None) => format!("{phase:?}"),
            (None, _) => "-".into(),
        };
        let agent = if node.agent_running { "running" } else { "missing" };
        row([&node.name, node.policy.as_deref().unwrap_or("-"), need, agent, &phase, &node.message])
    }));
    output::print("");
    output::table(&nodes).into_iter().for_each(output::print);
    if unlisted > 0 {
        output::print(format!("{} need nothing; `-o json` lists all.", counted(unlisted, "more node")));
    }
    output::print_all(
        listed.iter().flat_map(|node| node.expected_blockers().map(|line| format!("{}: {line}", node.name))),
    );
    if let Some(next) = &report.next {
        output::print("");
        output::print(format!("Next: {next}"));
    }
}
