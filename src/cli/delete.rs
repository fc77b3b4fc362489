//! `keelson delete`.

use super::{
    apply::{SetName, describe, failure},
    error::CliError,
    options::ClusterOptions,
    output,
};
use crate::{
    bundle::{
        engine::{Engine, InventoryStore},
        inventory_store::ConfigMapStore,
    },
    cluster::discovery::DiscoveryCache,
};

#[derive(clap::Args)]
pub struct DeleteOptions {
    #[command(flatten)]
    name: SetName,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(
    cluster_options: &ClusterOptions,
    DeleteOptions { name, dry_run }: DeleteOptions,
) -> Result<(), CliError> {
    let cluster = cluster_options.connect().await?;
    let set = name.id(cluster_options, &cluster);
    let mut store = ConfigMapStore::read(&cluster, &set).await?;
    if !store.exists() {
        let list = format!("kubectl get configmaps -n {} -l {}", set.namespace, keelson_api::marks::INVENTORY);
        return Err(CliError::Failed(format!(
            "there is no set {} in namespace {}; see `{list}`",
            set.name, set.namespace
        )));
    }
    let engine = Engine { cluster: &cluster, discovery_cache: &DiscoveryCache::new(&cluster), set: &set, dry_run };
    let pruned = engine.prune(store.inventory.clone(), true).await;
    output::print_all(
        pruned.objects.iter().map(|object| describe(object, &set, dry_run).replacen(" pruned", " deleted", 1)),
    );
    match (dry_run, pruned.remaining.is_empty()) {
        (true, _) => {}
        (false, true) => store.delete().await?,
        (false, false) => store.save(&pruned.remaining).await?,
    }
    failure(&pruned.problems, "; the set keeps these objects")
}
