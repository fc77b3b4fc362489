//! `keelson sets`.

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::Time};
use keelson_api::{Bundle, inventory::Entry, marks, revision::Revision};
use kube::api::ObjectMeta;
use serde::Serialize;

use super::report::ReportFormat;
use crate::{
    bundle::inventory_store,
    cli::{
        error::CliError,
        options::ClusterOptions,
        output::{self, OutputFormat, row},
    },
    cluster::ResourceRef,
};

#[derive(clap::Args)]
pub struct ListOptions {
    /// Those of every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    format: ReportFormat,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ListedSet {
    namespace: String,
    name: String,
    kind: &'static str,
    /// As it was last recorded.
    state: String,
    revision: Option<u32>,
    objects: usize,
    applied_at: Option<Time>,
}

impl ListedSet {
    fn new(
        kind: &'static str,
        metadata: &ObjectMeta,
        state: String,
        inventory: &[Entry],
        revision: Option<&Revision>,
    ) -> Self {
        let name = metadata.name.as_deref().unwrap_or_default();
        Self {
            namespace: metadata.namespace.clone().unwrap_or_default(),
            name: name.strip_prefix("keelson-set-").filter(|_| kind == "set").unwrap_or(name).into(),
            kind,
            state,
            revision: revision.map(|revision| revision.number),
            objects: inventory.iter().filter(|entry| entry.counts_toward_ready()).count(),
            applied_at: revision
                .and_then(|revision| revision.started_at.clone())
                .or(metadata.creation_timestamp.clone()),
        }
    }

    fn of_inventory(stored: &ConfigMap) -> Self {
        let Ok(set) = inventory_store::parse(stored) else {
            return Self::new("set", &stored.metadata, "Unreadable".into(), &[], None);
        };
        let state = match set.revision() {
            _ if set.is_being_deleted() => "Deleting".into(),
            revision => revision.map_or("Applied".into(), |revision| format!("{:?}", revision.state)),
        };
        Self::new("set", &stored.metadata, state, &set.inventory, set.revision())
    }

    fn of_bundle(bundle: &Bundle) -> Self {
        let status = bundle.status.clone().unwrap_or_default();
        let ready = status
            .conditions
            .iter()
            .find(|condition| condition.type_ == "Ready" && status.observed_generation == bundle.metadata.generation);
        Self::new(
            "bundle",
            &bundle.metadata,
            ready.map_or("Pending".into(), |ready| ready.reason.clone()),
            &status.inventory,
            status.revisions.last(),
        )
    }
}

/// In its largest unit, as kubectl shows one.
pub fn age(since: Option<&Time>) -> String {
    let Some(seconds) = since.map(|since| jiff::Timestamp::now().duration_since(since.0).as_secs().max(0)) else {
        return String::new();
    };
    let (length, unit) = [(86_400, "d"), (3600, "h"), (60, "m")]
        .into_iter()
        .find(|(length, _)| seconds >= 2 * length)
        .unwrap_or((1, "s"));
    format!("{}{unit}", seconds / length)
}

pub async fn run(cluster_options: &ClusterOptions, options: ListOptions) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let namespace = (!options.all_namespaces).then(|| cluster_options.namespace(&cluster).to_owned());
    let inventories =
        ResourceRef { namespace: namespace.clone(), ..ResourceRef::all::<ConfigMap>().labelled(marks::INVENTORY) };
    let bundles = ResourceRef { namespace, ..ResourceRef::all::<Bundle>() };
    let (inventories, bundles) =
        futures::join!(cluster.list::<ConfigMap>(&inventories), cluster.list::<Bundle>(&bundles));
    let mut sets = Vec::from_iter(inventories?.iter().map(ListedSet::of_inventory));
    match bundles {
        // The command needs no CRD, and a server without it answers a tenant with 403.
        Err(error) if matches!(error.code(), 403 | 404) => {}
        bundles => sets.extend(bundles?.iter().map(ListedSet::of_bundle)),
    }
    sets.sort_by(|one, other| (&one.namespace, &one.name).cmp(&(&other.namespace, &other.name)));
    match options.format.output {
        OutputFormat::Json => output::print_json(&sets),
        OutputFormat::Table if sets.is_empty() => output::note("there are no sets here"),
        OutputFormat::Table => {
            let cells = |set: &ListedSet| {
                let revision = set.revision.map(|number| number.to_string()).unwrap_or_default();
                row([
                    &set.namespace,
                    &format!("{}/{}", set.kind, set.name),
                    &set.state,
                    &revision,
                    &set.objects.to_string(),
                    &age(set.applied_at.as_ref()),
                ])
            };
            let rows = [row(["NAMESPACE", "NAME", "STATE", "REVISION", "OBJECTS", "AGE"])]
                .into_iter()
                .chain(sets.iter().map(cells));
            output::print_all(output::table(&Vec::from_iter(
                rows.map(|row| row[usize::from(!options.all_namespaces)..].to_vec()),
            )));
        }
    }
    Ok(())
}
