//! Checks Deployments that can be surged: Keelson never takes their last pod away, nor out of its load balancer,
//! and its webhook lets nobody else.

use serde_json::Value;

use super::{
    Finding, Promise,
    history::{
        Evictor, History, Moment, SLACK, Versions, condition, is_available, is_detached, is_leaving, is_open, is_ready,
        is_requested, revisions, seconds, was_evicted,
    },
    manifests::EXCLUDED,
    scenario::{Disturbance, Foreign, Kind, Placement, Scenario, Strategy, Workload},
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
    for workload in scenario.workloads.iter().filter(can_surge) {
        let deployment = Deployment { scenario, history, turns, workload, pods: history.pods(&workload.name) };
        for pod in &deployment.pods {
            findings.extend(deployment.lost_last_pod(pod));
            findings.extend(deployment.left_balancer(pod));
        }
    }
    findings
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
        let is_foreign = self.history.is_foreign_loss(pod) || (!was_evicted(before) && self.was_held(pod));
        let could_be_saved = || match &self.scenario.foreign {
            Some(foreign) if is_foreign => self.could_be_held(foreign, pod, at),
            _ => self.could_be_saved(pod, at),
        };
        (is_keelsons && is_last && could_be_saved()).then(|| {
            self.finding(Promise::ReplacementFirst, at, format!("lost its last available pod, {}", name(before)))
        })
    }

    fn left_balancer(&self, pod: &Versions) -> Option<Finding> {
        let node = pod.0.iter().find_map(|version| version.object["spec"]["nodeName"].as_str())?;
        let serves = |pod: &Versions, revision| {
            let pod = pod.at(revision);
            is_ready(pod) && !is_excluded(self.history.node(text(&pod["spec"]["nodeName"])).at(revision))
        };
        let eviction = pod.onsets(is_leaving).filter(|_| self.history.evictor(pod) == Some(Evictor::Turn));
        let at = self.history.node(node).onsets(is_excluded).chain(eviction).map(|version| version.at).find(|at| {
            self.workload.local_service
                && self.history.owner(&self.workload.name).is_some_and(|it| it.at(at.revision)["spec"]["replicas"] == 1)
                && serves(pod, at.revision - 1)
                && !self.pods.iter().any(|pod| serves(pod, at.revision))
                && self.could_be_saved(pod, *at)
        })?;
        Some(self.finding(Promise::StaysInBalancer, at, format!("has no ready pod in its balancer once {node} left")))
    }

    fn was_held(&self, pod: &Versions) -> bool {
        self.history.holds(pod).next().is_some()
    }

    fn fits(&self, other: &str) -> bool {
        match &self.workload.placement {
            Placement::Anywhere | Placement::Prefers(_) => true,
            Placement::Affinity(nodes) => nodes.iter().any(|node| node == other),
            Placement::NodeSelector(_) | Placement::NodeName(_) => false,
        }
    }

    /// Whether the surge controller could have known that this pod was needed, and was bound to keep it.
    fn could_be_held(&self, foreign: &Foreign, pod: &Versions, at: Moment) -> bool {
        let (history, last) = (self.history, at.revision - 1);
        let node = text(&pod.at(last)["spec"]["nodeName"]);
        let known = history.revision_by(at.time - SLACK).min(last);
        let asked = history.attempts(pod).next().filter(|_| self.was_held(pod));
        let has_timed_out = asked.is_some_and(|first| at.time >= first.sent + foreign.timeout_seconds as f64);
        let failed_open = history.attempts(pod).find(|attempt| attempt.code == 201).is_some_and(|attempt| {
            attempt.was_slow()
                || history.outages.iter().any(|it| it.answers && it.from <= attempt.answered && attempt.sent <= it.to)
        });
        let is_excused = match history.evictor(pod) {
            Some(Evictor::Drainer) => has_timed_out || failed_open,
            Some(_) => false,
            None => has_timed_out,
        };
        // A replacement counts wherever it is. Any other sibling must be on another node, which nobody drains.
        let stands_in = |sibling: &Value, revision| {
            let other = text(&sibling["spec"]["nodeName"]);
            is_available(sibling, self.workload.min_ready_seconds, at.time)
                && !is_detached(sibling)
                && !is_requested(sibling)
                && (is_detached(pod.at(revision)) || (other != node && is_open(history.node(other).at(revision))))
        };
        let had_stand_in = revisions(&self.pods, known, last)
            .into_iter()
            .any(|revision| self.pods.iter().any(|sibling| stands_in(sibling.at(revision), revision)));
        let had_room = history.all("nodes").any(|other| {
            name(other.first()) != node && self.fits(name(other.first())) && other.during(known, last).all(is_open)
        });
        pod.during(known, last).all(is_ready)
            && history.least_wanted(&self.workload.name, known, at.revision) > 0
            && had_room
            && !had_stand_in
            && !is_excused
    }

    /// Whether a turn could have known that this pod was needed, and could have replaced it first.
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
                (known..at.revision).contains(&loss)
                    && is_ready(before)
                    && (!was_evicted(before) || self.history.is_foreign_loss(sibling))
            })
        };
        let is_refused = |sibling: &&Versions| {
            let mut states = sibling.during(turn.decided, at.revision);
            states.any(|pod| condition(pod, "PodScheduled")["reason"] == "Unschedulable")
        };
        self.scenario.drains()
            && self.scenario.policy.surge
            && pod.during(known, at.revision - 1).all(is_ready)
            && self.history.least_wanted(&self.workload.name, turn.decided, at.revision) > 0
            && !self.pods.iter().any(|sibling| lost_otherwise(sibling) || is_refused(sibling))
            && turn.had_room(self.history, self.turns, at.revision, |other| self.fits(other))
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
