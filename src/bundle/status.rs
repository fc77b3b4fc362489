//! A Bundle's conditions and Events, and whether its dependencies are ready. Pure.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use keelson_api::{
    Bundle,
    bundle::BundleStatus,
    inventory::{Entry, Key},
};
use kube::Resource;

use super::{
    engine::{ObjectAction, ObjectResult},
    reason::BundleReason,
};
use crate::{
    cluster::{ResourceRef, conditions::Conditions, events::PendingEvent},
    readiness::{SUSPENDED_BY_MANIFEST, State},
    text::{clip, counted, some_of},
};

const MESSAGE_BYTES: usize = 8192;

/// Which of Ready, Reconciling and Stalled is true, and why.
#[derive(Clone, Debug, PartialEq)]
pub enum BundleState {
    Ready(String),
    Reconciling(BundleReason, String),
    /// It goes no further until someone or something else changes.
    Stalled(BundleReason, String),
    Suspended,
}

/// Those that decide whether the Bundle is ready.
pub fn counted_entries(status: &BundleStatus) -> impl Iterator<Item = &Entry> + Clone {
    status.inventory.iter().filter(|entry| entry.counts_toward_ready()).chain(&status.observed)
}

pub fn failed_entry<'a>(mut entries: impl Iterator<Item = &'a Entry>) -> Option<&'a Entry> {
    entries.find(|entry| entry.state == Some(State::Failed))
}

pub fn by_verdicts<'a>(entries: impl Iterator<Item = &'a Entry> + Clone) -> BundleState {
    let entries = || entries.clone();
    let describe = |entry: &Entry| format!("{}: {}", entry.key(), entry.message);
    if let Some(failed) = failed_entry(entries()) {
        return BundleState::Stalled(BundleReason::ObjectFailed, describe(failed));
    }
    let unready: Vec<_> =
        entries().filter(|entry| entry.state != Some(State::Ready) && entry.rule != SUSPENDED_BY_MANIFEST).collect();
    match unready.split_first() {
        Some((first, [])) => BundleState::Reconciling(BundleReason::Progressing, describe(first)),
        Some((first, rest)) => BundleState::Reconciling(
            BundleReason::Progressing,
            format!("{} (and {} more)", describe(first), rest.len()),
        ),
        None => BundleState::Ready(match entries().filter(|entry| entry.state != Some(State::Ready)).count() {
            0 => format!("{} ready", counted(entries().count(), "object")),
            suspended => {
                format!("{} ready, {suspended} suspended as asked", counted(entries().count() - suspended, "object"))
            }
        }),
    }
}

pub fn with_conditions(bundle: &Bundle, mut status: BundleStatus, state: &BundleState, now: Timestamp) -> BundleStatus {
    let before = bundle.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = Conditions { before, generation: bundle.metadata.generation, now };
    let (reason, message) = match state {
        BundleState::Ready(message) => (BundleReason::Ready, message.as_str()),
        BundleState::Reconciling(reason, message) | BundleState::Stalled(reason, message) => {
            (*reason, message.as_str())
        }
        BundleState::Suspended => (BundleReason::Suspended, "spec.suspend is true; nothing is applied or watched"),
    };
    let (reason, message) = (reason.as_str(), clip(message, MESSAGE_BYTES));
    let optional = |kind, holds| conditions.make(kind, holds, reason, if holds { &message } else { "" });
    let drifted = some_of(
        status
            .inventory
            .iter()
            .filter(|entry| !entry.drift.is_empty())
            .map(|entry| format!("{}: {}", entry.key(), entry.drift)),
    );
    status.conditions = vec![
        conditions.make("Ready", matches!(state, BundleState::Ready(_)), reason, &message),
        optional("Reconciling", matches!(state, BundleState::Reconciling(..))),
        optional("Stalled", matches!(state, BundleState::Stalled(..))),
        conditions.make(
            "Drifted",
            !drifted.is_empty(),
            if drifted.is_empty() { BundleReason::NoDrift } else { BundleReason::NotRepaired }.as_str(),
            &drifted,
        ),
    ];
    BundleStatus { observed_generation: bundle.metadata.generation, ..status }
}

/// The Event for a change of state, if it is one.
pub fn state_event(bundle: &Bundle, state: &BundleState) -> Option<PendingEvent> {
    let before =
        bundle.status.iter().flat_map(|status| &status.conditions).find(|condition| condition.type_ == "Ready");
    let about = vec![bundle.object_ref(&())];
    match state {
        BundleState::Ready(message) if before.is_none_or(|before| before.status != "True") => {
            Some(PendingEvent::normal(about, BundleReason::Ready.as_str(), message))
        }
        BundleState::Stalled(reason, message) => {
            // The message of a failing object keeps changing, and one Event about it is enough.
            let is_known = before.is_some_and(|before| {
                before.reason == reason.as_str()
                    && (*reason == BundleReason::ObjectFailed || before.message == clip(message, MESSAGE_BYTES))
            });
            let reason =
                if *reason == BundleReason::RolledBack { BundleReason::RolledBack } else { BundleReason::Failed };
            (!is_known).then(|| PendingEvent::warning(about, reason.as_str(), message.replace('\n', "; ")))
        }
        _ => None,
    }
}

