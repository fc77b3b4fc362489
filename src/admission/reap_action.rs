//! What the reaper does about one held object. Pure.

use std::time::Duration;

use keelson_api::{
    marks::initializers::{FAILED, PENDING, SINCE},
    values::{Stamp, show_duration},
};
use serde_json::{Value, json};

use super::{initializers::HeldObject, plan::AdmissionPlan, reason::AdmissionEventReason};
use crate::text::clip;

/// An initializer that is quicker than this is never interrupted by the write that starts its clock.
const STAMPED_AFTER: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub enum ReapAction {
    Release,
    Wait(Duration),
    /// A merge patch that starts the clock of the first step, so that a crash does not start it over.
    Stamp(Value),
    /// A merge patch that skips the first step, and why.
    Skip(Value, String),
    /// With the Event's reason, and why.
    Delete(AdmissionEventReason, String),
}

/// `now` is on the clock that runs only while some replica leads. `seen` is when, on it, this step was first seen to be first.
pub fn decide(object: &HeldObject, plan: &AdmissionPlan, now: &Stamp, seen: i64) -> ReapAction {
    let pending = object.pending();
    let failure = object.annotation(FAILED);
    if !failure.is_empty() {
        return ReapAction::Delete(
            AdmissionEventReason::InitializerFailed,
            format!("initializer {} failed it: {}", pending.first().unwrap_or(&""), clip(failure, 512)),
        );
    }
    let Some((first, rest)) = pending.split_first() else { return ReapAction::Release };
    let skip = |why| ReapAction::Skip(json!({"metadata": {"annotations": {PENDING: rest.join(",")}}}), why);
    let Some(step) = plan.step(first).filter(|step| step.spec().initializer.is_some()) else {
        return skip(format!("initializer {first} no longer exists, and is skipped"));
    };
    let prefix = format!("{first}@{}@", now.lease);
    let stamped = object
        .annotation(SINCE)
        .strip_prefix(&prefix)
        .and_then(|millis| millis.parse::<i64>().ok())
        .filter(|millis| (0..=now.millis).contains(millis));
    let waited = Duration::from_millis((now.millis - stamped.unwrap_or(seen)).max(0) as u64);
    let late = format!("initializer {first} did not finish in {}", show_duration(step.timeout));
    match step.timeout.checked_sub(waited).filter(|left| !left.is_zero()) {
        // A mistake in the step, such as in its timeout, must delete nothing.
        None if step.fails_closed() && step.problem.is_some() => ReapAction::Wait(step.timeout),
        None if step.fails_closed() => ReapAction::Delete(
            AdmissionEventReason::InitializerTimedOut,
            format!("{late}, and its failurePolicy is Fail"),
        ),
        None => skip(format!("{late}, and is skipped because its failurePolicy is Ignore")),
        Some(left) if stamped.is_some() => ReapAction::Wait(left),
        Some(left) if waited < STAMPED_AFTER => ReapAction::Wait(left.min(STAMPED_AFTER - waited)),
        Some(_) => ReapAction::Stamp(json!({"metadata": {"annotations": {SINCE: format!("{prefix}{seen}")}}})),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::admission::plan::example;

    fn held_since(since: &str) -> HeldObject {
        serde_json::from_value(json!({"metadata": {"annotations": {PENDING: "a", SINCE: since}}})).unwrap()
    }

    #[test]
    fn a_timeout_that_cannot_be_read_deletes_nothing() {
        let plan = example(&[("a", json!({"webhook": null, "initializer": {}, "timeout": "0s"}))]);
        let held = held_since("a@l@0");
        assert!(matches!(decide(&held, &plan, &Stamp { lease: "l".into(), millis: 900_000 }, 0), ReapAction::Wait(_)));
    }

    #[test]
    fn the_stamp_outlives_a_leader_but_not_its_step() {
        let plan = example(&[("a", json!({"webhook": null, "initializer": {}}))]);
        let decided =
            |since: &str| decide(&held_since(since), &plan, &Stamp { lease: "l".into(), millis: 40_000 }, 39_500);
        assert!(matches!(decided("a@l@10000"), ReapAction::Delete(..)));
        assert_eq!(decided("a@l@11000"), ReapAction::Wait(Duration::from_secs(1)));
        assert!(
            ["earlier@l@0", "a@other@0", "a@l@99999"]
                .into_iter()
                .all(|since| decided(since) == ReapAction::Wait(Duration::from_millis(500)))
        );
    }
}
