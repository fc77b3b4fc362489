//! `keelson check`.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{
    error::CliError,
    inputs::{Files, RuleFiles},
    output::{self, OutputFormat, row},
};
use crate::readiness::{self, State};

#[derive(clap::Args)]
pub struct CheckOptions {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    rules: RuleFiles,
    /// How to print; json is one line per object
    #[arg(short, long, value_enum, default_value = "table")]
    output: OutputFormat,
}

#[derive(Serialize)]
struct VerdictRow<'a> {
    kind: &'a str,
    name: String,
    state: State,
    rule: String,
    message: String,
}

pub fn run(options: CheckOptions) -> Result<(), CliError> {
    let (rules, manifests) = (options.rules.read()?, options.files.read());
    let (mut rule_errors, mut starters) = (0, BTreeMap::new());
    let mut errors = manifests.errors.clone();
    let lines = manifests.documents.iter().filter_map(|document| {
        let object = document.object.parsed();
        if let Some(meant) = readiness::miscased_kind(&object) {
            errors.push(format!("{}: there is no kind {}; write {meant}", document.origin, document.kind));
            return None;
        }
        let verdict = readiness::judge(&object, &rules);
        rule_errors += usize::from(verdict.state == State::Unknown && verdict.is_from_user_rule());
        if verdict.state == State::Unknown && !verdict.is_from_user_rule() {
            let (group, kind) = readiness::group_and_kind(&object);
            starters.entry(format!("{kind}.{group}")).or_insert_with(|| readiness::starter_rule(&object));
        }
        let (kind, name) = (document.kind.as_str(), crate::json::text(&object["metadata"]["name"]).to_owned());
        Some(VerdictRow { kind, name, state: verdict.state, rule: verdict.rule, message: verdict.message })
    });
    match options.output {
        OutputFormat::Json => output::print_all(
            lines.filter_map(|line| serde_json::to_string(&line).ok()).map(|line| crate::text::escaped(&line)),
        ),
        OutputFormat::Table if manifests.documents.is_empty() => {}
        OutputFormat::Table => {
            let rows =
                lines.map(|line| row([line.kind, &line.name, &format!("{:?}", line.state), &line.rule, &line.message]));
            output::print_all(output::table(
                &[row(["KIND", "NAME", "STATE", "RULE", "MESSAGE"])].into_iter().chain(rows).collect::<Vec<_>>(),
            ));
        }
    }
    for rule in starters.into_values().flatten() {
        format!(
            "---
{rule}"
        )
        .lines()
        .for_each(output::note);
    }
    match () {
        () if !errors.is_empty() => Err(CliError::Usage(errors.join("\n"))),
        () if manifests.documents.is_empty() => Err(CliError::Usage("the input holds no object".into())),
        () if rule_errors > 0 => Err(CliError::Failed(format!(
            "a rule could not be evaluated on {}",
            crate::text::counted(rule_errors, "object")
        ))),
        () => Ok(()),
    }
}
