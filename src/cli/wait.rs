//! `keelson wait`.

use super::{
    error::CliError,
    inputs::{RuleFiles, with_cluster_rules},
    object_arg::{ObjectArg, find},
    options::ClusterOptions,
    set,
    waiter::{WaitTimeout, Waiter},
};
use crate::cluster::discovery::Discovery;

#[derive(clap::Args)]
pub struct WaitReadyOptions {
    /// The objects, such as deploy/web, set/shop or certificates.cert-manager.io/shop
    #[arg(value_name = "KIND/NAME", required = true)]
    objects: Vec<ObjectArg>,
    #[command(flatten)]
    limit: WaitTimeout,
    #[command(flatten)]
    rules: RuleFiles,
}

pub async fn run(cluster_options: &ClusterOptions, options: WaitReadyOptions) -> Result<(), CliError> {
    let (rules, cluster) = (options.rules.read()?, cluster_options.connect().await?);
    let (discovery, rules) = (Discovery::read(&cluster).await?, with_cluster_rules(rules, &cluster).await?);
    let (namespace, mut subjects) = (cluster_options.namespace(&cluster), Vec::new());
    let waiter = Waiter { cluster: &cluster, rules: &rules, accepts_suspended: false, uses_stderr: false };
    for reference in options.objects.iter().filter(|reference| reference.as_set(namespace).is_none()) {
        subjects.push(find(&cluster, &discovery, namespace, reference).await?);
    }
    for set in options.objects.iter().filter_map(|reference| reference.as_set(namespace)) {
        set::wait::wait(&waiter, &discovery, &set, &options.limit).await?;
    }
    if subjects.is_empty() { Ok(()) } else { waiter.wait(&mut subjects, &options.limit).await }
}
