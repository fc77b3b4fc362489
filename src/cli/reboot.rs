//! `keelson reboot` and `keelson drain`. They only ask: the operator decides when.

use std::collections::BTreeSet;

use jiff::Timestamp;
use keelson_api::{
    NodeReboot, marks,
    node_reboot::{Action, Ignore, NodeRebootSpec, Phase},
    node_upgrade::RebootAfterUpgrade,
    roll::RollWait,
};
use serde_json::json;

use super::{
    error::CliError,
    options::{ClusterOptions, parse_time},
    output,
    wait_reboot::{self, WaitOptions},
};
use crate::{
    cluster::{ApiError, Cluster, ResourceRef, access_review, meta::Meta},
    reboot::{
        model::objects::Node,
        schedule::{fleet::Fleet, housekeeping::name_prefix, pass::Pass},
        turn::dead_kubelet_advice,
    },
    text::some_of,
};

#[derive(clap::Args)]
pub struct RequestOptions {
    /// The nodes, by name
    #[arg(value_name = "NODE", required_unless_present = "selector", conflicts_with = "selector")]
    nodes: Vec<String>,
    /// The nodes, by label
    #[arg(short = 'l', long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    selector: Option<String>,
    /// What of the policy not to wait for: window, freeze, gate/NAME, after, canary, notice or do-not-disrupt
    #[arg(long, value_delimiter = ',', value_name = "WAIT", value_parser = ignore)]
    ignore: Vec<Ignored>,
    /// Why; it appears in the Events
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
    #[command(flatten)]
    wait: WaitOptions,
}

#[derive(clap::Args)]
pub struct DrainOptions {
    #[command(flatten)]
    request: RequestOptions,
    /// Once a node is drained, let it count against maxUnavailable alone, so that other nodes can have their turns
    #[arg(long)]
    free_slot: bool,
}

#[derive(clap::Args)]
pub struct RebootOptions {
    #[command(flatten)]
    request: RequestOptions,
    /// Skip nodes that booted at or after this time (RFC 3339, or a date in UTC), so that the command can be repeated
    #[arg(long, value_name = "TIME", value_parser = time)]
    booted_before: Option<Timestamp>,
    /// Switch the machine off and on through its NodePower. A node that is not Ready is not drained first
    #[arg(long)]
    power_cycle: bool,
}

#[derive(Clone)]
enum Ignored {
    Calendar(Ignore),
    Gate(String),
    Wait(RollWait),
}

fn ignore(text: &str) -> Result<Ignored, &'static str> {
    let gate = text.strip_prefix("gate/").filter(|name| !name.is_empty()).map(|name| Ignored::Gate(name.into()));
    (gate.or_else(|| serde_json::from_value(json!(text)).map(Ignored::Calendar).ok()))
        .or_else(|| serde_json::from_value(json!(text)).map(Ignored::Wait).ok())
        .ok_or("only window, freeze, gate/NAME, after, canary, notice and do-not-disrupt can be ignored")
}

impl RequestOptions {
    /// Adds what these options ask for to a request.
    fn amend(&self, spec: &mut NodeRebootSpec) {
        fn add<T: Clone + PartialEq>(list: &mut Vec<T>, item: &T) {
            list.extend((!list.contains(item)).then(|| item.clone()));
        }
        for ignored in &self.ignore {
            match ignored {
                Ignored::Calendar(part) => add(&mut spec.ignore, part),
                Ignored::Gate(name) => add(&mut spec.ignore_gates, name),
                Ignored::Wait(wait) => add(&mut spec.ignore_waits, wait),
            }
        }
        self.reason.iter().for_each(|reason| spec.reason.clone_from(reason));
    }
}

fn reason(text: &str) -> Result<String, &'static str> {
    (text.chars().count() <= 512).then(|| text.into()).ok_or("it is longer than the limit of 512 characters")
}

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let time = parse_time(text).ok_or("write it like 2026-03-01T12:00:00Z or 2026-03-01")?;
    let is_past = time <= Timestamp::now() + std::time::Duration::from_secs(60);
    is_past.then_some(time).ok_or("it is in the future, so every run would reboot every node again")
}

pub async fn reboot(cluster_options: &ClusterOptions, options: RebootOptions) -> Result<(), CliError> {
    let action = if options.power_cycle { Action::PowerCycle } else { Action::Reboot };
    request(
        cluster_options,
        NodeRebootSpec { action, ..NodeRebootSpec::default() },
        options.request,
        options.booted_before,
    )
    .await
}

