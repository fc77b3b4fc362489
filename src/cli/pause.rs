//! `keelson pause` and `keelson resume`.

use keelson_api::{RebootPolicy, marks};
use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::{error::CliError, options::ClusterOptions, output};
use crate::{
    cluster::{Cluster, ResourceRef},
    reboot::model::ledger::Ledger,
    text::counted,
};

#[derive(clap::Args)]
pub struct PauseOptions {
    /// The RebootPolicy's name
    policy: String,
}

#[derive(clap::Args)]
pub struct ResumeOptions {
    /// The RebootPolicy's name
    #[arg(required_unless_present = "defaults", conflicts_with = "defaults")]
    policy: Option<String>,
    /// Resume the requests for nodes that no policy governs
    #[arg(long)]
    defaults: bool,
}

/// Returns the policy's UID.
pub async fn set_paused(cluster: &Cluster, policy: &str, paused: bool) -> Result<String, CliError> {
    let patch = json!({"metadata": {"annotations": {marks::PAUSED: paused.then_some("true")}}});
    match cluster.merge::<Value>(&ResourceRef::all::<RebootPolicy>().named(policy), patch).await {
        Ok(policy) => Ok(policy["metadata"]["uid"].as_str().unwrap_or_default().into()),
        Err(error) if error.is_absent() => {
            Err(CliError::Failed(format!("RebootPolicy {policy:?} was not found; see `kubectl get rebootpolicies`")))
        }
        Err(error) => Err(error.into()),
    }
}

pub async fn pause(cluster_options: &ClusterOptions, PauseOptions { policy }: PauseOptions) -> Result<(), CliError> {
    set_paused(&cluster_options.connect().await?, &policy, true).await?;
    output::print(format!(
        "rebootpolicy/{policy} paused; drains under way are undone, and nodes that are already rebooting finish"
    ));
    Ok(())
}

pub async fn resume(
    cluster_options: &ClusterOptions,
    ResumeOptions { policy, .. }: ResumeOptions,
) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let uid = match &policy {
        Some(policy) => set_paused(&cluster, policy, false).await?,
        None => String::new(),
    };
    let ledger = Ledger::read(&cluster).await?;
    let failures = ledger.failures().filter(|(_, failure)| failure.policy_uid == uid);
    // By name, so that a failure which happens right now is not forgiven unseen.
    let forgiven: Map<_, _> = failures.map(|(turn, _)| (turn.clone(), Value::Null)).collect();
    let mut line =
        format!("{} resumed", policy.map_or_else(|| "the defaults".into(), |name| format!("rebootpolicy/{name}")));
    if !forgiven.is_empty() {
        line += &format!("; {} cleared", counted(forgiven.len(), "failure"));
        cluster.merge::<IgnoredAny>(&Ledger::target(), json!({"spec": {"failures": forgiven}})).await?;
    }
    output::print(line);
    for (_, slot) in ledger.slots().filter(|(_, slot)| slot.failed && slot.policy_uid == uid) {
        output::warn(&format!(
            "{0} may still reboot, so it counts against maxConcurrent until it is back, or you run `keelson release {0} --abandon`",
            slot.node_name
        ));
    }
    Ok(())
}
