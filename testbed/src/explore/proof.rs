//! Checks each reboot: the node was drained, went once, and was proved to be back.
//!
//! A check counts as passed if it held at any moment after the boot, since Keelson may have looked just then.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{
    Finding, Promise,
    history::{
        History, SLACK, Versions, app, belongs_to_node, is_available, is_cordoned, is_ready, revisions, was_evicted,
    },
    manifests::HOOK,
    scenario::{Scenario, Workload},
    turns::{self, Turn},
};
use crate::api::{name, text};

pub fn check(scenario: &Scenario, history: &History, turns: &[Turn]) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut find = |promise, revision, (app, what)| findings.push(Finding { promise, revision, app, what });
    let mut rebooted = BTreeSet::new();
    for (at, node) in &history.orders {
        if !rebooted.insert(node) {
            find(Promise::Once, at.revision, (String::new(), format!("{node} rebooted twice for one need")));
        }
        if let Some(violation) = undrained(scenario, history, turns, node, at.revision) {
            find(Promise::Drained, at.revision, violation);
        }
    }
    for turn in turns {
        let (node, end) = (&turn.node, turn.end.revision);
        if turn.outcome == "Succeeded" {
            let weak = |workload| not_back(history, turn, workload);
            let violation =
                failed_check(scenario, history, turn, end).or_else(|| scenario.workloads.iter().find_map(weak));
            if let Some((app, violation)) = violation {
                find(Promise::Proved, end, (app, format!("the turn of {node} succeeded, but {violation}")));
            }
        }
        if turn.outcome == "Failed" && is_held_for_nothing(scenario, history, turn) {
            find(
                Promise::LeavesNothing,
                end,
                (String::new(), format!("{node} passed its own checks, and stayed cordoned")),
            );
        }
        if let Some(lifted) = lifted_unasked(history, turn).filter(|_| scenario.nodes.len() > 1)
            && let Some((app, violation)) = failed_check(scenario, history, turn, lifted.min(end))
        {
            find(Promise::FailedStaysCordoned, lifted, (app, format!("{node} was uncordoned, but {violation}")));
        }
    }
    findings
}

/// The workload concerned, and what is wrong.
pub type Violation = (String, String);

pub fn undrained(scenario: &Scenario, history: &History, turns: &[Turn], node: &str, order: u64) -> Option<Violation> {
    let versions = history.node(node);
    if !scenario.drains() {
        return None;
    }
    if !is_cordoned(versions.at(order)) {
        return Some((String::new(), format!("{node} was rebooted or upgraded with no cordon")));
    }
    let cordon = versions.onsets(is_cordoned).map(|it| it.at.revision).filter(|it| *it <= order).last()?;
    let had_room = turns::latest(turns, node, order).is_some_and(|turn| turn.had_room(history, turns, order, |_| true));
    let is_excused = |pod: &Value| {
        belongs_to_node(pod)
            || matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")
            || (app(pod) == "keelson-reboot" && !had_room)
    };
    let earlier = history.all("pods").filter(|pod| pod.at(cordon)["spec"]["nodeName"] == node);
    let pod = earlier.map(|pod| pod.at(order)).find(|pod| !pod.is_null() && !is_excused(pod))?;
    Some((
        app(pod).into(),
        format!("{node} was rebooted or upgraded with {}, which was there before the cordon", name(pod)),
    ))
}

/// When the cordon went after the reboot, unless a person had released the node.
fn lifted_unasked(history: &History, turn: &Turn) -> Option<u64> {
    let order = turn.order?.revision;
    let lifts = history.node(&turn.node).onsets(|node| !is_cordoned(node));
    let lifted = lifts.map(|version| version.at.revision).find(|revision| *revision > order)?;
    (!history.releases.iter().any(|(at, node)| *node == turn.node && at.revision < lifted)).then_some(lifted)
}

/// Whether a person had to release a node whose own checks had plainly passed, long before its turn failed.
fn is_held_for_nothing(scenario: &Scenario, history: &History, turn: &Turn) -> bool {
    let (from, end) = (history.revision_by(turn.end.time - 2.0 * SLACK), turn.end.revision);
    let is_steady = |pod: &Versions| {
        let is_here = |pod: &&Value| belongs_to_node(pod) && pod["spec"]["nodeName"] == turn.node.as_str();
        pod.during(from, end).filter(is_here).all(is_ready)
    };
    let is_whole = |set: &Versions| {
        set.during(from, end).all(|set| set["status"]["numberReady"] == set["status"]["desiredNumberScheduled"])
    };
    history.releases.iter().any(|(_, node)| *node == turn.node)
        && failed_check(scenario, history, turn, from).is_none()
        && history.node(&turn.node).during(from, end).all(is_ready)
        && history.all("pods").all(is_steady)
        && history.all("daemonsets").all(is_whole)
}

/// One of the node's own checks that never passed from its boot to this revision.
fn failed_check(scenario: &Scenario, history: &History, turn: &Turn, to: u64) -> Option<Violation> {
    let (node, of_node) = (history.node(&turn.node), |what: &str| Some((String::new(), what.into())));
    let Some(boot) = turn.boot.filter(|boot| *boot <= to) else { return of_node("it had no new boot id") };
    if !node.during(boot, to).any(is_ready) {
        return of_node("it was not Ready");
    }
    let is_upgraded = |node: &Value| node["status"]["nodeInfo"]["kernelVersion"] == "1";
    if scenario.upgrade.as_ref().is_some_and(|it| it.has_verify) && !node.during(boot, to).any(is_upgraded) {
        return of_node("verify was not true");
    }
    if scenario.policy.hook && !node.during(boot, to).any(|node| node["metadata"]["annotations"][HOOK] == "true") {
        return of_node("its AfterReboot hook had not answered");
    }
    let serves_here = |pod: &Value| is_ready(pod) && pod["spec"]["nodeName"] == turn.node.as_str();
    let was_up = |pod: &&Versions| pod.during(turn.decided, turn.order.unwrap_or(turn.start).revision).all(serves_here);
    let is_back = |app: &str| {
        history.pods(app).iter().any(|pod| pod.during(boot, to).any(serves_here))
            || history.owner(app).is_some_and(|owner| owner.at(to).is_null())
    };
    let own = history.all("pods").filter(|pod| belongs_to_node(pod.first())).filter(was_up);
    let missing = own.map(|pod| app(pod.first())).find(|app| !is_back(app))?;
    Some((missing.into(), format!("its pod of {missing} was not back")))
}

fn not_back(history: &History, turn: &Turn, workload: &Workload) -> Option<Violation> {
    let (pods, end) = (history.pods(&workload.name), turn.end.revision);
    let evictions = pods.iter().filter(|pod| !history.is_foreign_loss(pod)).flat_map(|pod| pod.onsets(was_evicted));
    let evicted_here = evictions.filter(|version| version.object["spec"]["nodeName"] == turn.node.as_str());
    let displaced = evicted_here.map(|it| it.at.revision).filter(|it| (turn.start.revision..end).contains(it)).min()?;
    let available = |revision, time| {
        pods.iter().filter(|pod| is_available(pod.at(revision), workload.min_ready_seconds, time)).count()
    };
    let long_before = turn.start.time - SLACK;
    let earlier = revisions(&pods, turn.decided, displaced).into_iter().map(|at| available(at, long_before)).min()?;
    let owed = earlier.min(history.least_wanted(&workload.name, turn.decided, end));
    let best = revisions(&pods, turn.boot?, end).into_iter().map(|at| available(at, turn.end.time)).max()?;
    (best < owed).then(|| (workload.name.clone(), format!("{} had {best} of {owed} pods available", workload.name)))
}
