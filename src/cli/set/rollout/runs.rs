//! Writes a set under its lock.

use std::collections::BTreeSet;

use keelson_api::{inventory::Key, revision::RevisionState};
use tokio::sync::Notify;

use super::context::{Rollout, note_failed_jobs};
use crate::{
    bundle::{
        engine::{ApplyResult, Engine, RunOptions, WriteGuard},
        inventory_store::{ConfigMapStore, InventoryStore},
        problem::{ApplyProblem, ProblemCause},
        revision_store,
        set_state::SetState,
    },
    cli::{
        error::CliError,
        set::{report::failure, stored},
    },
    manifest::Manifests,
};

impl Rollout<'_> {
    /// One run. It starts over if another apply has got in first, which it finds out before it writes.
    pub(super) async fn run_engine(
        &self,
        manifests: &Manifests,
        options: &RunOptions<'_>,
        completed: Option<usize>,
    ) -> Result<ApplyResult, CliError> {
        let mut retries = 0..20;
        loop {
            let store = match self.report.is_dry_run() {
                true => ConfigMapStore::read(self.cluster, self.set).await?,
                false => {
                    self.unless_interrupted(&[], stored::unlocked(self.cluster, self.set, self.limit.timeout)).await?
                }
            };
            self.progress_id.borrow().iter().try_for_each(|id| stored::require_current(&store.state, id))?;
            let mut state = store.state.clone();
            completed.into_iter().for_each(|index| state.complete_step(index));
            let options = RunOptions { follows_dead_writer: store.writer().await.is_some(), ..*options };
            let result = self.run_locked(&store, manifests.clone(), state, &options).await?;
            let has_lost_race = result.problems.iter().any(|problem| problem.cause == ProblemCause::Conflict);
            if has_lost_race && retries.next().is_some() {
                continue;
            }
            self.report.add_run(&result);
            if result.is_recorded {
                self.progress_id.replace(Some(result.state.progress_id().into()));
                self.report.set_revision(result.state.revision());
            }
            if *self.interrupted.borrow() {
                return Err(self.interrupted_with(&result.unapplied, &result.problems));
            }
            let consequence = match () {
                () if result.state.is_being_deleted() => "; the set keeps its remaining objects",
                () if self.report.has_changed_anything() => "",
                () => ", so nothing was changed",
            };
            return failure(&result.problems, consequence).map(|()| result);
        }
    }

    async fn run_locked(
        &self,
        store: &ConfigMapStore<'_>,
        manifests: Manifests,
        state: SetState,
        options: &RunOptions<'_>,
    ) -> Result<ApplyResult, CliError> {
        let (guard, is_done) = (WriteGuard::new(store, self.interrupted.clone()), Notify::new());
        let engine = self.engine(&guard);
        let run = async { (engine.run(manifests, state, options, &mut &*store).await, is_done.notify_one()).0 };
        // A run that has written stops by itself, and says how far it came.
        let interrupted_while_reading = async {
            self.until_interrupted().await;
            if store.has_lock() {
                std::future::pending().await
            }
        };
        let mut result = tokio::select! {
            (result, ()) = async { futures::join!(run, store.renew_until(&is_done)) } => result,
            () = interrupted_while_reading => return Err(self.interrupted_with(&[], &[])),
        };
        if !result.is_recorded {
            return Ok(result);
        }
        let jobs = result.objects.iter().filter(|object| object.key.kind == "Job");
        note_failed_jobs(
            &mut result.state.inventory,
            &Vec::from_iter(jobs.filter_map(|job| Some(job.after.as_ref()?.parsed()))),
        );
        if result.problems.is_empty() && result.state.is_finished() && !options.awaits_last_wave {
            result.state.conclude(RevisionState::Applied, "");
        }
        let had_lock = store.has_lock();
        let closed = match () {
            // The lock is left to expire, so that the next apply knows that a call may still land.
            () if guard.has_abandoned_call() => InventoryStore::save(&mut &*store, &result.state).await,
            () if result.state.is_being_deleted() && result.state.is_finished() => {
                for revision in &result.state.revisions {
                    // One that stays goes with the inventory, which owns it.
                    let _ = revision_store::discard(self.cluster, self.set, revision).await;
                }
                store.delete().await
            }
            () => store.close(&result.state).await,
        };
        result.problems.extend(closed.err().map(|error| {
            match error.is_conflict() && !had_lock && !guard.is_stopped() {
                true => ApplyProblem::conflict(),
                false => ApplyProblem::cluster(format_args!(
                    "the inventory was not brought up to date; run this again: {error}"
                )),
            }
        }));
        Ok(result)
    }

    fn engine<'b>(&'b self, guard: &'b WriteGuard<'b>) -> Engine<'b> {
        Engine {
            cluster: self.cluster,
            discovery_cache: &self.discovery_cache,
            set: self.set,
            dry_run: self.report.is_dry_run(),
            guard: Some(guard),
        }
    }

    pub(super) async fn delete_failed_hooks(&self, hooks: &BTreeSet<Key>) -> Result<(), CliError> {
        if hooks.is_empty() {
            return Ok(());
        }
        let store = stored::unlocked(self.cluster, self.set, self.limit.timeout).await?;
        self.progress_id.borrow().iter().try_for_each(|id| stored::require_current(&store.state, id))?;
        InventoryStore::save(&mut &store, &store.state).await?;
        let mut result = ApplyResult { state: store.state.clone(), ..ApplyResult::default() };
        self.engine(&WriteGuard::new(&store, self.interrupted.clone())).delete_hooks(hooks, &mut result).await;
        result.warnings.extend(result.problems.drain(..).map(|problem| problem.message));
        self.report.add_run(&result);
        Ok(store.close(&result.state).await?)
    }
}
