//! `keelson reboot` and `keelson drain`. They only ask: the operator decides when.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelson_api::{
    NodeReboot, marks,
    node_reboot::{Action, Ignore, NodeRebootSpec, Phase},
};
use serde_json::json;

use super::{
    error::CliError,
    options::ClusterOptions,
    output,
    wait_reboot::{self, WaitOptions},
};
use crate::{
    cluster::{ApiError, Cluster, ResourceRef, meta::Meta},
    reboot::{
        model::objects::Node,
        schedule::{fleet::Fleet, housekeeping::name_prefix, pass::Pass},
    },
    text::some_of,
};

#[derive(clap::Args)]
pub struct DrainOptions {
    /// The nodes, by name
    #[arg(value_name = "NODE", required_unless_present = "selector", conflicts_with = "selector")]
    nodes: Vec<String>,
    /// The nodes, by label
    #[arg(short = 'l', long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// Do not wait for the policy's `window`, its `freeze`, or both
    #[arg(long, value_delimiter = ',', value_name = "window,freeze", value_parser = ignore)]
    ignore: Vec<Ignore>,
    /// Why; it appears in the Events
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
    #[command(flatten)]
    wait: WaitOptions,
}

#[derive(clap::Args)]
pub struct RebootOptions {
    #[command(flatten)]
    request: DrainOptions,
    /// Skip nodes that booted at or after this time (RFC 3339, or a date in UTC), so that the command can be repeated
    #[arg(long, value_name = "TIME", value_parser = time)]
    booted_before: Option<Timestamp>,
}

fn ignore(text: &str) -> Result<Ignore, &'static str> {
    serde_json::from_value(json!(text)).map_err(|_| "only window and freeze can be ignored")
}

fn reason(text: &str) -> Result<String, &'static str> {
    (text.chars().count() <= 512).then(|| text.into()).ok_or("it is longer than the limit of 512 characters")
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let midnight = || format!("{text}T00:00:00Z").parse();
    let time: Timestamp =
        text.parse().or_else(|_| midnight()).map_err(|_| "write it like 2026-03-01T12:00:00Z or 2026-03-01")?;
    let is_past = time <= Timestamp::now() + std::time::Duration::from_secs(60);
    is_past.then_some(time).ok_or("it is in the future, so every run would reboot every node again")
}

pub async fn reboot(cluster_options: &ClusterOptions, options: RebootOptions) -> Result<(), CliError> {
    request(cluster_options, Action::Reboot, options.request, options.booted_before).await
}

pub async fn drain(cluster_options: &ClusterOptions, options: DrainOptions) -> Result<(), CliError> {
    request(cluster_options, Action::Drain, options, None).await
}

/// All of them or none, so that a typing mistake asks for nothing.
pub fn named_nodes(names: &[String], exists: impl Fn(&str) -> bool) -> Result<Vec<&str>, CliError> {
    let mut seen = BTreeSet::new();
    let names = names.iter().map(|name| name.strip_prefix("node/").unwrap_or(name)).filter(|name| seen.insert(*name));
    let (known, unknown): (Vec<_>, Vec<_>) = names.partition(|name| exists(name));
    if unknown.is_empty() {
        return Ok(known);
    }
    Err(CliError::Failed(format!(
        "node {} was not found, so nothing was done; see `kubectl get nodes`",
        some_of(unknown)
    )))
}

async fn select(cluster: &Cluster, selector: &str) -> Result<Vec<String>, CliError> {
    let nodes =
        cluster.list::<Node>(&ResourceRef::all::<Node>().labelled(selector)).await.map_err(|error| {
            match error.code() {
                400 => CliError::Usage(format!("the selector is not valid: {error}")),
                _ => error.into(),
            }
        })?;
    if nodes.is_empty() {
        return Err(CliError::Failed(format!("no node matches {selector:?}; see `kubectl get nodes --show-labels`")));
    }
    Ok(nodes.iter().map(|node| node.name().into()).collect())
}

