//! `keelson migrate`.

use std::path::PathBuf;

use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::ConfigMap,
};
use serde_json::{Value, json};

use super::{error::CliError, inputs, options::ClusterOptions, output};
use crate::{
    cluster::ResourceRef,
    migrate::{self, Install, MigrateError, Tool, plans},
    reboot::model::objects::Node,
};

#[derive(clap::Args)]
pub struct MigrateOptions {
    /// What to migrate from
    tool: Tool,
    /// Read its manifests from these files or folders, or - for standard input, instead of from the cluster
    #[arg(short = 'f', long = "filename", value_name = "PATH", num_args = 1..)]
    paths: Vec<PathBuf>,
}

async fn read_live(cluster_options: &ClusterOptions, tool: Tool) -> Result<Vec<Value>, CliError> {
    let (cluster, mut objects) = (cluster_options.connect().await?, Vec::new());
    if tool == Tool::SystemUpgradeController {
        let plans = ResourceRef {
            namespace: cluster_options.namespace.clone(),
            ..ResourceRef::new(plans::API_VERSION, "plans")
        };
        // Without its CRD there are none.
        return cluster
            .list(&plans)
            .await
            .or_else(|error| if error.code() == 404 { Ok(objects) } else { Err(error.into()) });
    }
    let deployments = (tool == Tool::Flatcar).then(|| ("Deployment", ResourceRef::all::<Deployment>()));
    for (kind, all) in deployments.into_iter().chain([("DaemonSet", ResourceRef::all::<DaemonSet>())]) {
        for mut workload in
            cluster.list::<Value>(&ResourceRef { namespace: cluster_options.namespace.clone(), ..all }).await?
        {
            workload["kind"] = kind.into();
            let Some(install) = Install::find(tool, &workload) else { continue };
            for name in install.config_maps() {
                // One that cannot be read is named by the migration.
                let map = cluster
                    .get::<Value>(&ResourceRef::all::<ConfigMap>().within(install.namespace()).named(name))
                    .await;
                objects.extend(map.ok().flatten());
            }
            objects.push(workload);
        }
    }
    // If they may not be read, the migration says what it cannot know.
    for node in cluster.list::<Node>(&ResourceRef::all::<Node>()).await.unwrap_or_default() {
        let metadata = json!({"name": node.metadata.name, "labels": node.metadata.labels});
        objects.push(json!({"kind": "Node", "metadata": metadata, "spec": {"taints": node.spec.taints}}));
    }
    Ok(objects)
}

fn print_yaml(objects: &[Value]) -> Result<(), CliError> {
    let documents: Result<Vec<_>, _> = objects.iter().map(serde_saphyr::to_string).collect();
    output::write_raw(&documents.map_err(|error| CliError::Failed(error.to_string()))?.join("---\n"));
    Ok(())
}

pub async fn run(
    cluster_options: &ClusterOptions,
    MigrateOptions { tool, paths }: MigrateOptions,
) -> Result<(), CliError> {
    let objects = if paths.is_empty() {
        read_live(cluster_options, tool).await?
    } else {
        let manifests = inputs::read_paths(&paths, false);
        if !manifests.errors.is_empty() {
            return Err(CliError::Usage(manifests.errors.join("\n")));
        }
        let is_wanted = |object: &Value| {
            cluster_options
                .namespace
                .as_deref()
                .zip(object["metadata"]["namespace"].as_str())
                .is_none_or(|(wanted, actual)| wanted == actual)
        };
        manifests.documents.into_iter().map(|document| document.object.parsed()).filter(is_wanted).collect()
    };
    let failure =
        |error: MigrateError| if paths.is_empty() { CliError::Failed } else { CliError::Usage }(error.to_string());
    if tool == Tool::SystemUpgradeController {
        let migration = plans::migrate(&objects).map_err(failure)?;
        print_yaml(&migration.objects)?;
        migration.notes.iter().for_each(|note| output::note(note));
        return Ok(());
    }
    let migration = migrate::migrate(tool, &objects).map_err(failure)?;
    print_yaml(&[migration.policy(if tool == Tool::Kured { "kured" } else { "flatcar" })])?;
    output::note(&format!("agent flags (the chart's agent.flags): {}", json!(migration.agent_flags)));
    migration.notes.iter().for_each(|note| output::note(note));
    output::note(
        "note: Keelson also counts nodes that are down, halts after a failure, and undoes a drain that outlasts its timeout or its window",
    );
    Ok(())
}
