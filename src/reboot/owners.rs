//! Finds the workload behind a pod, and later reads whether it is back. Always from the main object.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::{api::core::v1::Namespace, apimachinery::pkg::apis::meta::v1::OwnerReference};
use kube::{api::DynamicObject, core::Selector};
use serde_json::{Value, json};

use super::{objects::Pod, surge::Named};
use crate::{
    api::node_reboot::Workload,
    cluster::{
        ApiError, Cluster, Target,
        discovery::Directory,
        stored::{Stored, selects},
    },
    readiness::{
        self, State, Verdict,
        rules::Rules,
        workloads::{Replicas, replicas},
    },
};

/// What is known of a pod's controller.
#[derive(Clone, Debug, Default)]
pub struct Owner {
    /// What must come back after the reboot. Jobs, deleted owners and excused namespaces have none.
    pub workload: Option<Workload>,
    pub deployment: Option<Named>,
    pub gone: bool,
    /// Its template names the node, so its pods bypass the scheduler and the cordon.
    pub pinned: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    Gone,
    Counts(Replicas),
    /// For other kinds. The verdict is `None` if the owner may not be read.
    Judged {
        verdict: Option<Verdict>,
        wanted: Option<i64>,
        pods: i64,
        ready_pods: i64,
    },
}

/// What can be seen of an owner.
pub enum Sight<'a> {
    Object(Option<&'a Value>),
    Closed,
}

/// Whether the kind's own status counts its pods.
pub fn has_counts(workload: &Workload) -> bool {
    workload.api_version == "apps/v1" && replicas(&workload.kind, &Value::Null).is_some()
}

impl Reading {
    pub fn of<'a>(workload: &Workload, sight: &Sight, pods: impl IntoIterator<Item = &'a Pod>, rules: &Rules) -> Self {
        let is_same = |object: &&Value| {
            object["metadata"]["uid"] == workload.uid && object["metadata"]["deletionTimestamp"].is_null()
        };
        let object = match sight {
            Sight::Closed => None,
            Sight::Object(object) => match object.filter(is_same) {
                None => return Self::Gone,
                same => same,
            },
        };
        if let Some(counts) =
            object.filter(|_| has_counts(workload)).and_then(|object| replicas(&workload.kind, object))
        {
            return Self::Counts(counts);
        }
        let is_owned = |pod: &&Pod| {
            pod.controller().is_some_and(|owner| owner.uid == workload.uid)
                && !pod.is_terminating()
                && !pod.is_finished()
        };
        let pods: Vec<_> = pods.into_iter().filter(is_owned).collect();
        Self::Judged {
            verdict: object.map(|object| readiness::judge(object, rules)),
            wanted: object.and_then(|object| object["spec"]["replicas"].as_i64()),
            pods: pods.len() as i64,
            ready_pods: pods.iter().filter(|pod| pod.is_serving()).count() as i64,
        }
    }

    fn ready(&self) -> i64 {
        match self {
            Self::Gone => 0,
            Self::Counts(Replicas { ready, .. }) | Self::Judged { ready_pods: ready, .. } => *ready,
        }
    }

    /// What is missing, unless the workload has the lesser of what it had and what it wants now.
    pub fn shortfall(&self, workload: &Workload) -> Option<String> {
        let name = format!("{} {}/{}", workload.kind, workload.namespace, workload.name);
        let (wanted, objection) = match self {
            Self::Gone => return None,
            Self::Counts(counts) => (
                Some(counts.wanted),
                (!counts.observed).then(|| "has a change that its controller has not seen".into()),
            ),
            // It says Ready when it has what it wants. Its pods are looked at too, in case it has not noticed the drain.
            Self::Judged { verdict: Some(verdict), pods, .. } if workload.was_ready => (
                Some(*pods),
                (!matches!(verdict.state, State::Ready | State::Suspended))
                    .then(|| format!("is {:?}: {}", verdict.state, verdict.message)),
            ),
            Self::Judged { wanted, .. } => (*wanted, None),
        };
        let due = wanted.map_or(workload.ready, |wanted| wanted.min(workload.ready));
        let short = || (self.ready() < due).then(|| format!("has {} of {due} pods ready", self.ready()));
        objection.or_else(short).map(|lack| format!("{name} {lack}"))
    }
}

pub fn pods_beside(workload: &Workload) -> Target {
    Target::all::<Pod>().within(&workload.namespace)
}

fn workload(namespace: &str, owner: &Value) -> Workload {
    let text = |field: &str| crate::json::text(&owner[field]).to_owned();
    Workload {
        api_version: text("apiVersion"),
        kind: text("kind"),
        namespace: namespace.into(),
        name: text("name"),
        uid: text("uid"),
        ..Workload::default()
    }
}

pub struct Owners<'a> {
    pub cluster: &'a Cluster,
    pub directory: &'a Directory,
    pub rules: Rules,
}

