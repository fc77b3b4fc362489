//! A Bundle's conditions and Events, and whether its dependencies let it go. Pure.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use kube::Resource;

use super::engine::{Action, Record};
use crate::{
    api::{Bundle, bundle::BundleStatus, inventory::Entry},
    cluster::{conditions::Conditions, events::Notice},
    readiness::{SUSPENDED_BY_MANIFEST, State},
    text::{clip, counted, some_of},
};

/// How a Bundle stands, in one of its three conditions.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    Ready(String),
    Reconciling(&'static str, String),
    /// It goes no further until someone or something else changes.
    Stalled(&'static str, String),
    Suspended,
}

pub const OBJECT_FAILED: &str = "ObjectFailed";

pub fn failed_entry(status: &BundleStatus) -> Option<&Entry> {
    status.inventory.iter().chain(&status.observed).find(|entry| entry.state == Some(State::Failed))
}

pub fn by_verdicts(status: &BundleStatus) -> Standing {
    let entries = || status.inventory.iter().chain(&status.observed);
    let describe = |entry: &Entry| format!("{}: {}", entry.key(), entry.message);
    if let Some(failed) = failed_entry(status) {
        return Standing::Stalled(OBJECT_FAILED, describe(failed));
    }
    let unready: Vec<_> =
        entries().filter(|entry| entry.state != Some(State::Ready) && entry.rule != SUSPENDED_BY_MANIFEST).collect();
    match unready.split_first() {
        Some((first, [])) => Standing::Reconciling("Progressing", describe(first)),
        Some((first, rest)) => {
            Standing::Reconciling("Progressing", format!("{} (and {} more)", describe(first), rest.len()))
        }
        None => Standing::Ready(match entries().filter(|entry| entry.state != Some(State::Ready)).count() {
            0 => format!("{} ready", counted(entries().count(), "object")),
            suspended => {
                format!("{} ready, {suspended} suspended as asked", counted(entries().count() - suspended, "object"))
            }
        }),
    }
}

pub fn with_conditions(bundle: &Bundle, mut status: BundleStatus, standing: &Standing, now: Timestamp) -> BundleStatus {
    let before = bundle.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = Conditions { before, generation: bundle.metadata.generation, now };
    let (reason, message) = match standing {
        Standing::Ready(message) => ("Ready", message.as_str()),
        Standing::Reconciling(reason, message) | Standing::Stalled(reason, message) => (*reason, message.as_str()),
        Standing::Suspended => ("Suspended", "spec.suspend is true; nothing is applied or watched"),
    };
    let message = clip(message, 8192);
    let optional = |kind, holds| conditions.make(kind, holds, reason, if holds { &message } else { "" });
    let drifted = some_of(
        status
            .inventory
            .iter()
            .filter(|entry| !entry.drift.is_empty())
            .map(|entry| format!("{}: {}", entry.key(), entry.drift)),
    );
    status.conditions = vec![
        conditions.make("Ready", matches!(standing, Standing::Ready(_)), reason, &message),
        optional("Reconciling", matches!(standing, Standing::Reconciling(..))),
        optional("Stalled", matches!(standing, Standing::Stalled(..))),
        conditions.make(
            "Drifted",
            !drifted.is_empty(),
            if drifted.is_empty() { "NoDrift" } else { "NotRepaired" },
            &drifted,
        ),
    ];
    BundleStatus { observed_generation: bundle.metadata.generation, ..status }
}

/// The Event for a change of standing, if it is one.
pub fn standing_notice(bundle: &Bundle, standing: &Standing) -> Option<Notice> {
    let before =
        bundle.status.iter().flat_map(|status| &status.conditions).find(|condition| condition.type_ == "Ready");
    let about = vec![bundle.object_ref(&())];
    match standing {
        Standing::Ready(message) if before.is_none_or(|before| before.status != "True") => {
            Some(Notice::normal(about, "Ready", message))
        }
        Standing::Stalled(reason, message) => {
            // A failing object rewords its failure as it goes; a spec or a right does not.
            let is_known = before.is_some_and(|before| {
                before.reason == *reason && (*reason == OBJECT_FAILED || before.message == clip(message, 8192))
            });
            (!is_known).then(|| Notice::warning(about, "Failed", message.replace('\n', "; ")))
        }
        _ => None,
    }
}

pub fn run_notices(bundle: &Bundle, records: &[Record]) -> Vec<Notice> {
    let known = bundle.status.iter().flat_map(|status| &status.inventory).filter(|entry| !entry.drift.is_empty());
    let known: BTreeSet<_> = known.map(|entry| (entry.key(), &entry.drift)).collect();
    let list = |describe: &dyn Fn(&Record) -> Option<String>| {
        Some(some_of(records.iter().filter_map(describe))).filter(|list| !list.is_empty())
    };
    let about = || vec![bundle.object_ref(&())];
    let applied = list(&|record| match record.action {
        Action::Created => Some(format!("{} created", record.key)),
        Action::Configured => Some(format!("{} configured", record.key)),
        _ => None,
    });
    let drifted = list(&|record| match &record.action {
        Action::Repaired(drift) => Some(format!("{}: {drift} (repaired)", record.key)),
        Action::Drifted(drift) if !known.contains(&(record.key.clone(), drift)) => {
            Some(format!("{}: {drift} (not repaired)", record.key))
        }
        _ => None,
    });
    let pruned = list(&|record| match record.action {
        Action::Pruned => Some(format!("{} deleted", record.key)),
        Action::Kept(why) => Some(format!("{} kept ({why})", record.key)),
        _ => None,
    });
    [
        applied.map(|list| Notice::normal(about(), "Applied", list)),
        drifted.map(|list| Notice::warning(about(), "Drifted", list)),
        pruned.map(|list| Notice::normal(about(), "Pruned", list)),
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

/// `find` gives another Bundle of the namespace by name.
pub fn dependency_hold(bundle: &Bundle, find: &dyn Fn(&str) -> Option<Arc<Bundle>>) -> Option<Standing> {
    let own = bundle.metadata.name.clone().unwrap_or_default();
    let (mut paths, mut seen) =
        (std::collections::VecDeque::from([(vec![own.clone()], bundle.spec.depends_on.clone())]), BTreeSet::new());
    while let Some((path, dependencies)) = paths.pop_front() {
        for name in dependencies {
            let path = [&path[..], std::slice::from_ref(&name)].concat();
            if name == own {
                return Some(Standing::Stalled(
                    "DependencyCycle",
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
        Some(Standing::Reconciling("DependencyNotReady", format!("waiting for Bundle {name}, which {why}")))
    })
}
