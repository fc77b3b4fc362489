//! A Deployment's or a Rollout's own pods, whether one needs a surge and may have it,
//! and how far the replacement of a detached one has come. Pure.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::apps::v1::DeploymentCondition, apimachinery::pkg::util::intstr::IntOrString};
use serde::Deserialize;
use serde_json::Value;

use super::{
    owner_kind::OwnerKind,
    pdb::{Pdb, covering},
    pod::{Pod, PodProblem, Present},
    surge::{Detachment, has_opted_out, has_surge_label},
    veto::Veto,
};
use crate::cluster::meta::Meta;

/// Without a readiness probe, a pod that keeps crashing is ready for a moment after each restart.
pub const MIN_READY_AFTER_RESTART: Duration = Duration::from_secs(30);

/// A Deployment and its own pods. All zero if it is gone.
#[derive(Clone, Debug, Default)]
pub struct DeploymentPods {
    pub kind: OwnerKind,
    pub wanted: i64,
    pub allows_extra_pod: bool,
    /// A Rollout's Services or mesh choose among its pods by their hash.
    pub is_routed_by_hash: bool,
    /// Its template has a `nodeName`.
    pub is_pinned: bool,
    pub min_ready: Duration,
    pub pods: Vec<Arc<Pod>>,
    /// Why the API server refuses its new pods.
    pub create_failure: Option<String>,
    pub is_gone: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredDeployment {
    kind: OwnerKind,
    spec: StoredDeploymentSpec,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredDeploymentSpec {
    replicas: Option<i64>,
    min_ready_seconds: u64,
    strategy: StoredStrategy,
}

/// A Deployment has the first two fields, and a Rollout the third or `blueGreen`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredStrategy {
    r#type: String,
    rolling_update: Option<StoredUpdate>,
    canary: Option<StoredUpdate>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredUpdate {
    max_surge: Option<IntOrString>,
    traffic_routing: Option<Present>,
}

/// How long a pod must have been ready to stand in for another.
pub fn min_ready_of(min_ready: Duration, has_restarted: bool) -> Duration {
    if has_restarted { min_ready.max(MIN_READY_AFTER_RESTART) } else { min_ready }
}

impl DeploymentPods {
    pub fn of(deployment: Option<&Value>, pods: Vec<Arc<Pod>>) -> Self {
        let Some(deployment) = deployment else { return Self { is_gone: true, ..Self::default() } };
        let StoredDeployment { kind, spec } = StoredDeployment::deserialize(deployment).unwrap_or_default();
        let (wanted, strategy) = (spec.replicas.unwrap_or(1), spec.strategy);
        let is_rolling = strategy.r#type == "RollingUpdate" || strategy.canary.is_some();
        let is_routed_by_hash =
            kind == OwnerKind::Rollout && strategy.canary.as_ref().is_none_or(|it| it.traffic_routing.is_some());
        let has_no_surge = match strategy.rolling_update.or(strategy.canary).and_then(|update| update.max_surge) {
            Some(IntOrString::Int(pods)) => pods == 0,
            Some(IntOrString::String(share)) => share.trim_end_matches('%').parse() == Ok(0),
            None => false,
        };
        let is_failure = |it: &DeploymentCondition| {
            it.type_ == "ReplicaFailure" && it.status == "True" && it.reason.as_deref() == Some("FailedCreate")
        };
        Self {
            kind,
            wanted,
            allows_extra_pod: is_rolling && wanted > 0 && !has_no_surge,
            is_routed_by_hash,
            is_pinned: deployment["spec"]["template"]["spec"]["nodeName"].is_string(),
            min_ready: Duration::from_secs(spec.min_ready_seconds),
            pods,
            create_failure: Vec::<DeploymentCondition>::deserialize(&deployment["status"]["conditions"])
                .into_iter()
                .flatten()
                .find(is_failure)
                .map(|it| it.message.unwrap_or_default()),
            is_gone: false,
        }
    }

    /// The ready pods that its ReplicaSets count.
    pub fn serving(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.is_serving() && self.kind.hash_of(pod).is_some())
    }

    pub fn detached(&self) -> Option<&Arc<Pod>> {
        self.pods.iter().find(|pod| self.is_detached(pod))
    }

    pub fn is_detached(&self, pod: &Pod) -> bool {
        has_surge_label(pod) && !pod.is_terminating() && self.kind.hash_of(pod).is_none()
    }

    /// Whether eviction would leave no available pod that `is_safe`, or its budget refuses it.
    pub fn needs_surge(&self, pod: &Pod, is_refused: bool, is_safe: impl Fn(&Pod) -> bool, now: Timestamp) -> bool {
        let stands_in =
            |other: &Arc<Pod>| is_safe(other) && self.can_stand_in_after(other, now) == Some(Duration::ZERO);
        pod.is_serving() && self.kind.hash_of(pod).is_some() && (is_refused || !self.serving().any(stands_in))
    }

    /// Why the pod must not be detached, as far as can be told without reading its namespace.
    pub fn veto(&self, pod: &Pod, pdbs: &[Arc<Pdb>]) -> Option<Veto> {
        let label = self.kind.hash_label();
        let selects_hash = |pdb: &Pdb| pdb.spec.selector.as_ref().is_some_and(|it| it.to_string().contains(label));
        let vetoes = [
            (has_opted_out(&pod.metadata), Veto::OptedOut),
            (self.is_routed_by_hash, Veto::RoutedByHash),
            (!self.allows_extra_pod, Veto::NoExtraPod(self.kind)),
            (covering(pod, pdbs).any(selects_hash), Veto::PdbSelectsHash(label)),
        ];
        vetoes.into_iter().find_map(|(applies, veto)| applies.then_some(veto))
    }

    /// The list may be from before the pod was detached.
    fn others<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.pods
            .iter()
            .filter(|other| other.is_active() && self.kind.hash_of(other).is_some() && other.uid() != pod.uid())
    }

