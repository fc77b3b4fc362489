//! `keelson status --watch`. A terminal is redrawn. A pipe gets the lines that are new, or a JSON document for each change.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use keelson_api::{NodeAgent, NodeReboot, NodeUpgrade, RebootPolicy};
use tokio::time::Instant;

use super::{report, table};
use crate::{
    cli::{
        error::CliError,
        output::{self, OutputFormat},
    },
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, ChangeSignal},
    },
};

const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
/// A Lease that runs out changes nothing that is watched.
const READ_AT_LEAST_EVERY: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(2);

/// Ends only if the first read fails. An API server may well go down during a roll.
pub async fn run(cluster: &Cluster, namespace: &str, format: OutputFormat) -> Result<(), CliError> {
    let signal = ChangeSignal::default();
    let _watches = (
        Cache::<NodeReboot>::watch(cluster, &ResourceRef::all::<NodeReboot>(), &signal),
        Cache::<RebootPolicy>::watch(cluster, &ResourceRef::all::<RebootPolicy>(), &signal),
        Cache::<NodeUpgrade>::watch(cluster, &ResourceRef::all::<NodeUpgrade>(), &signal),
        Cache::<NodeAgent>::watch(cluster, &ResourceRef::all::<NodeAgent>(), &signal),
    );
    let (mut changes, mut shown, mut warning) = (signal.subscribe(), BTreeSet::new(), None);
    let (mut began, (mut latest, _)) = (Instant::now(), report::read(cluster, namespace, None).await?);
    let mut problem = None;
    loop {
        let no_operator = (latest.operator_running == Some(false)).then(|| report::no_operator(namespace));
        let (now_warning, is_terminal) =
            (problem.clone().or(no_operator), format == OutputFormat::Table && output::is_terminal());
        if !is_terminal {
            now_warning.iter().filter(|_| now_warning != warning).for_each(|it| output::warn(it));
            let lines = match format {
                OutputFormat::Json => vec![serde_json::json!(latest).to_string()],
                OutputFormat::Table => table::lines(&latest, None),
            };
            // A column that widens moves every row, and that is no news.
            let words = |line: &String| Vec::from_iter(line.split_whitespace()).join(" ");
            let is_first = shown.is_empty();
            output::print_all(lines.iter().filter(|line| is_first || !shown.contains(&words(line))).cloned());
            shown = lines.iter().map(words).chain([String::new()]).collect();
        }
        warning = now_warning;

        // A large fleet takes long to read, and is then read less often.
        let pause = SHORTEST_PAUSE.max(began.elapsed() * 3).min(READ_AT_LEAST_EVERY);
        let next_read = async {
            tokio::time::sleep(pause).await;
            let longest = if problem.is_some() { RETRY_AFTER } else { READ_AT_LEAST_EVERY };
            let _ = tokio::time::timeout(longest, changes.changed()).await;
        };
        let redraw = async {
            loop {
                let warnings = warning.iter().map(|it| format!("warning: {it}"));
                output::fill_screen(warnings.chain(table::lines(&latest, Some(Timestamp::now()))));
                tokio::time::sleep(Duration::from_secs(1)).await;
            }
        };
        tokio::select! {
            () = next_read => {}
            () = redraw, if is_terminal => {}
        }
        began = Instant::now();
        match report::read(cluster, namespace, None).await {
            Ok((report, _)) => (latest, problem) = (report, None),
            Err(error) => problem = Some(format!("this is out of date: {error}")),
        }
    }
}
