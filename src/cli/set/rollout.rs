//! Takes a set through one operation: it runs the engine, waits for what that asks, and runs it again.
//!
//! The set is locked during a run, and not during a wait.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
};

use keelson_api::{
    inventory::{Entry, Key},
    marks,
    revision::RevisionState,
};
use serde_json::Value;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, OnceCell, watch},
};

use super::{
    report::{SetReport, failure},
    stored,
};
use crate::{
    bundle::{
        engine::{ApplyResult, AwaitedStep, Engine, Intent, ObjectAction, RunOptions, Waiting, WriteGuard},
        hook,
        inventory_store::{ConfigMapStore, InventoryStore},
        problem::{ApplyProblem, ProblemCause},
        revision_store,
        set_id::SetId,
        set_state::SetState,
    },
    cli::{
        error::CliError,
        inputs::with_cluster_rules,
        waiter::{AwaitedObject, WaitTimeout, Waiter, short_name},
    },
    cluster::{Cluster, discovery::DiscoveryCache},
    manifest::Manifests,
    readiness::{State, rules::Rules},
    text::some_of,
};

pub struct Rollout<'a> {
    cluster: &'a Cluster,
    set: &'a SetId,
    pub report: &'a SetReport<'a>,
    pub limit: WaitTimeout,
    discovery_cache: DiscoveryCache,
    own_rules: Rules,
    /// The cluster's are read only if something is awaited.
    rules: OnceCell<Rules>,
    interrupted: watch::Receiver<bool>,
    /// The operation that this command has begun or taken up.
    pub progress_id: RefCell<Option<String>>,
}

/// True from the first SIGINT or SIGTERM. The second ends the process.
fn interruption() -> Result<watch::Receiver<bool>, CliError> {
    let listen = |kind| signal(kind).map_err(|error| CliError::Failed(format!("cannot listen for signals: {error}")));
    let (mut interrupt, mut terminate, (sender, receiver)) =
        (listen(SignalKind::interrupt())?, listen(SignalKind::terminate())?, watch::channel(false));
    tokio::spawn(async move {
        loop {
            tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} }
            if sender.send_replace(true) {
                std::process::exit(1);
            }
        }
    });
    Ok(receiver)
}

impl<'a> Rollout<'a> {
    pub fn new(
        cluster: &'a Cluster,
        set: &'a SetId,
        report: &'a SetReport<'a>,
        limit: WaitTimeout,
        own_rules: Rules,
    ) -> Result<Self, CliError> {
        let (discovery_cache, interrupted) = (DiscoveryCache::new(cluster), interruption()?);
        Ok(Self {
            cluster,
            set,
            report,
            limit,
            discovery_cache,
            own_rules,
            rules: OnceCell::new(),
            interrupted,
            progress_id: RefCell::default(),
        })
    }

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

    async fn amend(&self, amend: impl Fn(&mut SetState)) -> Result<(), CliError> {
        let id = self.progress_id.borrow().clone().unwrap_or_default();
        let state =
            self.unless_interrupted(&[], stored::amend(self.cluster, self.set, &id, self.limit.timeout, amend)).await?;
        self.report.set_revision(state.revision());
        Ok(())
    }

    /// One run. It starts over if another apply has got in first, which it finds out before it writes.
    async fn run_engine(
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
                true => ApplyProblem::new(
                    ProblemCause::Conflict,
                    "the set was changed by someone else during this run; run it again",
                ),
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

    fn waiter<'b>(&'b self, rules: &'b Rules) -> Waiter<'b> {
        Waiter { cluster: self.cluster, rules, accepts_suspended: true, uses_stderr: self.report.is_json }
    }

    async fn await_step(&self, result: &ApplyResult, step: &AwaitedStep) -> Result<(), CliError> {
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

    async fn await_ready(&self, result: &ApplyResult, keys: &[Key]) -> Result<(), CliError> {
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

    async fn delete_failed_hooks(&self, hooks: &BTreeSet<Key>) -> Result<(), CliError> {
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

    async fn wait(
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

    async fn until_interrupted(&self) {
        let _ = self.interrupted.clone().wait_for(|interrupted| *interrupted).await;
    }

    async fn unless_interrupted<T>(
        &self,
        unapplied: &[Key],
        work: impl Future<Output = Result<T, CliError>>,
    ) -> Result<T, CliError> {
        tokio::select! {
            done = work => done,
            () = self.until_interrupted() => Err(self.interrupted_with(unapplied, &[])),
        }
    }

    fn interrupted_with(&self, unapplied: &[Key], problems: &[ApplyProblem]) -> CliError {
        let applied = if self.report.has_changed_anything() {
            "What is listed above was applied"
        } else {
            "Nothing is known to have been applied"
        };
        let lines = unapplied
            .iter()
            .map(|key| format!("\n  {} was not applied", short_name(key)))
            .chain(problems.iter().map(|problem| format!("\n  {}", problem.message)));
        CliError::Interrupted(format!(
            ". {applied}, and the same command finishes the rest{}",
            String::from_iter(lines)
        ))
    }
}

/// Once its TTL has removed a Job, only the inventory can show a retry that it failed.
fn note_failed_jobs(inventory: &mut [Entry], jobs: &[Value]) {
    for job in jobs.iter().filter(|job| hook::outcome(job) == Some(false)) {
        let is_it = |entry: &&mut Entry| {
            entry.expires_from.is_some() && entry.counts_toward_ready() && job["metadata"]["uid"] == entry.uid
        };
        inventory.iter_mut().filter(is_it).for_each(|entry| entry.state = Some(State::Failed));
    }
}
