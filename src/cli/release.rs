//! `keelson release`: hands back a node that is drained or has failed its checks, calls off a turn that has given no order, or abandons one that has.

use keelson_api::{
    NodeReboot, marks,
    node_reboot::{Action, Phase, Stage},
};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    error::CliError,
    options::ClusterOptions,
    output,
    reboot::named_nodes,
    wait_reboot::{self, WaitOptions},
};
use crate::{
    cluster::{Cluster, ResourceRef, meta::Meta},
    reboot::{controller::live_read, model::node_marks, schedule::fleet::Fleet},
};

#[derive(clap::Args)]
pub struct ReleaseOptions {
    /// The nodes, by name
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
    /// Uncordon the node and let others go on, although its agent has accepted the order to reboot, or its upgrade has started. Make sure first that it will not reboot
    #[arg(long)]
    abandon: bool,
    #[command(flatten)]
    wait: WaitOptions,
}

pub async fn run(cluster_options: &ClusterOptions, options: ReleaseOptions) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let fleet = Fleet::read(&cluster).await?;
    let names = named_nodes(&options.nodes, |name| fleet.nodes.contains_key(name))?;
    let (mut released, mut refusals) = (Vec::new(), Vec::new());
    for name in names {
        match release(&cluster, &fleet, name, options.abandon).await {
            Ok(request) => released.extend(request),
            Err(failure) => refusals.push(failure.to_string()),
        }
    }
    let waited = wait_reboot::wait(&cluster, cluster_options, &options.wait, &released, Phase::Succeeded).await;
    if refusals.is_empty() {
        return waited;
    }
    refusals.extend(waited.err().map(|error| error.to_string()));
    Err(CliError::Failed(refusals.join("\n")))
}

/// Returns whether Keelson was keeping the node cordoned. A turn that is under way lifts the cordon at its own end.
async fn forget_failed_check(cluster: &Cluster, name: &str, is_in_turn: bool) -> Result<bool, CliError> {
    loop {
        let Some(node) = live_read::node(cluster, name).await? else { return Ok(false) };
        let patch = match is_in_turn || node.marked_by().is_some() {
            true => node.failed_check().map(|_| json!({"metadata": {"annotations": {marks::FAILED: null}}})),
            false => node_marks::release(&node).filter(|_| node.failed_check().is_some() || node.has_our_cordon()),
        };
        let Some(patch) = patch else { return Ok(false) };
        match cluster.patch_if_unchanged(&*node, patch).await {
            Err(error) if error.is_conflict() => {}
            written => return Ok(written.map(|_| true)?),
        }
    }
}

/// Returns the request that now recovers, if there is one.
async fn release(cluster: &Cluster, fleet: &Fleet, node: &str, abandon: bool) -> Result<Option<NodeReboot>, CliError> {
    let requests = || fleet.requests.iter().filter(|request| request.spec.node_name == node);
    let in_turn = requests().find(|request| request.turn().is_some());
    let agent = fleet.agents.get(node);
    // With no request, a claim is all that is left of a turn whose record was deleted by force.
    let claimed = agent.filter(|_| in_turn.is_none()).and_then(|agent| agent.claim()).map(|claim| &claim.turn);
    let phase = in_turn.map(|request| request.phase());
    let ordered = in_turn.and_then(|request| request.turn()).filter(|turn| {
        turn.stage == Stage::Ordered
            || (turn.has_started_upgrade() && turn.is_draining())
            || (abandon && turn.returned_late)
    });

    if let Some((agent, turn)) = agent.zip(ordered.map(|turn| &turn.id).or(claimed)) {
        if !abandon && ordered.is_some_and(|turn| turn.is_draining()) {
            return Err(CliError::Failed(format!(
                "{node} is being upgraded, and stays cordoned until that is over. \
                 To stop its Job in the middle and uncordon it unchecked, run `keelson release {node} --abandon`"
            )));
        }
        if !abandon && ordered.is_some_and(|turn| turn.power.is_some()) {
            return Err(CliError::Failed(format!(
                "{node} is being power-cycled, and its machine may be off. \
                 To leave its power as it is and lift its taint, run `keelson release {node} --abandon`"
            )));
        }
        if !abandon {
            return Err(CliError::Failed(format!(
                "{node} has been ordered to reboot, and may go down at any moment. \
                 If you are sure that it will not, run `keelson release {node} --abandon`"
            )));
        }
        let patch = json!({"metadata": {"annotations": {marks::ABANDONED: turn}}});
        cluster.merge::<IgnoredAny>(&ResourceRef::of(&**agent), patch).await?;
        output::print(format!("{node}: its turn is abandoned"));
        return Ok(None);
    }
    let had_failed = forget_failed_check(cluster, node, fleet.busy_nodes().contains_key(node)).await?;
    if had_failed && in_turn.is_none() {
        output::print(format!("{node} is released, although it failed its checks"));
        return Ok(None);
    }
    if let Some(request) = in_turn.filter(|request| {
        request.spec.action != Action::Drain && matches!(phase, Some(Phase::Recovering | Phase::Failed))
    }) {
        output::print(format!(
            "{node} has been rebooted or upgraded, and its turn ends by itself once everything is back"
        ));
        return Ok(Some((**request).clone()));
    }
    if let Some(request) = in_turn.filter(|_| matches!(phase, Some(Phase::Drained | Phase::Recovering))) {
        let patch = json!({"metadata": {"annotations": {marks::RELEASED: "true"}}});
        output::print(format!("{node} is released, and is uncordoned as soon as it is Ready"));
        return Ok(Some(cluster.merge(&ResourceRef::of(&**request), patch).await?));
    }

    let asked_for = requests().filter(|request| request.is_waiting() && !request.is_automatic());
    let called_off: Vec<_> = in_turn.into_iter().chain(asked_for).collect();
    for request in &called_off {
        cluster.delete(&ResourceRef::of(&***request), json!({"uid": request.uid()})).await?;
        output::print(format!("nodereboot/{} cancelled", request.name()));
    }
    if requests().any(|request| request.is_waiting() && request.is_automatic()) {
        output::warn(&format!(
            "{node} still needs a reboot or a repair, and is queued; to keep it out, label it {}=true",
            marks::HOLD
        ));
    } else if called_off.is_empty() {
        output::print(format!("{node} is not cordoned or queued by Keelson; nothing to release"));
    }
    Ok(None)
}
