//! `keelson plan`.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use keelson_api::{NodeReboot, node_agent::Need, node_reboot::NodeRebootSpec, values::stored_time};
use serde::Serialize;

use super::{
    error::CliError,
    options::ClusterOptions,
    output::{self, OutputFormat, row},
};
use crate::{
    cluster::{lease, meta::Meta},
    operator,
    reboot::{
        commands::plan::{ClusterPods, Planner, PodOutcome, PodPlan},
        model::reasons::Reason,
        schedule::{
            estimate::{self, Estimate},
            fleet::Fleet,
            pass::Pass,
            queue::{QueueEntry, QueueState},
        },
    },
};

#[derive(clap::Args)]
pub struct PlanOptions {
    /// The nodes. Default: those that wait for or need a reboot, or else all
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// List the workloads that any tool's drain would take down, and which of them surge saves. It needs nothing
    /// installed. Nodes that are named are drained together, and -n looks at one namespace
    #[arg(long)]
    surge_only: bool,
    /// How to print
    #[arg(short, long, value_enum, default_value = "table")]
    output: OutputFormat,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct RollPlan {
    /// In the order in which they would go.
    nodes: Vec<NodePlan>,
    /// If nothing blocks.
    estimated_finish: Option<Timestamp>,
    /// What the estimate rests on.
    estimate_basis: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NodePlan {
    name: String,
    policy: Option<String>,
    /// What keeps it from starting, besides the queue.
    held_by: Option<String>,
    /// The NodeUpgrade that its turn runs.
    #[serde(skip_serializing_if = "Option::is_none")]
    upgrade: Option<String>,
    /// The repair that its turn is.
    #[serde(skip_serializing_if = "Option::is_none")]
    repair: Option<String>,
    pods: Vec<PodPlan>,
}

pub async fn run(cluster_options: &ClusterOptions, options: PlanOptions) -> Result<(), CliError> {
    let named = Vec::from_iter(options.nodes.iter().map(|name| name.strip_prefix("node/").unwrap_or(name).to_owned()));
    if options.surge_only {
        return super::plan_surge::run(cluster_options, &named, options.output).await;
    }
    let (cluster, namespace) = (cluster_options.connect().await?, cluster_options.operator_namespace());
    let (mut fleet, planner, cluster_pods) = futures::try_join!(
        Fleet::read_cached(&cluster),
        Planner::read(&cluster, namespace),
        ClusterPods::read(&cluster)
    )?;
    if let Some(unknown) = named.iter().find(|node| !fleet.nodes.contains_key(*node)) {
        return Err(CliError::Failed(format!("node {unknown} was not found; check the name with `kubectl get nodes`")));
    }
    let (leader, pods) = (
        lease::leading_pod(&cluster, namespace, operator::reboot::NAME).await.unwrap_or_default(),
        cluster_pods.by_node(),
    );
    let pods_on = |node: &str| pods.get(node).cloned().unwrap_or_default();
    fleet.pdb_usages =
        fleet.nodes.keys().map(|node| (node.clone(), planner.usage(&pods_on(node), leader.as_deref()))).collect();
    suppose_requests(&mut fleet, &named);

    let pass = Pass::new(&fleet, Timestamp::now());
    let queue = pass.queue();
    let under_way = fleet.requests.iter().filter(|request| request.turn().is_some()).map(|request| (request, None));
    let mut turns: Vec<_> = under_way.chain(queue.iter().map(|entry| (entry.request, held_by(entry)))).collect();
    turns.retain(|(request, _)| named.is_empty() || named.contains(&request.spec.node_name));
    let Estimate { end: estimated_finish, basis: estimate_basis } =
        estimate::of(&pass, turns.iter().map(|(request, _)| &***request));
    let plans = stream::iter(turns).map(async |(request, held_by)| {
        let name = request.spec.node_name.clone();
        let policy = fleet.policies.governing(fleet.node_of(request)).policy.name().map(Into::into);
        let due = fleet.node_of(request).and_then(|node| pass.node_state(node).upgrade_for(request));
        let upgrade = if request.is_waiting() { due.map(|(it, _)| &it.reference) } else { request.upgrade() }
            .map(|it| it.name.clone());
        planner.plan(&fleet, request, pods_on(&name)).await.map(|pods| NodePlan {
            name,
            policy,
            held_by,
            upgrade,
            repair: request.spec.fault.as_ref().map(|fault| format!("{:?} for {fault}", request.spec.action)),
            pods,
        })
    });
    let mut nodes: Vec<NodePlan> = plans.buffered(8).try_collect().await?;
    cluster_pods.find_room(nodes.iter_mut().map(|node| &mut node.pods));

    let plan = RollPlan { nodes, estimated_finish, estimate_basis };
    match options.output {
        OutputFormat::Json => output::print_json(&plan),
        OutputFormat::Table => print(&plan),
    }
    Ok(())
}

/// Gives each node that is asked about a request, as if somebody had just made one.
fn suppose_requests(fleet: &mut Fleet, named: &[String]) {
    let pass = Pass::new(fleet, Timestamp::now());
    let queue = pass.queue();
    let has_request =
        |node: &str| pass.busy.contains_key(node) || queue.iter().any(|entry| entry.node_state.node.name() == node);
    let is_in_need = |node: &str| {
        let node_state = pass.node_state(&fleet.nodes[node]);
        node_state.need() == Some(Need::Required)
            || node_state.due_upgrades().next().is_some()
            || node_state.due_fault().is_some()
    };
    let is_anything_due = fleet.nodes.keys().any(|node| has_request(node) || is_in_need(node));
    let is_asked =
        |node: &&String| if named.is_empty() { !is_anything_due || is_in_need(node) } else { named.contains(node) };
    let request = |node: &String| {
        let node_state = pass.node_state(&fleet.nodes[node]);
        let reboot = NodeRebootSpec { node_name: node.clone(), ..NodeRebootSpec::default() };
        let mut request =
            NodeReboot::new(node, node_state.due_fault().map_or(reboot, |rule| node_state.repair_spec(rule)));
        let report = fleet.agents.get(node).and_then(|agent| agent.status.as_ref()).filter(|_| is_in_need(node));
        request.metadata.creation_timestamp =
            report.and_then(|report| report.need_since.clone()).or(Some(stored_time(pass.now)));
        Arc::new(request)
    };
    let supposed: Vec<_> = fleet.nodes.keys().filter(is_asked).filter(|node| !has_request(node)).map(request).collect();
    drop(queue);
    fleet.requests.extend(supposed);
}

fn held_by(entry: &QueueEntry) -> Option<String> {
    match &entry.state {
        _ if entry.request.spec.fault.is_some()
            && entry.node_state.why_no_repair(entry.request.spec.action).is_some() =>
        {
            entry.node_state.fault_message()
        }
        QueueState::Held(blocker) if blocker.reason != Reason::Queued => Some(blocker.message.clone()),
        QueueState::SetBack => entry.request.status.as_ref().map(|status| status.message.clone()),
        _ => None,
    }
}

fn describe(pod: &PodPlan) -> String {
    let outage =
        pod.takes_down.as_ref().map(|workload| format!("{workload} will be down until a pod of it is ready again"));
    let notes = [
        (true, outage.as_deref().unwrap_or_default()),
        (true, pod.message.as_str()),
        (pod.loses_empty_dir, "it loses its emptyDir"),
        (pod.no_room_elsewhere, "it has no room elsewhere"),
    ];
    notes
        .iter()
        .filter(|(applies, note)| *applies && !note.is_empty())
        .map(|(_, note)| *note)
        .collect::<Vec<_>>()
        .join("; ")
}

fn print(plan: &RollPlan) {
    for (index, node) in plan.nodes.iter().enumerate() {
        output::print(format!(
            "{}. {} ({})",
            index + 1,
            node.name,
            node.policy.as_deref().map_or("no policy".into(), |name| format!("policy {name}"))
        ));
        node.held_by.iter().for_each(|blocker| output::print(format!("   held: {blocker}")));
        node.upgrade.iter().for_each(|upgrade| output::print(format!("   runs NodeUpgrade {upgrade}")));
        node.repair.iter().for_each(|repair| output::print(format!("   repair: {repair}")));
        let pod_row = |pod: &PodPlan| {
            row([
                "",
                &format!("{}/{}", pod.namespace, pod.name),
                &format!("{:?}", pod.outcome).to_lowercase(),
                &describe(pod),
            ])
        };
        output::print_all(output::table(&Vec::from_iter(node.pods.iter().map(pod_row))));
        output::print("");
    }
    let is_obstructed = (plan.nodes.iter())
        .any(|node| node.held_by.is_some() || node.pods.iter().any(|pod| pod.outcome == PodOutcome::Blocked));
    match plan.estimated_finish {
        Some(end) => output::print(format!(
            "Estimated finish{}: {end}, from {}.",
            if is_obstructed { ", once nothing blocks" } else { "" },
            plan.estimate_basis
        )),
        None => output::print("No turn would start."),
    }
}
