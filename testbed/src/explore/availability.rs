//! Checks Deployments that can be surged: Keelson never takes their last pod away, nor out of its load balancer.

use serde_json::Value;

use super::{
    Finding, Promise,
    history::{History, Moment, SLACK, Versions, condition, is_available, is_ready, seconds, was_evicted},
    manifests::EXCLUDED,
    scenario::{Disturbance, Kind, Placement, Scenario, Strategy, Workload},
    turns::{self, Turn},
};
use crate::api::{name, text};

struct Deployment<'a> {
    scenario: &'a Scenario,
    history: &'a History,
    turns: &'a [Turn],
    workload: &'a Workload,
    pods: Vec<&'a Versions>,
}

pub fn check(scenario: &Scenario, history: &History, turns: &[Turn]) -> Vec<Finding> {
    let can_surge = |workload: &&Workload| {
        workload.kind == Kind::Deployment
            && matches!(workload.strategy, Strategy::Default | Strategy::SurgeOnly)
            && !workload.tolerates_cordon
    };
    let mut findings = Vec::new();
    for workload in scenario.workloads.iter().filter(|_| scenario.drains() && scenario.policy.surge).filter(can_surge) {
        let deployment = Deployment { scenario, history, turns, workload, pods: history.pods(&workload.name) };
        for pod in &deployment.pods {
            findings.extend(deployment.lost_last_pod(pod));
            findings.extend(deployment.left_balancer(pod));
        }
    }
    findings
}

fn is_leaving(pod: &Value) -> bool {
    pod.is_null() || pod["metadata"]["deletionTimestamp"].is_string()
}

fn is_excluded(node: &Value) -> bool {
    node["metadata"]["labels"][EXCLUDED].is_string()
}

impl Deployment<'_> {
    fn lost_last_pod(&self, pod: &Versions) -> Option<Finding> {
        let loss = pod.onsets(is_leaving).next()?;
        let (at, before) = (loss.at, pod.at(loss.at.revision - 1));
        // Undoing a surge makes the ReplicaSet delete a pod. With nobody else at work, that is Keelson's doing too.
        let is_keelsons = was_evicted(before) || !self.is_disturbed();
        let metadata = &loss.object["metadata"];
        let deleted = seconds(&metadata["deletionTimestamp"])? - metadata["deletionGracePeriodSeconds"].as_f64()?;
        let min_ready = self.workload.min_ready_seconds;
        // Both timestamps are cut to the second.
        let is_last = is_available(before, min_ready, deleted - 2.0)
            && !self.pods.iter().any(|pod| is_available(pod.at(at.revision), min_ready, at.time));
        (is_keelsons && is_last && self.could_be_saved(pod, at)).then(|| {
            self.finding(Promise::ReplacementFirst, at, format!("lost its last available pod, {}", name(before)))
        })
    }

    fn left_balancer(&self, pod: &Versions) -> Option<Finding> {
        let node = pod.0.iter().find_map(|version| version.object["spec"]["nodeName"].as_str())?;
        let serves = |pod: &Versions, revision| {
            let pod = pod.at(revision);
            is_ready(pod) && !is_excluded(self.history.node(text(&pod["spec"]["nodeName"])).at(revision))
        };
        let eviction = pod.onsets(is_leaving).filter(|version| was_evicted(&version.object));
        let at = self.history.node(node).onsets(is_excluded).chain(eviction).map(|version| version.at).find(|at| {
            self.workload.local_service
                && self.history.owner(&self.workload.name).is_some_and(|it| it.at(at.revision)["spec"]["replicas"] == 1)
                && serves(pod, at.revision - 1)
                && !self.pods.iter().any(|pod| serves(pod, at.revision))
                && self.could_be_saved(pod, *at)
        })?;
        Some(self.finding(Promise::StaysInBalancer, at, format!("has no ready pod in its balancer once {node} left")))
    }

    /// Whether Keelson could have known that this pod was needed, and could have replaced it first.
    fn could_be_saved(&self, pod: &Versions, at: Moment) -> bool {
        let node = text(&pod.at(at.revision - 1)["spec"]["nodeName"]);
        let Some(turn) = turns::latest(self.turns, node, at.revision) else { return false };
        // What happened since this revision may have come between Keelson's read and its write.
        let known = self.history.revision_by((at.time - SLACK).max(turn.start.time - 0.5));
        let known = known.max(turn.decided).min(at.revision - 1);
        let lost_otherwise = |sibling: &&Versions| {
            let mut losses = sibling.onsets(|pod| !is_ready(pod)).map(|version| version.at.revision);
            losses.any(|loss| {
                let before = sibling.at(loss - 1);
                (known..at.revision).contains(&loss) && is_ready(before) && !was_evicted(before)
            })
        };
        let is_refused = |sibling: &&Versions| {
            let mut states = sibling.during(turn.decided, at.revision);
            states.any(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable")
        };
        let fits = |other: &str| match &self.workload.placement {
            Placement::Anywhere | Placement::Prefers(_) => true,
            Placement::Affinity(nodes) => nodes.iter().any(|node| node == other),
            Placement::NodeSelector(_) | Placement::NodeName(_) => false,
        };
        pod.during(known, at.revision - 1).all(is_ready)
            && self.history.least_wanted(&self.workload.name, turn.decided, at.revision) > 0
            && !self.pods.iter().any(|sibling| lost_otherwise(sibling) || is_refused(sibling))
            && turn.had_room(self.history, self.turns, at.revision, fits)
    }

    /// Whether the generator ever does something to it that deletes pods.
    fn is_disturbed(&self) -> bool {
        use Disturbance::*;
        self.scenario.disturbances.iter().any(|(_, disturbance)| {
            matches!(disturbance, Scale(app, _) | RollOut(app) | Delete(app) | DeletePod(app) if *app == self.workload.name)
        })
    }

    fn finding(&self, promise: Promise, at: Moment, what: String) -> Finding {
        let app = self.workload.name.clone();
        Finding { promise, revision: at.revision, what: format!("{app} {what}"), app }
    }
}
