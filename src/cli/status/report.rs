//! What `keelson status` shows. It runs the operator's own decisions on a live read, so it is right even while no operator runs.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    NodeReboot,
    node_agent::Need,
    node_reboot::{BlockedPod, Phase},
    node_upgrade::{FailedJob, NodeUpgradeStatus},
    reboot_policy::RebootPolicyStatus,
};
use serde::Serialize;

use super::roll::RollSummary;
use crate::{
    cli::output,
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
            upgrade_status,
        },
    },
};

const NODES_PLANNED: usize = 10;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReport {
    /// Absent if the Lease may not be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub operator_running: Option<bool>,
    /// Absent while no node waits or has its turn.
    pub roll: Option<RollSummary>,
    pub policies: Vec<Named<RebootPolicyStatus>>,
    pub upgrades: Vec<Named<NodeUpgradeStatus>>,
    pub nodes: Vec<NodeReport>,
    pub next: Option<String>,
    pub nodes_without_agent: Vec<String>,
}

#[derive(Serialize)]
pub struct Named<S> {
    pub name: String,
    #[serde(flatten)]
    pub status: S,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeReport {
    pub name: String,
    pub policy: Option<String>,
    pub agent_running: bool,
    pub need: Need,
    pub need_since: Option<Time>,
    pub request: Option<String>,
    pub phase: Option<Phase>,
    pub phase_since: Option<Time>,
    /// The NodeUpgrade that its turn runs, or that is due.
    pub upgrade: Option<String>,
    /// The condition of a repair rule that it has.
    pub fault: Option<String>,
    pub failed_job: Option<Box<FailedJob>>,
    /// From 1, among the nodes that wait.
    pub position: Option<usize>,
    pub reason: String,
    pub message: String,
    pub blocked_pods: Vec<BlockedPod>,
    /// As `keelson plan` predicts them, for the front of the queue.
    pub would_block: Vec<PodPlan>,
}

/// Pods are read for the front of the queue, or else for the one node.
pub async fn read(cluster: &Cluster, namespace: &str, only: Option<&str>) -> Result<(StatusReport, Fleet), ApiError> {
    let (fleet, leader) =
        futures::join!(Fleet::read_cached(cluster), lease::has_leader(cluster, namespace, operator::reboot::NAME));
    let mut fleet = fleet?;
    let blockers = plan_front_of_queue(cluster, namespace, &mut fleet, only).await.unwrap_or_else(|error| {
        output::warn(&format!("the order and the blockers of waiting nodes are not known: {error}"));
        BTreeMap::new()
    });
    Ok((report(&fleet, blockers, leader.ok(), Timestamp::now()), fleet))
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
    pub fn expected_blockers(&self) -> impl Iterator<Item = String> {
        let is_unreported = |pod: &&PodPlan| {
            !self.blocked_pods.iter().any(|known| (&known.namespace, &known.name) == (&pod.namespace, &pod.name))
        };
        self.would_block
            .iter()
            .filter(is_unreported)
            .map(|pod| format!("pod {}/{} would block: {}", pod.namespace, pod.name, pod.message))
    }
}

pub fn no_operator(namespace: &str) -> String {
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
        roll: RollSummary::of(&pass, &queue),
        // The operator knows more, such as that it may not read the PodTemplates.
        upgrades: (upgrade_status::statuses(&pass, &queue).into_iter())
            .map(|(upgrade, own)| {
                let stored = upgrade.source.status.clone().filter(|_| operator_running != Some(false));
                Named { name: upgrade.name().into(), status: stored.unwrap_or(own) }
            })
            .collect(),
        policies: policies.map(|(policy, status)| Named { name: policy.source.name().into(), status }).collect(),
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
        upgrade: node_state.due_upgrades().next().map(|upgrade| upgrade.name().into()),
        fault: node_state.faults().next().map(|(rule, _)| rule.fault.to_string()),
        ..NodeReport::default()
    };
    let failed = |request: &&NodeReboot| request.phase() == Phase::Failed && request.is_for_node(node_state.node.uid());
    let in_turn = latest.filter(|request| request.turn().is_some());
    let waiting = waiting.filter(|_| in_turn.is_none());
    match in_turn.or(waiting.map(|(_, entry)| &**entry.request)).or(latest.filter(failed)) {
        Some(request) => {
            let status = request.status.clone().unwrap_or_default();
            (report.request, report.phase) = (Some(request.name().into()), Some(status.phase));
            (report.phase_since, report.failed_job) = (request.phase_since().cloned(), status.failed_job);
            report.upgrade = request.turn().and(request.upgrade()).map(|it| it.name.clone()).or(report.upgrade);
            (report.reason, report.message, report.blocked_pods) = (status.reason, status.message, status.blocked_pods);
        }
        None => {
            let note =
                needs.map(|it| if report.need == Need::Required { it.cause() } else { it.agent_message() }.into());
            let why_not_automatic =
                node_state.why_not_automatic().filter(|_| report.need == Need::Required || report.upgrade.is_some());
            let conflict = node_state.conflict().map(|blocker| blocker.message);
            let release = format!("It stays cordoned until `keelson release {}`", report.name);
            let failure = node_state.node.failed_check().map(|check| format!("{check}. {release}"));
            let problem = failure.or_else(|| node_state.fault_message()).or(absence);
            report.message = problem.or(why_not_automatic).or(conflict).or(note).unwrap_or_default();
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
