//! Pods of the Deployment `web`, for tests.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use super::request::SurgeRequest;
use crate::{
    disruption::{
        deployment::DeploymentPods,
        owner_kind::OwnerKind,
        pdb::Pdb,
        pod::Pod,
        surge::{Detachment, NameAndUid},
    },
    testing::NOW,
};

pub const TIMEOUT: Duration = Duration::from_secs(180);

fn web() -> NameAndUid {
    NameAndUid { name: "web".into(), uid: "web".into() }
}

pub fn pod(name: &str, node: &str, seconds_ready: Option<u64>) -> Arc<Pod> {
    let ready = seconds_ready.map(
        |seconds| json!({"type": "Ready", "status": "True", "lastTransitionTime": NOW - Duration::from_secs(seconds)}),
    );
    let owner =
        json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "web-h", "uid": "web-h", "controller": true});
    let labels = json!({"app": "web", "pod-template-hash": "h"});
    let metadata =
        json!({"name": name, "namespace": "shop", "uid": name, "labels": labels, "ownerReferences": [owner]});
    let status = json!({"phase": "Running", "conditions": Vec::from_iter(ready)});
    serde_json::from_value(json!({"metadata": metadata, "spec": {"nodeName": node}, "status": status})).unwrap()
}

pub fn patched(pod: &Pod, patch: Value) -> Arc<Pod> {
    let mut object = json!({"metadata": pod.metadata});
    json_patch::merge(&mut object, &patch);
    Arc::new(Pod { metadata: serde_json::from_value::<Pod>(object).unwrap().metadata, ..pod.clone() })
}

pub fn requested(pod: &Pod, seconds_ago: u64) -> Arc<Pod> {
    let (at, kind) = (NOW - Duration::from_secs(seconds_ago), OwnerKind::Deployment);
    patched(pod, SurgeRequest { at, by: "me".into(), grace_period_seconds: None, kind, owner: web() }.patch(pod))
}

/// As the Deployment's only ready pod.
pub fn detached(pod: &Pod, turn: &str) -> Arc<Pod> {
    let detachment = Detachment::new(pod, OwnerKind::Deployment, web(), 1).unwrap();
    patched(pod, Detachment { turn: turn.into(), ..detachment }.patch(pod))
}

pub fn deployment(wanted: i64, pods: &[Arc<Pod>]) -> DeploymentPods {
    DeploymentPods { wanted, allows_extra_pod: true, pods: pods.to_vec(), ..DeploymentPods::default() }
}

pub fn pdb(mut spec: Value, disruptions_allowed: i64) -> Arc<Pdb> {
    spec["selector"] = json!({"matchLabels": {"app": "web"}});
    let (metadata, status) =
        (json!({"name": "web", "namespace": "shop"}), json!({"disruptionsAllowed": disruptions_allowed}));
    serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status})).unwrap()
}
