//! The end of a run that has applied all that was due: it prunes if it is time, and says what to wait for.

use std::collections::BTreeSet;

use keelson_api::inventory::{Entry, Key};

use super::{
    config::{Engine, RunOptions},
    item::Run,
    results::{ApplyResult, AwaitedStep, Waiting},
};
use crate::bundle::plan::Removal;

impl Engine<'_> {
    pub(super) async fn advance(&self, run: &Run, options: &RunOptions<'_>, result: &mut ApplyResult) {
        let (step, is_deletion) = (run.schedule.step(run.step), result.state.is_being_deleted());
        let wave = step.and_then(|step| step.wave());
        let is_at_end = self.dry_run || step.is_none() || (wave.is_some() && run.schedule.step(run.step + 1).is_none());
        self.delete_hooks(&run.spent_hooks, result).await;

        let removal = if options.prune { Removal::LeftTheSet } else { Removal::Orphaned };
        let may_prune = self.dry_run || step.is_none() || (wave.is_some() && (is_deletion || options.prune_first));
        let goes = |entry: &Entry| entry.obsolete || (is_deletion && is_at_end);
        if may_prune && result.problems.is_empty() {
            let unconfirmed = Vec::from_iter(
                result.state.inventory.iter().filter(|entry| goes(entry) && entry.uid.is_empty()).cloned(),
            );
            self.prune(goes, removal, is_deletion, result).await;
            if options.follows_dead_writer && !is_deletion {
                let present = BTreeSet::from_iter(result.state.inventory.iter().map(Entry::key));
                result.state.inventory.extend(unconfirmed.into_iter().filter(|entry| !present.contains(&entry.key())));
            }
        }
        let has_left_to_prune = !may_prune && result.state.inventory.iter().any(goes);
        let is_held = !result.problems.is_empty() || result.waiting.is_some() || self.is_stopped();
        if let Some(progress) = &mut result.state.progress {
            progress.written |= is_at_end;
            progress.finished |= is_at_end && !has_left_to_prune && !is_held;
        }
        if !is_held && !self.dry_run && !result.state.is_finished() {
            result.waiting = Some(Waiting::Step(AwaitedStep {
                index: run.step,
                objects: run.awaited.clone(),
                wave,
                is_last_wave: run.schedule.is_last_wave(run.step),
                delete_on_failure: run.delete_on_failure.clone(),
            }));
        }
    }

    /// Nothing waits for them to go: a hook that is needed again is replaced.
    pub async fn delete_hooks(&self, hooks: &BTreeSet<Key>, result: &mut ApplyResult) {
        self.prune(|entry| hooks.contains(&entry.key()), Removal::HookPolicy, false, result).await;
    }
}
