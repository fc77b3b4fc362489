//! `keelson status`. It runs the operator's own decisions on a live read, so it is right even while no operator runs.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Serialize;

use super::{
    Access, Failure,
    output::{self, Format, row},
};
use crate::{
    api::{
        NodeReboot,
        node_agent::Need,
        node_reboot::{BlockedPod, Phase},
        reboot_policy::RebootPolicyStatus,
    },
    cluster::{ApiError, Cluster, lease, stored::Stored},
    operator,
    reboot::{
        census,
        fleet::Fleet,
        forecast::{Forecaster, Outcome, PodForecast},
        holds::Standing,
        queue::{Entry, Place, Survey},
        summary,
    },
    text::counted,
};

const NODES_FORESEEN: usize = 10;

#[derive(clap::Args)]
pub struct Options {
    /// How to print
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Report {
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
    /// As `keelson plan` foresees them, for the front of the queue.
    would_block: Vec<PodForecast>,
}

pub async fn run(access: &Access, options: Options) -> Result<(), Failure> {
    let report = read(&access.connect().await?, access.operator_namespace(), None).await?;
    match options.output {
        Format::Json => output::say_json(&report),
        Format::Table => print(&report, access.operator_namespace()),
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
        .chain(blocked.chain(node.foreseen_blockers()).chain(absent).map(|line| format!("  ! {line}")))
        .collect())
}

/// Pods are read for the front of the queue, or else for the one node.
async fn read(cluster: &Cluster, namespace: &str, only: Option<&str>) -> Result<Report, ApiError> {
    let (fleet, leader) =
        futures::join!(Fleet::glance(cluster), lease::has_leader(cluster, namespace, operator::reboot::NAME));
    let mut fleet = fleet?;
    let blockers = look_ahead(cluster, namespace, &mut fleet, only).await.unwrap_or_else(|error| {
        output::warn(&format!("the order and the blockers of waiting nodes are not known: {error}"));
        BTreeMap::new()
    });
    let report = report(&fleet, blockers, leader.ok(), Timestamp::now());
    // The command is about to end, and freeing thousands of nodes would only hold up its answer.
    std::mem::forget(fleet);
    Ok(report)
}

type Blockers = BTreeMap<String, Vec<PodForecast>>;

async fn look_ahead(
    cluster: &Cluster,
    namespace: &str,
    fleet: &mut Fleet,
    only: Option<&str>,
) -> Result<Blockers, ApiError> {
    let survey = Survey::new(fleet, Timestamp::now());
    let waiting = survey.queue().into_iter().map(|entry| entry.request.clone());
    let front: Vec<_> =
        waiting.filter(|request| only.is_none_or(|only| request.spec.node_name == only)).take(NODES_FORESEEN).collect();
    if front.is_empty() {
        return Ok(Blockers::new());
    }
    let forecaster = Forecaster::read(cluster, namespace).await?;
    let leader = lease::leading_pod(cluster, namespace, operator::reboot::NAME).await.unwrap_or_default();
    let nodes = front
        .iter()
        .map(|request| request.spec.node_name.as_str())
        .chain(survey.busy.keys().copied().take(NODES_FORESEEN));
    let pods =
        try_join_all(nodes.map(async |node| census::pods_on(cluster, node).await.map(|pods| (node.to_owned(), pods))))
            .await?;
    let pods = BTreeMap::from_iter(pods);
    fleet.censuses =
        pods.iter().map(|(node, pods)| (node.clone(), forecaster.census(pods, leader.as_deref()))).collect();
    let blockers = front.iter().map(async |request| {
        let node = &request.spec.node_name;
        let mut forecast = forecaster.foresee(fleet, request, pods[node].clone()).await?;
        forecast.retain(|pod| pod.outcome == Outcome::Blocked);
        Ok((node.clone(), forecast))
    });
    try_join_all(blockers).await.map(Blockers::from_iter)
}

impl NodeReport {
    fn foreseen_blockers(&self) -> impl Iterator<Item = String> {
        let is_news = |pod: &&PodForecast| {
            !self.blocked_pods.iter().any(|known| (&known.namespace, &known.name) == (&pod.namespace, &pod.name))
        };
        self.would_block
            .iter()
            .filter(is_news)
            .map(|pod| format!("pod {}/{} would block: {}", pod.namespace, pod.name, pod.message))
    }
}

fn no_operator(namespace: &str) -> String {
    format!("no operator holds the Lease in {namespace}, so nothing moves; check its pods, or pass -n")
}

fn report(fleet: &Fleet, mut blockers: Blockers, operator_running: Option<bool>, now: Timestamp) -> Report {
    let survey = Survey::new(fleet, now);
    let queue = survey.queue();
    let mut waiting = BTreeMap::new();
    for (index, entry) in queue.iter().enumerate() {
        waiting.entry(entry.standing.node.title()).or_insert((index + 1, entry));
    }
    // Of a node's requests, the one in its turn, or else the latest.
    let mut latest: Vec<&NodeReboot> = fleet.requests.iter().map(|request| &**request).collect();
    latest.sort_by_key(|request| request.turn().is_some());
    let latest: BTreeMap<_, _> = latest.into_iter().map(|request| (request.spec.node_name.as_str(), request)).collect();

    let node_report = |(name, node): (&String, &std::sync::Arc<_>)| {
        node_report(&survey.standing(node), latest.get(name.as_str()).copied(), waiting.get(name.as_str()).copied())
    };
    let mut nodes: Vec<_> = fleet.nodes.iter().map(node_report).collect();
    nodes.iter_mut().for_each(|node| node.would_block = blockers.remove(&node.name).unwrap_or_default());
    let can_go = |entry: &&Entry| match &entry.place {
        Place::Starts | Place::Undecided => true,
        Place::Held(hold) => hold.fleet_wide || hold.reason == crate::reboot::reasons::QUEUED,
        Place::SetBack => false,
    };
    let policies = summary::statuses(&survey, &queue).into_iter();
    Report {
        operator_running,
        policies: policies
            .map(|(policy, status)| PolicyReport { name: policy.source.title().into(), status })
            .collect(),
        next: queue.iter().find(can_go).map(|entry| entry.standing.node.title().into()),
        nodes_without_agent: nodes.iter().filter(|node| !node.agent_running).map(|node| node.name.clone()).collect(),
        nodes,
    }
}

fn node_report(standing: &Standing, latest: Option<&NodeReboot>, waiting: Option<(usize, &Entry)>) -> NodeReport {
    let agent_report = standing.agent.and_then(|agent| agent.report_for(standing.node.boot_id()));
    let absence = standing.agent_absence();
    let mut report = NodeReport {
        name: standing.node.title().into(),
        policy: standing.governor.policy.name().map(Into::into),
        agent_running: absence.is_none(),
        need: standing.need().unwrap_or_default(),
        need_since: agent_report.and_then(|report| report.need_since.clone()),
        ..NodeReport::default()
    };
    let failed = |request: &&NodeReboot| request.phase() == Phase::Failed && request.means(standing.node.id());
    let in_turn = latest.filter(|request| request.turn().is_some());
    let waiting = waiting.filter(|_| in_turn.is_none());
    match in_turn.or(waiting.map(|(_, entry)| &**entry.request)).or(latest.filter(failed)) {
        Some(request) => {
            let status = request.status.clone().unwrap_or_default();
            (report.request, report.phase) = (Some(request.title().into()), Some(status.phase));
            (report.reason, report.message, report.blocked_pods) = (status.reason, status.message, status.blocked_pods);
        }
        None => {
            let remark = agent_report.map(|report| report.message.clone());
            let restraint = standing.restraint().filter(|_| report.need == Need::Required);
            let dispute = standing.dispute().map(|hold| hold.message);
            let release = format!("It stays cordoned until `keelson release {}`", report.name);
            let failure = standing.node.failed_check().map(|check| format!("{check}. {release}"));
            report.message = failure.or(absence).or(restraint).or(dispute).or(remark).unwrap_or_default();
        }
    }
    if let Some((position, entry)) = waiting {
        report.position = Some(position);
        match &entry.place {
            Place::Held(hold) => (report.reason, report.message) = (hold.reason.into(), hold.message.clone()),
            Place::Starts | Place::Undecided => report.message = "nothing holds it".into(),
            Place::SetBack => {}
        }
    }
    report
}

fn print(report: &Report, namespace: &str) {
    if report.operator_running == Some(false) {
        output::warn(&no_operator(namespace));
    }
    let mut policies = vec![row(["POLICY", "NODES", "NEED REBOOT", "IN TURN", "NEXT WINDOW", "STATE", "DETAIL"])];
    policies.extend(report.policies.iter().map(|PolicyReport { name, status }| {
        let window = status.next_window.as_ref().map_or_else(|| "now".into(), |opens| opens.0.to_string());
        let counts = [status.nodes, status.need_reboot, status.in_turn].map(|count| count.to_string());
        row([name, &counts[0], &counts[1], &counts[2], &window, &status.state, &status.message])
    }));
    match report.policies.is_empty() {
        true => output::say("There is no RebootPolicy, so nodes reboot only on request."),
        false => output::table(&policies).into_iter().for_each(output::say),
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
    output::say("");
    output::table(&nodes).into_iter().for_each(output::say);
    if unlisted > 0 {
        output::say(format!("{} need nothing; `-o json` lists all.", counted(unlisted, "more node")));
    }
    output::say_all(
        listed.iter().flat_map(|node| node.foreseen_blockers().map(|line| format!("{}: {line}", node.name))),
    );
    if let Some(next) = &report.next {
        output::say("");
        output::say(format!("Next: {next}"));
    }
}
