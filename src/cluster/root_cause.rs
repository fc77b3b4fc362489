//! Why an object is not ready: follows what it owns or waits for, down to the cause.

use std::time::Duration;

use keelson_api::{bundle::BundleStatus, inventory::Entry};
use serde::Deserialize;
use serde_json::Value;

use super::{
    client::Cluster,
    discovery::{Discovery, Kind},
    error::ApiError,
    readiness_check::{ReadinessCheck, events_about},
};
use crate::{
    json::{items, text},
    readiness::{State, Verdict, group_and_kind, rules::Rules},
};

const DEEPEST: usize = 6;
/// What a kind that Keelson does not know may own.
const COMMON_CHILDREN: &[(&str, &str)] = &[
    ("apps", "Deployment"),
    ("apps", "StatefulSet"),
    ("apps", "DaemonSet"),
    ("batch", "Job"),
    ("", "Pod"),
    ("", "Service"),
    ("", "PersistentVolumeClaim"),
];

/// One object on the way to the cause.
pub struct Link {
    /// `Kind/name`.
    pub object: String,
    pub verdict: Verdict,
    /// The object itself, in the last link only.
    pub whole: Option<Value>,
    /// Its latest Warning, or why the search cannot go on below it.
    pub notes: Vec<String>,
}

pub struct Tracer<'a> {
    pub cluster: &'a Cluster,
    pub discovery: &'a Discovery,
    pub readiness: &'a ReadinessCheck,
    pub rules: &'a Rules,
}

impl<'a> Tracer<'a> {
    /// From the object itself to the deepest one that is not ready.
    pub async fn trace(&self, kind: &'a Kind, mut object: Value) -> Vec<Link> {
        let mut chain = Vec::new();
        let mut verdict = self.verdict(kind, &object).await;
        loop {
            let name = format!("{}/{}", text(&object["kind"]), text(&object["metadata"]["name"]));
            let mut link = Link { object: name, verdict, whole: None, notes: Vec::new() };
            let mut next = None;
            if link.verdict.state != State::Ready {
                link.notes.extend(self.warning(&object, &link.verdict).await);
                match self.worst_child(&object).await {
                    Ok(child) => next = child,
                    Err(error) => link.notes.push(error.to_string()),
                }
            }
            let Some(child) = next.filter(|_| chain.len() + 1 < DEEPEST) else {
                chain.push(Link { whole: Some(object), ..link });
                return chain;
            };
            chain.push(link);
            (object, verdict) = child;
        }
    }

    async fn verdict(&self, kind: &Kind, object: &Value) -> Verdict {
        self.readiness.verdict(self.cluster, kind, object, self.rules, Duration::ZERO).await.0
    }

    async fn warning(&self, object: &Value, verdict: &Verdict) -> Option<String> {
        // A Bundle's status says all that its Events do, and is never out of date.
        if group_and_kind(object).0 == keelson_api::GROUP {
            return None;
        }
        let events = match events_about(self.cluster, object).await {
            Ok(events) => events,
            Err(error) => return Some(error.to_string()),
        };
        let warning = events.iter().find(|event| event.type_ == "Warning")?;
        let adds_detail = !verdict.message.contains(&warning.message);
        adds_detail.then(|| format!("{}: {}", warning.reason, warning.message))
    }

    async fn worst_child(&self, object: &Value) -> Result<Option<(Value, Verdict)>, ApiError> {
        let mut unready = Vec::new();
        for (kind, child) in self.children(object).await? {
            let verdict = self.verdict(kind, &child).await;
            unready.extend((!verdict.is_as_asked()).then_some((child, verdict)));
        }
        // Of equals the newest, which belongs to the current rollout.
        let rank = |(child, verdict): &(Value, Verdict)| {
            (
                verdict.state == State::Failed,
                verdict.state != State::Terminating,
                text(&child["metadata"]["creationTimestamp"]).to_owned(),
            )
        };
        Ok(unready.into_iter().max_by_key(rank))
    }

    async fn children(&self, object: &Value) -> Result<Vec<(&'a Kind, Value)>, ApiError> {
        let namespace = text(&object["metadata"]["namespace"]);
        let owned: &[(&str, &str)] = match group_and_kind(object) {
            ("", "Pod") => {
                let claims = items(&object["spec"]["volumes"])
                    .iter()
                    .filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str());
                let claim = |name: &str| Entry {
                    api_version: "v1".into(),
                    kind: "PersistentVolumeClaim".into(),
                    namespace: namespace.into(),
                    name: name.into(),
                    ..Entry::default()
                };
                return self.named(claims.map(claim)).await;
            }
            (keelson_api::GROUP, "Bundle") => {
                let status = BundleStatus::deserialize(&object["status"]).unwrap_or_default();
                let entries = status.inventory.into_iter().chain(status.observed);
                return self
                    .named(entries.filter(|entry| entry.state.is_some_and(|state| state != State::Ready)).take(20))
                    .await;
            }
            ("apps", "Deployment") => &[("apps", "ReplicaSet")],
            ("apps", _) | ("batch", "Job") | ("", "ReplicationController") => &[("", "Pod")],
            ("" | "autoscaling" | "networking.k8s.io" | "policy", _) => &[],
            _ if namespace.is_empty() => &[],
            _ => COMMON_CHILDREN,
        };
        let is_child = |child: &Value| {
            items(&child["metadata"]["ownerReferences"]).iter().any(|owner| owner["uid"] == object["metadata"]["uid"])
        };
        let mut children = Vec::new();
        for kind in owned.iter().filter_map(|(group, kind)| self.discovery.any_version(group, kind).ok()?) {
            let listed = self.cluster.list::<Value>(&kind.within(namespace)).await?;
            children.extend(listed.into_iter().filter(is_child).map(|child| (kind, kind.typed(child))));
        }
        Ok(children)
    }

    async fn named(&self, references: impl Iterator<Item = Entry>) -> Result<Vec<(&'a Kind, Value)>, ApiError> {
        let mut found = Vec::new();
        for reference in references.filter(|reference| !reference.name.is_empty()) {
            if let Ok(kind) = self.discovery.find(&reference.api_version, &reference.kind) {
                let object = self.cluster.get(&kind.within(&reference.namespace).named(&reference.name)).await?;
                found.extend(object.map(|object| (kind, object)));
            }
        }
        Ok(found)
    }
}
