//! `keelson apply`.

use keelson_api::revision::RevisionState;
use serde::de::IgnoredAny;

use super::{
    args::{SetInput, missing_name, set_id},
    partial_input,
    report::{ReportFormat, SetReport},
    revisions,
    rollout::Rollout,
};
use crate::{
    bundle::{engine::RunOptions, inventory_store::ConfigMapStore, set_id::SetId},
    cli::{error::CliError, inputs::RuleFiles, options::ClusterOptions, output, waiter::WaitTimeout},
    cluster::{Cluster, ResourceRef},
};

#[derive(clap::Args)]
pub struct ApplyOptions {
    #[command(flatten)]
    input: SetInput,
    /// Wait until every object is ready, and prune only then
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    limit: WaitTimeout,
    /// Go back to the last revision that did not fail, if this one fails. It implies --wait
    #[arg(long, conflicts_with = "keep_going")]
    rollback_on_failure: bool,
    /// Prune before waiting, for an old object that holds a volume or a port that a new one needs
    #[arg(long)]
    prune_first: bool,
    /// Prune although the input looks like only a part of the set's folder
    #[arg(long)]
    force_prune: bool,
    /// Create the namespace if it does not exist. It is no part of the set
    #[arg(long)]
    create_namespace: bool,
    /// Have the server check everything, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Apply the valid objects although others have problems. Nothing is pruned then
    #[arg(long)]
    keep_going: bool,
    #[command(flatten)]
    rules: RuleFiles,
    #[command(flatten)]
    format: ReportFormat,
}

pub async fn run(cluster_options: &ClusterOptions, mut options: ApplyOptions) -> Result<(), CliError> {
    options.input.take_name_from_paths();
    let (name, files) = (options.input.name.as_deref().ok_or_else(|| missing_name("apply"))?, &options.input.files);
    let (rules, manifests) = (options.rules.read()?, files.read());
    let or_unreadable = |failure: CliError| failure.or_input_errors(&manifests.errors);
    let cluster = cluster_options.connect().await.map_err(or_unreadable)?;
    let set = set_id(name, cluster_options, &cluster)?;
    let report = SetReport::new(&set, &options.format, options.dry_run);
    let run_options = RunOptions {
        requested_by: &partial_input::folder_digests(files),
        prune_first: options.prune_first,
        awaits_last_wave: options.wait || options.rollback_on_failure,
        take_over: options.input.take_over,
        keep_going: options.keep_going,
        creates_namespace: options.create_namespace && is_absent(&cluster, &set.namespace).await,
        objection_to_pruning: &|earlier, pruned| {
            partial_input::objection(files, &manifests.documents, earlier, pruned).filter(|_| !options.force_prune)
        },
        ..RunOptions::default()
    };
    let mut rollout = Rollout::new(&cluster, &set, &report, options.limit, rules)?;
    let outcome = match rollout.run(&manifests, run_options).await {
        Err(failure @ CliError::Api(_)) => Err(or_unreadable(failure)),
        Err(CliError::Failed(why)) if options.rollback_on_failure => {
            roll_back(&cluster, &set, &mut rollout, why, run_options).await
        }
        outcome => outcome,
    };
    drop(rollout);
    report.finish(outcome)
}

/// Not if the caller may not ask, since such a caller could not create it either.
async fn is_absent(cluster: &Cluster, namespace: &str) -> bool {
    matches!(cluster.get::<IgnoredAny>(&ResourceRef::new("v1", "namespaces").named(namespace)).await, Ok(None))
}

/// Always fails, since what was asked has failed.
async fn roll_back(
    cluster: &Cluster,
    set: &SetId,
    rollout: &mut Rollout<'_>,
    why: String,
    options: RunOptions<'_>,
) -> Result<(), CliError> {
    let state = ConfigMapStore::read(cluster, set).await?.state;
    let is_own = rollout.progress_id.borrow().as_deref() == Some(state.progress_id());
    let Some(failed) = state.revision().filter(|revision| is_own && revision.state == RevisionState::Failed) else {
        return Err(CliError::Failed(why));
    };
    let target = state
        .rollback_target(None)
        .map_err(|error| CliError::Failed(format!("{why}\nIt was not rolled back: {error}")))?;
    output::error(&why);
    rollout.limit.restart();
    Err(CliError::Failed(match revisions::restore(cluster, set, rollout, target, options).await {
        Ok(()) => {
            format!("revision {} failed, and the set was rolled back to revision {}", failed.number, target.number)
        }
        Err(error) => {
            format!("revision {} failed, and so did the rollback to revision {}: {error}", failed.number, target.number)
        }
    }))
}
