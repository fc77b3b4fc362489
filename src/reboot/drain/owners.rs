//! The workload behind a pod, and whether it is back. Pure.
//!
//! The proof is its own pods. What its status says may add waiting, and never ends it.

use std::time::Duration;

use jiff::Timestamp;
use keelson_api::workload::Workload;
use serde::Deserialize;

use crate::{
    disruption::{
        placement::Placement,
        surge::{Detachment, surged_by},
        workload::{OwnerLookup, WorkloadSnapshot, is_built_in, is_daemon_set},
    },
    readiness::{self, State, rules::Rules, workloads::replicas},
    reboot::model::objects::Node,
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct WorkloadState {
    /// `None` if its spec does not say, or may not be read.
    pub wanted: Option<i64>,
    pub available: i64,
    /// When the next of its ready pods has passed `minReadySeconds`.
    pub next_available: Option<Duration>,
    /// What its status holds against it.
    pub blocker: Option<String>,
    /// One of its pods that is not ready, and why.
    pub unready: Option<String>,
}

impl WorkloadState {
    /// A DaemonSet is read only while it has no pod on `node`.
    pub fn of(workload: &Workload, state: &WorkloadSnapshot, node: &Node, rules: &Rules, now: Timestamp) -> Self {
        let object = state.found.object();
        if state.found == OwnerLookup::Gone {
            return Self { wanted: Some(0), ..Self::default() };
        }
        if is_daemon_set(workload) {
            let placement = object.and_then(|it| Placement::deserialize(&it["spec"]["template"]["spec"]).ok());
            let belongs_here = placement.is_none_or(|it| it.admits(&node.metadata, &node.spec.taints));
            return Self {
                wanted: Some(0),
                blocker: belongs_here.then(|| "has no pod on the node".into()),
                ..Self::default()
            };
        }
        let blocker =
            object.and_then(|object| match replicas(&workload.kind, object).filter(|_| is_built_in(workload)) {
                Some(counts) => (!counts.observed).then(|| "has a change that its controller has not seen".into()),
                None => Some(readiness::judge(object, rules))
                    .filter(|verdict| workload.was_ready && !matches!(verdict.state, State::Ready | State::Suspended))
                    .map(|verdict| format!("is {:?}: {}", verdict.state, verdict.message)),
            });
        let min_ready = Duration::from_secs(state.min_ready_seconds().unwrap_or(0).into());
        // A pod that another turn or the surge controller has detached is about to go.
        let lasting = || {
            state.pods.iter().filter(|pod| pod.is_active() && surged_by(pod).is_none() && Detachment::of(pod).is_none())
        };
        let waits = || lasting().filter_map(|pod| pod.available_in(min_ready, now));
        Self {
            wanted: object.and_then(|it| ["replicas", "instances"].iter().find_map(|field| it["spec"][field].as_i64())),
            available: waits().filter(Duration::is_zero).count() as i64,
            next_available: waits().filter(|wait| !wait.is_zero()).min(),
            blocker,
            unready: lasting()
                .find(|pod| !pod.is_serving() && pod.status.problem.is_some())
                .map(|pod| pod.why_unready()),
        }
    }

    /// What is missing, unless the workload has the lesser of what it had and what it wants now.
    pub fn shortfall(&self, workload: &Workload) -> Option<String> {
        let due = self.wanted.map_or(workload.ready, |wanted| wanted.min(workload.ready));
        let short = || {
            let why = match (&self.unready, self.next_available) {
                (Some(unready), _) => format!(" ({unready})"),
                (None, Some(_)) => " for as long as minReadySeconds asks".into(),
                (None, None) => String::new(),
            };
            (self.available < due).then(|| format!("has {} of {due} pods ready{why}", self.available))
        };
        self.blocker.clone().or_else(short).map(|lack| format!("{workload} {lack}"))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::{reboot::fixtures::node, testing::NOW};

    fn is_back(api_version: &str, kind: &str, object: Value, seconds_ready: &[u64]) -> bool {
        let pod = |seconds: &u64| {
            let ready =
                json!({"type": "Ready", "status": "True", "lastTransitionTime": NOW - Duration::from_secs(*seconds)});
            serde_json::from_value(json!({"status": {"conditions": [ready]}})).unwrap()
        };
        let had_two = Workload {
            api_version: api_version.into(),
            kind: kind.into(),
            ready: 2,
            was_ready: true,
            ..Workload::default()
        };
        let state =
            WorkloadSnapshot { found: OwnerLookup::Object(object), pods: seconds_ready.iter().map(pod).collect() };
        WorkloadState::of(&had_two, &state, &node("n"), &Rules::default(), NOW).shortfall(&had_two).is_none()
    }

    #[test]
    fn a_workload_is_back_when_the_lesser_of_what_it_had_and_what_it_wants_is_available() {
        let is_back = |wanted: i64, observed: i64, seconds_ready: &[u64]| {
            let object =
                json!({"spec": {"replicas": wanted, "minReadySeconds": 5}, "status": {"observedGeneration": observed}});
            is_back("apps/v1", "Deployment", object, seconds_ready)
        };
        assert!(is_back(10, 1, &[5, 9]) && is_back(1, 1, &[5]) && is_back(0, 1, &[]));
        assert!(!is_back(10, 1, &[9]) && !is_back(2, 1, &[4, 9]) && !is_back(2, 0, &[9, 9]));
    }

    #[test]
    fn a_daemon_set_needs_a_pod_on_the_node_for_as_long_as_it_selects_it() {
        let is_back = |spec| is_back("apps/v1", "DaemonSet", json!({"spec": {"template": {"spec": spec}}}), &[]);
        assert!(!is_back(json!({})) && is_back(json!({"nodeSelector": {"pool": "other"}})));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn no_status_makes_up_for_a_missing_pod(status in crate::testing::any_json(), is_custom: bool, says_ready: bool) {
            let whole = json!({"observedGeneration": 1, "readyReplicas": 2, "availableReplicas": 2, "phase": "Ready"});
            let object = json!({"spec": {"replicas": 2}, "status": if says_ready { whole } else { status }});
            let api_version = if is_custom { "example.com/v1" } else { "apps/v1" };
            prop_assert!(!is_back(api_version, "StatefulSet", object, &[9]));
        }
    }
}
