//! Whether a run begins an operation or goes on with one, and which objects it is to write. Pure.

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{
    inventory::{Entry, Key},
    marks,
    revision::{RevisionState, SetOperation, SetProgress},
};

use super::{
    config::{Intent, RunOptions},
    item::{Run, RunItem},
};
use crate::bundle::{
    desired::Desired,
    hook::{self, HookPhase},
    live_object::LiveObject,
    order::{Ordering, SetSchedule},
    plan::{self, NeededChange},
    problem::ApplyProblem,
    set_id::SetId,
    set_state::SetState,
};

/// The manifests, each with its object in the cluster.
pub struct ObservedSet {
    pub objects: Vec<(Desired, Option<LiveObject>)>,
    pub unserved: Vec<(Ordering, ApplyProblem)>,
    pub digest: String,
    /// Whether the latest revision has these values in its Secrets, if it is kept and so can say.
    pub has_kept_secrets: Option<bool>,
    pub now: jiff::Timestamp,
}

impl ObservedSet {
    fn regular(&self) -> impl Iterator<Item = &(Desired, Option<LiveObject>)> {
        self.objects.iter().filter(|(desired, _)| desired.ordering.hook.is_none())
    }

    /// The digest leaves out the values of Secrets. Unless the revision is kept, only the cluster has those to compare.
    fn has_other_secrets(&self, state: &SetState) -> bool {
        let applied =
            state.inventory.iter().filter(|entry| entry.kind == "Secret" && !entry.uid.is_empty() && !entry.hook);
        let applied = BTreeSet::from_iter(applied.map(Entry::key));
        let operation =
            state.progress.as_ref().filter(|last| !last.written).map_or(SetOperation::Upgrade, |last| last.operation);
        let is_applied = |desired: &Desired| {
            desired.ordering.hook.as_ref().is_none_or(|hook| hook.phases(operation).next().is_some())
        };
        let differs = |(desired, live): &(Desired, Option<LiveObject>)| {
            is_applied(desired)
                && (plan::has_other_secret_values(desired, live.as_ref())
                    || (live.is_none() && applied.contains(&desired.key)))
        };
        self.has_kept_secrets.map_or_else(|| self.objects.iter().any(differs), |are_kept| !are_kept)
    }

    fn differs_from(&self, state: &SetState) -> bool {
        // The steps of another operation are not those of an apply.
        let goes_on = |last: &SetProgress| match last.operation {
            SetOperation::Install | SetOperation::Upgrade => true,
            SetOperation::Rollback => last.finished,
            SetOperation::Delete => false,
        };
        state.progress.as_ref().is_none_or(|last| last.digest != self.digest || !goes_on(last))
            || self.has_other_secrets(state)
    }

    /// What an uninstall leaves behind does not count.
    fn has_objects(&self) -> bool {
        self.regular().any(|(desired, live)| {
            live.is_some()
                && plan::protection(&desired.key, &desired.object.parsed()["metadata"]["annotations"]).is_none()
        })
    }
}

/// `new_id` is for the operation, if one begins.
pub fn next_state(
    set: &SetId,
    mut state: SetState,
    observed: &ObservedSet,
    options: &RunOptions,
    new_id: String,
) -> SetState {
    let begins = match options.intent {
        Intent::Continue => return state,
        Intent::Apply => observed.differs_from(&state).then(|| (state.next_apply_is(|| observed.has_objects()), None)),
        Intent::Restore(number) => Some((SetOperation::Rollback, Some(number))),
        Intent::Delete => (!state.is_being_deleted()).then_some((SetOperation::Delete, None)),
    };
    if let Some((operation, restores)) = begins {
        let mut hooks = observed.objects.iter().filter_map(|(desired, _)| desired.ordering.hook.as_ref());
        let has_delete_hooks = hooks.any(|hook| hook.phases(SetOperation::Delete).next().is_some());
        let progress = SetProgress {
            id: new_id,
            operation,
            digest: observed.digest.clone(),
            has_delete_hooks,
            ..SetProgress::default()
        };
        state.begin(progress, restores, observed.now);
    }
    if !state.is_finished() {
        state.conclude(RevisionState::Progressing, "");
    }
    if let Some(progress) = &mut state.progress {
        progress.hook_failure.clear();
        // A command whose input is unchanged has nothing to write.
        if begins.is_some() || set.is_bundle {
            progress.requested_by = options.requested_by.into();
        }
        // The sources now hold what was restored, so a Bundle follows them again.
        if set.is_bundle && begins.is_none() && progress.operation == SetOperation::Rollback {
            progress.operation = SetOperation::Upgrade;
        }
    }
    state
}

