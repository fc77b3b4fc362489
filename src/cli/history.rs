//! `keelson history`: the NodeReboots that are still on record, oldest first.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    NodeReboot,
    node_reboot::{Action, Phase},
    node_upgrade::FailedJob,
    turn_record::{NodeVersions, PhaseChange},
    values::{parse_duration, show_duration},
};
use serde::Serialize;
use serde_json::Value;

use super::{
    error::CliError,
    options::{ClusterOptions, parse_time},
    output::{self, row},
};
use crate::{cluster::meta::Meta, reboot::controller::reads::list_leniently, text::one_line};

#[derive(clap::Args)]
pub struct HistoryOptions {
    /// The nodes, by name. They need not exist any more. Default: all
    #[arg(value_name = "NODE")]
    nodes: Vec<String>,
    /// Only what ended at or after this time, or is under way: RFC 3339, a date in UTC, or a duration such as 24h
    #[arg(long, value_name = "TIME", value_parser = since)]
    since: Option<Timestamp>,
    /// How to print
    #[arg(short, long, value_enum, default_value = "table")]
    output: HistoryFormat,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum HistoryFormat {
    Table,
    Json,
    Csv,
}

fn since(text: &str) -> Result<Timestamp, &'static str> {
    let time = parse_duration(text).ok().map(|ago| Timestamp::now() - ago).or_else(|| parse_time(text));
    time.ok_or("write it like 2026-03-01T12:00:00Z, 2026-03-01 or 24h")
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TurnRecord {
    node: String,
    name: String,
    action: Action,
    /// The Node condition that a repair was for.
    fault: Option<String>,
    was_power_cycled: bool,
    upgrade: Option<String>,
    revision: Option<String>,
    /// `None` if whoever made the request did not say.
    requested_by: Option<String>,
    request_reason: String,
    requested_at: Option<Time>,
    policy: Option<String>,
    started_at: Option<Time>,
    finished_at: Option<Time>,
    phase: Phase,
    reason: String,
    message: String,
    before: Option<Box<NodeVersions>>,
    after: Option<Box<NodeVersions>>,
    failed_job: Option<Box<FailedJob>>,
    phases: Vec<PhaseChange>,
}

/// Each with its place in a record's JSON.
const CSV_COLUMNS: [(&str, &str); 25] = [
    ("node", "/node"),
    ("name", "/name"),
    ("action", "/action"),
    ("upgrade", "/upgrade"),
    ("revision", "/revision"),
    ("requestedBy", "/requestedBy"),
    ("requestReason", "/requestReason"),
    ("requestedAt", "/requestedAt"),
    ("policy", "/policy"),
    ("startedAt", "/startedAt"),
    ("finishedAt", "/finishedAt"),
    ("phase", "/phase"),
    ("reason", "/reason"),
    ("message", "/message"),
    ("kernelBefore", "/before/kernelVersion"),
    ("kernelAfter", "/after/kernelVersion"),
    ("osBefore", "/before/osImage"),
    ("osAfter", "/after/osImage"),
    ("kubeletBefore", "/before/kubeletVersion"),
    ("kubeletAfter", "/after/kubeletVersion"),
    ("runtimeBefore", "/before/containerRuntimeVersion"),
    ("runtimeAfter", "/after/containerRuntimeVersion"),
    ("exitCode", "/failedJob/exitCode"),
    ("fault", "/fault"),
    ("wasPowerCycled", "/wasPowerCycled"),
];

fn is_operator(user: &str) -> bool {
    user.starts_with("system:serviceaccount:") && user.rsplit(':').next() == Some(crate::operator::reboot::NAME)
}

impl TurnRecord {
    fn of(request: &NodeReboot) -> Self {
        let (spec, status) = (request.spec.clone(), request.status.clone().unwrap_or_default());
        Self {
            node: spec.node_name,
            name: request.name().into(),
            action: spec.action,
            fault: spec.fault.map(|fault| fault.to_string()),
            was_power_cycled: status.was_power_cycled,
            upgrade: request.upgrade().map(|upgrade| upgrade.name.clone()),
            revision: request.upgrade().map(|upgrade| upgrade.revision.clone()).filter(|it| !it.is_empty()),
            // A command that predates the field has taken the operator's request over.
            requested_by: Some(spec.requested_by)
                .filter(|it| !it.is_empty() && (request.is_automatic() || !is_operator(it))),
            request_reason: spec.reason,
            requested_at: request.metadata.creation_timestamp.clone(),
            policy: status.policy,
            started_at: status.started_at,
            finished_at: status.finished_at,
            phase: status.phase,
            reason: status.reason,
            message: status.message,
            before: status.before,
            after: status.after,
            failed_job: status.failed_job,
            phases: status.phases,
        }
    }

    fn time(&self) -> Option<&Time> {
        self.started_at.as_ref().or(self.requested_at.as_ref())
    }

