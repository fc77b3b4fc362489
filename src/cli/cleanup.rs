//! `keelson cleanup`. It needs no operator.

use std::sync::Arc;

use keelson_api::{Bundle, NodePower, marks};
use serde_json::{Value, json};

use super::{error::CliError, installed::has_custom_resources, options::ClusterOptions, output, pause::set_paused};
use crate::{
    admission,
    bundle::set_id::SetId,
    cloud::{self, cleanup::CleanupWrite},
    cluster::{Cluster, ResourceRef, lease, meta::Meta},
    disruption::pod::Pod,
    operator,
    reboot::{commands::cleanup, schedule::fleet::Fleet},
    surge,
    text::some_of,
};

#[derive(clap::Args)]
pub struct CleanupOptions {
    /// Say what would be undone, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(cluster_options: &ClusterOptions, CleanupOptions { dry_run }: CleanupOptions) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    // First, because a fail-closed step may be refusing the other writes.
    admission::cleanup::run(&cluster, cluster_options.operator_namespace(), dry_run, output::print).await?;
    surge::cleanup::run(&cluster, cluster_options.operator_namespace(), dry_run, output::print).await?;
    if !has_custom_resources(&cluster).await? {
        output::print("Keelson's CRDs are not installed, so there is nothing else to undo");
        return Ok(());
    }
    let mut fleet = Fleet::read(&cluster).await?;
    // A running operator would start the next turn as soon as this one is undone.
    if lease::has_leader(&cluster, cluster_options.operator_namespace(), operator::reboot::NAME).await? {
        for name in
            fleet.policies.declared.iter().filter(|policy| !policy.is_paused()).filter_map(|policy| policy.name())
        {
            if dry_run {
                output::print(format!("would pause rebootpolicy/{name}, because the operator is running"));
            } else {
                set_paused(&cluster, name, true).await?;
                output::print(format!(
                    "paused rebootpolicy/{name}, because the operator is running; `keelson resume {name}` undoes that"
                ));
            }
        }
        fleet = Fleet::read(&cluster).await?;
    }

    release_bundles(&cluster, dry_run).await?;
    let is_running = lease::has_leader(&cluster, cluster_options.operator_namespace(), operator::cloud::NAME).await?;
    for CleanupWrite { object, verbs, what, target, patch } in cloud::cleanup::plan(&cluster, is_running).await? {
        if dry_run {
            output::print(format!("{object}: would {} {what}", verbs.0));
        } else {
            cluster.merge::<Value>(&target, patch).await?;
            output::print(format!("{object}: {} {what}", verbs.1));
        }
    }

    fleet.surged = cluster.list(&Pod::surged()).await?;
    // Those who wait go first, so that none of them takes a slot that has just been freed.
    let busy = fleet.busy_nodes();
    let mut nodes = Vec::from_iter(cleanup::nodes_to_clean(&fleet));
    nodes.sort_by_key(|node| busy.contains_key(node));
    let mut kept = Vec::new();
    for node in &nodes {
        let findings = cleanup::inspect(&cluster, node).await?;
        if findings.in_flight || (!dry_run && !cleanup::undo(&cluster, node).await?) {
            kept.push(node);
        } else if !findings.items.is_empty() {
            output::print(format!(
                "{node}: {} {}",
                if dry_run { "would remove" } else { "removed" },
                findings.items.join(", ")
            ));
        }
    }
    let is_guarded = |power: &&Arc<NodePower>| marks::has_finalizer(&power.metadata, marks::TURN_FINALIZER);
    for power in fleet.powers.values().filter(is_guarded).filter(|power| !kept.contains(&&power.name())) {
        if !dry_run {
            let finalizers = marks::finalizers(&power.metadata, marks::TURN_FINALIZER, false);
            cluster.merge::<Value>(&ResourceRef::of(&**power), json!({"metadata": {"finalizers": finalizers}})).await?;
        }
        output::print(format!(
            "nodepower/{}: {} its finalizer",
            power.name(),
            if dry_run { "would remove" } else { "removed" }
        ));
    }
    for power in fleet.powers.values().filter(|power| power.is_left_off()) {
        output::warn(&format!("the machine of {} may be off; see `kubectl get nodepowers`", power.name()));
    }
    if nodes.is_empty() {
        output::print("Keelson has left nothing on any node");
    }
    if kept.is_empty() {
        return Ok(());
    }
    let message = format!(
        "these nodes may be rebooting, and stay cordoned: {}. Run this again once they are back, or after `keelson release NODE --abandon`",
        some_of(kept)
    );
    if dry_run {
        output::warn(&message);
        return Ok(());
    }
    Err(CliError::Failed(message))
}

/// With the controller gone, a finalizer would keep a Bundle, its namespace and the CRD from ever being deleted.
async fn release_bundles(cluster: &Cluster, dry_run: bool) -> Result<(), CliError> {
    let bundles = match cluster.list::<Bundle>(&ResourceRef::all::<Bundle>()).await {
        Err(error) if error.code() == 404 => Vec::new(),
        bundles => bundles?,
    };
    for bundle in bundles.iter().filter(|bundle| marks::has_finalizer(&bundle.metadata, marks::BUNDLE_FINALIZER)) {
        if !dry_run {
            // The policy too, or a running controller would put the finalizer back.
            let finalizers = marks::finalizers(&bundle.metadata, marks::BUNDLE_FINALIZER, false);
            let patch = json!({"metadata": {"finalizers": finalizers}, "spec": {"deletionPolicy": "Orphan"}});
            cluster.merge::<Value>(&ResourceRef::of(bundle), patch).await?;
        }
        let verb = if dry_run { "would set" } else { "set" };
        output::print(format!(
            "{}: {verb} deletionPolicy to Orphan, so that its objects outlive Keelson",
            SetId::of_bundle(bundle)
        ));
    }
    Ok(())
}
