//! Says whether an object is ready, from the main object alone. Pure: an object in, a verdict out.
//!
//! The user's rule decides first, then a built-in rule for the kind, then conventions. `Ready` needs positive evidence.

mod builtin;
mod conditions;
mod conventions;
pub mod expression;
mod fields;
mod pod;
pub mod rules;
mod words;
pub mod workloads;

use std::time::Duration;

use serde_json::Value;

pub use self::builtin::never_has_status;
use self::rules::Rules;
pub use crate::api::inventory::State;
use crate::{
    api::{inventory::Entry, marks},
    json::{items, text},
    text::{clip, one_line},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub state: State,
    /// The rule that gave it, such as `builtin/Deployment` or `convention/phase`.
    pub rule: String,
    pub message: String,
    pub doubt: Option<Doubt>,
}

/// What the object alone cannot say, but its cluster can.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Doubt {
    /// Has it no status yet, or will it never have one?
    NoStatus,
    /// Does this claim wait for storage, or only for a pod to use it?
    IdleClaim,
}

/// The rule of a suspension that the object's own manifest asks for, as against one that somebody added later.
pub const SUSPENDED_BY_MANIFEST: &str = "manifest/suspend";

impl Entry {
    pub fn judged(self, verdict: &Verdict) -> Self {
        let message = clip(&verdict.message, 256);
        Self { state: Some(verdict.state), rule: verdict.rule.clone(), message, ..self }
    }
}

impl Verdict {
    pub fn new(state: State, message: impl AsRef<str>) -> Self {
        Self { state, rule: String::new(), message: clip(&one_line(message.as_ref()), 512), doubt: None }
    }

    pub fn by(self, rule: impl Into<String>) -> Self {
        Self { rule: rule.into(), ..self }
    }

    /// For a Job that was gone, after its TTL, when it was next looked for.
    pub fn expired() -> Self {
        Self::new(State::Ready, "its TTL has removed it, and it was not seen to fail").by("builtin/Job")
    }

    /// For a Job with a TTL that was deleted while this was its verdict.
    pub fn after_deletion(self) -> Self {
        match self.state {
            State::Ready | State::Failed => self,
            _ => Self::new(State::Failed, "it was deleted before it finished").by(self.rule),
        }
    }

    /// Ready, or suspended because its manifest says so. Either way a set need not wait for it.
    pub fn is_as_asked(&self) -> bool {
        self.state == State::Ready || self.rule == SUSPENDED_BY_MANIFEST
    }
}

pub fn has_condition(object: &Value, name: &str) -> bool {
    conditions::holding(object, name).is_some()
}

/// Whether a manifest asks for its object to be suspended.
pub fn is_suspended(object: &Value) -> bool {
    conventions::suspension(object).is_some()
}

pub fn group_and_kind(object: &Value) -> (&str, &str) {
    (text(&object["apiVersion"]).split_once('/').map_or("", |(group, _)| group), text(&object["kind"]))
}

pub fn judge(object: &Value, rules: &Rules) -> Verdict {
    let metadata = &object["metadata"];
    if metadata["deletionTimestamp"].is_string() {
        let finalizers: Vec<_> = items(&metadata["finalizers"]).iter().map(text).collect();
        let held = if finalizers.is_empty() { String::new() } else { format!("; held by {}", finalizers.join(", ")) };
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

/// Decides [`Doubt::NoStatus`] for an object of this age. The second value says when to ask again.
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
