//! `keelson wait`.

use super::{
    error::CliError,
    inputs::{RuleFiles, with_cluster_rules},
    object_arg::{ObjectArg, find},
    options::ClusterOptions,
    waiter::{WaitTimeout, Waiter},
};
use crate::cluster::discovery::Discovery;

#[derive(clap::Args)]
pub struct WaitReadyOptions {
    /// The objects, such as deploy/web or certificates.cert-manager.io/shop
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
    let mut subjects = Vec::new();
    for reference in &options.objects {
        subjects.push(find(&cluster, &discovery, cluster_options.namespace(&cluster), reference).await?);
    }
    Waiter { cluster: &cluster, rules: &rules, accepts_suspended: false }.wait(&mut subjects, &options.limit).await
}
