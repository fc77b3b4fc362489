//! `keelson why`.

use super::{
    cause,
    error::CliError,
    inputs::{RuleFiles, with_cluster_rules},
    object_arg::{ObjectArg, find},
    options::ClusterOptions,
    output, set, status,
    waiter::explained,
};
use crate::{
    cluster::{discovery::Discovery, readiness_check::ReadinessCheck, root_cause::Tracer},
    json::text,
    readiness::group_and_kind,
};

#[derive(clap::Args)]
pub struct WhyOptions {
    /// The object, such as deploy/web or set/shop
    #[arg(value_name = "KIND/NAME")]
    object: ObjectArg,
    #[command(flatten)]
    rules: RuleFiles,
}

pub async fn run(cluster_options: &ClusterOptions, options: WhyOptions) -> Result<(), CliError> {
    let (rules, cluster) = (options.rules.read()?, cluster_options.connect().await?);
    let (discovery, rules) = (Discovery::read(&cluster).await?, with_cluster_rules(rules, &cluster).await?);
    let tracer =
        Tracer { cluster: &cluster, discovery: &discovery, readiness: &ReadinessCheck::default(), rules: &rules };
    if let Some(set) = options.object.as_set(cluster_options.namespace(&cluster)) {
        return set::wait::why(&tracer, &set).await;
    }
    let subject = find(&cluster, &discovery, cluster_options.namespace(&cluster), &options.object).await?;
    let object = subject.parsed().unwrap_or_default();
    let node = (group_and_kind(&object) == ("", "Node")).then(|| text(&object["metadata"]["name"]).to_owned());
    let failed_job = match group_and_kind(&object) {
        (keelson_api::GROUP, "NodeReboot") => &object["status"]["failedJob"]["name"],
        (keelson_api::GROUP, "NodeUpgrade") => &object["status"]["failures"][0]["job"]["name"],
        _ => &serde_json::Value::Null,
    };
    let mut failed_job = failed_job.as_str().map(String::from);
    output::print_all(explained(&tracer, &subject.kind, object).await);
    if let Some(node) = node {
        match status::of_node(&cluster, cluster_options.operator_namespace(), &node).await {
            Ok((lines, job)) => {
                output::print_all(lines);
                failed_job = job;
            }
            // Keelson need not be installed.
            Err(error) if error.code() == 404 => {}
            Err(error) => output::warn(&error.to_string()),
        }
    }
    if let Some(job) = failed_job {
        output::print_all(cause::job_log(&cluster, &job).await);
    }
    Ok(())
}
