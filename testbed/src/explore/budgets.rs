//! Checks that no eviction passed a budget. The API server enforces them, but a surge changes what they count.

use serde_json::Value;

use super::{
    Finding, Promise,
    history::{History, SLACK, Versions, app, is_ready, revisions, was_evicted},
    scenario::{Budget, Disturbance, Scenario, Workload},
    turns::Turn,
};
use crate::api::name;

pub fn check(scenario: &Scenario, history: &History, _: &[Turn]) -> Vec<Finding> {
    scenario.workloads.iter().filter_map(|workload| passed(scenario, history, workload)).collect()
}

fn is_healthy(pod: &Value) -> bool {
    is_ready(pod) && !was_evicted(pod)
}

/// A budget's status is a count from a moment ago, less the evictions since. One such count must allow each eviction.
fn passed(scenario: &Scenario, history: &History, owner: &Workload) -> Option<Finding> {
    let budget = owner.budget?;
    let is_covered = |it: &&Workload| it.name == owner.name || (owner.wide_selector && it.kind.has_replicas());
    let apps: Vec<_> = scenario.workloads.iter().filter(is_covered).map(|it| it.name.as_str()).collect();
    let pods: Vec<&Versions> = apps.iter().flat_map(|app| history.pods(app)).collect();
    let evictions = pods.iter().filter_map(|pod| Some((*pod, pod.onsets(was_evicted).next()?.at)));
    let evictions: Vec<_> = evictions.filter(|(pod, at)| is_healthy(pod.at(at.revision - 1))).collect();
    let is_freeze = |(_, it): &(i64, Disturbance)| matches!(it, Disturbance::Freeze("kube-controller-manager", _));
    let may_be_stale = scenario.disturbances.iter().any(is_freeze);

    let (pod, at) = evictions.iter().find(|(_, at)| {
        let oldest = if may_be_stale { 0 } else { history.revision_by(at.time - SLACK).min(at.revision - 1) };
        !revisions(&pods, oldest, at.revision - 1).into_iter().any(|counted| {
            let healthy = pods.iter().filter(|pod| is_healthy(pod.at(counted))).count();
            let evicted =
                evictions.iter().filter(|(_, it)| counted < it.revision && it.revision <= at.revision).count();
            let present = apps.iter().filter(|of| pods.iter().any(|pod| app(pod.at(counted)) == **of));
            let expected: usize = present.map(|app| history.least_wanted(app, counted, at.revision)).sum();
            let needed = match budget {
                Budget::MinAvailable(pods) => pods,
                Budget::MaxUnavailable(pods) => expected.saturating_sub(pods),
            };
            healthy >= needed + evicted
        })
    })?;
    let what = format!("{} was evicted past the budget of {}", name(pod.first()), owner.name);
    Some(Finding { promise: Promise::Budget, revision: at.revision, app: app(pod.first()).into(), what })
}