    fn action_in_words(&self) -> String {
        let action = match (&self.upgrade, self.action) {
            (Some(name), _) => &format!("upgrade/{name}"),
            (None, Action::PowerCycle) => "power-cycle",
            (None, action) => action.command(),
        };
        let then = if self.was_power_cycled && self.action != Action::PowerCycle { ", power-cycle" } else { "" };
        format!("{action}{then}{}", self.fault.as_ref().map(|fault| format!(" for {fault}")).unwrap_or_default())
    }

    fn table_row(&self) -> Vec<String> {
        let change = |field: fn(&NodeVersions) -> &String| match [&self.before, &self.after]
            .map(|it| it.as_deref().map(field).filter(|it| !it.is_empty()))
        {
            [Some(before), Some(after)] if before != after => format!("{before} -> {after}"),
            [before, after] => before.or(after).cloned().unwrap_or("-".into()),
        };
        let took = self.started_at.as_ref().zip(self.finished_at.as_ref());
        row([
            &self.node,
            &self.time().map_or("-".into(), |time| time.0.to_string()),
            &took.map_or("-".into(), |(start, end)| show_duration(end.0.duration_since(start.0).unsigned_abs())),
            &self.action_in_words(),
            &if self.phase == Phase::Failed { format!("Failed: {}", self.reason) } else { format!("{:?}", self.phase) },
            &change(|it| &it.kernel_version),
            &change(|it| &it.kubelet_version),
            self.requested_by.as_deref().unwrap_or("unknown"),
        ])
    }
}

/// A spreadsheet runs a cell that begins like a formula, whatever its quotes.
fn csv_cell(value: Option<&Value>) -> String {
    match value {
        Some(Value::String(text)) if one_line(text).trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", one_line(text))
        }
        Some(Value::String(text)) => one_line(text),
        None | Some(Value::Null) => String::new(),
        Some(number) => number.to_string(),
    }
}

fn csv(records: &[TurnRecord]) -> Result<Vec<u8>, csv::Error> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(CSV_COLUMNS.map(|(heading, _)| heading))?;
    for record in records.iter().map(|record| serde_json::json!(record)) {
        writer.write_record(CSV_COLUMNS.map(|(_, place)| csv_cell(record.pointer(place))))?;
    }
    Ok(writer.into_inner().map_err(csv::IntoInnerError::into_error)?)
}

pub async fn run(cluster_options: &ClusterOptions, options: HistoryOptions) -> Result<(), CliError> {
    let (requests, unreadable) = list_leniently::<NodeReboot>(&cluster_options.connect().await?, false).await?;
    for it in unreadable {
        output::warn(&format!("NodeReboot {} cannot be read, and is left out: {}", it.object.name(), it.error));
    }
    let nodes = Vec::from_iter(options.nodes.iter().map(|name| name.strip_prefix("node/").unwrap_or(name)));
    for node in nodes.iter().filter(|node| requests.iter().all(|request| request.spec.node_name != **node)) {
        output::warn(&format!("nothing is on record for node {node}"));
    }
    let mut records = Vec::from_iter(requests.iter().map(|request| TurnRecord::of(request)));
    records.retain(|record| {
        let is_recent = options
            .since
            .zip(record.finished_at.as_ref())
            .is_none_or(|(since, end)| end.0.as_second() >= since.as_second());
        is_recent && (nodes.is_empty() || nodes.contains(&record.node.as_str()))
    });
    records.sort_by(|a, b| (a.time(), &a.finished_at).cmp(&(b.time(), &b.finished_at)));
    match options.output {
        HistoryFormat::Json => output::print_json(&records),
        HistoryFormat::Csv => {
            let bytes = csv(&records).map_err(|error| CliError::Failed(error.to_string()))?;
            output::write_raw(&String::from_utf8_lossy(&bytes));
        }
        HistoryFormat::Table if records.is_empty() => output::note("No turn is on record."),
        HistoryFormat::Table => {
            let heading = row(["NODE", "STARTED", "TOOK", "ACTION", "RESULT", "KERNEL", "KUBELET", "ASKED BY"]);
            output::print_all(output::table(&Vec::from_iter(
                [heading].into_iter().chain(records.iter().map(TurnRecord::table_row)),
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_reason_stays_one_cell_of_text(reason in "[-=+@\t\r\n ,\"a\u{1b}é]{0,6}") {
            let request = serde_json::json!({"metadata": {}, "spec": {"nodeName": "n", "reason": reason}});
            let bytes = csv(&[TurnRecord::of(&serde_json::from_value(request).unwrap())]).unwrap();
            let rows = Vec::from_iter(csv::Reader::from_reader(&bytes[..]).into_records().map(Result::unwrap));
            let cell = &rows[0][6];
            prop_assert_eq!((rows.len(), rows[0].len()), (1, CSV_COLUMNS.len()));
            prop_assert!(!cell.trim_start().starts_with(['=', '+', '-', '@']) && !cell.contains(char::is_control));
            prop_assert_eq!(cell.matches(['a', '"', ',']).count(), reason.matches(['a', '"', ',']).count());
        }
    }
}