    /// How long until the pod can stand in for another. `None` if it is not ready.
    pub fn can_stand_in_after(&self, pod: &Pod, now: Timestamp) -> Option<Duration> {
        pod.available_in(min_ready_of(self.min_ready, pod.status.has_restarted), now)
    }

    /// How long until enough others are available, if enough are ready.
    fn replaced_in(&self, pod: &Pod, detachment: &Detachment, now: Timestamp) -> Option<Duration> {
        let mut waits: Vec<_> = self.others(pod).filter_map(|other| self.can_stand_in_after(other, now)).collect();
        waits.push(Duration::ZERO);
        waits.sort();
        waits.get(detachment.ready.min(self.wanted).max(0) as usize).copied()
    }

    pub fn surge_state(&self, pod: &Pod, detachment: &Detachment, now: Timestamp) -> SurgeState {
        match self.is_gone {
            true => SurgeState::Orphaned,
            false if self.replaced_in(pod, detachment, now) == Some(Duration::ZERO) => SurgeState::Replaced,
            false => SurgeState::Starting,
        }
    }

    pub fn replacement(&self, pod: &Pod, detachment: &Detachment, now: Timestamp) -> Replacement {
        if let Some(wait) = self.replaced_in(pod, detachment, now) {
            return Replacement::Ready(wait);
        }
        let mut unready: Vec<_> = self.others(pod).filter(|other| !other.is_serving()).collect();
        unready.sort_by_key(|other| {
            std::cmp::Reverse((&other.metadata.creation_timestamp, other.status.problem.is_none()))
        });
        // Until the ReplicaSet has made its pod, an older pod's trouble says nothing about the replacement.
        let is_made = self.others(pod).count() as i64 >= self.wanted;
        let newest = unready.iter().find(|other| is_made && self.kind.hash_of(other) == Some(&detachment.hash));
        match (newest, &self.create_failure) {
            (Some(newest), _) => match &newest.status.problem {
                Some(PodProblem::Unschedulable(_)) => Replacement::Unschedulable(newest.why_unready()),
                Some(PodProblem::CrashLoop(_)) => Replacement::Crashing(newest.why_unready()),
                _ => Replacement::Pending(newest.why_unready()),
            },
            (None, Some(why)) if why.contains("exceeded quota") => Replacement::OverQuota(why.clone()),
            (None, Some(why)) => Replacement::Pending(format!("no new pod can be created: {why}")),
            (None, None) => Replacement::Pending(match unready.first().filter(|_| is_made) {
                Some(other) => other.why_unready(),
                None => "no new pod has been created; check kube-controller-manager".into(),
            }),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum SurgeState {
    Starting,
    /// The Deployment is as strong without the pod as it was with it, or as it now wants to be.
    Replaced,
    /// The pod would have gone with its ReplicaSet.
    Orphaned,
}

/// Where a replacement stands that is not available yet. Each text is a clause of its own.
#[derive(Clone, Debug, PartialEq)]
pub enum Replacement {
    /// It is ready, and `minReadySeconds` ends after this long.
    Ready(Duration),
    OverQuota(String),
    Unschedulable(String),
    Crashing(String),
    /// Missing, or still starting.
    Pending(String),
}

#[cfg(test)]
mod tests {
    use keelson_api::marks;
    use serde_json::json;

    use super::*;
    use crate::testing::NOW;

    #[test]
    fn only_a_strategy_with_room_allows_an_extra_pod() {
        let allows = |strategy| {
            DeploymentPods::of(Some(&json!({"spec": {"replicas": 1, "strategy": strategy}})), Vec::new())
                .allows_extra_pod
        };
        let rolling = |extra| json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": extra}});
        assert_eq!(
            [json!("25%"), json!(1), json!("200%"), json!(0), json!("0%")].map(rolling).map(allows),
            [true, true, true, false, false]
        );
        assert!(!allows(json!({"type": "Recreate"})));
    }

    fn pod(uid: &str, status: Value) -> Arc<Pod> {
        serde_json::from_value(
            json!({"metadata": {"uid": uid, "labels": {marks::TEMPLATE_HASH: "h"}}, "status": status}),
        )
        .unwrap()
    }

    fn ready(seconds_ago: u64) -> Value {
        json!({"conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": NOW - Duration::from_secs(seconds_ago)}]})
    }

    fn detachment() -> Detachment {
        let (replica_set, deployment, kind, since, sync_options) = Default::default();
        Detachment { turn: "t".into(), hash: "h".into(), replica_set, deployment, kind, ready: 1, since, sync_options }
    }

    #[test]
    fn only_another_pod_that_is_available_replaces_it() {
        let surge_state = |wanted, uid, seconds_ready| {
            let (pods, min_ready) = (vec![pod(uid, ready(seconds_ready))], Duration::from_secs(10));
            DeploymentPods { wanted, pods, min_ready, ..DeploymentPods::default() }.surge_state(
                &pod("old", ready(99)),
                &detachment(),
                NOW,
            )
        };
        assert_eq!(
            [surge_state(1, "old", 99), surge_state(1, "new", 9), surge_state(1, "new", 10), surge_state(0, "old", 99)],
            [SurgeState::Starting, SurgeState::Starting, SurgeState::Replaced, SurgeState::Replaced]
        );
    }

    #[test]
    fn a_replacement_that_has_restarted_must_first_stay_ready() {
        let surge_state = |seconds_ready| {
            let mut status = ready(seconds_ready);
            status["containerStatuses"] = json!([{"ready": true, "restartCount": 1}]);
            DeploymentPods { wanted: 1, pods: vec![pod("new", status)], ..DeploymentPods::default() }.surge_state(
                &pod("old", ready(99)),
                &detachment(),
                NOW,
            )
        };
        assert_eq!([surge_state(1), surge_state(30)], [SurgeState::Starting, SurgeState::Replaced]);
    }

    #[test]
    fn a_replacement_is_judged_by_its_own_status_and_not_by_an_older_siblings() {
        let crashing = |restarts| {
            json!({"containerStatuses": [{
                "restartCount": restarts, "state": {"waiting": {"reason": "CrashLoopBackOff"}}, "lastState": {"terminated": {"exitCode": 1}},
            }]})
        };
        let unschedulable =
            json!({"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]});
        for (wanted, statuses, create_failure, expected) in [
            (1, vec![crashing(3)], None, "Crashing"),
            (1, vec![crashing(1)], None, "Pending"),
            (2, vec![crashing(9)], None, "Pending"),
            (2, vec![crashing(9), json!({})], None, "Pending"),
            (1, vec![unschedulable], None, "Unschedulable"),
            (1, vec![], Some("pods is forbidden: exceeded quota: q"), "OverQuota"),
            (1, vec![], Some("admission webhook denied the request"), "Pending"),
        ] {
            let pods = statuses.into_iter().map(|status| pod("new", status)).collect();
            let deployment_pods = DeploymentPods {
                wanted,
                pods,
                create_failure: create_failure.map(Into::into),
                ..DeploymentPods::default()
            };
            let replacement = format!("{:?}", deployment_pods.replacement(&pod("old", ready(99)), &detachment(), NOW));
            assert!(replacement.starts_with(expected), "{replacement}");
        }
    }
}
