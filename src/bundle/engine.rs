//! One run over a set.
//!
//! Nothing is written until every object has been checked. The inventory names an object before it is created, so a
//! run that is cut short is finished or pruned by the next. Nothing is pruned unless everything was applied.

mod config;
mod inventory;
mod item;
mod prepare;
mod prune;
mod results;
mod steps;
mod write;

use std::collections::BTreeSet;

use keelson_api::inventory::Entry;

pub use self::{
    config::{Engine, RunOptions},
    inventory::{INVENTORY_BYTES, InventoryStore},
    results::{ApplyResult, ObjectAction, ObjectResult},
};
use self::{
    item::RunItem,
    steps::{ApplyStep, steps},
};
use crate::manifest::Manifests;

impl Engine<'_> {
    /// Reads the cluster, and then takes the [`steps`] in order.
    pub async fn run(
        &self,
        manifests: Manifests,
        inventory: &[Entry],
        options: &RunOptions<'_>,
        store: &mut impl InventoryStore,
    ) -> ApplyResult {
        let mut result = ApplyResult { inventory: inventory.into(), objects: Vec::new(), problems: Vec::new() };
        let mut items = self.prepare(manifests, options, &mut result).await;
        let desired: BTreeSet<_> = items.iter().map(|item| item.desired.key.clone()).collect();
        let stages = items.iter().map(|item| item.desired.stage).collect();
        let mut is_recorded = false;
        for (step, run_if) in steps(&stages, self.dry_run, options.keep_going) {
            let has_problem = !result.problems.is_empty() || items.iter().any(RunItem::has_failed);
            if !run_if.holds(is_recorded, has_problem) {
                continue;
            }
            match step {
                ApplyStep::Check => self.check(&mut items, options).await,
                ApplyStep::RecordInventory => {
                    let recorded = self.record_inventory(&mut items, &mut result.inventory, store).await;
                    is_recorded = recorded.is_ok();
                    result.problems.extend(recorded.err());
                }
                ApplyStep::Apply(stage) => self.write(&mut items, stage).await,
                ApplyStep::AwaitKinds => self.await_new_kinds(&mut items).await,
                ApplyStep::CollectResults => self.collect_results(std::mem::take(&mut items), &mut result),
                ApplyStep::Prune => {
                    let removed = result.inventory.extract_if(.., |entry| !desired.contains(&entry.key())).collect();
                    let pruned = self.prune(removed, options.prune).await;
                    result.inventory.extend(pruned.remaining);
                    result.objects.extend(pruned.objects);
                    result.problems.extend(pruned.problems);
                }
            }
        }
        result
    }
}