/// Sorts the objects into those that are due, those of later steps, and hooks with nothing to do, which it leaves out.
/// Also returns the problems of kinds that the cluster lacks: those that are due, and those that may yet come.
pub fn plan_run(
    set: &SetId,
    mut state: SetState,
    observed: ObservedSet,
    options: &RunOptions,
    dry_run: bool,
) -> (Run, [Vec<ApplyProblem>; 2]) {
    let progress = state.progress.clone().unwrap_or_else(|| SetProgress { finished: true, ..SetProgress::default() });
    let orderings = observed.objects.iter().map(|(desired, _)| &desired.ordering);
    let schedule =
        SetSchedule::new(orderings.chain(observed.unserved.iter().map(|(ordering, _)| ordering)), progress.operation);
    let completed = if progress.finished { usize::MAX } else { progress.completed_steps as usize };
    let step = schedule.next_step(completed, options.awaits_last_wave);
    let until = schedule.step(step).cloned();
    let is_later = |position: &_| until.as_ref().is_some_and(|until| position > until);

    let wanted = BTreeMap::from_iter(observed.objects.iter().map(|(desired, _)| (&desired.key, desired)));
    for entry in &mut state.inventory {
        *entry = wanted
            .get(&entry.key())
            .map_or_else(|| Entry { obsolete: true, ..entry.clone() }, |desired| desired.described_in(entry.clone()));
    }
    let entries: BTreeMap<Key, &Entry> = state.inventory.iter().map(|entry| (entry.key(), entry)).collect();
    let (mut items, mut awaited, mut spent_hooks, mut delete_on_failure) =
        (Vec::new(), Vec::new(), BTreeSet::new(), BTreeSet::new());
    for (mut desired, live) in observed.objects {
        let (key, hook) = (desired.key.clone(), desired.ordering.hook.clone());
        let position = schedule.position(&desired.ordering, completed);
        let made_for = |phase| {
            live.as_ref().and_then(|live| live.annotation(marks::HOOK_RUN)) == Some(&hook::run_id(&progress.id, phase))
        };
        let is_awaited = match (&hook, &until) {
            (Some(hook), Some(until)) => hook.runs && position.as_ref() == Some(until),
            (None, Some(until)) => until.wave().is_some_and(|wave| desired.ordering.wave() <= wave),
            (_, None) => false,
        };
        awaited.extend(is_awaited.then(|| key.clone()));
        if let Some(hook) = &hook {
            let is_due = position.as_ref().is_some_and(|position| !is_later(position));
            let has_served = [HookPhase::Pre, HookPhase::Post]
                .into_iter()
                .any(|phase| made_for(phase) && schedule.has_ended(phase, completed));
            spent_hooks.extend((hook.delete_on_success && has_served && !is_due).then(|| key.clone()));
            let precedes_awaited = is_due || until.as_ref().and_then(|until| until.hook_phase()).is_some_and(made_for);
            let goes_on_failure =
                if is_awaited { hook.delete_on_failure } else { hook.delete_on_success && precedes_awaited };
            delete_on_failure.extend(goes_on_failure.then(|| key.clone()));
        }
        let Some(position) = position.filter(|_| hook.is_none() || progress.hook_failure.is_empty()) else { continue };
        desired.hook_run = position.hook_phase().map(|phase| hook::run_id(&progress.id, phase));
        let mut change = plan::needed_change(set, &desired, entries.get(&key).copied(), live.as_ref(), observed.now);
        let runs = hook.is_some_and(|hook| hook.runs);
        let is_retried =
            |live: &LiveObject| live.is_terminating || (runs && live.has_failed && options.intent != Intent::Continue);
        if desired.hook_run.is_some() && change == NeededChange::Nothing && live.as_ref().is_some_and(is_retried) {
            change = NeededChange::Apply;
        }
        let is_replaced = live.as_ref().is_some_and(|live| runs || (desired.may_be_replaced && live.is_terminating));
        // Drift is repaired in every wave, whichever is awaited.
        let is_deferred = is_later(&position) && change != NeededChange::Repair && !dry_run;
        items.push(RunItem {
            checked: is_deferred && options.intent == Intent::Continue,
            desired,
            live,
            change,
            position,
            is_deferred,
            taken_from: None,
            is_replaced,
            warnings: BTreeSet::new(),
            result: None,
        });
    }

    let mut unserved = [Vec::new(), Vec::new()];
    for (ordering, problem) in observed.unserved {
        if let Some(position) = schedule.position(&ordering, completed) {
            unserved[usize::from(is_later(&position))].push(problem);
        }
    }
    (Run { state, items, schedule, step, awaited, spent_hooks, delete_on_failure, to_keep: None }, unserved)
}