pub async fn drain(cluster_options: &ClusterOptions, options: DrainOptions) -> Result<(), CliError> {
    let spec = NodeRebootSpec { action: Action::Drain, free_slot: options.free_slot, ..NodeRebootSpec::default() };
    request(cluster_options, spec, options.request, None).await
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
    mut spec: NodeRebootSpec,
    options: RequestOptions,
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
    let action = spec.action;
    options.amend(&mut spec);
    spec.requested_by = access_review::username(&cluster).await?;
    check_gates(&pass, &names, &spec.ignore_gates)?;
    if let Some((shortage, limit)) = slot_shortage(&pass, &names, spec.free_slot).filter(|_| action == Action::Drain) {
        if options.wait.wait {
            return Err(CliError::Failed(format!(
                "{shortage}, so --wait would never end; drain fewer, or raise {limit}"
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
        let may_skip_reboot = |request: &NodeReboot| {
            request
                .turn()
                .and_then(|turn| turn.upgrade.as_ref())
                .is_some_and(|it| it.reboot != RebootAfterUpgrade::Always)
        };
        let open = fleet.requests.iter().map(|request| &**request).filter(is_open).filter(|it| !may_skip_reboot(it));
        let request = match { open }.find(|request| request.spec.node_name == name && request.spec.action == action) {
            Some(request) => adopt(&cluster, request, &spec, &options).await?,
            None => create(&cluster, NodeRebootSpec { node_name: name.into(), ..spec.clone() }).await?,
        };
        let blocker = node_state.blocker(&request).or_else(|| node_state.blocker_at_start(&request));
        if let Some(blocker) = blocker.filter(|_| request.is_waiting()) {
            output::warn(&format!("{name} waits: {}", blocker.message));
        }
        if action == Action::Drain && !node_state.node.status.ready {
            output::warn(&format!("the drain may not finish: {}", dead_kubelet_advice(name)));
        }
        made.push(request);
    }
    let goal = if action == Action::Drain { Phase::Drained } else { Phase::Succeeded };
    wait_reboot::wait(&cluster, cluster_options, &options.wait, &made, goal).await
}

/// A misspelt gate would be waited for after all.
fn check_gates(pass: &Pass, names: &[&str], gates: &[String]) -> Result<(), CliError> {
    let policies = names.iter().map(|name| pass.node_state(&pass.fleet.nodes[*name]).policy_match.policy);
    let known = BTreeSet::from_iter(policies.flat_map(|policy| &policy.spec().gates).map(|gate| &gate.name));
    let Some(unknown) = gates.iter().find(|gate| !known.contains(gate)) else { return Ok(()) };
    let others = if known.is_empty() { "they have none".into() } else { format!("they have {}", some_of(known)) };
    Err(CliError::Failed(format!("no policy of these nodes has a gate {unknown:?}, so nothing was done; {others}")))
}

/// A drained node keeps its place under a limit, so no more than that can be drained together. With the limit's name.
fn slot_shortage(pass: &Pass, names: &[&str], frees_slot: bool) -> Option<(String, &'static str)> {
    let (fleet, pools) = (pass.fleet, pass.pools());
    let policies =
        || names.iter().map(|name| fleet.policies.governing(fleet.nodes.get(*name).map(AsRef::as_ref)).policy);
    policies().find_map(|policy| {
        let (concurrent, unavailable) = policy.limits(pools.get(policy.uid())?.counts.nodes);
        let (slots, limit) = if frees_slot { (unavailable, "maxUnavailable") } else { (concurrent, "maxConcurrent") };
        let asked = policies().filter(|other| other.uid() == policy.uid()).count();
        (asked > slots)
            .then(|| (format!("{} lets {slots} of these {asked} nodes be drained at once", policy.label()), limit))
    })
}

async fn create(cluster: &Cluster, spec: NodeRebootSpec) -> Result<NodeReboot, ApiError> {
    let mut request = NodeReboot::new("", spec);
    (request.metadata.name, request.metadata.generate_name) = (None, Some(name_prefix(&request.spec.node_name)));
    let request: NodeReboot = cluster.create(&ResourceRef::all::<NodeReboot>(), &request).await?;
    output::print(format!("nodereboot/{} created", request.name()));
    Ok(request)
}

/// Asking twice means one reboot, not two. The open request becomes the person's, and waits out no setback.
async fn adopt(
    cluster: &Cluster,
    open: &NodeReboot,
    asked: &NodeRebootSpec,
    options: &RequestOptions,
) -> Result<NodeReboot, ApiError> {
    let mut spec = NodeRebootSpec { free_slot: open.spec.free_slot || asked.free_slot, ..open.spec.clone() };
    options.amend(&mut spec);
    if open.is_automatic() || spec != open.spec {
        spec.requested_by.clone_from(&asked.requested_by);
    }
    let patch = json!({"metadata": {"uid": open.uid(), "labels": {marks::AUTOMATIC: null}}, "spec": spec});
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
