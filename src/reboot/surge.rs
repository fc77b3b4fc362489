//! Starting a pod's replacement before the pod is evicted. Pure.
//!
//! Without `pod-template-hash` the ReplicaSet lets the pod go and makes another, while Services still select it.
//! The Deployment becomes its controller, so that `kubectl drain` accepts it and it goes when the Deployment does.
//! The Deployment is never written, so neither an autoscaler nor a GitOps tool has anything to undo.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{objects::Pod, pod::PodProblem};
use crate::{
    api::{
        marks,
        node_reboot::{Stamp, Workload},
        values::{Amount, AmountText},
    },
    cluster::stored::Stored,
    json::{items, text},
};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Named {
    pub name: String,
    pub uid: String,
}

impl Named {
    pub fn as_deployment_in(&self, namespace: &str) -> Workload {
        let (api_version, kind, Self { name, uid }) = ("apps/v1".into(), "Deployment".into(), self.clone());
        Workload { api_version, kind, namespace: namespace.into(), name, uid, ..Workload::default() }
    }
}

/// Without a readiness probe, a pod that keeps crashing is ready for a moment after each restart.
const MIN_READY_AFTER_RESTART: Duration = Duration::from_secs(30);
const NO_PRUNE: &str = "Prune=false";

/// The pod's owners, with this one as its controller. `blockOwnerDeletion` would need a right on the owner.
fn controlled_by(pod: &Pod, kind: &str, Named { name, uid }: &Named) -> Vec<OwnerReference> {
    let (api_version, kind, name, uid) = ("apps/v1".into(), kind.into(), name.clone(), uid.clone());
    let controller =
        OwnerReference { api_version, kind, name, uid, controller: Some(true), block_owner_deletion: None };
    let others = pod.metadata.owner_references.iter().flatten().filter(|owner| owner.controller != Some(true));
    others.cloned().chain([controller]).collect()
}

/// All that it takes to finish or undo a surge. It is stored on the pod, by the patch that detaches it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Detachment {
    pub turn: String,
    pub hash: String,
    pub replica_set: Named,
    pub deployment: Named,
    /// The Deployment's ready pods, this one included.
    pub ready: i64,
    pub since: Stamp,
    /// The pod's Argo CD sync options before the surge added to them. Empty: it had none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sync_options: Option<String>,
}

impl Detachment {
    /// `None` for a pod that only carries a copy of the marks.
    pub fn of(pod: &Pod) -> Option<Self> {
        marks::label(&pod.metadata, marks::SURGED).filter(|_| hash_of(pod).is_none())?;
        serde_json::from_str(marks::annotation(&pod.metadata, marks::DETACHMENT)?).ok()
    }

    pub fn patch(&self, pod: &Pod) -> Value {
        let sync_options = self.sync_options.iter().map(String::as_str).filter(|it| !it.is_empty()).chain([NO_PRUNE]);
        json!({"metadata": {
            "labels": {marks::TEMPLATE_HASH: null, marks::SURGED: self.turn},
            "annotations": {marks::DETACHMENT: json!(self).to_string(), marks::ARGO_SYNC_OPTIONS: Vec::from_iter(sync_options).join(",")},
            "ownerReferences": controlled_by(pod, "Deployment", &self.deployment),
        }})
    }
}

pub fn hash_of(pod: &Pod) -> Option<&str> {
    marks::label(&pod.metadata, marks::TEMPLATE_HASH)
}

pub fn has_opted_out(pod: &Pod) -> bool {
    !marks::is_on(marks::annotation(&pod.metadata, marks::SURGE).or(Some("")))
}

/// The turn that has something to undo on this pod.
pub fn surged_by(pod: &Pod) -> Option<&str> {
    marks::label(&pod.metadata, marks::SURGED).filter(|_| !pod.is_terminating())
}

