//! Keeps the inventory in step with a run. It names an object before that object is created.

use std::collections::BTreeMap;

use keelson_api::inventory::Entry;

use super::{
    config::Engine,
    item::RunItem,
    results::{ApplyResult, ObjectAction, ObjectResult},
};
use crate::{
    bundle::{
        desired::{ApplyProblem, ApplyStage},
        managed_fields,
        plan::{self, NeededChange},
    },
    cluster::ApiError,
};

/// What an inventory may take of the 1 MiB that a ConfigMap, or with its spec a Bundle, can safely hold.
pub const INVENTORY_BYTES: usize = 1_000_000;

/// Where a set's inventory is kept.
pub trait InventoryStore {
    async fn save(&mut self, inventory: &[Entry]) -> Result<(), ApiError>;
}

impl Engine<'_> {
    /// Saves an entry for every object that is about to be created, adopted or changed.
    pub(super) async fn record_inventory(
        &self,
        items: &mut [RunItem],
        inventory: &mut Vec<Entry>,
        store: &mut impl InventoryStore,
    ) -> Result<(), ApplyProblem> {
        let mut entries: BTreeMap<_, _> = inventory.iter().map(|entry| (entry.key(), entry.clone())).collect();
        let mut changed = false;
        for item in items.iter().filter(|item| item.is_pending()) {
            let uid = item.live.as_ref().and_then(|live| live["metadata"]["uid"].as_str()).unwrap_or_default();
            // Until the write is known to have landed, the object may hold either manifest, so it matches neither.
            if entries.get(&item.desired.key).is_none_or(|entry| {
                entry.uid != uid || (item.change == NeededChange::Apply && !entry.digest.is_empty())
            }) {
                entries.insert(item.desired.key.clone(), Entry { uid: uid.into(), ..item.desired.entry() });
                changed = true;
            }
        }
        // The inventory cannot come before its own namespace, which is never pruned anyway.
        let is_own_namespace = |item: &&mut RunItem| {
            item.desired.is("", "Namespace") && item.desired.key.name == self.set.namespace && item.live.is_none()
        };
        if let Some(namespace) = items.iter_mut().find(is_own_namespace) {
            self.write(std::slice::from_mut(namespace), ApplyStage::Foundations).await;
        }
        if changed {
            let recorded: Vec<_> = entries.into_values().collect();
            store.save(&recorded).await.map_err(|error| match error.code() {
                409 => ApplyProblem::cluster("the set was changed by someone else during this run; run it again"),
                _ => ApplyProblem::cluster(format_args!("the inventory cannot be written: {error}")),
            })?;
            *inventory = recorded;
        }
        Ok(())
    }

    /// Moves what became of each object into `summary`, and brings its inventory up to date.
    pub(super) fn collect_results(&self, items: Vec<RunItem>, summary: &mut ApplyResult) {
        let mut entries: BTreeMap<_, _> = summary.inventory.drain(..).map(|entry| (entry.key(), entry)).collect();
        for RunItem { desired, live, change, result, .. } in items {
            let (action, after) = match result {
                Some(Ok(done)) => done,
                Some(Err(problem)) => {
                    summary.problems.push(problem);
                    continue;
                }
                None => continue,
            };
            if let Some(entry) = entries.get_mut(&desired.key) {
                entry.drift = if let ObjectAction::Drifted(drift) = &action { drift.clone() } else { String::new() };
                // Unless the set has written, the old fingerprint stays, so that a field which it lost is still compared.
                if let Some(after) = after.as_ref().filter(|after| {
                    change != NeededChange::Nothing && Some(*after) != live.as_ref() || change == NeededChange::Apply
                }) {
                    entry.api_version = desired.kind.all.api_version();
                    entry.expires_from = plan::earliest_expiry(&desired, after);
                    entry.uid = after["metadata"]["uid"].as_str().unwrap_or_default().into();
                    (entry.digest, entry.fields) =
                        (desired.digest, managed_fields::fingerprint(after, &self.set.manager()));
                }
            }
            summary.objects.push(ObjectResult { key: desired.key, kind: desired.kind, action, before: live, after });
        }
        summary.inventory = entries.into_values().collect();
    }
}
