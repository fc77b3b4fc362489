//! `keelson revisions` and `keelson rollback`.

use keelson_api::{
    Bundle,
    revision::{Revision, RevisionState},
};

use super::{
    args::{SetName, any_id, set_id},
    list::age,
    report::{ReportFormat, SetReport},
    rollout::Rollout,
    stored,
};
use crate::{
    bundle::{
        engine::{Intent, RunOptions},
        revision_store,
        set_id::SetId,
    },
    cli::{
        error::CliError,
        inputs::RuleFiles,
        options::ClusterOptions,
        output::{self, OutputFormat, row},
        waiter::WaitTimeout,
    },
    cluster::Cluster,
};

#[derive(clap::Args)]
pub struct RevisionsOptions {
    #[command(flatten)]
    set: SetName,
    #[command(flatten)]
    format: ReportFormat,
}

pub async fn list(cluster_options: &ClusterOptions, options: RevisionsOptions) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let set = any_id(&options.set.name, cluster_options, &cluster);
    let revisions = match set.is_bundle {
        true => {
            let bundle = cluster.get::<Bundle>(&set.inventory_ref()).await?;
            bundle
                .ok_or_else(|| CliError::Failed(format!("{set} was not found; check the name and -n")))?
                .status
                .unwrap_or_default()
                .revisions
        }
        false => stored::existing(&cluster, &set).await?.revisions,
    };
    if options.format.output == OutputFormat::Json {
        output::print_json(&revisions);
        return Ok(());
    }
    let latest = revisions.last().map(|revision| revision.number);
    let rows = revisions.iter().map(|revision| {
        let state = match revision.state {
            RevisionState::Progressing if Some(revision.number) != latest => "Superseded".into(),
            state => format!("{state:?}"),
        };
        let notes = [
            revision.restores.map(|number| format!("rollback to {number}")),
            revision.checksum.is_empty().then(|| "not kept".into()),
            Some(revision.message.clone()).filter(|message| !message.is_empty()),
        ];
        let notes = Vec::from_iter(notes.into_iter().flatten()).join("; ");
        row([&revision.number.to_string(), &state, &age(revision.started_at.as_ref()), &revision.applied_by, &notes])
    });
    output::print_all(output::table(&Vec::from_iter(
        [row(["REVISION", "STATE", "AGE", "BY", "NOTE"])].into_iter().chain(rows),
    )));
    Ok(())
}

#[derive(clap::Args)]
pub struct RollbackOptions {
    #[command(flatten)]
    set: SetName,
    /// The revision to restore. By default, the latest before the current one that did not fail
    #[arg(long, value_name = "N")]
    to: Option<u32>,
    /// Wait until every object is ready, and prune only then
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    limit: WaitTimeout,
    /// Prune before waiting
    #[arg(long)]
    prune_first: bool,
    /// Have the server check everything, and write nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    rules: RuleFiles,
    #[command(flatten)]
    format: ReportFormat,
}

pub async fn rollback(cluster_options: &ClusterOptions, options: RollbackOptions) -> Result<(), CliError> {
    let (rules, cluster) = (options.rules.read()?, cluster_options.connect().await?);
    let set = set_id(&options.set.name, cluster_options, &cluster)?;
    let state = stored::existing(&cluster, &set).await?;
    // Running it again finishes a rollback that failed or was cut short, and does not undo it.
    let unfinished = state
        .revision()
        .filter(|revision| matches!(revision.state, RevisionState::Progressing | RevisionState::Failed))
        .and_then(|revision| revision.restores);
    let target = state.rollback_target(options.to.or(unfinished));
    let target = target
        .map_err(|why| CliError::Failed(format!("{why}; see `keelson revisions {} -n {}`", set.name, set.namespace)))?;
    let requested_by = state.progress.as_ref().map_or("", |progress| &progress.requested_by);
    let run_options = RunOptions {
        requested_by,
        prune_first: options.prune_first,
        awaits_last_wave: options.wait,
        ..RunOptions::default()
    };
    let report = SetReport::new(&set, &options.format, options.dry_run);
    let outcome =
        restore(&cluster, &set, &Rollout::new(&cluster, &set, &report, options.limit, rules)?, target, run_options)
            .await;
    report.finish(outcome)
}

/// Applies the manifests of `target` as a new revision.
pub async fn restore(
    cluster: &Cluster,
    set: &SetId,
    rollout: &Rollout<'_>,
    target: &Revision,
    options: RunOptions<'_>,
) -> Result<(), CliError> {
    let manifests = revision_store::load(cluster, set, target).await;
    let manifests =
        manifests.map_err(|why| CliError::Failed(format!("revision {} cannot be restored: {why}", target.number)))?;
    rollout.report.progress(&format!("rolling back to revision {}", target.number));
    rollout.run(&manifests, RunOptions { intent: Intent::Restore(target.number), ..options }).await
}
