//! The trouble that the pods of awaited workloads are in. A workload's own status shows it only minutes later, if ever.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::{
    api::ObjectMeta,
    core::{Selector, SelectorExt},
};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    cluster::{
        Cluster, ResourceRef,
        cache::{Cache, Cached, ChangeSignal, Raw, Unreadable},
    },
    json::{items, text},
    readiness::{self, State, rules::Rules},
};

#[derive(Clone, Debug, PartialEq, Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Pod)]
struct WatchedPod {
    /// With labels only if it is in trouble.
    metadata: ObjectMeta,
    trouble: Option<String>,
}

impl Cached for WatchedPod {
    fn from_raw(raw: &Raw) -> Result<Self, Unreadable> {
        let mut pod: Value = raw.parse()?;
        (pod["apiVersion"], pod["kind"]) = ("v1".into(), "Pod".into());
        let verdict = readiness::judge(&pod, &Rules::default());
        let is_unschedulable = items(&pod["status"]["conditions"])
            .iter()
            .any(|it| it["type"] == "PodScheduled" && it["status"] == "False");
        let has_crashed = items(&pod["status"]["containerStatuses"])
            .iter()
            .any(|it| it["ready"] != true && it["lastState"]["terminated"].is_object());
        let is_in_trouble = verdict.state == State::Failed
            || (verdict.state == State::Progressing && (is_unschedulable || has_crashed));
        let metadata = if is_in_trouble { ObjectMeta::deserialize(&pod["metadata"]).ok() } else { None };
        Ok(Self {
            metadata: metadata.unwrap_or_else(|| raw.metadata.clone()),
            trouble: is_in_trouble.then_some(verdict.message),
        })
    }
}

/// How an object's pods are known.
#[derive(Clone)]
pub struct PodSelector {
    namespace: String,
    labels: Selector,
}

impl PodSelector {
    pub fn of(object: &Value) -> Option<Self> {
        let selector = LabelSelector::deserialize(&object["spec"]["selector"])
            .ok()
            .filter(|_| object["spec"]["template"].is_object())?;
        let labels = Selector::try_from(selector).ok().filter(|labels| !labels.selects_all())?;
        Some(Self { namespace: text(&object["metadata"]["namespace"]).into(), labels })
    }
}

/// One watch for each namespace that is asked about. It finds nothing for a caller who may not watch pods.
#[derive(Default)]
pub struct PodWatches(BTreeMap<String, Cache<WatchedPod>>);

impl PodWatches {
    /// That of the newest pod, which belongs to the current rollout.
    pub fn trouble(&mut self, cluster: &Cluster, signal: &ChangeSignal, selector: &PodSelector) -> Option<String> {
        let start =
            |namespace: &String| Cache::watch(cluster, &ResourceRef::new("v1", "pods").within(namespace), signal);
        let pods = self.0.entry(selector.namespace.clone()).or_insert_with_key(start).all();
        let troubled = pods.iter().filter(|pod| {
            pod.trouble.is_some() && selector.labels.matches(pod.metadata.labels.as_ref().unwrap_or(&BTreeMap::new()))
        });
        let pod = troubled.max_by_key(|pod| pod.metadata.creation_timestamp.clone())?;
        Some(format!("pod {}: {}", pod.metadata.name.as_deref()?, pod.trouble.as_deref()?))
    }
}
