//! `keelson why`.

use super::{
    Access, Failure,
    inputs::{RuleFiles, with_cluster_rules},
    output, status,
    wait::{Reference, find},
};
use crate::{
    cluster::{
        cause::{Inquiry, Link},
        discovery::Discovery,
        judge::Judge,
    },
    json::text,
    readiness::group_and_kind,
};

#[derive(clap::Args)]
pub struct Options {
    /// The object, such as deploy/web
    #[arg(value_name = "KIND/NAME")]
    object: Reference,
    #[command(flatten)]
    rules: RuleFiles,
}

pub async fn run(access: &Access, options: Options) -> Result<(), Failure> {
    let (rules, cluster) = (options.rules.read()?, access.connect().await?);
    let (discovery, rules) = (Discovery::read(&cluster).await?, with_cluster_rules(rules, &cluster).await?);
    let subject = find(&cluster, &discovery, access.namespace(&cluster), &options.object).await?;
    let inquiry = Inquiry { cluster: &cluster, discovery: &discovery, judge: &Judge::default(), rules: &rules };
    let object = subject.object.unwrap_or_default();
    let node = (group_and_kind(&object) == ("", "Node")).then(|| text(&object["metadata"]["name"]).to_owned());
    output::say_all(lines(&inquiry.trace(&subject.kind, object).await));
    if let Some(node) = node {
        match status::of_node(&cluster, access.operator_namespace(), &node).await {
            Ok(lines) => output::say_all(lines),
            // Keelson need not be installed.
            Err(error) if error.code() == 404 => {}
            Err(error) => output::warn(&error.to_string()),
        }
    }
    Ok(())
}

pub fn lines(chain: &[Link]) -> Vec<String> {
    let link = |(depth, Link { object, verdict, notes }): (usize, &Link)| {
        let indent = "  ".repeat(depth);
        let head = format!("{indent}{object} is {:?}: {}", verdict.state, verdict.message);
        [head].into_iter().chain(notes.iter().map(|note| format!("{indent}  ! {note}"))).collect::<Vec<_>>()
    };
    chain.iter().enumerate().flat_map(link).collect()
}
