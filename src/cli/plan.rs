//! `keelson plan`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use serde::Serialize;

use super::{
    Access, Failure,
    output::{self, Format, row},
};
use crate::{
    api::{
        NodeReboot,
        node_agent::Need,
        node_reboot::NodeRebootSpec,
        values::{show_duration, stored_time},
    },
    cluster::{lease, stored::Stored},
    operator,
    reboot::{
        fleet::Fleet,
        forecast::{self, Forecaster, Inventory, Outcome, PodForecast},
        queue::{Entry, Place, Survey},
        reasons,
    },
    text::counted,
};

/// For a policy with no finished reboot on record.
const ASSUMED_TURN: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Options {
    /// The nodes. Default: those that wait for or need a reboot, or else all
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// How to print
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Plan {
    /// In the order in which they would go.
    nodes: Vec<NodePlan>,
    /// If nothing holds or blocks.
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
    pods: Vec<PodForecast>,
}

pub async fn run(access: &Access, options: Options) -> Result<(), Failure> {
    let (cluster, namespace) = (access.connect().await?, access.operator_namespace());
    let (mut fleet, forecaster, inventory) =
        futures::try_join!(Fleet::glance(&cluster), Forecaster::read(&cluster, namespace), Inventory::read(&cluster))?;
    if let Some(unknown) = options.nodes.iter().find(|node| !fleet.nodes.contains_key(*node)) {
        return Err(Failure::Failed(format!("node {unknown} was not found; check the name with `kubectl get nodes`")));
    }
    let (leader, pods) = (
        lease::leading_pod(&cluster, namespace, operator::reboot::NAME).await.unwrap_or_default(),
        inventory.by_node(),
    );
    let pods_on = |node: &str| pods.get(node).cloned().unwrap_or_default();
    fleet.censuses =
        fleet.nodes.keys().map(|node| (node.clone(), forecaster.census(&pods_on(node), leader.as_deref()))).collect();
    suppose_requests(&mut fleet, &options.nodes);

    let survey = Survey::new(&fleet, Timestamp::now());
    let queue = survey.queue();
    let under_way = fleet.requests.iter().filter(|request| request.turn().is_some()).map(|request| (request, None));
    let mut turns: Vec<_> = under_way.chain(queue.iter().map(|entry| (entry.request, held_by(entry)))).collect();
    turns.retain(|(request, _)| options.nodes.is_empty() || options.nodes.contains(&request.spec.node_name));
    let plans = stream::iter(turns).map(async |(request, held_by)| {
        let name = request.spec.node_name.clone();
        let policy = fleet.policies.governing(fleet.node_of(request)).policy.name().map(Into::into);
        forecaster.foresee(&fleet, request, pods_on(&name)).await.map(|pods| NodePlan { name, policy, held_by, pods })
    });
    let mut nodes: Vec<NodePlan> = plans.buffered(8).try_collect().await?;
    inventory.find_room(nodes.iter_mut().map(|node| &mut node.pods));

    let (estimated_finish, estimate_basis) = estimate(&survey, &nodes);
    let plan = Plan { nodes, estimated_finish, estimate_basis };
    match options.output {
        Format::Json => output::say_json(&plan),
        Format::Table => print(&plan),
    }
    Ok(())
}

/// Gives each node that is asked about a request, as if somebody had just made one.
fn suppose_requests(fleet: &mut Fleet, named: &[String]) {
    let survey = Survey::new(fleet, Timestamp::now());
    let queue = survey.queue();
    let has_request =
        |node: &str| survey.busy.contains_key(node) || queue.iter().any(|entry| entry.standing.node.title() == node);
    let is_in_need = |node: &str| survey.standing(&fleet.nodes[node]).need() == Some(Need::Required);
    let is_anything_due = fleet.nodes.keys().any(|node| has_request(node) || is_in_need(node));
    let is_asked =
        |node: &&String| if named.is_empty() { !is_anything_due || is_in_need(node) } else { named.contains(node) };
    let request = |node: &String| {
        let mut request =
            NodeReboot::new(node, NodeRebootSpec { node_name: node.clone(), ..NodeRebootSpec::default() });
        let report = fleet.agents.get(node).and_then(|agent| agent.status.as_ref()).filter(|_| is_in_need(node));
        request.metadata.creation_timestamp =
            report.and_then(|report| report.need_since.clone()).or(Some(stored_time(survey.now)));
        Arc::new(request)
    };
    let supposed: Vec<_> = fleet.nodes.keys().filter(is_asked).filter(|node| !has_request(node)).map(request).collect();
    drop(queue);
    fleet.requests.extend(supposed);
}

fn held_by(entry: &Entry) -> Option<String> {
    match &entry.place {
        Place::Held(hold) if hold.reason != reasons::QUEUED => Some(hold.message.clone()),
        Place::SetBack => entry.request.status.as_ref().map(|status| status.message.clone()),
        _ => None,
    }
}

/// That of the policy which ends last.
fn estimate(survey: &Survey, nodes: &[NodePlan]) -> (Option<Timestamp>, String) {
    let (mut turns, pools) = (BTreeMap::new(), survey.pools());
    for node in nodes {
        let policy = survey.fleet.policies.governing(survey.fleet.nodes.get(&node.name).map(Arc::as_ref)).policy;
        turns.entry(policy.uid()).or_insert((policy, 0)).1 += 1;
    }
    let ends = turns.into_values().map(|(policy, turns)| {
        let (at_once, _) = policy.limits(pools.get(policy.uid()).map_or(0, |pool| pool.headcount.nodes));
        let (each, source) =
            survey.typical_turn(policy).map_or((ASSUMED_TURN, "assumed"), |typical| (typical, "the median on record"));
        let end = forecast::finish(policy, turns, at_once, each, stored_time(survey.now).0);
        (end, format!("{} of {} each ({source}), {at_once} at a time", counted(turns, "turn"), show_duration(each)))
    });
    ends.max().unwrap_or_default()
}

fn describe(pod: &PodForecast) -> String {
    let outage =
        pod.takes_down.as_ref().map(|workload| format!("{workload} will be down until a pod of it is ready again"));
    let remarks = [
        (true, outage.as_deref().unwrap_or_default()),
        (true, pod.message.as_str()),
        (pod.loses_empty_dir, "it loses its emptyDir"),
        (pod.no_room_elsewhere, "it has no room elsewhere"),
    ];
    remarks
        .iter()
        .filter(|(applies, remark)| *applies && !remark.is_empty())
        .map(|(_, remark)| *remark)
        .collect::<Vec<_>>()
        .join("; ")
}

fn print(plan: &Plan) {
    for (index, node) in plan.nodes.iter().enumerate() {
        output::say(format!(
            "{}. {} ({})",
            index + 1,
            node.name,
            node.policy.as_deref().map_or("no policy".into(), |name| format!("policy {name}"))
        ));
        node.held_by.iter().for_each(|hold| output::say(format!("   held: {hold}")));
        let pod_row = |pod: &PodForecast| {
            row([
                "",
                &format!("{}/{}", pod.namespace, pod.name),
                &format!("{:?}", pod.outcome).to_lowercase(),
                &describe(pod),
            ])
        };
        output::say_all(output::table(&Vec::from_iter(node.pods.iter().map(pod_row))));
        output::say("");
    }
    let is_obstructed = (plan.nodes.iter())
        .any(|node| node.held_by.is_some() || node.pods.iter().any(|pod| pod.outcome == Outcome::Blocked));
    match plan.estimated_finish {
        Some(end) => output::say(format!(
            "Estimated finish{}: {end}, from {}.",
            if is_obstructed { ", once nothing blocks" } else { "" },
            plan.estimate_basis
        )),
        None => output::say("No turn would start."),
    }
}
