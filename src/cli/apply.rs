//! `keelson apply` and `keelson diff`.

use serde_json::Value;

use super::{
    Access, Failure,
    inputs::{Files, RuleFiles, with_cluster_rules},
    output,
    wait::{Patience, Subject, Waiter},
};
use crate::{
    api::{
        inventory::{Entry, Key},
        marks,
    },
    bundle::{
        changes,
        desired::Problem,
        engine::{self, Action, Engine, INVENTORY_BYTES, Keeper, Outcome, Record},
        identity::SetId,
        record,
    },
    cluster::{Cluster, discovery::Directory},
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
    pub fn id(&self, access: &Access, cluster: &Cluster) -> SetId {
        SetId { is_bundle: false, namespace: access.namespace(cluster).into(), name: self.name.clone() }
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
    patience: Patience,
    /// Have the server check everything, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Apply the sound objects although others have problems. Nothing is pruned then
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
    access: &Access,
    options: &SetOptions,
    dry_run: bool,
    keep_going: bool,
) -> Result<(Cluster, SetId, Outcome), Failure> {
    let manifests = options.files.read();
    let unreadable = Some(manifests.faults.join("\n")).filter(|faults| !faults.is_empty());
    // What is wrong with the files is worth saying even if the cluster cannot be asked about the rest.
    let or_unreadable = |failure: Failure| unreadable.clone().map_or(failure, Failure::Usage);
    let cluster = access.connect().await.map_err(or_unreadable)?;
    let set = options.name.id(access, &cluster);
    let mut record = record::Record::read(&cluster, &set).await.map_err(|error| or_unreadable(error.into()))?;
    let engine = Engine { cluster: &cluster, directory: &Directory::new(&cluster), set: &set, dry_run };
    let options = engine::Options {
        prune: true,
        take_over: options.take_over,
        keep_going,
        may_be_empty: false,
        inventory_bytes: INVENTORY_BYTES,
        repairs: &|_| true,
    };
    let mut outcome = engine.run(manifests, &record.inventory.clone(), &options, &mut record).await;
    note_failed_jobs(&mut outcome.inventory, outcome.records.iter().filter_map(|record| record.after.as_ref()));
    if !dry_run && let Err(error) = record.keep(&outcome.inventory).await {
        outcome
            .problems
            .push(Problem::cluster(format_args!("the inventory was not brought up to date; run this again: {error}")));
    }
    Ok((cluster, set, outcome))
}

/// As kubectl names an object.
pub fn short_name(key: &Key) -> String {
    format!("{}{}{}/{}", key.kind.to_lowercase(), if key.group.is_empty() { "" } else { "." }, key.group, key.name)
}

pub fn describe(record: &Record, set: &SetId, dry_run: bool) -> String {
    let action = match &record.action {
        Action::Created => "created".into(),
        Action::Configured => "configured".into(),
        Action::Unchanged => "unchanged".into(),
        Action::Finished => "unchanged (its TTL has removed it, and it does not run again)".into(),
        Action::Repaired(drift) | Action::Drifted(drift) => format!("repaired ({drift})"),
        Action::Pruned => "pruned".into(),
        Action::Kept(why) => format!("kept ({why})"),
    };
    let namespace = &record.key.namespace;
    let elsewhere =
        if namespace.is_empty() || *namespace == set.namespace { String::new() } else { format!(" in {namespace}") };
    format!("{} {action}{elsewhere}{}", short_name(&record.key), if dry_run { " (dry run)" } else { "" })
}

pub fn failure(problems: &[Problem], consequence: &str) -> Result<(), Failure> {
    if problems.is_empty() {
        return Ok(());
    }
    let lines: Vec<_> =
        problems.iter().map(|problem| format!("  {}", crate::text::one_line(&problem.message))).collect();
    let message = format!("{}{consequence}:\n{}", counted(problems.len(), "problem"), lines.join("\n"));
    Err(if problems.iter().any(|problem| problem.in_input) {
        Failure::Usage(message)
    } else {
        Failure::Failed(message)
    })
}

pub async fn apply(access: &Access, options: ApplyOptions) -> Result<(), Failure> {
    let rules = options.rules.read()?;
    let (cluster, set, Outcome { records, problems, inventory }) =
        run(access, &options.set, options.dry_run, options.keep_going).await?;
    let wrote =
        !options.dry_run && records.iter().any(|record| !matches!(record.action, Action::Unchanged | Action::Finished));
    if wrote || problems.is_empty() {
        output::say_all(records.iter().map(|record| describe(record, &set, options.dry_run)));
    }
    failure(&problems, if wrote { "" } else { ", so nothing was changed" })?;
    if !options.wait || options.dry_run {
        return Ok(());
    }

    let rules = with_cluster_rules(rules, &cluster).await?;
    let has_expired =
        |entry: &&Entry| records.iter().any(|record| record.action == Action::Finished && record.key == entry.key());
    if let Some(job) = inventory.iter().filter(|entry| entry.state == Some(State::Failed)).find(has_expired) {
        return Err(Failure::Failed(format!(
            "{} failed, and its TTL has removed it; change its manifest to run it again",
            job.key()
        )));
    }
    let selector = format!("{}={}", marks::SET, set.label());
    let subject = |record: Record| {
        let watch = record.kind.within(&record.key.namespace).labelled(&selector);
        Some(Subject { object: Some(record.after?), key: record.key, kind: record.kind, watch })
    };
    let mut subjects = records.into_iter().filter_map(subject).collect();
    let waited = Waiter { cluster: &cluster, rules: &rules, accepts_suspended: true }
        .wait(&mut subjects, &options.patience)
        .await;
    if waited.is_err() {
        let mut record = record::Record::read(&cluster, &set).await?;
        let mut inventory = record.inventory.clone();
        note_failed_jobs(&mut inventory, subjects.iter().filter_map(|subject| subject.object.as_ref()));
        record.keep(&inventory).await?;
    }
    waited
}

/// Once its TTL has removed a Job, only the inventory can tell a retry that it failed.
fn note_failed_jobs<'a>(inventory: &mut [Entry], objects: impl Iterator<Item = &'a Value>) {
    for job in objects.filter(|object| object["kind"] == "Job" && readiness::has_condition(object, "Failed")) {
        let is_it = |entry: &&mut Entry| entry.expires_from.is_some() && job["metadata"]["uid"] == entry.uid;
        inventory.iter_mut().filter(is_it).for_each(|entry| entry.state = Some(State::Failed));
    }
}

pub async fn diff(access: &Access, options: DiffOptions) -> Result<(), Failure> {
    let (_, set, outcome) = run(access, &options.set, true, false).await?;
    let changed: Vec<_> = outcome
        .records
        .iter()
        .filter(|record| !matches!(record.action, Action::Unchanged | Action::Finished))
        .collect();
    for record in &changed {
        output::say(format!("=== {}", describe(record, &set, true)));
        if !matches!(record.action, Action::Kept(_)) {
            output::say_all(changes::unified(record.before.as_ref(), record.after.as_ref()));
        }
    }
    failure(&outcome.problems, "")?;
    match options.exit_code && !changed.is_empty() {
        true => Err(Failure::Failed(format!("{} would change", counted(changed.len(), "object")))),
        false => Ok(()),
    }
}
