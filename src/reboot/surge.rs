//! Starting a pod's replacement before the pod is evicted. Pure.
//!
//! Without `pod-template-hash` the ReplicaSet lets the pod go and makes another, while Services still select it.
//! The Deployment is never written, so neither an autoscaler nor a GitOps tool has anything to undo.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::objects::Pod;
use crate::{
    api::{
        marks,
        node_reboot::Stamp,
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
}

impl Detachment {
    /// `None` for a pod that only carries a copy of the marks.
    pub fn of(pod: &Pod) -> Option<Self> {
        marks::label(&pod.metadata, marks::SURGED).filter(|_| hash_of(pod).is_none())?;
        serde_json::from_str(marks::annotation(&pod.metadata, marks::DETACHMENT)?).ok()
    }

    pub fn patch(&self) -> Value {
        let labels = json!({marks::TEMPLATE_HASH: null, marks::SURGED: self.turn});
        json!({"metadata": {"labels": labels, "annotations": {marks::DETACHMENT: json!(self).to_string()}}})
    }
}

pub fn hash_of(pod: &Pod) -> Option<&str> {
    marks::label(&pod.metadata, marks::TEMPLATE_HASH)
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
    }
    patch
}

/// A Deployment and the pods that it selects. All zero if it is gone.
#[derive(Clone, Debug, Default)]
pub struct Family {
    pub wanted: i64,
    pub allows_extra_pod: bool,
    pub pods: Vec<Arc<Pod>>,
    /// That of the pod which is detached on this node.
    pub replica_set_is_gone: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Progress {
    Starting,
    /// The Deployment is as strong without the pod as it was with it, or as it now wants to be.
    Replaced,
    /// The pod would have gone with its ReplicaSet.
    Orphaned,
}

impl Family {
    pub fn of(deployment: &Value, pods: Vec<Arc<Pod>>) -> Self {
        let (wanted, strategy) =
            (deployment["spec"]["replicas"].as_i64().unwrap_or(1), &deployment["spec"]["strategy"]);
        let extra = serde_json::from_value::<AmountText>(strategy["rollingUpdate"]["maxSurge"].clone()).ok();
        // A share above 100% is valid here.
        let is_zero = |extra: AmountText| matches!(extra.parse(), Ok(Amount::Nodes(0) | Amount::Percent(0)));
        let allows_extra_pod = strategy["type"] == "RollingUpdate" && wanted > 0 && !extra.is_some_and(is_zero);
        Self { wanted, allows_extra_pod, pods, replica_set_is_gone: false }
    }

    /// The ready pods that its ReplicaSets count.
    pub fn serving(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().filter(|pod| pod.is_serving() && hash_of(pod).is_some())
    }

    pub fn detached(&self) -> Option<&Arc<Pod>> {
        self.pods.iter().find(|pod| surged_by(pod).is_some() && hash_of(pod).is_none())
    }

    pub fn progress(&self, pod: &Pod, detachment: &Detachment) -> Progress {
        // The list may be from before the pod was detached.
        let others = self.serving().filter(|other| other.id() != pod.id()).count() as i64;
        match self.replica_set_is_gone {
            true => Progress::Orphaned,
            false if others >= detachment.ready.min(self.wanted) => Progress::Replaced,
            false => Progress::Starting,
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

    #[test]
    fn only_a_strategy_with_room_allows_an_extra_pod() {
        let allows =
            |strategy| Family::of(&json!({"spec": {"replicas": 1, "strategy": strategy}}), Vec::new()).allows_extra_pod;
        let rolling = |extra| json!({"type": "RollingUpdate", "rollingUpdate": {"maxSurge": extra}});
        assert_eq!(
            [json!("25%"), json!(1), json!("200%"), json!(0), json!("0%")].map(rolling).map(allows),
            [true, true, true, false, false]
        );
        assert!(!allows(json!({"type": "Recreate"})));
    }

    #[test]
    fn a_pod_is_never_its_own_replacement() {
        let pod = |uid: &str| -> Arc<Pod> {
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            serde_json::from_value(
                json!({"metadata": {"uid": uid, "labels": {marks::TEMPLATE_HASH: "h"}}, "status": status}),
            )
            .unwrap()
        };
        let (replica_set, deployment, since) = Default::default();
        let detachment = Detachment { turn: "t".into(), hash: "h".into(), replica_set, deployment, ready: 1, since };
        let progress = |wanted, uid| {
            Family { wanted, pods: vec![pod(uid)], ..Family::default() }.progress(&pod("old"), &detachment)
        };
        assert_eq!(
            [progress(1, "old"), progress(1, "new"), progress(0, "old")],
            [Progress::Starting, Progress::Replaced, Progress::Replaced]
        );
    }
}
