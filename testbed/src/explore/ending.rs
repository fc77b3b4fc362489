//! Checks how a roll ends: each node is done or says why not, and nothing of Keelson's is left behind.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{
    Finding, Promise,
    history::{Recorder, app, is_cordoned, is_detached, is_ready, is_requested, now, seconds},
    manifests::HOOK,
    scenario::{Role, Scenario},
};
use crate::{
    World,
    api::{NODES, REQUESTS, items, name, text},
    surge::REQUESTED,
};

/// Far more than any phase's timeouts add up to.
const LONGEST_PHASE: Duration = Duration::from_secs(75);
const LONGEST_ROLL: Duration = Duration::from_secs(400);
/// A reason may lag behind its cause.
const AT_REST: Duration = Duration::from_millis(1500);

struct Snapshot<'a> {
    scenario: &'a Scenario,
    requests: Vec<Value>,
    nodes: Vec<Value>,
    pods: Vec<Value>,
}

/// Waits for the roll to come to rest, releasing failed nodes as a person would. `before` has the untouched Nodes.
pub async fn check(world: &World, scenario: &Scenario, recorder: &Recorder, before: &[Value]) -> Option<Finding> {
    let (began, mut released) = (Instant::now(), Vec::new());
    let (mut phases, mut moved, mut unsettled) = (Vec::new(), began, began);
    loop {
        tokio::time::sleep(Duration::from_millis(400)).await;
        let snapshot = Snapshot {
            scenario,
            requests: world.api.list(REQUESTS).await,
            nodes: world.api.list(NODES).await,
            pods: world.api.list("/api/v1/pods").await,
        };
        let phases_now: Vec<_> = snapshot.requests.iter().map(|request| request["status"]["phase"].clone()).collect();
        if phases != phases_now {
            (phases, moved, unsettled) = (phases_now, Instant::now(), Instant::now());
        }
        let held: Vec<_> = snapshot.failed_and_cordoned().filter(|node| !released.contains(node)).collect();
        let unfinished = snapshot.unfinished().map(|what| (Promise::EndsOrSaysWhy, what));
        if let Some((promise, what)) =
            unfinished.or_else(|| Some((Promise::LeavesNothing, snapshot.leftover(before, &held)?)))
        {
            unsettled = Instant::now();
            if moved.elapsed() > LONGEST_PHASE || began.elapsed() > LONGEST_ROLL {
                return Some(Finding { promise, revision: recorder.moment().await.revision, app: String::new(), what });
            }
        } else if unsettled.elapsed() > AT_REST {
            let node = held.first()?.clone();
            let at = recorder.moment().await;
            let output = world.keelson(&["release", &node]).await;
            recorder.amend(|history| {
                history
                    .notes
                    .push((at, format!("keelson release {node}: exit {} {}", output.code, output.stderr.trim())));
                history.releases.push((at, node.clone()));
            });
            released.push(node);
            (moved, unsettled) = (Instant::now(), Instant::now());
        }
    }
}

