//! `keelson plan --surge-only`. It only reads, and needs nothing installed.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::{
    apps::v1::{Deployment, ReplicaSet},
    core::v1::{Namespace, Node, PersistentVolumeClaim, Service},
    networking::v1::NetworkPolicy,
};
use keelson_api::values::parse_duration;
use kube::{Resource, core::PartialObjectMeta};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    error::CliError,
    options::ClusterOptions,
    output::{self, OutputFormat, row},
};
use crate::{
    cluster::{ApiError, Cluster, ResourceRef, meta::Meta},
    disruption::{owner_kind::OwnerKind, pdb::Pdb, pod::Pod},
    json::text,
    surge::{
        self,
        plan::{DrainEffect, NamespaceObjects, PlannedNode, SurgePlanner, WorkloadAtRisk},
    },
    text::{counted, some_of},
};

/// Lists in one namespace, or in all.
struct Lister<'a>(&'a Cluster, Option<&'a str>);

impl Lister<'_> {
    async fn of<T: DeserializeOwned>(&self, kind: ResourceRef) -> Result<Vec<T>, ApiError> {
        self.0.list_quickly(&ResourceRef { namespace: self.1.map(Into::into), ..kind }).await
    }

    async fn all<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<Vec<K>, ApiError> {
        self.of(ResourceRef::all::<K>()).await
    }
}

/// For what the role `view` does not cover, or a cluster does not serve.
fn or_none<T>(listed: Result<Vec<T>, ApiError>) -> Result<Vec<T>, ApiError> {
    listed.or_else(|error| if error.lacks_right() || error.code() == 404 { Ok(Vec::new()) } else { Err(error) })
}

async fn read(lister: &Lister<'_>) -> Result<BTreeMap<String, NamespaceObjects>, ApiError> {
    let (pods, replica_sets, deployments, rollouts, pdbs, services, policies, claims, namespaces) = futures::try_join!(
        lister.all::<Pod>(),
        lister.all::<PartialObjectMeta<ReplicaSet>>(),
        lister.of::<Value>(ResourceRef::all::<Deployment>()),
        async { or_none(lister.of::<Value>(ResourceRef::new(OwnerKind::Rollout.api_version(), "rollouts")).await) },
        lister.all::<Pdb>(),
        lister.all::<Service>(),
        lister.all::<NetworkPolicy>(),
        lister.all::<PersistentVolumeClaim>(),
        async {
            let all = ResourceRef::all::<Namespace>();
            or_none(match lister.1 {
                Some(name) => lister.0.get::<Namespace>(&all.named(name)).await.map(Vec::from_iter),
                None => lister.0.list_quickly(&all).await,
            })
        },
    )?;
    let mut all = BTreeMap::<String, NamespaceObjects>::new();
    fn within<'a>(all: &'a mut BTreeMap<String, NamespaceObjects>, namespace: &str) -> &'a mut NamespaceObjects {
        all.entry(namespace.into()).or_default()
    }
    pods.into_iter().for_each(|it| within(&mut all, it.namespace()).pods.push(Arc::new(it)));
    pdbs.into_iter().for_each(|it| within(&mut all, it.namespace()).surroundings.pdbs.push(Arc::new(it)));
    services.into_iter().for_each(|it| within(&mut all, it.namespace()).surroundings.constraints.services.push(it));
    policies
        .into_iter()
        .for_each(|it| within(&mut all, it.namespace()).surroundings.constraints.network_policies.push(it));
    claims.into_iter().for_each(|it| within(&mut all, it.namespace()).surroundings.constraints.claims.push(it));
    for it in namespaces {
        within(&mut all, it.name()).surroundings.namespace = it.metadata.clone();
    }
    for it in replica_sets {
        within(&mut all, it.namespace()).replica_sets.insert(it.uid().into(), it.metadata);
    }
    for it in deployments.into_iter().chain(rollouts) {
        within(&mut all, text(&it["metadata"]["namespace"])).owners.insert(text(&it["metadata"]["uid"]).into(), it);
    }
    Ok(all)
}

pub async fn run(cluster_options: &ClusterOptions, drained: &[String], format: OutputFormat) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let nodes = or_none(cluster.list_quickly::<PlannedNode>(&ResourceRef::all::<Node>()).await)?;
    let nodes =
        BTreeMap::from_iter(nodes.into_iter().map(|node| (node.metadata.name.clone().unwrap_or_default(), node)));
    if let Some(unknown) = drained.iter().find(|node| !nodes.is_empty() && !nodes.contains_key(*node)) {
        return Err(CliError::Failed(format!("node {unknown} was not found; check the name with `kubectl get nodes`")));
    }
    if nodes.is_empty() {
        output::warn("no node could be read, so this assumes that none is cordoned, and that another admits each pod");
    }
    let namespaces = read(&Lister(&cluster, cluster_options.named_namespace())).await.map_err(|error| {
        match error.lacks_right() {
            true => {
                CliError::Failed(format!("{error}. The role `view` is enough; with rights in one namespace, pass -n"))
            }
            false => error.into(),
        }
    })?;
    let has_pod = |node: &String| namespaces.values().flat_map(|it| &it.pods).any(|pod| pod.spec.node_name == *node);
    for node in drained.iter().filter(|node| nodes.is_empty() && !has_pod(node)) {
        output::warn(&format!("no pod that could be read is on node {node}; check its name"));
    }
    let timeout = parse_duration(surge::DEFAULT_TIMEOUT).unwrap_or_default();
    let planner = SurgePlanner {
        nodes: &nodes,
        drained,
        own_namespace: keelson_api::NAMESPACE,
        timeout,
        now: jiff::Timestamp::now(),
    };
    let workloads = Vec::from_iter(namespaces.values().flat_map(|objects| planner.at_risk(objects)));
    match format {
        OutputFormat::Json => output::print_json(&json!({"workloads": workloads})),
        OutputFormat::Table => print(&workloads),
    }
    Ok(())
}

fn print(workloads: &[WorkloadAtRisk]) {
    if workloads.is_empty() {
        return output::print("A drain would take no workload down, and no budget would block it.");
    }
    let workload_row = |it: &WorkloadAtRisk| {
        let today = match it.today {
            DrainEffect::Down => "goes down",
            DrainEffect::Blocks => "blocks the drain",
            DrainEffect::Lost => "is lost",
        };
        let with_surge = match it.reason.as_ref().zip(it.change.as_ref()) {
            Some((reason, change)) => format!("the same, because {reason}: {change}"),
            None => "saved".into(),
        };
        row([
            &it.namespace,
            &format!("{}/{}", it.kind.to_lowercase(), it.name),
            &some_of(&it.nodes),
            today,
            &with_surge,
        ])
    };
    let heading = row(["NAMESPACE", "WORKLOAD", "NODES", "TODAY", "WITH SURGE"]);
    output::print_all(output::table(&Vec::from_iter([heading].into_iter().chain(workloads.iter().map(workload_row)))));
    let saved = workloads.iter().filter(|it| it.saved_by_surge).count();
    output::print("");
    output::print(format!(
        "A drain would take down or wait for {}. Surge saves {saved}.",
        counted(workloads.len(), "workload")
    ));
}
