//! `keelson apply` and `keelson diff`.

use keelson_api::{inventory::Entry, marks};
use serde_json::Value;

use super::{
    error::CliError,
    inputs::{Files, RuleFiles, with_cluster_rules},
    options::ClusterOptions,
    output,
    waiter::{AwaitedObject, WaitTimeout, Waiter, short_name},
};
use crate::{
    bundle::{
        desired::ApplyProblem,
        diff,
        engine::{self, ApplyResult, Engine, INVENTORY_BYTES, InventoryStore, ObjectAction, ObjectResult},
        inventory_store,
        set_id::SetId,
    },
    cluster::{Cluster, discovery::DiscoveryCache},
    readiness::{self, State},
    text::counted,
};

#[derive(clap::Args)]
pub struct SetName {
    /// The set's name. Its inventory is the ConfigMap keelson-set-NAME in the namespace
    #[arg(value_parser = set_name)]
    name: String,
}

fn set_name(text: &str) -> Result<String, &'static str> {
    let is_label = |part: &str| {
        !part.is_empty()
            && part.trim_matches('-') == part
            && part.bytes().all(|b| matches!(b, b'a'..=b'z' | b'0'..=b'9' | b'-'))
    };
    (text.len() <= 200 && text.split('.').all(is_label))
        .then(|| text.into())
        .ok_or("use lower-case letters, digits, - and ., up to 200")
}

impl SetName {
    pub fn id(&self, cluster_options: &ClusterOptions, cluster: &Cluster) -> SetId {
        SetId { is_bundle: false, namespace: cluster_options.namespace(cluster).into(), name: self.name.clone() }
    }
}

#[derive(clap::Args)]
struct SetOptions {
    #[command(flatten)]
    name: SetName,
    #[command(flatten)]
    files: Files,
    /// Take objects from the sets that own them
    #[arg(long)]
    take_over: bool,
}

#[derive(clap::Args)]
pub struct ApplyOptions {
    #[command(flatten)]
    set: SetOptions,
    /// Wait until every object is ready
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    limit: WaitTimeout,
    /// Have the server check everything, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Apply the valid objects although others have problems. Nothing is pruned then
    #[arg(long)]
    keep_going: bool,
    #[command(flatten)]
    rules: RuleFiles,
}

#[derive(clap::Args)]
pub struct DiffOptions {
    #[command(flatten)]
    set: SetOptions,
    /// Exit 1 if anything would change
    #[arg(long)]
    exit_code: bool,
}

async fn run(
    cluster_options: &ClusterOptions,
    options: &SetOptions,
    dry_run: bool,
    keep_going: bool,
) -> Result<(Cluster, SetId, ApplyResult), CliError> {
    let manifests = options.files.read();
    let unreadable = Some(manifests.errors.join("\n")).filter(|errors| !errors.is_empty());
    // What is wrong with the files is worth saying even if the cluster cannot be asked about the rest.
    let or_unreadable = |failure: CliError| unreadable.clone().map_or(failure, CliError::Usage);
    let cluster = cluster_options.connect().await.map_err(or_unreadable)?;
    let set = options.name.id(cluster_options, &cluster);
    let mut store =
        inventory_store::ConfigMapStore::read(&cluster, &set).await.map_err(|error| or_unreadable(error.into()))?;
    let engine = Engine { cluster: &cluster, discovery_cache: &DiscoveryCache::new(&cluster), set: &set, dry_run };
    let options = engine::RunOptions {
        prune: true,
        take_over: options.take_over,
        keep_going,
        may_be_empty: false,
        inventory_bytes: INVENTORY_BYTES,
        repairs: &|_| true,
    };
    let mut result = engine.run(manifests, &store.inventory.clone(), &options, &mut store).await;
    note_failed_jobs(&mut result.inventory, result.objects.iter().filter_map(|object| object.after.as_ref()));
    if !dry_run && let Err(error) = store.save(&result.inventory).await {
        result.problems.push(ApplyProblem::cluster(format_args!(
            "the inventory was not brought up to date; run this again: {error}"
        )));
    }
    Ok((cluster, set, result))
}