impl Snapshot<'_> {
    fn statuses(&self, node: &str) -> impl Iterator<Item = &Value> {
        self.requests.iter().filter(move |request| request["spec"]["nodeName"] == node).map(|it| &it["status"])
    }

    fn failed_and_cordoned(&self) -> impl Iterator<Item = String> {
        let has_failed = |node: &&str| self.statuses(node).any(|status| status["phase"] == "Failed");
        self.nodes.iter().filter(|node| is_cordoned(node)).map(name).filter(has_failed).map(String::from)
    }

    fn unfinished(&self) -> Option<String> {
        self.scenario.nodes.iter().filter(|node| node.needs_reboot).find_map(|node| {
            if self.statuses(&node.name).next().is_none() {
                return Some(format!("{} needs a reboot, and has no NodeReboot", node.name));
            }
            let status = self.statuses(&node.name).find(|status| !self.is_final(&node.name, status))?;
            let [phase, reason, message] = ["phase", "reason", "message"].map(|field| text(&status[field]));
            Some(format!("{} stays {phase} with no lasting cause: {reason}: {message}", node.name))
        })
    }

    fn is_final(&self, node: &str, status: &Value) -> bool {
        let says_why = !text(&status["reason"]).is_empty() && !text(&status["message"]).is_empty();
        let stepped_back = seconds(&status["retryAt"]).is_some_and(|retry| retry > now() + 600.0);
        match text(&status["phase"]) {
            "Succeeded" => true,
            "Failed" => says_why,
            "Pending" => says_why && (stepped_back || self.is_true(node, text(&status["reason"]))),
            _ => false,
        }
    }

    /// Whether this reason to wait has a cause that can be seen.
    fn is_true(&self, node: &str, reason: &str) -> bool {
        let scenario = self.scenario;
        let is_down = |node: &Value| {
            let is_static = |pod: &&Value| pod["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"];
            is_cordoned(node) || !is_ready(node) || !self.pods.iter().filter(is_static).all(is_ready)
        };
        let mut down = self.nodes.iter().filter(|other| name(other) != node && is_down(other));
        match reason {
            "Halted" => {
                let failures = self.requests.iter().filter(|request| request["status"]["phase"] == "Failed");
                failures.count() >= scenario.policy.max_failures
            }
            "WaitingForCanary" => self.requests.iter().any(|request| request["status"]["phase"] == "Failed"),
            "TooManyUnavailable" => down.next().is_some(),
            "ControlPlaneQuorum" => {
                let (role, members) = (scenario.role(node), scenario.nodes.iter().filter(|it| it.role.is_member()));
                (role.is_member() && members.count() == 2)
                    || (role != Role::Worker && down.any(|other| scenario.role(name(other)) != Role::Worker))
            }
            "PodsBlock" => {
                let budgets: Vec<_> = scenario.workloads.iter().filter(|it| it.budget.is_some()).collect();
                budgets.len() > 1 && budgets.iter().any(|workload| workload.wide_selector)
            }
            _ => false,
        }
    }

    fn leftover(&self, before: &[Value], held: &[String]) -> Option<String> {
        for (node, before) in self.nodes.iter().zip(before).filter(|(node, _)| !held.contains(&name(node).into())) {
            let waits = self.statuses(name(node)).any(|status| status["phase"] == "Pending");
            let (now, before) = (marks(node, waits), marks(before, waits));
            if now != before {
                return Some(format!("{} is left as {now}, and was {before}", name(node)));
            }
        }
        let mut drawn = self.pods.iter().filter(|pod| self.scenario.workload(app(pod)).is_some());
        drawn.find_map(|pod| {
            let has = |annotation: &&str| pod["metadata"]["annotations"][annotation].is_string();
            let annotation = ["keelson.dev/detachment", "keelson.dev/surge-request"].into_iter().find(has);
            let mark =
                is_detached(pod).then_some("no hash").or(is_requested(pod).then_some(REQUESTED)).or(annotation)?;
            Some(format!("{} is left with {mark}", name(pod)))
        })
    }
}

/// All that a turn may write on a node. One that still waits may keep the steering taint.
fn marks(node: &Value, waits: bool) -> Value {
    let mut annotations = node["metadata"]["annotations"].as_object().cloned().unwrap_or_default();
    annotations.retain(|key, _| key != HOOK && key != "node.alpha.kubernetes.io/ttl");
    let taints = items(&node["spec"]["taints"]).iter().map(|taint| text(&taint["key"]));
    let is_mark =
        |key: &&str| !(key.starts_with("node.kubernetes.io/") || waits && *key == "keelson.dev/reboot-pending");
    let taints: Vec<_> = taints.filter(is_mark).collect();
    let conditions = items(&node["status"]["conditions"]).iter().filter(|it| it["type"] != "Ready").count();
    json!({"conditions": conditions, "cordoned": is_cordoned(node), "labels": node["metadata"]["labels"], "annotations": annotations, "taints": taints})
}
