//! How initializers hold a Pod or a Job, and what the reaper does about it. Pure.
//!
//! One native lock (a scheduling gate, or `suspend`) holds the object, and an annotation lists who must still act.

use std::time::Duration;

use serde_json::{Value, json};

use super::plan::Plan;
use crate::{
    api::{marks::initializers::*, node_reboot::Stamp, values::show_duration},
    cluster::Target,
    json::{items, text},
    text::clip,
};

/// An initializer that is quicker than this is never interrupted by the write that starts its clock.
const STAMPED_AFTER: Duration = Duration::from_secs(1);

/// The kinds that can be held, and where the held ones are listed.
pub fn targets() -> [(&'static str, Target); 2] {
    [("Pod", Target::new("v1", "pods").labelled(HELD)), ("Job", Target::new("batch/v1", "jobs").labelled(HELD))]
}

pub fn can_hold(group: &str, resource: &str) -> bool {
    matches!((group, resource), ("", "pods") | ("batch", "jobs"))
}

fn annotation<'a>(object: &'a Value, key: &str) -> &'a str {
    text(&object["metadata"]["annotations"][key])
}

fn other_gates(pod: &Value) -> Vec<Value> {
    items(&pod["spec"]["schedulingGates"]).iter().filter(|gate| gate["name"] != GATE).cloned().collect()
}

/// Why this new object is never held.
pub fn exemption(object: &Value) -> Option<&'static str> {
    let is_daemon = |owner: &Value| owner["kind"] == "DaemonSet" && owner["controller"] == true;
    match (text(&object["apiVersion"]), text(&object["kind"])) {
        ("v1", "Pod") if !text(&object["spec"]["nodeName"]).is_empty() => {
            Some("a Pod that names its node cannot be gated")
        }
        ("v1", "Pod") if items(&object["metadata"]["ownerReferences"]).iter().any(is_daemon) => {
            Some("the cluster may need a DaemonSet's Pod to release any other")
        }
        ("batch/v1", "Job") if object["metadata"]["labels"][KUEUE_QUEUE].is_string() => {
            Some("Kueue decides when this Job runs")
        }
        ("v1", "Pod") | ("batch/v1", "Job") if object["spec"].is_object() => None,
        _ => Some("only Pods and Jobs can be held"),
    }
}

/// Holds a new object for these steps. Whatever its creator has written in the marks is thrown away.
pub fn place(object: &mut Value, steps: &[&str], creator: &str) {
    if object["metadata"]["labels"].get(HELD).is_some()
        || !annotation(object, PENDING).is_empty()
        || other_gates(object).len() < items(&object["spec"]["schedulingGates"]).len()
    {
        let patch = release(object);
        json_patch::merge(object, &patch);
    }
    if steps.is_empty() || exemption(object).is_some() {
        return;
    }
    let was_suspended = (object["spec"]["suspend"] == true).then_some("true");
    let spec = match object["kind"] == "Job" {
        true => json!({"suspend": true}),
        false => json!({"schedulingGates": ([other_gates(object), vec![json!({"name": GATE})]].concat())}),
    };
    let annotations =
        json!({PENDING: steps.join(","), CREATOR: creator, WAS_SUSPENDED: was_suspended, FAILED: null, SINCE: null});
    json_patch::merge(
        object,
        &json!({"metadata": {"labels": {HELD: "true"}, "annotations": annotations}, "spec": spec}),
    );
}

/// A merge patch. It replaces the list of gates, so it must be sent with the resourceVersion.
pub fn release(object: &Value) -> Value {
    let annotations = Value::from_iter([PENDING, FAILED, SINCE, CREATOR, WAS_SUSPENDED].map(|key| (key, Value::Null)));
    let spec = match object["kind"] == "Job" {
        true if annotation(object, WAS_SUSPENDED) == "true" => json!({}),
        true => json!({"suspend": false}),
        false => json!({"schedulingGates": Some(other_gates(object)).filter(|gates| !gates.is_empty())}),
    };
    json!({"metadata": {"labels": {HELD: null}, "annotations": annotations}, "spec": spec})
}

