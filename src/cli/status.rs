//! `keelson status`.

mod report;
mod roll;
mod table;
mod watch;

use self::report::no_operator;
use super::{
    error::CliError,
    options::ClusterOptions,
    output::{self, OutputFormat},
};
use crate::cluster::{ApiError, Cluster};

#[derive(clap::Args)]
pub struct StatusOptions {
    /// Keep showing it as it changes
    #[arg(short, long)]
    watch: bool,
    /// How to print
    #[arg(short, long, value_enum, default_value = "table")]
    output: OutputFormat,
}

pub async fn run(cluster_options: &ClusterOptions, options: StatusOptions) -> Result<(), CliError> {
    let (cluster, namespace) = (cluster_options.connect().await?, cluster_options.operator_namespace());
    if options.watch {
        return watch::run(&cluster, namespace, options.output).await;
    }
    let (report, fleet) = report::read(&cluster, namespace, None).await?;
    // The command is about to end, and freeing thousands of nodes would only hold up its answer.
    std::mem::forget(fleet);
    match options.output {
        OutputFormat::Json => output::print_json(&report),
        OutputFormat::Table => {
            if report.operator_running == Some(false) {
                output::warn(&no_operator(namespace));
            }
            output::print_all(table::lines(&report, Some(jiff::Timestamp::now())));
        }
    }
    Ok(())
}

/// What one node's reboot waits for, as lines. None if it needs none. With the name of its Job that failed.
pub async fn of_node(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
) -> Result<(Vec<String>, Option<String>), ApiError> {
    let (report, _) = report::read(cluster, namespace, Some(name)).await?;
    let Some(node) = report.nodes.iter().find(|node| node.name == name && !node.message.is_empty()) else {
        return Ok(Default::default());
    };
    let head = match (&node.request, node.phase) {
        (Some(request), Some(phase)) => format!("NodeReboot/{request} is {phase:?}: {}", node.message),
        _ => format!("reboot: {}", node.message),
    };
    let blocked = node
        .blocked_pods
        .iter()
        .skip(1)
        .map(|pod| format!("pod {}/{} cannot leave: {}", pod.namespace, pod.name, pod.message));
    let absent = (report.operator_running == Some(false) && node.request.is_some()).then(|| no_operator(namespace));
    let lines = [head]
        .into_iter()
        .chain(blocked.chain(node.expected_blockers()).chain(absent).map(|line| format!("  ! {line}")))
        .collect();
    Ok((lines, node.failed_job.as_ref().map(|job| job.name.clone())))
}
