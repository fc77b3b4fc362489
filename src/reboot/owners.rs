//! Finds the workload behind a pod, and later reads whether it is back. Always from the main object.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{api::DynamicObject, core::Selector};
use serde_json::json;

use super::objects::{Pod, Stored, controller_of, selects};
use crate::{
    api::node_reboot::Workload,
    cluster::{ApiError, Cluster, Target},
    readiness::workloads::{Replicas, replicas},
};

/// What is known of a pod's controller.
#[derive(Clone, Debug, Default)]
pub struct Owner {
    /// What must come back after the reboot. Jobs, deleted owners and excused namespaces have none.
    pub workload: Option<Workload>,
    pub gone: bool,
    /// Its template names the node, so its pods bypass the scheduler and the cordon.
    pub pinned: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    Gone,
    Counts(Replicas),
    /// The owner itself cannot be read; this many of its pods are ready.
    Pods(i64),
}

impl Reading {
    pub fn of_object(workload: &Workload, object: Option<&DynamicObject>) -> Self {
        let same = object.filter(|object| object.id() == workload.uid && object.metadata.deletion_timestamp.is_none());
        same.and_then(|object| replicas(&workload.kind, &json!(object))).map_or(Self::Gone, Self::Counts)
    }

    pub fn of_pods<'a>(owner_uid: &str, pods: impl IntoIterator<Item = &'a Pod>) -> Self {
        let owned = |pod: &&Pod| pod.controller().is_some_and(|owner| owner.uid == owner_uid);
        Self::Pods(pods.into_iter().filter(owned).filter(|pod| pod.is_serving()).count() as i64)
    }

    fn ready(&self) -> i64 {
        match self {
            Self::Gone => 0,
            Self::Counts(counts) => counts.ready,
            Self::Pods(ready) => *ready,
        }
    }

    /// What is missing, unless the workload has the lesser of what it had and what it wants now.
    pub fn shortfall(&self, workload: &Workload) -> Option<String> {
        let (due, observed) = match self {
            Self::Gone => return None,
            Self::Counts(counts) => (workload.ready.min(counts.wanted), counts.observed),
            Self::Pods(_) => (workload.ready, true),
        };
        let Workload { kind, namespace, name, .. } = workload;
        if self.ready() < due {
            return Some(format!("{kind} {namespace}/{name} has {} of {due} pods ready", self.ready()));
        }
        (!observed).then(|| format!("{kind} {namespace}/{name} has a change that its controller has not seen"))
    }
}

/// Where a workload is read, if Keelson knows its kind.
pub fn target(workload: &Workload) -> Option<Target> {
    let known = workload.api_version == "apps/v1"
        && ["Deployment", "StatefulSet", "DaemonSet", "ReplicaSet"].contains(&workload.kind.as_str());
    let plural = format!("{}s", workload.kind.to_lowercase());
    known.then(|| Target::new(&workload.api_version, &plural).within(&workload.namespace).named(&workload.name))
}

pub fn pods_beside(workload: &Workload) -> Target {
    Target::all::<Pod>().within(&workload.namespace)
}

enum Lookup {
    Found(Box<DynamicObject>),
    Gone,
    Closed,
}

async fn look_up(cluster: &Cluster, workload: &Workload) -> Result<Lookup, ApiError> {
    let Some(target) = target(workload) else { return Ok(Lookup::Closed) };
    match cluster.get::<DynamicObject>(&target).await {
        Ok(Some(object)) if object.id() == workload.uid => Ok(Lookup::Found(Box::new(object))),
        Ok(_) => Ok(Lookup::Gone),
        // Judging by pods needs the pods' direct owner, which a Deployment is not.
        Err(error) if error.lacks_right() && workload.kind != "Deployment" => Ok(Lookup::Closed),
        Err(error) => Err(error),
    }
}

pub async fn read(cluster: &Cluster, workload: &Workload) -> Result<Reading, ApiError> {
    reading(cluster, workload, &look_up(cluster, workload).await?).await
}