pub fn run_events(bundle: &Bundle, objects: &[ObjectResult], warnings: &[String]) -> Vec<PendingEvent> {
    let known = bundle.status.iter().flat_map(|status| &status.inventory).filter(|entry| !entry.drift.is_empty());
    let known: BTreeSet<_> = known.map(|entry| (entry.key(), &entry.drift)).collect();
    let list = |describe: &dyn Fn(&ObjectResult) -> Option<String>| {
        Some(some_of(objects.iter().filter_map(describe))).filter(|list| !list.is_empty())
    };
    let about = || vec![bundle.object_ref(&())];
    let applied = list(&|object| match object.action {
        ObjectAction::Created => Some(format!("{} created", object.key)),
        ObjectAction::Configured => Some(format!("{} configured", object.key)),
        ObjectAction::Replaced => Some(format!("{} replaced", object.key)),
        _ => None,
    });
    let drifted = list(&|object| match &object.action {
        ObjectAction::Repaired(drift) => Some(format!("{}: {drift} (repaired)", object.key)),
        ObjectAction::Drifted(drift) if !known.contains(&(object.key.clone(), drift)) => {
            Some(format!("{}: {drift} (not repaired)", object.key))
        }
        _ => None,
    });
    let pruned = list(&|object| match object.action {
        ObjectAction::Pruned | ObjectAction::HookDeleted => Some(format!("{} deleted", object.key)),
        ObjectAction::Kept(why) => Some(format!("{} kept ({why})", object.key)),
        _ => None,
    });
    [
        applied.map(|list| PendingEvent::normal(about(), BundleReason::Applied.as_str(), list)),
        drifted.map(|list| PendingEvent::warning(about(), BundleReason::Drifted.as_str(), list)),
        (!warnings.is_empty())
            .then(|| PendingEvent::warning(about(), BundleReason::AppliedWithWarnings.as_str(), some_of(warnings))),
        pruned.map(|list| PendingEvent::normal(about(), BundleReason::Pruned.as_str(), list)),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn is_ready(bundle: &Bundle) -> bool {
    let current = bundle.status.iter().filter(|status| status.observed_generation == bundle.metadata.generation);
    current
        .flat_map(|status| &status.conditions)
        .any(|condition| condition.type_ == "Ready" && condition.status == "True")
}

pub fn dependency_not_ready(name: &str, why: &str) -> BundleState {
    BundleState::Reconciling(BundleReason::DependencyNotReady, format!("waiting for Bundle {name}, which {why}"))
}

pub fn applying() -> BundleState {
    BundleState::Reconciling(BundleReason::Applying, "applying its objects".into())
}

pub fn awaiting_deletion(objects: &[(Key, ResourceRef)]) -> BundleState {
    let message =
        format!("waiting for {} to go; see its finalizers", some_of(objects.iter().map(|(key, _)| key.to_string())));
    BundleState::Reconciling(BundleReason::Pruning, message)
}

/// `find` gives another Bundle of the namespace by name.
pub fn waiting_for_dependencies(bundle: &Bundle, find: &dyn Fn(&str) -> Option<Arc<Bundle>>) -> Option<BundleState> {
    let own = bundle.metadata.name.clone().unwrap_or_default();
    let (mut paths, mut seen) =
        (std::collections::VecDeque::from([(vec![own.clone()], bundle.spec.depends_on.clone())]), BTreeSet::new());
    while let Some((path, dependencies)) = paths.pop_front() {
        for name in dependencies {
            let path = [&path[..], std::slice::from_ref(&name)].concat();
            if name == own {
                return Some(BundleState::Stalled(
                    BundleReason::DependencyCycle,
                    format!("spec.dependsOn goes in a cycle: {}; remove one link", path.join(" -> ")),
                ));
            }
            paths.extend(find(&name).filter(|_| seen.insert(name)).map(|next| (path, next.spec.depends_on.clone())));
        }
    }
    bundle.spec.depends_on.iter().find_map(|name| {
        let why = match find(name) {
            Some(dependency) if is_ready(&dependency) => return None,
            Some(_) => "is not Ready",
            None => "does not exist in this namespace",
        };
        Some(dependency_not_ready(name, why))
    })
}
