//! `keelson pause` and `keelson resume`.

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::{Access, Failure, output};
use crate::{
    api::{RebootPolicy, marks},
    cluster::{Cluster, Target},
    reboot::fleet::Ledger,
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
pub async fn set_paused(cluster: &Cluster, policy: &str, paused: bool) -> Result<String, Failure> {
    let patch = json!({"metadata": {"annotations": {marks::PAUSED: paused.then_some("true")}}});
    match cluster.merge::<Value>(&Target::all::<RebootPolicy>().named(policy), patch).await {
        Ok(policy) => Ok(policy["metadata"]["uid"].as_str().unwrap_or_default().into()),
        Err(error) if error.is_absent() => {
            Err(Failure::Failed(format!("RebootPolicy {policy:?} was not found; see `kubectl get rebootpolicies`")))
        }
        Err(error) => Err(error.into()),
    }
}

pub async fn pause(access: &Access, PauseOptions { policy }: PauseOptions) -> Result<(), Failure> {
    set_paused(&access.connect().await?, &policy, true).await?;
    output::say(format!("rebootpolicy/{policy} paused; a node that already has its order finishes its turn"));
    Ok(())
}

pub async fn resume(access: &Access, ResumeOptions { policy, .. }: ResumeOptions) -> Result<(), Failure> {
    let cluster = access.connect().await?;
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
    output::say(line);
    for (_, slot) in ledger.slots().filter(|(_, slot)| slot.failed && slot.policy_uid == uid) {
        output::warn(&format!(
            "{0} keeps its slot until it returns, or `keelson release {0} --abandon`",
            slot.node_name
        ));
    }
    Ok(())
}