pub fn pending(object: &Value) -> Vec<&str> {
    annotation(object, PENDING).split(',').map(str::trim).filter(|name| !name.is_empty()).collect()
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Release,
    Wait(Duration),
    /// A merge patch that starts the clock of the first step, so that a crash does not start it over.
    Stamp(Value),
    /// A merge patch that passes over the first step, and why.
    Skip(Value, String),
    /// With the Event's reason, and why.
    Delete(&'static str, String),
}

/// `now` is on the clock that runs only while some replica leads. `seen` is when, on it, this step was first seen to be first.
pub fn judge(object: &Value, plan: &Plan, now: &Stamp, seen: i64) -> Verdict {
    let pending = pending(object);
    let failure = annotation(object, FAILED);
    if !failure.is_empty() {
        return Verdict::Delete(
            "InitializerFailed",
            format!("initializer {} failed it: {}", pending.first().unwrap_or(&""), clip(failure, 512)),
        );
    }
    let Some((first, rest)) = pending.split_first() else { return Verdict::Release };
    let skip = |why| Verdict::Skip(json!({"metadata": {"annotations": {PENDING: rest.join(",")}}}), why);
    let Some(step) = plan.step(first).filter(|step| step.spec().initializer.is_some()) else {
        return skip(format!("initializer {first} no longer exists, and is passed over"));
    };
    let prefix = format!("{first}@{}@", now.lease);
    let stamped = annotation(object, SINCE)
        .strip_prefix(&prefix)
        .and_then(|millis| millis.parse::<i64>().ok())
        .filter(|millis| (0..=now.millis).contains(millis));
    let waited = Duration::from_millis((now.millis - stamped.unwrap_or(seen)).max(0) as u64);
    let late = format!("initializer {first} did not finish in {}", show_duration(step.timeout));
    match step.timeout.checked_sub(waited).filter(|left| !left.is_zero()) {
        // A mistake in the step, such as in its timeout, must delete nothing.
        None if step.fails_closed() && step.problem.is_some() => Verdict::Wait(step.timeout),
        None if step.fails_closed() => {
            Verdict::Delete("InitializerTimedOut", format!("{late}, and its failurePolicy is Fail"))
        }
        None => skip(format!("{late}, and is passed over because its failurePolicy is Ignore")),
        Some(left) if stamped.is_some() => Verdict::Wait(left),
        Some(left) if waited < STAMPED_AFTER => Verdict::Wait(left.min(STAMPED_AFTER - waited)),
        Some(_) => Verdict::Stamp(json!({"metadata": {"annotations": {SINCE: format!("{prefix}{seen}")}}})),
    }
}

#[cfg(test)]
mod tests {
    use super::{super::plan::example, *};

    #[test]
    fn a_creators_marks_are_replaced_and_a_release_keeps_what_was_theirs() {
        let forged = json!({"annotations": {PENDING: "", FAILED: "x", SINCE: "a@l@0"}, "labels": {HELD: "true"}});
        let mut pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": forged, "spec": {"schedulingGates": [{"name": GATE}, {"name": "theirs"}]}});
        let mut job = json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {}, "spec": {"suspend": true}});
        for (object, spec) in
            [(&mut pod, json!({"schedulingGates": [{"name": "theirs"}]})), (&mut job, json!({"suspend": true}))]
        {
            place(object, &["a", "b"], "me");
            assert_eq!(
                (pending(object), annotation(object, FAILED), annotation(object, SINCE)),
                (vec!["a", "b"], "", "")
            );
            let patch = release(object);
            json_patch::merge(object, &patch);
            assert_eq!((&object["spec"], &object["metadata"]), (&spec, &json!({"annotations": {}, "labels": {}})));
        }
    }

    #[test]
    fn a_timeout_that_cannot_be_read_deletes_nothing() {
        let plan = example(&[("a", json!({"webhook": null, "initializer": {}, "timeout": "0s"}))]);
        let held = json!({"metadata": {"annotations": {PENDING: "a", SINCE: "a@l@0"}}});
        assert!(matches!(judge(&held, &plan, &Stamp { lease: "l".into(), millis: 900_000 }, 0), Verdict::Wait(_)));
    }

    #[test]
    fn the_stamp_outlives_a_leader_but_not_its_step() {
        let plan = example(&[("a", json!({"webhook": null, "initializer": {}}))]);
        let judged = |since: &str| {
            judge(
                &json!({"metadata": {"annotations": {PENDING: "a", SINCE: since}}}),
                &plan,
                &Stamp { lease: "l".into(), millis: 40_000 },
                39_500,
            )
        };
        assert!(matches!(judged("a@l@10000"), Verdict::Delete(..)));
        assert_eq!(judged("a@l@11000"), Verdict::Wait(Duration::from_secs(1)));
        assert!(
            ["earlier@l@0", "a@other@0", "a@l@99999"]
                .into_iter()
                .all(|since| judged(since) == Verdict::Wait(Duration::from_millis(500)))
        );
    }
}
