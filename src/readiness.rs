//! Says whether an object is ready, from the main object alone. Pure: an object in, a verdict out.
//!
//! The user's rule decides first, then a built-in rule for the kind, then conventions. `Ready` needs positive evidence.

mod builtin;
mod conditions;
mod conventions;
mod evidence;
pub mod expression;
mod fields;
mod kinds;
mod pod;
pub mod rules;
mod section;
mod verdict;
mod words;
pub mod workloads;

use std::time::Duration;

pub use keelson_api::inventory::State;
use keelson_api::marks;
use serde_json::Value;

use self::rules::Rules;
pub use self::{
    kinds::{group_and_kind, never_has_status},
    verdict::{Ambiguity, SUSPENDED_BY_MANIFEST, Verdict},
};
use crate::json::{items, text};

pub fn has_condition(object: &Value, name: &str) -> bool {
    conditions::find_true(object, name).is_some()
}

/// Whether a manifest asks for its object to be suspended.
pub fn is_suspended(object: &Value) -> bool {
    conventions::suspension(object).is_some()
}

pub fn judge(object: &Value, rules: &Rules) -> Verdict {
    let metadata = &object["metadata"];
    if metadata["deletionTimestamp"].is_string() {
        let finalizers: Vec<_> = items(&metadata["finalizers"]).iter().map(text).collect();
        let held = if finalizers.is_empty() {
            String::new()
        } else {
            format!("; waiting for the finalizers {}", finalizers.join(", "))
        };
        return Verdict::new(State::Terminating, format!("it is being deleted{held}")).by("deletion");
    }
    if metadata["annotations"][marks::READINESS] == "ignore" {
        return Verdict::new(State::Ready, format!("not judged: {} is ignore", marks::READINESS)).by("annotation");
    }
    rules.judge(object).or_else(|| builtin::judge(object)).unwrap_or_else(|| conventions::judge(object))
}

/// What discovery says about a kind's status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StatusHint {
    /// `kubectl get` shows a column such as READY or PHASE, so a controller is meant to fill it.
    Shown,
    /// It has a status subresource, which some kinds declare and never write.
    Declared,
    Absent,
}

pub fn is_status_column(name: &str) -> bool {
    let known = ["ready", "status", "phase", "state", "health", "healthy", "available", "synced", "succeeded"];
    words::split(name).iter().any(|word| known.contains(&word.as_str()))
}

/// Decides [`Ambiguity::NoStatus`] for an object of this age. The second value says when to ask again.
pub fn without_status(hint: StatusHint, age: Duration) -> (Verdict, Option<Duration>) {
    let grace = match hint {
        StatusHint::Shown => {
            let message = format!(
                "its controller has written no status; check that it runs, or annotate the object {}=ignore",
                marks::READINESS
            );
            return (Verdict::new(State::Progressing, message).by("convention/no-status"), None);
        }
        StatusHint::Declared => Duration::from_secs(9),
        StatusHint::Absent => Duration::from_secs(3),
    };
    let left = grace.checked_sub(age).filter(|left| !left.is_zero());
    let verdict = match left {
        Some(_) => Verdict::new(State::Progressing, "waiting a moment for a first status"),
        None => Verdict::new(State::Ready, "it exists, and nothing reports on it"),
    };
    (verdict.by("convention/no-status"), left)
}

#[cfg(test)]
mod tests;
