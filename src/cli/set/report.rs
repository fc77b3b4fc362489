//! What a command says about a set: lines as things happen, or one JSON document at the end.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use keelson_api::{inventory::Key, revision::Revision};
use serde::Serialize;

use crate::{
    bundle::{
        engine::{ApplyResult, ObjectAction, ObjectResult},
        problem::{ApplyProblem, ProblemCause},
        set_id::SetId,
    },
    cli::{
        error::CliError,
        output::{self, OutputFormat},
        waiter::short_name,
    },
    text::{counted, one_line},
};

#[derive(clap::Args)]
pub struct ReportFormat {
    /// How to print. With json, progress goes to standard error
    #[arg(short, long, value_enum, default_value = "table")]
    pub output: OutputFormat,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct JsonReport {
    name: String,
    namespace: String,
    dry_run: bool,
    revision: Option<Revision>,
    objects: Vec<ReportedObject>,
    warnings: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ReportedObject {
    api_version: String,
    kind: String,
    namespace: String,
    name: String,
    action: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    detail: Option<String>,
}

pub struct SetReport<'a> {
    set: &'a SetId,
    pub is_json: bool,
    json: RefCell<JsonReport>,
    /// Later runs of one command meet the same objects again.
    reported: RefCell<BTreeMap<Key, ObjectAction>>,
}

fn wording(action: &ObjectAction, is_deletion: bool) -> (&'static str, Option<String>) {
    match action {
        ObjectAction::Created => ("created", None),
        ObjectAction::Configured => ("configured", None),
        ObjectAction::Replaced => ("replaced", None),
        ObjectAction::Terminating => ("deleted", Some("it is created again once it has gone".into())),
        ObjectAction::Unchanged => ("unchanged", None),
        ObjectAction::Finished => ("unchanged", Some("its TTL has removed it, and it does not run again".into())),
        ObjectAction::Repaired(drift) | ObjectAction::Drifted(drift) => ("repaired", Some(drift.clone())),
        ObjectAction::Pruned => (if is_deletion { "deleted" } else { "pruned" }, None),
        ObjectAction::HookDeleted => ("deleted", Some("the hook has served".into())),
        ObjectAction::Kept(why) => ("kept", Some(why.to_string())),
    }
}

pub fn describe(object: &ObjectResult, set: &SetId, is_deletion: bool, dry_run: bool) -> String {
    let ((action, detail), namespace) = (wording(&object.action, is_deletion), &object.key.namespace);
    let elsewhere =
        if namespace.is_empty() || *namespace == set.namespace { String::new() } else { format!(" in {namespace}") };
    let detail = detail.map(|detail| format!(" ({detail})")).unwrap_or_default();
    format!("{} {action}{detail}{elsewhere}{}", short_name(&object.key), if dry_run { " (dry run)" } else { "" })
}

pub fn failure(problems: &[ApplyProblem], consequence: &str) -> Result<(), CliError> {
    if problems.is_empty() {
        return Ok(());
    }
    let lines: Vec<_> = problems.iter().map(|problem| format!("  {}", one_line(&problem.message))).collect();
    let message = format!("{}{consequence}:\n{}", counted(problems.len(), "problem"), lines.join("\n"));
    Err(if problems.iter().any(|problem| problem.cause == ProblemCause::Input) {
        CliError::Usage(message)
    } else {
        CliError::Failed(message)
    })
}

impl<'a> SetReport<'a> {
    pub fn new(set: &'a SetId, format: &ReportFormat, dry_run: bool) -> Self {
        let json =
            JsonReport { name: set.name.clone(), namespace: set.namespace.clone(), dry_run, ..JsonReport::default() };
        Self { set, is_json: format.output == OutputFormat::Json, json: json.into(), reported: RefCell::default() }
    }

    pub fn is_dry_run(&self) -> bool {
        self.json.borrow().dry_run
    }

    pub fn has_changed_anything(&self) -> bool {
        !self.is_dry_run() && self.reported.borrow().values().any(ObjectAction::is_change)
    }

    pub fn progress(&self, line: &str) {
        if self.is_json { output::note(line) } else { output::print(line) }
    }

    pub fn set_revision(&self, revision: Option<&Revision>) {
        self.json.borrow_mut().revision = revision.cloned();
    }

    pub fn add_run(&self, result: &ApplyResult) {
        let (mut json, mut reported, mut lines) = (self.json.borrow_mut(), self.reported.borrow_mut(), Vec::new());
        let (dry_run, is_deletion) = (json.dry_run, result.state.is_being_deleted());
        result
            .warnings
            .iter()
            .filter(|warning| json.warnings.insert(warning.to_string()))
            .for_each(|warning| output::warn(warning));
        let has_written = !dry_run && result.objects.iter().any(|object| object.action.is_change());
        for object in result.objects.iter().filter(|_| has_written || result.problems.is_empty()) {
            let is_news = |earlier: &ObjectAction| {
                object.action.is_change() && (object.action != ObjectAction::Terminating || *earlier != object.action)
            };
            if reported.get(&object.key).is_none_or(is_news) {
                reported.insert(object.key.clone(), object.action.clone());
                lines.push(describe(object, self.set, is_deletion, dry_run));
                let (Key { kind, namespace, name, .. }, (action, detail)) =
                    (object.key.clone(), wording(&object.action, is_deletion));
                json.objects.push(ReportedObject {
                    api_version: object.kind.all.api_version(),
                    kind,
                    namespace,
                    name,
                    action,
                    detail,
                });
            }
        }
        if !self.is_json {
            output::print_all(lines);
        }
    }

    /// Hands the outcome on.
    pub fn finish(self, outcome: Result<(), CliError>) -> Result<(), CliError> {
        if self.is_json {
            output::print_json(&JsonReport {
                error: outcome.as_ref().err().map(CliError::to_string),
                ..self.json.into_inner()
            });
        }
        outcome
    }
}
