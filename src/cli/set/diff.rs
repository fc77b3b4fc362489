//! `keelson diff`.

use super::{
    args::{SetInput, any_id, missing_name},
    diff_bundle,
    report::{describe, failure},
};
use crate::{
    bundle::{
        diff,
        engine::{ApplyResult, Engine, ObjectAction, RunOptions},
        inventory_store::ConfigMapStore,
        set_id::SetId,
    },
    cli::{error::CliError, options::ClusterOptions, output},
    cluster::{Cluster, discovery::DiscoveryCache},
    json::JsonText,
    manifest::Manifests,
    text::counted,
};

#[derive(clap::Args)]
pub struct DiffOptions {
    #[command(flatten)]
    input: SetInput,
    /// Exit 1 if anything would change
    #[arg(long)]
    exit_code: bool,
}

pub async fn run(
    cluster_options: &ClusterOptions,
    DiffOptions { mut input, exit_code }: DiffOptions,
) -> Result<(), CliError> {
    input.take_name_from_paths();
    let manifests = input.files.read();
    let or_unreadable = |failure: CliError| failure.or_input_errors(&manifests.errors);
    let cluster = cluster_options.connect().await.map_err(or_unreadable)?;
    let named = input.name.map(|name| any_id(&name, cluster_options, &cluster));
    let mut bundles = diff_bundle::in_files(&manifests, cluster_options.namespace(&cluster));
    let mut changes = 0;
    match named {
        Some(set) if !set.is_bundle => {
            changes += show(
                &set,
                preview_set(&cluster, &set, manifests.clone(), input.take_over).await.map_err(or_unreadable)?,
            )?;
            // What its Bundles would then do is worth seeing, but may need an account that the set has yet to make.
            for bundle in bundles {
                let shown = diff_bundle::preview(cluster_options, &cluster, &bundle, &manifests)
                    .await
                    .and_then(|result| show(&bundle, result));
                changes += shown
                    .inspect_err(|why| output::warn(&format!("{bundle} cannot be previewed: {why}")))
                    .unwrap_or_default();
            }
        }
        None if bundles.is_empty() => return Err(or_unreadable(missing_name("diff"))),
        named => {
            bundles = named.map_or(bundles, |bundle| vec![bundle]);
            manifests.errors.is_empty().then_some(()).ok_or_else(|| CliError::Usage(manifests.errors.join("\n")))?;
            for bundle in bundles {
                changes += show(&bundle, diff_bundle::preview(cluster_options, &cluster, &bundle, &manifests).await?)?;
            }
        }
    }
    match exit_code && changes > 0 {
        true => Err(CliError::Failed(format!("{} would change", counted(changes, "object")))),
        false => Ok(()),
    }
}

async fn preview_set(
    cluster: &Cluster,
    set: &SetId,
    manifests: Manifests,
    take_over: bool,
) -> Result<ApplyResult, CliError> {
    let store = ConfigMapStore::read(cluster, set).await?;
    let engine = Engine { cluster, discovery_cache: &DiscoveryCache::new(cluster), set, dry_run: true, guard: None };
    Ok(engine.preview(manifests, store.state, &RunOptions { take_over, ..RunOptions::default() }).await)
}

/// Returns how many objects would change.
fn show(set: &SetId, result: ApplyResult) -> Result<usize, CliError> {
    result.warnings.iter().for_each(|warning| output::warn(warning));
    let changed = Vec::from_iter(result.objects.iter().filter(|object| object.action.is_change()));
    for object in &changed {
        let by = if set.is_bundle { format!(" by bundle/{}", set.name) } else { String::new() };
        output::print(format!("=== {}{by}", describe(object, set, false, true)));
        if !matches!(object.action, ObjectAction::Kept(_)) {
            let parsed = |side: &Option<JsonText>| side.as_ref().map(|text| object.kind.typed(text.parsed()));
            output::print_all(diff::unified(parsed(&object.before), parsed(&object.after)));
        }
    }
    failure(&result.problems, "").map(|()| changed.len())
}
