//! Says whether an object is ready, from the main object alone. Pure: an object in, a verdict out.
//!
//! The user's rule decides first, then a built-in rule for the kind, then conventions. `Ready` needs positive evidence.

mod builtin;
mod conditions;
mod conventions;
mod evidence;
pub mod expression;
mod fields;
pub mod hints;
mod history;
mod kinds;
mod nature;
mod pod;
pub mod rules;
mod section;
mod starter;
mod verdict;
mod words;
pub mod workloads;

pub use keelson_api::inventory::State;
use keelson_api::marks;
use serde_json::Value;

use self::rules::Rules;
pub use self::{
    kinds::{group_and_kind, miscased_kind, never_has_status},
    starter::starter_rule,
    verdict::{Ambiguity, SUSPENDED_BY_MANIFEST, Verdict},
};
use crate::json::{items, text};

/// A controller may report a failure that its very next attempt clears, so none is final before this.
pub const FAILURE_LASTS: std::time::Duration = std::time::Duration::from_secs(2);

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

#[cfg(test)]
mod tests;
