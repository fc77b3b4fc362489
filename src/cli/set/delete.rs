//! `keelson delete`.

use super::{
    args::{SetName, set_id},
    report::{ReportFormat, SetReport},
    rollout::Rollout,
    stored,
};
use crate::{
    bundle::{
        engine::{Intent, RunOptions},
        revision_store,
        set_id::SetId,
        set_state::SetState,
    },
    cli::{error::CliError, options::ClusterOptions, waiter::WaitTimeout},
    cluster::Cluster,
    manifest::Manifests,
};

#[derive(clap::Args)]
pub struct DeleteOptions {
    #[command(flatten)]
    set: SetName,
    #[command(flatten)]
    limit: WaitTimeout,
    /// Do not run the set's delete hooks
    #[arg(long)]
    no_hooks: bool,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: ReportFormat,
}

pub async fn run(cluster_options: &ClusterOptions, options: DeleteOptions) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let set = set_id(&options.set.name, cluster_options, &cluster)?;
    let state = stored::existing(&cluster, &set).await?;
    let manifests =
        if options.no_hooks { Manifests::default() } else { with_delete_hooks(&cluster, &set, &state).await? };
    let report = SetReport::new(&set, &options.format, options.dry_run);
    let run_options = RunOptions { intent: Intent::Delete, awaits_last_wave: true, ..RunOptions::default() };
    let outcome =
        Rollout::new(&cluster, &set, &report, options.limit, Default::default())?.run(&manifests, run_options).await;
    report.finish(outcome)
}

async fn with_delete_hooks(cluster: &Cluster, set: &SetId, state: &SetState) -> Result<Manifests, CliError> {
    let Some(revision) =
        state.revision().filter(|_| state.progress.as_ref().is_some_and(|progress| progress.has_delete_hooks))
    else {
        return Ok(Manifests::default());
    };
    let refusal = |why: &dyn std::fmt::Display| {
        CliError::Failed(format!(
            "the set's delete hooks cannot be read: {why}; pass --no-hooks to delete it without them"
        ))
    };
    let kept = state.rollback_target(Some(revision.number)).map_err(|why| refusal(&why))?;
    revision_store::load(cluster, set, kept).await.map_err(|why| refusal(&why))
}