async fn request(
    cluster_options: &ClusterOptions,
    action: Action,
    options: DrainOptions,
    booted_before: Option<Timestamp>,
) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let names = match &options.selector {
        Some(selector) => select(&cluster, selector).await?,
        None => options.nodes.clone(),
    };
    let fleet = Fleet::read(&cluster).await?;
    let pass = Pass::new(&fleet, Timestamp::now());
    let names = named_nodes(&names, |name| fleet.nodes.contains_key(name))?;
    if let Some(shortage) = slot_shortage(&pass, &names).filter(|_| action == Action::Drain) {
        if options.wait.wait {
            return Err(CliError::Failed(format!(
                "{shortage}, so --wait would never end; drain fewer, or raise maxConcurrent"
            )));
        }
        output::warn(&format!("{shortage}; the others wait until you release one"));
    }
    let mut made = Vec::new();
    for name in names {
        let node_state = pass.node_state(&fleet.nodes[name]);
        let booted = node_state.agent.and_then(|agent| agent.report_for(node_state.node.boot_id())?.booted_at.as_ref());
        // The boot time is stored in whole seconds, so the limit is compared in whole seconds too.
        if let Some((booted, _)) =
            booted.zip(booted_before).filter(|(booted, limit)| booted.0.as_second() >= limit.as_second())
        {
            output::print(format!("{name} booted at {}; skipped", booted.0));
            continue;
        }
        let is_open =
            |request: &&NodeReboot| !request.phase().is_finished() && !request.is_cancelled() && !request.is_released();
        let open = fleet.requests.iter().map(|request| &**request).filter(is_open);
        let request = match { open }.find(|request| request.spec.node_name == name && request.spec.action == action) {
            Some(request) => adopt(&cluster, request, &options).await?,
            None => create(&cluster, name, action, &options).await?,
        };
        let blocker = node_state.blocker(&request).or_else(|| node_state.blocker_at_start(&request));
        if let Some(blocker) = blocker.filter(|_| request.is_waiting()) {
            output::warn(&format!("{name} waits: {}", blocker.message));
        }
        made.push(request);
    }
    let goal = if action == Action::Drain { Phase::Drained } else { Phase::Succeeded };
    wait_reboot::wait(&cluster, cluster_options, &options.wait, &made, goal).await
}

/// A drained node keeps its slot, so no more can be drained together than there are slots.
fn slot_shortage(pass: &Pass, names: &[&str]) -> Option<String> {
    let (fleet, pools) = (pass.fleet, pass.pools());
    let policies =
        || names.iter().map(|name| fleet.policies.governing(fleet.nodes.get(*name).map(AsRef::as_ref)).policy);
    policies().find_map(|policy| {
        let slots = policy.limits(pools.get(policy.uid())?.counts.nodes).0;
        let asked = policies().filter(|other| other.uid() == policy.uid()).count();
        (asked > slots).then(|| format!("{} lets {slots} of these {asked} nodes be drained at once", policy.label()))
    })
}

async fn create(cluster: &Cluster, node: &str, action: Action, options: &DrainOptions) -> Result<NodeReboot, ApiError> {
    let reason = options.reason.clone().unwrap_or_default();
    let mut request =
        NodeReboot::new("", NodeRebootSpec { node_name: node.into(), action, reason, ignore: options.ignore.clone() });
    (request.metadata.name, request.metadata.generate_name) = (None, Some(name_prefix(node)));
    let request: NodeReboot = cluster.create(&ResourceRef::all::<NodeReboot>(), &request).await?;
    output::print(format!("nodereboot/{} created", request.name()));
    Ok(request)
}

/// Asking twice means one reboot, not two. The open request becomes the person's, and waits out no setback.
async fn adopt(cluster: &Cluster, open: &NodeReboot, options: &DrainOptions) -> Result<NodeReboot, ApiError> {
    let mut ignore = open.spec.ignore.clone();
    ignore.extend(options.ignore.iter().filter(|part| !open.spec.ignore.contains(part)));
    let patch = json!({
        "metadata": {"uid": open.uid(), "labels": {marks::AUTOMATIC: null}},
        "spec": {"ignore": ignore, "reason": options.reason.as_ref().unwrap_or(&open.spec.reason)},
    });
    let mut request: NodeReboot = cluster.merge(&ResourceRef::of(open), patch).await?;
    if request.status.as_ref().is_some_and(|status| status.retry_at.is_some()) {
        request =
            cluster.merge(&ResourceRef::of(open).subresource("status"), json!({"status": {"retryAt": null}})).await?;
    }
    output::print(format!(
        "nodereboot/{} already asks for this, so it now stands for your request, with no retry delay",
        request.name()
    ));
    Ok(request)
}
