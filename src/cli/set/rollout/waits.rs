//! Waits between runs. Each wait ends at once if the command is interrupted or superseded.

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{
    inventory::{Entry, Key},
    marks,
};

use super::context::{Rollout, note_failed_jobs};
use crate::{
    bundle::{
        engine::{ApplyResult, AwaitedStep, ObjectAction, Waiting},
        hook,
    },
    cli::{
        error::CliError,
        inputs::with_cluster_rules,
        set::stored,
        waiter::{AwaitedObject, Waiter, short_name},
    },
    readiness::{State, rules::Rules},
    text::some_of,
};

impl Rollout<'_> {
    pub(super) fn waiter<'b>(&'b self, rules: &'b Rules) -> Waiter<'b> {
        Waiter { cluster: self.cluster, rules, accepts_suspended: true, uses_stderr: self.report.is_json }
    }

    pub(super) async fn await_step(&self, result: &ApplyResult, step: &AwaitedStep) -> Result<(), CliError> {
        match (step.wave, step.objects.first()) {
            (_, None) => return Ok(()),
            (None, Some(hook)) => self.report.progress(&format!("waiting for the hook {}", short_name(hook))),
            (Some(wave), _) if !step.is_last_wave => self.report.progress(&format!("waiting for wave {wave}")),
            _ => {}
        }
        match self.await_ready(result, &step.objects).await {
            Err(CliError::Failed(why))
                if step.wave.is_some() && result.state.inventory.iter().any(|entry| entry.obsolete) =>
            {
                let unpruned = some_of(
                    result.state.inventory.iter().filter(|entry| entry.obsolete).map(|entry| short_name(&entry.key())),
                );
                Err(CliError::Failed(format!(
                    "{why}\nNot pruned: {unpruned}. If that holds a volume or a port that the new version needs, pass --prune-first"
                )))
            }
            waited => waited,
        }
    }

    pub(super) async fn await_ready(&self, result: &ApplyResult, keys: &[Key]) -> Result<(), CliError> {
        let (keys, selector) = (BTreeSet::from_iter(keys), format!("{}={}", marks::SET, self.set.label()));
        let objects = BTreeMap::from_iter(
            result.objects.iter().filter(|object| keys.contains(&object.key)).map(|object| (&object.key, object)),
        );
        let mut subjects = Vec::from_iter(objects.values().filter_map(|object| {
            let (kind, watch) = (object.kind.clone(), object.kind.within(&object.key.namespace).labelled(&selector));
            Some(AwaitedObject { object: Some(object.after.clone()?), key: object.key.clone(), kind, watch })
        }));
        let has_expired =
            |entry: &&Entry| objects.get(&entry.key()).is_some_and(|object| object.action == ObjectAction::Finished);
        let waited = self.wait(result, async {
            if let Some(job) =
                result.state.inventory.iter().filter(|entry| entry.state == Some(State::Failed)).find(has_expired)
            {
                return Err(CliError::Failed(format!(
                    "{} failed, and its TTL has removed it; change its manifest to run it again",
                    job.key()
                )));
            }
            let rules = self.rules.get_or_try_init(|| with_cluster_rules(self.own_rules.clone(), self.cluster)).await?;
            self.waiter(rules).wait(&mut subjects, &self.limit).await
        });
        let waited = waited.await;
        let Err(CliError::Failed(_)) = &waited else { return waited };
        let jobs = subjects.iter().filter(|subject| hook::can_run(&subject.key.group, &subject.key.kind));
        let jobs = Vec::from_iter(jobs.filter_map(AwaitedObject::parsed));
        self.amend(|state| note_failed_jobs(&mut state.inventory, &jobs)).await?;
        if let Some(Waiting::Step(step)) = &result.waiting
            && step.wave.is_none()
            && jobs.iter().any(|job| hook::outcome(job) == Some(false))
        {
            self.delete_failed_hooks(&step.delete_on_failure).await?;
        }
        waited
    }

    pub(super) async fn wait(
        &self,
        result: &ApplyResult,
        wait: impl Future<Output = Result<(), CliError>>,
    ) -> Result<(), CliError> {
        self.unless_interrupted(
            &result.unapplied,
            stored::unless_superseded(self.cluster, self.set, result.state.progress_id(), wait),
        )
        .await
    }
}
