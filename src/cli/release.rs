//! `keelson release`: hands back a node that is drained or has failed its checks, calls off a turn that has given no order, or abandons one that has.

use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    Access, Failure,
    follow::{self, WaitOptions},
    output,
    request::named_nodes,
};
use crate::{
    api::{
        NodeReboot, marks,
        node_reboot::{Action, Phase, Stage},
    },
    cluster::{Cluster, Target, stored::Stored},
    reboot::{fleet::Fleet, marking, records},
};

#[derive(clap::Args)]
pub struct Options {
    /// The nodes, by name
    #[arg(value_name = "NODE", required = true)]
    nodes: Vec<String>,
    /// Uncordon the node and free its slot although its agent has the order. Make sure first that it will not reboot
    #[arg(long)]
    abandon: bool,
    #[command(flatten)]
    wait: WaitOptions,
}

pub async fn run(access: &Access, options: Options) -> Result<(), Failure> {
    let cluster = access.connect().await?;
    let fleet = Fleet::read(&cluster).await?;
    let names = named_nodes(&options.nodes, |name| fleet.nodes.contains_key(name))?;
    let (mut released, mut refusals) = (Vec::new(), Vec::new());
    for name in names {
        match release(&cluster, &fleet, name, options.abandon).await {
            Ok(request) => released.extend(request),
            Err(failure) => refusals.push(failure.to_string()),
        }
    }
    follow::wait(&cluster, access, &options.wait, &released, Phase::Succeeded).await?;
    if refusals.is_empty() { Ok(()) } else { Err(Failure::Failed(refusals.join("\n"))) }
}

/// Returns whether Keelson was keeping the node cordoned. A turn that is under way lifts the cordon at its own end.
async fn forget_failed_check(cluster: &Cluster, name: &str, is_in_turn: bool) -> Result<bool, Failure> {
    loop {
        let Some(node) = records::node(cluster, name).await? else { return Ok(false) };
        let patch = match is_in_turn || node.marked_by().is_some() {
            true => node.failed_check().map(|_| json!({"metadata": {"annotations": {marks::FAILED: null}}})),
            false => marking::release(&node).filter(|_| node.failed_check().is_some() || node.has_our_cordon()),
        };
        let Some(patch) = patch else { return Ok(false) };
        match cluster.swap(&*node, patch).await {
            Err(error) if error.is_race() => {}
            written => return Ok(written.map(|_| true)?),
        }
    }
}

/// Returns the request that now recovers, if there is one.
async fn release(cluster: &Cluster, fleet: &Fleet, node: &str, abandon: bool) -> Result<Option<NodeReboot>, Failure> {
    let requests = || fleet.requests.iter().filter(|request| request.spec.node_name == node);
    let in_turn = requests().find(|request| request.turn().is_some());
    let agent = fleet.agents.get(node);
    // With no request, a claim is all that is left of a turn whose record was deleted by force.
    let claimed = agent.filter(|_| in_turn.is_none()).and_then(|agent| agent.claim()).map(|claim| &claim.turn);
    let phase = in_turn.map(|request| request.phase());
    let ordered = in_turn
        .and_then(|request| request.turn())
        .filter(|turn| turn.stage == Stage::Ordered || (abandon && turn.returned_late));

    if let Some((agent, turn)) = agent.zip(ordered.map(|turn| &turn.id).or(claimed)) {
        if !abandon {
            return Err(Failure::Failed(format!(
                "{node} has been ordered to reboot, and may go down at any moment. \
                 If you are sure that it will not, run `keelson release {node} --abandon`"
            )));
        }
        let patch = json!({"metadata": {"annotations": {marks::ABANDONED: turn}}});
        cluster.merge::<IgnoredAny>(&Target::of(&**agent), patch).await?;
        output::say(format!("{node}: its turn is abandoned"));
        return Ok(None);
    }
    let had_failed = forget_failed_check(cluster, node, fleet.busy_nodes().contains_key(node)).await?;
    if had_failed && in_turn.is_none() {
        output::say(format!("{node} is released, although it failed its checks"));
        return Ok(None);
    }
    if let Some(request) = in_turn.filter(|request| {
        request.spec.action == Action::Reboot && matches!(phase, Some(Phase::Recovering | Phase::Failed))
    }) {
        output::say(format!("{node} has rebooted, and its turn ends by itself once everything is back"));
        return Ok(Some((**request).clone()));
    }
    if let Some(request) = in_turn.filter(|_| matches!(phase, Some(Phase::Drained | Phase::Recovering))) {
        let patch = json!({"metadata": {"annotations": {marks::RELEASED: "true"}}});
        output::say(format!("{node} is released, and is uncordoned as soon as it is Ready"));
        return Ok(Some(cluster.merge(&Target::of(&**request), patch).await?));
    }

    let asked_for = requests().filter(|request| request.is_waiting() && !request.is_automatic());
    let called_off: Vec<_> = in_turn.into_iter().chain(asked_for).collect();
    for request in &called_off {
        cluster.delete(&Target::of(&***request), json!({"uid": request.id()})).await?;
        output::say(format!("nodereboot/{} cancelled", request.title()));
    }
    if requests().any(|request| request.is_waiting() && request.is_automatic()) {
        output::warn(&format!(
            "{node} still needs a reboot, and is queued; to keep it out, label it {}=true",
            marks::HOLD
        ));
    } else if called_off.is_empty() {
        output::say(format!("{node} is not held by Keelson; nothing to release"));
    }
    Ok(None)
}
