//! Checks readiness, and asks the API server where the object alone is ambiguous.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::core::v1::Event;
use keelson_api::ReadinessRule;
use serde::Deserialize;
use serde_json::Value;

use super::{
    cache::{Cache, ChangeSignal, lock},
    client::Cluster,
    discovery::Kind,
    error::ApiError,
    resource_ref::ResourceRef,
};
use crate::readiness::{
    self, Ambiguity, State, StatusHint, Verdict,
    rules::{CompiledRule, Rules},
};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

fn compile(rules: &[Arc<ReadinessRule>]) -> Rules {
    Rules(
        rules
            .iter()
            .map(|rule| CompiledRule::compile(rule.metadata.name.as_deref().unwrap_or_default(), &rule.spec).into())
            .collect(),
    )
}

/// The cluster's rules, compiled again only when they change.
pub struct WatchedRules {
    pub cache: Cache<ReadinessRule>,
    compiled: Mutex<(Vec<Arc<ReadinessRule>>, Rules)>,
}

impl WatchedRules {
    pub fn start(cluster: &Cluster, signal: &ChangeSignal) -> Self {
        Self { cache: Cache::watch(cluster, &ResourceRef::all::<ReadinessRule>(), signal), compiled: Mutex::default() }
    }

    pub fn compiled(&self) -> Rules {
        let (current, mut compiled) = (self.cache.all(), lock(&self.compiled));
        if current != compiled.0 {
            compiled.1 = compile(&current);
            compiled.0 = current;
        }
        compiled.1.clone()
    }
}

/// The cluster's rules. There are none if Keelson is not installed.
pub async fn cluster_rules(cluster: &Cluster) -> Result<Rules, ApiError> {
    match cluster.list(&ResourceRef::all::<ReadinessRule>()).await {
        Err(error) if error.code() == 404 => Ok(Rules::default()),
        rules => Ok(compile(&rules?)),
    }
}

/// What is read of an Event.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectEvent {
    #[serde(rename = "type")]
    pub type_: String,
    pub reason: String,
    pub message: String,
    series: Option<SeriesTime>,
    last_timestamp: Option<String>,
    event_time: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct SeriesTime {
    last_observed_time: Option<String>,
}

impl ObjectEvent {
    fn last_seen(&self) -> Option<&String> {
        let in_series = self.series.as_ref().and_then(|series| series.last_observed_time.as_ref());
        in_series.or(self.last_timestamp.as_ref()).or(self.event_time.as_ref())
    }
}

/// The Events about an object, newest first.
pub async fn events_about(cluster: &Cluster, object: &Value) -> Result<Vec<ObjectEvent>, ApiError> {
    let metadata = &object["metadata"];
    let target = ResourceRef::all::<Event>().within(metadata["namespace"].as_str().unwrap_or("default"));
    let mut events: Vec<ObjectEvent> =
        cluster.list(&target.with_field("involvedObject.uid", metadata["uid"].as_str().unwrap_or("-"))).await?;
    events.sort_by(|a, b| a.last_seen().cmp(&b.last_seen()));
    events.reverse();
    Ok(events)
}

/// The headings that `kubectl get` shows for a kind.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct TableHeadings {
    column_definitions: Option<Vec<TableColumn>>,
}

#[derive(Deserialize)]
struct TableColumn {
    #[serde(default)]
    name: String,
}

#[derive(Default)]
pub struct ReadinessCheck {
    /// Whether each kind's table has a status column.
    shows_status: RefCell<BTreeMap<ResourceRef, bool>>,
}

impl ReadinessCheck {
    /// `watched` is how long the caller has known the object. The second value says when time alone may change the verdict.
    pub async fn verdict(
        &self,
        cluster: &Cluster,
        kind: &Kind,
        object: &Value,
        rules: &Rules,
        watched: Duration,
    ) -> (Verdict, Option<Duration>) {
        let verdict = readiness::judge(object, rules);
        let created = object["metadata"]["creationTimestamp"].as_str().and_then(|time| time.parse().ok());
        let age = created.and_then(|created| Duration::try_from(jiff::Timestamp::now().duration_since(created)).ok());
        let age = age.unwrap_or_default().max(watched);
        match verdict.ambiguity {
            None => (verdict, None),
            Some(Ambiguity::NoStatus) => match self.hint(cluster, kind, object).await {
                Ok(hint) => readiness::without_status(hint, age),
                Err(error) => {
                    (Verdict::new(State::Unknown, error.to_string()).by(verdict.rule), Some(Duration::from_secs(5)))
                }
            },
            // A tenant may not read the StorageClass, but its controller says as much in an Event.
            Some(Ambiguity::IdleClaim) => match events_about(cluster, object).await.unwrap_or_default().first() {
                Some(event) if event.reason == "WaitForFirstConsumer" => {
                    (Verdict::new(State::Ready, "idle: it binds when a pod first uses it").by(verdict.rule), None)
                }
                _ => (verdict, Some(age.clamp(Duration::from_millis(250), Duration::from_secs(60)))),
            },
        }
    }

    async fn hint(&self, cluster: &Cluster, kind: &Kind, object: &Value) -> Result<StatusHint, ApiError> {
        let known = self.shows_status.borrow().get(&kind.all).copied();
        let shows_status = match known {
            Some(shows_status) => shows_status,
            None => {
                let text = |field: &str| object["metadata"][field].as_str().unwrap_or_default();
                let table: TableHeadings =
                    cluster.get_as(&kind.within(text("namespace")).named(text("name")).as_collection(), TABLE).await?;
                let mut columns = table.column_definitions.iter().flatten();
                let shows_status = columns.any(|column| readiness::is_status_column(&column.name));
                self.shows_status.borrow_mut().insert(kind.all.clone(), shows_status);
                shows_status
            }
        };
        Ok(match (kind.has_status, shows_status) {
            (true, true) => StatusHint::Shown,
            (false, false) => StatusHint::Absent,
            _ => StatusHint::Declared,
        })
    }
}
