//! `keelson check`.

use serde::Serialize;

use super::{
    Failure,
    inputs::{Files, RuleFiles},
    output::{self, Format, row},
};
use crate::readiness::{self, State};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    rules: RuleFiles,
    /// How to print; json is one line per object
    #[arg(short, long, value_enum, default_value = "table")]
    output: Format,
}

#[derive(Serialize)]
struct Line<'a> {
    kind: &'a str,
    name: &'a str,
    state: State,
    rule: String,
    message: String,
}

pub fn run(options: Options) -> Result<(), Failure> {
    let (rules, manifests) = (options.rules.read()?, options.files.read());
    let mut unjudged = 0;
    let lines = manifests.documents.iter().map(|document| {
        let (object, verdict) = (&document.object, readiness::judge(&document.object, &rules));
        unjudged += usize::from(verdict.state == State::Unknown && verdict.rule.starts_with("rule/"));
        let (kind, name) =
            (object["kind"].as_str().unwrap_or_default(), object["metadata"]["name"].as_str().unwrap_or_default());
        Line { kind, name, state: verdict.state, rule: verdict.rule, message: verdict.message }
    });
    match options.output {
        Format::Json => output::say_all(lines.filter_map(|line| serde_json::to_string(&line).ok())),
        Format::Table if manifests.documents.is_empty() => {}
        Format::Table => {
            let rows =
                lines.map(|line| row([line.kind, line.name, &format!("{:?}", line.state), &line.rule, &line.message]));
            output::say_all(output::table(
                &[row(["KIND", "NAME", "STATE", "RULE", "MESSAGE"])].into_iter().chain(rows).collect::<Vec<_>>(),
            ));
        }
    }
    match () {
        () if !manifests.faults.is_empty() => Err(Failure::Usage(manifests.faults.join("\n"))),
        () if manifests.documents.is_empty() => Err(Failure::Usage("the input holds no object".into())),
        () if unjudged > 0 => Err(Failure::Failed(format!(
            "a rule could not be evaluated on {}",
            crate::text::counted(unjudged, "object")
        ))),
        () => Ok(()),
    }
}