/// Gives the pod back to its ReplicaSet, which then deletes whichever pod is least ready.
pub fn reattaching_patch(pod: &Pod) -> Value {
    let mut patch = json!({"metadata": {"labels": {marks::SURGED: null}, "annotations": {marks::DETACHMENT: null}}});
    if let Some(detachment) = Detachment::of(pod) {
        patch["metadata"]["labels"][marks::TEMPLATE_HASH] = json!(detachment.hash);
        // A ReplicaSet adopts only a pod that has no controller, as those of earlier releases' surges have none.
        if pod.controller().is_some_and(|owner| owner.uid == detachment.deployment.uid) {
            patch["metadata"]["ownerReferences"] = json!(controlled_by(pod, "ReplicaSet", &detachment.replica_set));
        }
        if let Some(earlier) = detachment.sync_options {
            patch["metadata"]["annotations"][marks::ARGO_SYNC_OPTIONS] =
                json!(Some(earlier).filter(|it| !it.is_empty()));
        }
    }
    patch
}

/// A Deployment and its own pods. All zero if it is gone.
#[derive(Clone, Debug, Default)]
pub struct Family {
    pub wanted: i64,
    pub allows_extra_pod: bool,
    pub min_ready: Duration,
    pub pods: Vec<Arc<Pod>>,
    /// Why the API server refuses its new pods.
    pub create_failure: Option<String>,
    pub is_gone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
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

impl Family {
    pub fn of(deployment: Option<&Value>, pods: Vec<Arc<Pod>>) -> Self {
        let Some(deployment) = deployment else { return Self { is_gone: true, ..Self::default() } };
        let spec = &deployment["spec"];
        let (wanted, strategy) = (spec["replicas"].as_i64().unwrap_or(1), &spec["strategy"]);
        let extra = serde_json::from_value::<AmountText>(strategy["rollingUpdate"]["maxSurge"].clone()).ok();
        // A share above 100% is valid here.
        let is_zero = |extra: AmountText| matches!(extra.parse(), Ok(Amount::Nodes(0) | Amount::Percent(0)));
        let is_failure =
            |it: &&Value| it["type"] == "ReplicaFailure" && it["status"] == "True" && it["reason"] == "FailedCreate";
        Self {
            wanted,
            allows_extra_pod: strategy["type"] == "RollingUpdate" && wanted > 0 && !extra.is_some_and(is_zero),
            min_ready: Duration::from_secs(spec["minReadySeconds"].as_u64().unwrap_or(0)),
            pods,
            create_failure: items(&deployment["status"]["conditions"])
                .iter()
                .find(is_failure)
                .map(|it| text(&it["message"]).into()),
            is_gone: false,
        }
    }

    /// The ready pods that its ReplicaSets count.
    pub fn serving(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.is_serving() && hash_of(pod).is_some())
    }

    pub fn detached(&self) -> Option<&Arc<Pod>> {
        self.pods.iter().find(|pod| surged_by(pod).is_some() && hash_of(pod).is_none())
    }

    /// The list may be from before the pod was detached.
    fn others<'a>(&'a self, pod: &'a Pod) -> impl Iterator<Item = &'a Arc<Pod>> {
        self.pods.iter().filter(|other| other.is_active() && hash_of(other).is_some() && other.id() != pod.id())
    }

    /// How long until the pod can stand in for another. `None` if it is not ready.
    pub fn can_stand_in_after(&self, pod: &Pod, now: Timestamp) -> Option<Duration> {
        let least = if pod.status.has_restarted { MIN_READY_AFTER_RESTART } else { Duration::ZERO };
        pod.available_in(self.min_ready.max(least), now)
    }

    /// How long until enough others are available, if enough are ready.
    fn replaced_in(&self, pod: &Pod, detachment: &Detachment, now: Timestamp) -> Option<Duration> {
        let mut waits: Vec<_> = self.others(pod).filter_map(|other| self.can_stand_in_after(other, now)).collect();
        waits.push(Duration::ZERO);
        waits.sort();
        waits.get(detachment.ready.min(self.wanted).max(0) as usize).copied()
    }

