//! Checks surges under foreign drains: no workload is written, each has one at a time, and no drain is made worse.

use serde_json::Value;

use super::{
    Finding, Promise,
    history::{History, SLACK, Versions, app, is_detached, is_leaving},
    scenario::{Foreign, Scenario},
    surge_replicas::LEASE_SECONDS,
    turns::Turn,
};
use crate::api::{items, name};

pub fn check(scenario: &Scenario, history: &History, _: &[Turn]) -> Vec<Finding> {
    let mut findings = Vec::from_iter(forbidden_write(history));
    let Some(foreign) = &scenario.foreign else { return findings };
    for pod in history.all("pods") {
        findings.extend(wrongly_held(foreign, history, pod));
        findings.extend(ownerless(pod));
        findings.extend(second_surge(history, pod));
    }
    findings
}

fn finding(promise: Promise, revision: u64, pod: &Versions, what: String) -> Finding {
    Finding { promise, revision, app: app(pod.first()).into(), what: format!("{} {what}", name(pod.first())) }
}

/// The time by which something that was due must have been done. Only a leader acts, and it may have been killed.
fn deadline(history: &History, due: f64, seen: f64) -> f64 {
    let outages = history.outages.iter().filter(|outage| outage.from <= seen);
    // A standby waits a whole lease from the last renewal that it saw, and asks only now and then.
    outages.map(|outage| outage.to + 1.5 * LEASE_SECONDS as f64).fold(due, f64::max) + SLACK
}

fn forbidden_write(history: &History) -> Option<Finding> {
    let write = history.writes.iter().find(|write| {
        write.call.contains(" deployments")
            || write.call.contains(" replicasets")
            || (write.by == "keelson-surge" && write.call.starts_with("delete") && write.call.ends_with(" pods"))
    })?;
    let what = format!("{} called {} on {}", write.by, write.call, write.name);
    Some(Finding {
        promise: Promise::WorkloadUntouched,
        revision: history.revision_by(write.time),
        app: String::new(),
        what,
    })
}

/// Any other refusal is the API server's own, and would have come without Keelson.
fn wrongly_held(foreign: &Foreign, history: &History, pod: &Versions) -> Option<Finding> {
    let first = history.holds(pod).next()?;
    let latest = first.answered + foreign.timeout_seconds as f64 + SLACK;
    let is_a_deployments = app(pod.first()).starts_with("deployment");
    let hold =
        history.holds(pod).find(|it| it.code != 429 || it.sent > latest || !(is_a_deployments || it.was_slow()))?;
    let what = format!("was refused with {} after {:.1} s: {}", hold.code, hold.sent - first.sent, hold.message);
    Some(finding(Promise::DrainNoWorse, history.revision_by(hold.answered), pod, what))
}

fn is_surged(pod: &Value) -> bool {
    is_detached(pod) && !is_leaving(pod)
}

/// kubectl and cluster-autoscaler refuse to drain a node with such a pod.
fn ownerless(pod: &Versions) -> Option<Finding> {
    let has_controller =
        |pod: &Value| items(&pod["metadata"]["ownerReferences"]).iter().any(|it| it["controller"] == true);
    let version = pod.onsets(|pod| is_surged(pod) && !has_controller(pod)).next()?;
    Some(finding(Promise::DrainNoWorse, version.at.revision, pod, "is detached, and has no controller".into()))
}

/// A turn and the surge controller may each detach a pod at the same moment. One must then be given back at once.
fn second_surge(history: &History, pod: &Versions) -> Option<Finding> {
    let is_a_turns = |pod: &Value| pod["metadata"]["labels"]["keelson.dev/surged"].is_string();
    let siblings = history.pods(app(pod.first()));
    pod.onsets(is_surged).find_map(|second| {
        let at = second.at;
        siblings.iter().filter(|other| !std::ptr::eq(**other, pod) && is_surged(other.at(at.revision))).find_map(
            |other| {
                let first = other.onsets(is_surged).filter(|it| it.at.revision < at.revision).last()?;
                let ends = [pod, other].into_iter().flat_map(|pod| pod.onsets(|pod| !is_surged(pod)));
                let end = ends.filter(|it| it.at.revision > at.revision).map(|it| it.at.time).fold(f64::MAX, f64::min);
                let was_race =
                    is_a_turns(&first.object) != is_a_turns(&second.object) && at.time - first.at.time <= SLACK;
                (!was_race || end > deadline(history, at.time, end)).then(|| {
                    finding(Promise::OneSurge, at.revision, pod, format!("was detached beside {}", name(&first.object)))
                })
            },
        )
    })
}
