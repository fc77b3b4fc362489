//! Checks readiness, and asks the API server where the object alone is ambiguous.

mod kind_facts;
mod rule_queue;

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::core::v1::Event;
use keelson_api::ReadinessRule;
use serde::Deserialize;
use serde_json::Value;

use self::{kind_facts::KindFacts, rule_queue::RuleQueue};
use super::{
    cache::{Cache, ChangeSignal, lock},
    client::Cluster,
    discovery::Kind,
    error::ApiError,
    resource_ref::ResourceRef,
};
use crate::readiness::{
    self, Ambiguity, State, Verdict,
    hints::{self, StatusHint},
    rules::{CompiledRule, Rules},
};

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

#[derive(Default)]
pub struct ReadinessCheck {
    facts: KindFacts,
    queue: RuleQueue,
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
        let verdict = self.judge(cluster, object, rules).await;
        let created = object["metadata"]["creationTimestamp"].as_str().and_then(|time| time.parse().ok());
        let age = created.and_then(|created| Duration::try_from(jiff::Timestamp::now().duration_since(created)).ok());
        let age = age.unwrap_or_default().max(watched);
        match verdict.ambiguity {
            None => (verdict, None),
            Some(Ambiguity::NoStatus) => match self.hint(cluster, kind, object).await {
                Ok(hint) => hints::without_status(hint, age),
                Err(error) => {
                    (Verdict::new(State::Unknown, error.to_string()).by(verdict.rule), Some(Duration::from_secs(5)))
                }
            },
            Some(Ambiguity::OnlyStep | Ambiguity::NothingFits) => {
                match self.settle(cluster, kind, object, &verdict).await {
                    Ok(settled) => (settled.unwrap_or(verdict), None),
                    Err(error) => (verdict, (error.code() != 403).then_some(Duration::from_secs(5))),
                }
            }
            // A tenant may not read the StorageClass, but its controller says as much in an Event.
            Some(Ambiguity::IdleClaim) => match events_about(cluster, object).await.unwrap_or_default().first() {
                Some(event) if event.reason == "WaitForFirstConsumer" => {
                    (Verdict::new(State::Ready, "idle: it binds when a pod first uses it").by(verdict.rule), None)
                }
                _ => (verdict, Some(age.clamp(Duration::from_millis(250), Duration::from_secs(60)))),
            },
        }
    }

    async fn judge(&self, cluster: &Cluster, object: &Value, rules: &Rules) -> Verdict {
        let (group, kind) = readiness::group_and_kind(object);
        if !rules.covers(group, kind) {
            return readiness::judge(object, rules);
        }
        let prepare = || {
            let (object, rules) = (object.clone(), rules.clone());
            move || readiness::judge(&object, &rules)
        };
        // A Bundle's client has the Bundle's namespace, wherever the object is.
        self.queue.run(cluster.namespace(), prepare).await
    }

    async fn hint(&self, cluster: &Cluster, kind: &Kind, object: &Value) -> Result<StatusHint, ApiError> {
        Ok(match (kind.has_status, self.facts.shows_status(cluster, kind, object).await?) {
            (true, true) => StatusHint::Shown,
            (false, false) => StatusHint::Absent,
            _ => self.facts.schema(cluster, kind).await.map_or(StatusHint::Declared, |schema| schema.hint()),
        })
    }

    /// The columns come first, since whoever may list the object may read them. A schema can only make it ready.
    async fn settle(
        &self,
        cluster: &Cluster,
        kind: &Kind,
        object: &Value,
        alone: &Verdict,
    ) -> Result<Option<Verdict>, ApiError> {
        let row = self.facts.row(cluster, kind, object).await?;
        // An empty row says no more than `Unknown` does, and would hide the advice to add a rule.
        let is_silent = alone.state == State::Unknown && row.iter().all(|(_, cell)| cell.is_null());
        Ok(match hints::from_columns(object, &row).filter(|_| !is_silent) {
            Some(shown) => Some(shown).filter(|shown| shown.state != alone.state),
            None if alone.state == State::Ready => None,
            None => self.facts.schema(cluster, kind).await.and_then(|schema| schema.settle(object)),
        })
    }
}
