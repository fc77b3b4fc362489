//! `keelson migrate`.

use std::path::PathBuf;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::ConfigMap,
};
use serde_json::{Value, json};

use super::{Access, Failure, inputs, output};
use crate::{
    cluster::Target,
    migrate::{self, Install, Tool},
    reboot::objects::Node,
};

#[derive(clap::Args)]
pub struct Options {
    /// What to migrate from
    tool: Tool,
    /// Read its manifests from these files or folders, or - for standard input, instead of from the cluster
    #[arg(short = 'f', long = "filename", value_name = "PATH", num_args = 1..)]
    paths: Vec<PathBuf>,
}

async fn read_live(access: &Access, tool: Tool) -> Result<Vec<Value>, Failure> {
    let (cluster, mut objects) = (access.connect().await?, Vec::new());
    let deployments = (tool == Tool::Flatcar).then(|| ("Deployment", Target::all::<Deployment>()));
    for (kind, all) in deployments.into_iter().chain([("DaemonSet", Target::all::<DaemonSet>())]) {
        for mut workload in cluster.list::<Value>(&Target { namespace: access.namespace.clone(), ..all }).await? {
            workload["kind"] = kind.into();
            let Some(install) = Install::find(tool, &workload) else { continue };
            for name in install.config_maps() {
                // One that cannot be read is named by the migration.
                let map =
                    cluster.get::<Value>(&Target::all::<ConfigMap>().within(install.namespace()).named(name)).await;
                objects.extend(map.ok().flatten());
            }
            objects.push(workload);
        }
    }
    // If they may not be read, the migration says what it cannot know.
    for node in cluster.list::<Node>(&Target::all::<Node>()).await.unwrap_or_default() {
        let metadata = json!({"name": node.metadata.name, "labels": node.metadata.labels});
        objects.push(json!({"kind": "Node", "metadata": metadata, "spec": {"taints": node.spec.taints}}));
    }
    Ok(objects)
}

pub async fn run(access: &Access, Options { tool, paths }: Options) -> Result<(), Failure> {
    let migration = if paths.is_empty() {
        migrate::migrate(tool, &read_live(access, tool).await?).map_err(Failure::Failed)?
    } else {
        let manifests = inputs::read_paths(&paths, false);
        if !manifests.faults.is_empty() {
            return Err(Failure::Usage(manifests.faults.join("\n")));
        }
        let is_meant = |object: &Value| {
            access
                .namespace
                .as_deref()
                .zip(object["metadata"]["namespace"].as_str())
                .is_none_or(|(meant, its)| meant == its)
        };
        let objects = manifests.documents.into_iter().map(|document| document.object).filter(is_meant);
        migrate::migrate(tool, &Vec::from_iter(objects)).map_err(Failure::Usage)?
    };
    let policy = migration.policy(if tool == Tool::Kured { "kured" } else { "flatcar" });
    let yaml = serde_saphyr::to_string(&policy).map_err(|error| Failure::Failed(error.to_string()))?;
    output::say_all(yaml.lines().map(Into::into));
    output::remark(&format!("agent flags (the chart's agent.flags): {}", json!(migration.agent_flags)));
    migration.remarks.iter().for_each(|remark| output::remark(remark));
    output::remark(
        "note: Keelson also counts nodes that are down, halts after a failure, and undoes a drain that outlasts its timeout or its window",
    );
    Ok(())
}
