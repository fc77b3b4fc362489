//! A broken promise in words: what was drawn, and what happened last.

use serde_json::Value;

use super::{
    Finding, Promise,
    history::{
        History, Moment, Versions, app, condition, is_cordoned, is_detached, is_ready, is_requested, was_evicted,
    },
    manifests::{self, EXCLUDED},
    scenario::{Node, Placement, Return, Scenario, Strategy, Workload},
};
use crate::api::{items, name, text};

const TIMELINE_LINES: usize = 30;
/// A change only in what follows this is not worth a line.
const DETAIL: &str = " | ";

pub fn describe(scenario: &Scenario, history: &History, finding: &Finding) -> String {
    let mut lines = vec![format!("seed {} broke {:?}: {}", scenario.seed, finding.promise, finding.what)];
    lines.extend(scenario.nodes.iter().map(|node| drawn_node(node, scenario.policy.hook)));
    lines.extend(scenario.workloads.iter().map(drawn_workload));
    lines.push(format!("policy: {}", manifests::policy(scenario).to_string().replace('"', "")));
    lines.extend(scenario.foreign.iter().map(|foreign| format!("{foreign:?}").replace('"', "")));
    lines.extend(scenario.upgrade.iter().map(|upgrade| format!("{upgrade:?}").replace('"', "")));

    let mut happenings = Vec::new();
    happenings.extend(history.all("nodes").flat_map(|versions| changes(versions, node).into_iter().skip(1)));
    happenings.extend(history.all("nodereboots").flat_map(|versions| changes(versions, request)));
    let is_concerned = |pod: &&Versions| {
        let pod = pod.first();
        (!finding.app.is_empty() && app(pod) == finding.app)
            || (finding.promise == Promise::Quorum && pod["metadata"]["namespace"] == "kube-system")
    };
    happenings.extend(history.all("pods").filter(is_concerned).flat_map(|versions| changes(versions, pod)));
    for pod in history.all("pods").filter(is_concerned) {
        let Some((evictor, version)) = history.evictor(pod).zip(pod.onsets(was_evicted).next()) else { continue };
        happenings.push((version.at, format!("{evictor:?} evicts {}", name(pod.first()))));
    }
    happenings.extend(history.orders.iter().map(|(at, node)| (*at, format!("{node} is told to reboot"))));
    happenings.extend(history.runs.iter().map(|run| (run.start, format!("{} runs its upgrade", run.node))));
    happenings.retain(|(at, _)| at.revision <= finding.revision);
    happenings.sort_by_key(|(at, _)| at.revision);
    happenings.drain(..happenings.len().saturating_sub(TIMELINE_LINES));
    // However old, a disturbance may be the cause.
    let notes = history.notes.iter().filter(|(at, _)| at.revision <= finding.revision);
    happenings.extend(notes.map(|(at, note)| (*at, format!("* {note}"))));
    happenings.sort_by_key(|(at, _)| at.revision);
    lines.extend(happenings.iter().map(|(at, what)| format!("{:6.1}s  {what}", at.time - history.began)));
    lines.join("\n  ")
}

fn listed<const N: usize>(traits: [(bool, String); N]) -> String {
    Vec::from_iter(traits.into_iter().filter_map(|(applies, words)| applies.then_some(words))).join(", ")
}

fn drawn_node(node: &Node, has_hook: bool) -> String {
    listed([
        (true, format!("{}: {:?}", node.name, node.role)),
        (node.tainted, "tainted".into()),
        (node.needs_reboot, "needs a reboot".into()),
        (node.ready != Return::After(0), format!("Ready {:?}", node.ready)),
        (has_hook, format!("hook {:?}", node.hook)),
        (!node.static_pods.is_empty(), format!("static pods {:?}", node.static_pods)),
    ])
}

fn drawn_workload(workload: &Workload) -> String {
    listed([
        (true, format!("{}: start {} ms, stop {} ms", workload.name, workload.start_time, workload.stop_time)),
        (workload.kind.has_replicas(), format!("replicas {}", workload.replicas)),
        (workload.wide_selector, "selects others' pods too".into()),
        (workload.min_ready_seconds > 0, format!("minReadySeconds {}", workload.min_ready_seconds)),
        (workload.budget.is_some(), workload.budget.map(|budget| format!("{budget:?}")).unwrap_or_default()),
        (workload.priority_class.is_some(), workload.priority_class.unwrap_or_default().into()),
        (workload.placement != Placement::Anywhere, format!("{:?}", workload.placement)),
        (workload.tolerates_cordon, "tolerates the cordon".into()),
        (workload.strategy != Strategy::Default, format!("{:?}", workload.strategy)),
        (workload.local_service, "Local Service".into()),
    ])
}

/// The versions that read differently from the one before.
fn changes(versions: &Versions, describe: fn(&Value) -> String) -> Vec<(Moment, String)> {
    let words = |object: &Value| match object {
        Value::Null => format!("{} is gone", name(versions.first())),
        object => describe(object),
    };
    let mut changes: Vec<_> = versions.0.iter().map(|version| (version.at, words(&version.object))).collect();
    changes.dedup_by(|later, earlier| later.1.split(DETAIL).next() == earlier.1.split(DETAIL).next());
    changes.retain(|(_, words)| !words.is_empty());
    changes
}

fn node(node: &Value) -> String {
    listed([
        (true, format!("{}: boot {:.4}", name(node), text(&node["status"]["nodeInfo"]["bootID"]))),
        (!is_ready(node), "not Ready".into()),
        (is_cordoned(node), "cordoned".into()),
        (items(&node["spec"]["taints"]).iter().any(|it| it["key"] == "karpenter.sh/disrupted"), "disrupted".into()),
        (node["metadata"]["labels"][EXCLUDED].is_string(), "out of balancers".into()),
    ])
}

fn request(request: &Value) -> String {
    let [phase, reason, message] = ["phase", "reason", "message"].map(|field| text(&request["status"][field]));
    if phase.is_empty() || reason == "Queued" {
        return String::new();
    }
    format!("turn of {}: {phase} {reason}{DETAIL}{message:.200}", text(&request["spec"]["nodeName"]))
}

fn pod(pod: &Value) -> String {
    let (metadata, node) = (&pod["metadata"], pod["spec"]["nodeName"].as_str().unwrap_or("no node"));
    let waiting = text(&pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"]);
    let is_leaving = metadata["deletionTimestamp"].is_string();
    listed([
        (true, format!("pod {} on {node}", name(pod))),
        (is_ready(pod), "ready".into()),
        (!waiting.is_empty(), waiting.into()),
        (condition(pod, "PodScheduled")["reason"] == "Unschedulable", "unschedulable".into()),
        (is_requested(pod), "requested".into()),
        (
            is_detached(pod),
            if metadata["labels"]["keelson.dev/surged"].is_string() { "detached by a turn" } else { "detached" }.into(),
        ),
        (metadata["labels"]["keelson.dev/surge-aborted"].is_string(), "aborted".into()),
        (is_leaving, if was_evicted(pod) { "evicted" } else { "deleted" }.into()),
    ])
}