    pub fn progress(&self, pod: &Pod, detachment: &Detachment, now: Timestamp) -> Progress {
        match self.is_gone {
            true => Progress::Orphaned,
            false if self.replaced_in(pod, detachment, now) == Some(Duration::ZERO) => Progress::Replaced,
            false => Progress::Starting,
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
        let newest = unready.iter().find(|other| is_made && hash_of(other) == Some(&detachment.hash));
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

/// What lies in a pod's namespace that may depend on its hash, or keep two copies of it from running.
#[derive(Clone, Debug, Default)]
pub struct Neighbours {
    pub services: Vec<Value>,
    pub network_policies: Vec<Value>,
    /// Those that the pod mounts.
    pub claims: Vec<Value>,
}

impl Neighbours {
    /// Why the pod must not be detached.
    pub fn veto(&self, pod: &Pod) -> Option<String> {
        let name = |object: &Value| text(&object["metadata"]["name"]).to_owned();
        let is_shareable =
            |claim: &Value| items(&claim["spec"]["accessModes"]).iter().any(|mode| text(mode).ends_with("Many"));
        let selects_by_hash =
            |service: &&Value| service["spec"]["selector"][marks::TEMPLATE_HASH].as_str() == hash_of(pod);
        let names_hash = |policy: &&Value| policy["spec"].to_string().contains(marks::TEMPLATE_HASH);
        (self
            .claims
            .iter()
            .find(|claim| !is_shareable(claim))
            .map(|claim| format!("its volume {} is ReadWriteOnce", name(claim))))
        .or_else(|| {
            self.services.iter().find(selects_by_hash).map(|it| format!("Service {} selects its hash", name(it)))
        })
        .or_else(|| {
            self.network_policies
                .iter()
                .find(names_hash)
                .map(|it| format!("NetworkPolicy {} selects by hash", name(it)))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reboot::fixtures::NOW;

    #[test]
    fn only_a_strategy_with_room_allows_an_extra_pod() {
        let allows = |strategy| {
            Family::of(Some(&json!({"spec": {"replicas": 1, "strategy": strategy}})), Vec::new()).allows_extra_pod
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
        let (replica_set, deployment, since, sync_options) = Default::default();
        Detachment { turn: "t".into(), hash: "h".into(), replica_set, deployment, ready: 1, since, sync_options }
    }

    #[test]
    fn only_another_pod_that_is_available_replaces_it() {
        let progress = |wanted, uid, seconds_ready| {
            let (pods, min_ready) = (vec![pod(uid, ready(seconds_ready))], Duration::from_secs(10));
            Family { wanted, pods, min_ready, ..Family::default() }.progress(&pod("old", ready(99)), &detachment(), NOW)
        };
        assert_eq!(
            [progress(1, "old", 99), progress(1, "new", 9), progress(1, "new", 10), progress(0, "old", 99)],
            [Progress::Starting, Progress::Starting, Progress::Replaced, Progress::Replaced]
        );
    }

    #[test]
    fn a_replacement_that_has_restarted_must_first_stay_ready() {
        let progress = |seconds_ready| {
            let mut status = ready(seconds_ready);
            status["containerStatuses"] = json!([{"ready": true, "restartCount": 1}]);
            Family { wanted: 1, pods: vec![pod("new", status)], ..Family::default() }.progress(
                &pod("old", ready(99)),
                &detachment(),
                NOW,
            )
        };
        assert_eq!([progress(1), progress(30)], [Progress::Starting, Progress::Replaced]);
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
            let family = Family { wanted, pods, create_failure: create_failure.map(Into::into), ..Family::default() };
            let replacement = format!("{:?}", family.replacement(&pod("old", ready(99)), &detachment(), NOW));
            assert!(replacement.starts_with(expected), "{replacement}");
        }
    }
}