pub fn describe(object: &ObjectResult, set: &SetId, dry_run: bool) -> String {
    let action = match &object.action {
        ObjectAction::Created => "created".into(),
        ObjectAction::Configured => "configured".into(),
        ObjectAction::Unchanged => "unchanged".into(),
        ObjectAction::Finished => "unchanged (its TTL has removed it, and it does not run again)".into(),
        ObjectAction::Repaired(drift) | ObjectAction::Drifted(drift) => format!("repaired ({drift})"),
        ObjectAction::Pruned => "pruned".into(),
        ObjectAction::Kept(why) => format!("kept ({why})"),
    };
    let namespace = &object.key.namespace;
    let elsewhere =
        if namespace.is_empty() || *namespace == set.namespace { String::new() } else { format!(" in {namespace}") };
    format!("{} {action}{elsewhere}{}", short_name(&object.key), if dry_run { " (dry run)" } else { "" })
}

pub fn failure(problems: &[ApplyProblem], consequence: &str) -> Result<(), CliError> {
    if problems.is_empty() {
        return Ok(());
    }
    let lines: Vec<_> =
        problems.iter().map(|problem| format!("  {}", crate::text::one_line(&problem.message))).collect();
    let message = format!("{}{consequence}:\n{}", counted(problems.len(), "problem"), lines.join("\n"));
    Err(if problems.iter().any(|problem| problem.is_permanent) {
        CliError::Usage(message)
    } else {
        CliError::Failed(message)
    })
}

pub async fn apply(cluster_options: &ClusterOptions, options: ApplyOptions) -> Result<(), CliError> {
    let rules = options.rules.read()?;
    let (cluster, set, ApplyResult { objects, problems, inventory }) =
        run(cluster_options, &options.set, options.dry_run, options.keep_going).await?;
    let wrote = !options.dry_run
        && objects.iter().any(|object| !matches!(object.action, ObjectAction::Unchanged | ObjectAction::Finished));
    if wrote || problems.is_empty() {
        output::print_all(objects.iter().map(|object| describe(object, &set, options.dry_run)));
    }
    failure(&problems, if wrote { "" } else { ", so nothing was changed" })?;
    if !options.wait || options.dry_run {
        return Ok(());
    }

    let rules = with_cluster_rules(rules, &cluster).await?;
    let has_expired = |entry: &&Entry| {
        objects.iter().any(|object| object.action == ObjectAction::Finished && object.key == entry.key())
    };
    if let Some(job) = inventory.iter().filter(|entry| entry.state == Some(State::Failed)).find(has_expired) {
        return Err(CliError::Failed(format!(
            "{} failed, and its TTL has removed it; change its manifest to run it again",
            job.key()
        )));
    }
    let selector = format!("{}={}", marks::SET, set.label());
    let subject = |object: ObjectResult| {
        let watch = object.kind.within(&object.key.namespace).labelled(&selector);
        Some(AwaitedObject { object: Some(object.after?), key: object.key, kind: object.kind, watch })
    };
    let mut subjects = objects.into_iter().filter_map(subject).collect();
    let waited =
        Waiter { cluster: &cluster, rules: &rules, accepts_suspended: true }.wait(&mut subjects, &options.limit).await;
    if waited.is_err() {
        let mut store = inventory_store::ConfigMapStore::read(&cluster, &set).await?;
        let mut inventory = store.inventory.clone();
        note_failed_jobs(&mut inventory, subjects.iter().filter_map(|subject| subject.object.as_ref()));
        store.save(&inventory).await?;
    }
    waited
}

/// Once its TTL has removed a Job, only the inventory can show a retry that it failed.
fn note_failed_jobs<'a>(inventory: &mut [Entry], objects: impl Iterator<Item = &'a Value>) {
    for job in objects.filter(|object| object["kind"] == "Job" && readiness::has_condition(object, "Failed")) {
        let is_it = |entry: &&mut Entry| entry.expires_from.is_some() && job["metadata"]["uid"] == entry.uid;
        inventory.iter_mut().filter(is_it).for_each(|entry| entry.state = Some(State::Failed));
    }
}

pub async fn diff(cluster_options: &ClusterOptions, options: DiffOptions) -> Result<(), CliError> {
    let (_, set, result) = run(cluster_options, &options.set, true, false).await?;
    let changed: Vec<_> = result
        .objects
        .iter()
        .filter(|object| !matches!(object.action, ObjectAction::Unchanged | ObjectAction::Finished))
        .collect();
    for object in &changed {
        output::print(format!("=== {}", describe(object, &set, true)));
        if !matches!(object.action, ObjectAction::Kept(_)) {
            output::print_all(diff::unified(object.before.as_ref(), object.after.as_ref()));
        }
    }
    failure(&result.problems, "")?;
    match options.exit_code && !changed.is_empty() {
        true => Err(CliError::Failed(format!("{} would change", counted(changed.len(), "object")))),
        false => Ok(()),
    }
}