async fn reading(cluster: &Cluster, workload: &Workload, lookup: &Lookup) -> Result<Reading, ApiError> {
    Ok(match lookup {
        Lookup::Found(object) => Reading::of_object(workload, Some(object)),
        Lookup::Gone => Reading::Gone,
        Lookup::Closed => Reading::of_pods(&workload.uid, &cluster.list::<Pod>(&pods_beside(workload)).await?),
    })
}

fn workload(namespace: &str, owner: &OwnerReference) -> Workload {
    let OwnerReference { api_version, kind, name, uid, .. } = owner.clone();
    Workload { api_version, kind, namespace: namespace.into(), name, uid, ready: 0 }
}

async fn resolve(
    cluster: &Cluster,
    pod: &Pod,
    controller: &OwnerReference,
    counted: &Selector,
) -> Result<Owner, ApiError> {
    // Work that runs to completion is not expected back, whatever its kind.
    if matches!(pod.spec.restart_policy.as_str(), "Never" | "OnFailure") || controller.kind == "Node" {
        return Ok(Owner::default());
    }
    let mut subject = workload(pod.home(), controller);
    let mut lookup = look_up(cluster, &subject).await?;
    let mut pinned = false;
    if let Lookup::Found(object) = &lookup {
        pinned = object.data["spec"]["template"]["spec"]["nodeName"].is_string();
        if let Some(deployment) = controller_of(&object.metadata).filter(|owner| owner.kind == "Deployment") {
            let parent = workload(pod.home(), deployment);
            match look_up(cluster, &parent).await {
                Ok(Lookup::Closed) => {}
                Err(error) if error.lacks_right() => {}
                found => (subject, lookup) = (parent, found?),
            }
        }
    }
    let reading = reading(cluster, &subject, &lookup).await?;
    subject.ready = reading.ready();
    let gone = reading == Reading::Gone;
    let counts = !gone && is_counted(cluster, pod.home(), counted).await?;
    Ok(Owner { workload: counts.then_some(subject), gone, pinned })
}

async fn is_counted(cluster: &Cluster, namespace: &str, counted: &Selector) -> Result<bool, ApiError> {
    if counted.selects_all() {
        return Ok(true);
    }
    let namespace = cluster.get::<DynamicObject>(&Target::all::<Namespace>().named(namespace)).await?;
    Ok(namespace.is_some_and(|namespace| selects(counted, &namespace.metadata)))
}

/// Adds the controllers of these pods that are not known yet.
pub async fn resolve_new<'a>(
    cluster: &Cluster,
    pods: impl Iterator<Item = &'a Pod>,
    counted: &Selector,
    known: &mut BTreeMap<String, Owner>,
) -> Result<(), ApiError> {
    let controllers = pods.filter_map(|pod| pod.controller().map(|controller| (&controller.uid, (pod, controller))));
    let new: BTreeMap<_, _> = controllers.filter(|(uid, _)| !known.contains_key(*uid)).collect();
    for batch in Vec::from_iter(new).chunks(8) {
        let owners = batch.iter().map(|(_, (pod, controller))| resolve(cluster, pod, controller, counted));
        let owners = futures::future::try_join_all(owners).await?;
        known.extend(batch.iter().map(|(uid, _)| (*uid).clone()).zip(owners));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_workload_is_back_at_the_lesser_of_what_it_had_and_what_it_wants() {
        let had_three = Workload { ready: 3, ..Workload::default() };
        let is_back = |wanted, ready, observed| {
            Reading::Counts(Replicas { wanted, ready, observed }).shortfall(&had_three).is_none()
        };
        assert!(is_back(10, 3, true) && is_back(2, 2, true) && is_back(0, 0, true));
        assert!(!is_back(10, 2, true) && !is_back(2, 1, true) && !is_back(3, 3, false));
        assert_eq!(Reading::Gone.shortfall(&had_three), None);
        assert!(Reading::Pods(2).shortfall(&had_three).unwrap().ends_with("has 2 of 3 pods ready"));
    }
}
