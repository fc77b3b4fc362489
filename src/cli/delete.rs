//! `keelson delete`.

use super::{
    Access, Failure,
    apply::{SetName, describe, failure},
    output,
};
use crate::{
    bundle::{
        engine::{Engine, Keeper},
        record::Record,
    },
    cluster::discovery::Directory,
};

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    name: SetName,
    /// Say what would be deleted, and delete nothing
    #[arg(long)]
    dry_run: bool,
}

pub async fn run(access: &Access, Options { name, dry_run }: Options) -> Result<(), Failure> {
    let cluster = access.connect().await?;
    let set = name.id(access, &cluster);
    let mut record = Record::read(&cluster, &set).await?;
    if !record.exists() {
        let list = format!("kubectl get configmaps -n {} -l {}", set.namespace, crate::api::marks::INVENTORY);
        return Err(Failure::Failed(format!(
            "there is no set {} in namespace {}; see `{list}`",
            set.name, set.namespace
        )));
    }
    let engine = Engine { cluster: &cluster, directory: &Directory::new(&cluster), set: &set, dry_run };
    let pruned = engine.prune(record.inventory.clone(), true).await;
    output::say_all(
        pruned.records.iter().map(|record| describe(record, &set, dry_run).replacen(" pruned", " deleted", 1)),
    );
    match (dry_run, pruned.remaining.is_empty()) {
        (true, _) => {}
        (false, true) => record.delete().await?,
        (false, false) => record.keep(&pruned.remaining).await?,
    }
    failure(&pruned.problems, "; the set keeps these objects")
}
