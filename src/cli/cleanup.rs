//! `keelson cleanup`. It needs no operator.

use serde_json::{Value, json};

use super::{Access, Failure, output, pause::set_paused};
use crate::{
    admission,
    api::{Bundle, marks},
    bundle::identity::SetId,
    cloud::{self, cleanup::Undoing},
    cluster::{Cluster, Target, lease},
    operator,
    reboot::{cleanup, fleet::Fleet, objects::Pod},
    text::some_of,
};

#[derive(clap::Args)]
pub struct Options {
    /// Say what would be undone, and change nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(access: &Access, Options { dry_run }: Options) -> Result<(), Failure> {
    let cluster = access.connect().await?;
    // First, because a fail-closed step may be refusing the other writes.
    let is_running = lease::has_leader(&cluster, access.operator_namespace(), admission::NAME).await?;
    admission::cleanup::run(&cluster, access.operator_namespace(), is_running, dry_run, output::say).await?;
    let mut fleet = Fleet::read(&cluster).await?;
    // A running operator would start the next turn as soon as this one is undone.
    if lease::has_leader(&cluster, access.operator_namespace(), operator::reboot::NAME).await? {
        for name in
            fleet.policies.declared.iter().filter(|policy| !policy.is_paused()).filter_map(|policy| policy.name())
        {
            if dry_run {
                output::say(format!("would pause rebootpolicy/{name}, because the operator is running"));
            } else {
                set_paused(&cluster, name, true).await?;
                output::say(format!(
                    "paused rebootpolicy/{name}, because the operator is running; `keelson resume {name}` undoes that"
                ));
            }
        }
        fleet = Fleet::read(&cluster).await?;
    }

    release_bundles(&cluster, dry_run).await?;
    let is_running = lease::has_leader(&cluster, access.operator_namespace(), operator::cloud::NAME).await?;
    for Undoing { object, verbs, what, target, patch } in cloud::cleanup::plan(&cluster, is_running).await? {
        if dry_run {
            output::say(format!("{object}: would {} {what}", verbs.0));
        } else {
            cluster.merge::<Value>(&target, patch).await?;
            output::say(format!("{object}: {} {what}", verbs.1));
        }
    }

    fleet.surged = cluster.list(&Pod::surged()).await?;
    // Those who wait go first, so that none of them takes a slot that has just been freed.
    let busy = fleet.busy_nodes();
    let mut nodes = Vec::from_iter(cleanup::untidy_nodes(&fleet));
    nodes.sort_by_key(|node| busy.contains_key(node));
    let mut kept = Vec::new();
    for node in &nodes {
        let findings = cleanup::inspect(&cluster, node).await?;
        if findings.in_flight || (!dry_run && !cleanup::undo(&cluster, node).await?) {
            kept.push(node);
        } else if !findings.items.is_empty() {
            output::say(format!(
                "{node}: {} {}",
                if dry_run { "would remove" } else { "removed" },
                findings.items.join(", ")
            ));
        }
    }
    if nodes.is_empty() {
        output::say("no node has a mark or a turn of Keelson's");
    }
    if kept.is_empty() {
        return Ok(());
    }
    let message = format!(
        "{} may be rebooting, and keeps its cordon. Run this again once it is back, or after `keelson release NODE --abandon`",
        some_of(kept)
    );
    if dry_run {
        output::warn(&message);
        return Ok(());
    }
    Err(Failure::Failed(message))
}

/// With the controller gone, a finalizer would keep a Bundle, its namespace and the CRD from ever being deleted.
async fn release_bundles(cluster: &Cluster, dry_run: bool) -> Result<(), Failure> {
    let bundles = match cluster.list::<Bundle>(&Target::all::<Bundle>()).await {
        Err(error) if error.code() == 404 => Vec::new(),
        bundles => bundles?,
    };
    for bundle in bundles.iter().filter(|bundle| marks::has_finalizer(&bundle.metadata, marks::BUNDLE_FINALIZER)) {
        if !dry_run {
            // The policy too, or a running controller would put the finalizer back.
            let finalizers = marks::finalizers(&bundle.metadata, marks::BUNDLE_FINALIZER, false);
            let patch = json!({"metadata": {"finalizers": finalizers}, "spec": {"deletionPolicy": "Orphan"}});
            cluster.merge::<Value>(&Target::of(bundle), patch).await?;
        }
        let verb = if dry_run { "would set" } else { "set" };
        output::say(format!(
            "{}: {verb} deletionPolicy to Orphan, so that its objects outlive Keelson",
            SetId::of_bundle(bundle)
        ));
    }
    Ok(())
}
