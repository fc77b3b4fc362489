//! Takes a set through one operation: it runs the engine, waits for what that asks, and runs it again.
//!
//! The set is locked during a run, and not during a wait.

mod context;
mod runs;
mod waits;

use keelson_api::{inventory::Entry, revision::RevisionState};

pub use self::context::Rollout;
use crate::{
    bundle::{
        engine::{Intent, RunOptions, Waiting},
        set_state::SetState,
    },
    cli::{error::CliError, waiter::short_name},
    manifest::Manifests,
    text::some_of,
};

impl Rollout<'_> {
    /// With `awaits_last_wave` it returns once everything is ready.
    pub async fn run(&self, manifests: &Manifests, options: RunOptions<'_>) -> Result<(), CliError> {
        let mut has_awaited_all = false;
        let outcome = self.take_steps(manifests, options, &mut has_awaited_all).await;
        if let Err(CliError::Failed(why) | CliError::Usage(why)) = &outcome
            && self.progress_id.borrow().is_some()
        {
            // Only the first lines, since the rest may quote a container's log.
            let summary = Vec::from_iter(why.lines().take(2).map(str::trim)).join(" ");
            let conclude = |state: &mut SetState| match state.progress.as_ref().is_some_and(|progress| progress.written)
            {
                // All that is left is pruning, and that is no fault of the new version.
                true if has_awaited_all => state.conclude(RevisionState::Ready, ""),
                true if !options.awaits_last_wave => state.conclude(RevisionState::Applied, ""),
                _ => state.conclude(RevisionState::Failed, &summary),
            };
            // What went wrong matters more than that it could not be recorded, unless another apply is the cause.
            if let Err(superseded @ CliError::Superseded(_)) = self.amend(conclude).await {
                return Err(superseded);
            }
        }
        outcome
    }

    async fn take_steps(
        &self,
        manifests: &Manifests,
        mut options: RunOptions<'_>,
        has_awaited_all: &mut bool,
    ) -> Result<(), CliError> {
        let mut completed = None;
        loop {
            let result = self.run_engine(manifests, &options, completed.take()).await?;
            (options.intent, options.creates_namespace) = (Intent::Continue, false);
            match &result.waiting {
                Some(Waiting::Gone(objects)) => {
                    self.report.progress(&format!(
                        "waiting for {} to go",
                        some_of(objects.iter().map(|(key, _)| short_name(key)))
                    ));
                    self.wait(&result, async {
                        self.waiter(&self.own_rules).wait_until_gone(objects, &self.limit).await
                    })
                    .await?;
                }
                Some(Waiting::Step(step)) => {
                    self.await_step(&result, step).await?;
                    (completed, *has_awaited_all) = (Some(step.index), *has_awaited_all || step.is_last_wave);
                }
                None if self.report.is_dry_run() || result.state.is_being_deleted() || !options.awaits_last_wave => {
                    return Ok(());
                }
                None => {
                    if !*has_awaited_all {
                        let counted = result.state.inventory.iter().filter(|entry| entry.counts_toward_ready());
                        self.await_ready(&result, &Vec::from_iter(counted.map(Entry::key))).await?;
                    }
                    return self.amend(|state| state.conclude(RevisionState::Ready, "")).await;
                }
            }
        }
    }
}