impl Owners<'_> {
    /// Where a workload is read, if its kind is served.
    pub async fn target(&self, workload: &Workload) -> Result<Option<Target>, ApiError> {
        if has_counts(workload) {
            let plural = format!("{}s", workload.kind.to_lowercase());
            return Ok(Some(
                Target::new(&workload.api_version, &plural).within(&workload.namespace).named(&workload.name),
            ));
        }
        let discovery =
            self.directory.knowing([(workload.api_version.as_str(), workload.kind.as_str())].into_iter()).await?;
        let kind = discovery.any_version(&Target::new(&workload.api_version, "").group, &workload.kind).ok().flatten();
        Ok(kind.map(|kind| kind.within(&workload.namespace).named(&workload.name)))
    }

    /// The outer `None` means that it may not be read.
    async fn look_up(&self, workload: &Workload) -> Result<Option<Option<Value>>, ApiError> {
        let Some(target) = self.target(workload).await? else { return Ok(None) };
        match self.cluster.get(&target).await {
            Err(error) if error.lacks_right() || error.code() == 404 => Ok(None),
            object => object.map(Some),
        }
    }

    pub async fn read(&self, workload: &Workload) -> Result<Reading, ApiError> {
        self.reading(workload, &self.look_up(workload).await?).await
    }

    async fn reading(&self, workload: &Workload, found: &Option<Option<Value>>) -> Result<Reading, ApiError> {
        let needs_pods = found.as_ref().is_none_or(|object| object.is_some() && !has_counts(workload));
        let pods = if needs_pods { self.cluster.list::<Pod>(&pods_beside(workload)).await? } else { Vec::new() };
        Ok(Reading::of(
            workload,
            &found.as_ref().map_or(Sight::Closed, |object| Sight::Object(object.as_ref())),
            &pods,
            &self.rules,
        ))
    }

    async fn resolve(&self, pod: &Pod, controller: &OwnerReference, counted: &Selector) -> Result<Owner, ApiError> {
        // Work that runs to completion is not expected back, whatever its kind.
        if matches!(pod.spec.restart_policy.as_str(), "Never" | "OnFailure") || controller.kind == "Node" {
            return Ok(Owner::default());
        }
        let mut subject = workload(pod.home(), &json!(controller));
        let mut found = self.look_up(&subject).await?;
        let object = found.clone().flatten().unwrap_or_default();
        let pinned = object["spec"]["template"]["spec"]["nodeName"].is_string();
        let mut owners = object["metadata"]["ownerReferences"].as_array().into_iter().flatten();
        if let Some(deployment) = owners.find(|owner| owner["controller"] == true && owner["kind"] == "Deployment") {
            let parent = workload(pod.home(), deployment);
            if let readable @ Some(_) = self.look_up(&parent).await? {
                (subject, found) = (parent, readable);
            }
        }
        let reading = self.reading(&subject, &found).await?;
        subject.ready = reading.ready();
        subject.was_ready =
            matches!(&reading, Reading::Judged { verdict: Some(verdict), .. } if verdict.state == State::Ready);
        let gone = reading == Reading::Gone;
        let counts = !gone && namespace_matches(self.cluster, pod.home(), counted).await?;
        let is_deployment = !gone && has_counts(&subject) && subject.kind == "Deployment";
        let deployment = is_deployment.then(|| Named { name: subject.name.clone(), uid: subject.uid.clone() });
        Ok(Owner { workload: counts.then_some(subject), deployment, gone, pinned })
    }

    /// Adds the controllers of these pods that are not known yet.
    pub async fn resolve_new(
        &self,
        pods: &[Arc<Pod>],
        counted: &Selector,
        known: &mut BTreeMap<String, Owner>,
    ) -> Result<(), ApiError> {
        let controllers =
            pods.iter().filter_map(|pod| pod.controller().map(|controller| (&controller.uid, (pod, controller))));
        let new: BTreeMap<_, _> = controllers.filter(|(uid, _)| !known.contains_key(*uid)).collect();
        for batch in Vec::from_iter(new).chunks(8) {
            let owners = batch.iter().map(|(_, (pod, controller))| self.resolve(pod, controller, counted));
            let owners = futures::future::try_join_all(owners).await?;
            known.extend(batch.iter().map(|(uid, _)| (*uid).clone()).zip(owners));
        }
        Ok(())
    }
}

pub async fn namespace_matches(cluster: &Cluster, namespace: &str, counted: &Selector) -> Result<bool, ApiError> {
    if counted.selects_all() {
        return Ok(true);
    }
    let namespace = cluster.get::<DynamicObject>(&Target::all::<Namespace>().named(namespace)).await?;
    Ok(namespace.is_some_and(|namespace| selects(counted, &namespace.metadata)))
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
        assert!(
            Reading::Judged { verdict: None, wanted: None, pods: 2, ready_pods: 2 }
                .shortfall(&had_three)
                .unwrap()
                .ends_with("has 2 of 3 pods ready")
        );
    }
}
