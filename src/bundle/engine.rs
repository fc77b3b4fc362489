//! One run over a set: it applies as far as it can without waiting, and says what must happen before the next.
//!
//! Nothing is written until every object has been checked. The inventory names an object before it is created, so a
//! run that is cut short is finished or pruned by the next. Nothing is pruned unless everything was applied.

mod advance;
mod check;
mod config;
mod guard;
mod inventory;
mod item;
mod prepare;
mod progress;
mod prune;
mod results;
mod send;
mod steps;
mod write;

pub use self::{
    config::{Engine, Intent, RunLimits, RunOptions},
    guard::WriteGuard,
    results::{ApplyResult, AwaitedStep, ObjectAction, ObjectResult, Waiting},
};
use self::{
    item::RunItem,
    steps::{ApplyStep, steps},
};
use super::{inventory_store::InventoryStore, set_state::SetState};
use crate::{cluster::ApiError, manifest::Manifests};

/// For a dry run, which saves nothing.
struct NoStore;

impl InventoryStore for NoStore {
    async fn save(&mut self, _: &SetState) -> Result<(), ApiError> {
        Ok(())
    }

    async fn owner(&self) -> serde_json::Value {
        serde_json::Value::Null
    }
}

impl Engine<'_> {
    /// What a run would do. It writes nothing.
    pub async fn preview(self, manifests: Manifests, state: SetState, options: &RunOptions<'_>) -> ApplyResult {
        Self { dry_run: true, ..self }.run(manifests, state, options, &mut NoStore).await
    }

    /// Reads the cluster, and then takes the [`steps`] in order.
    pub async fn run(
        &self,
        manifests: Manifests,
        state: SetState,
        options: &RunOptions<'_>,
        store: &mut impl InventoryStore,
    ) -> ApplyResult {
        let mut result = ApplyResult { state, ..ApplyResult::default() };
        let Some(mut run) = self.prepare(manifests, options, &mut result).await else { return result };
        let groups = run.items.iter().filter(|item| item.is_due()).map(RunItem::group).collect();
        for (step, run_if) in steps(&groups, self.dry_run, options.keep_going) {
            let has_problem = !result.problems.is_empty() || run.items.iter().any(RunItem::has_failed);
            let is_held =
                self.is_stopped() || result.waiting.is_some() || run.items.iter().any(RunItem::awaits_deletion);
            if !run_if.holds(result.is_recorded, has_problem, is_held) {
                continue;
            }
            match step {
                ApplyStep::Check => self.check(&mut run.items, options).await,
                ApplyStep::RecordInventory => {
                    let recorded = self.record_inventory(&mut run, options, &mut result, store).await;
                    result.is_recorded = recorded.is_ok();
                    result.problems.extend(recorded.err());
                }
                ApplyStep::KeepRevision => self.keep_revision(&mut run, options, &mut result, store).await,
                ApplyStep::Apply(group) => self.write(&mut run.items, &group).await,
                ApplyStep::AwaitKinds => self.await_new_kinds(&mut run.items).await,
                ApplyStep::CollectResults => self.collect_results(&mut run, &mut result),
                ApplyStep::Advance => self.advance(&run, options, &mut result).await,
            }
        }
        result
    }
}
