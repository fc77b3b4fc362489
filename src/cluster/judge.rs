//! Readiness with a cluster at hand, which settles what an object alone leaves in doubt.

use std::{
    cell::RefCell,
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use k8s_openapi::api::core::v1::Event;
use serde_json::Value;

use super::{
    ApiError, Cluster, Target,
    cache::{Bell, Cache, lock},
    discovery::Kind,
};
use crate::{
    api::ReadinessRule,
    readiness::{
        self, Doubt, State, StatusHint, Verdict,
        rules::{Rule, Rules},
    },
};

const TABLE: &str = "application/json;as=Table;v=v1;g=meta.k8s.io";

fn compile(rules: &[Arc<ReadinessRule>]) -> Rules {
    Rules(
        rules
            .iter()
            .map(|rule| Rule::compile(rule.metadata.name.as_deref().unwrap_or_default(), &rule.spec).into())
            .collect(),
    )
}

/// The cluster's rules, compiled again only when they change.
pub struct WatchedRules {
    pub cache: Cache<ReadinessRule>,
    compiled: Mutex<(Vec<Arc<ReadinessRule>>, Rules)>,
}

impl WatchedRules {
    pub fn start(cluster: &Cluster, bell: &Bell) -> Self {
        Self { cache: Cache::watch(cluster, &Target::all::<ReadinessRule>(), bell), compiled: Mutex::default() }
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
    match cluster.list(&Target::all::<ReadinessRule>()).await {
        Err(error) if error.code() == 404 => Ok(Rules::default()),
        rules => Ok(compile(&rules?)),
    }
}

/// The Events about an object, newest first.
pub async fn events_about(cluster: &Cluster, object: &Value) -> Result<Vec<Value>, ApiError> {
    let (metadata, text) = (&object["metadata"], |value: &Value| value.as_str().map(String::from));
    let target = Target::all::<Event>().within(metadata["namespace"].as_str().unwrap_or("default"));
    let mut events: Vec<Value> =
        cluster.list(&target.with_field("involvedObject.uid", metadata["uid"].as_str().unwrap_or("-"))).await?;
    let time = |event: &Value| {
        text(&event["series"]["lastObservedTime"]).or(text(&event["lastTimestamp"])).or(text(&event["eventTime"]))
    };
    events.sort_by_cached_key(time);
    events.reverse();
    Ok(events)
}

#[derive(Default)]
pub struct Judge {
    /// Whether each kind's table has a status column.
    shows_status: RefCell<BTreeMap<Target, bool>>,
}

impl Judge {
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
        match verdict.doubt {
            None => (verdict, None),
            Some(Doubt::NoStatus) => match self.hint(cluster, kind, object).await {
                Ok(hint) => readiness::without_status(hint, age),
                Err(error) => {
                    (Verdict::new(State::Unknown, error.to_string()).by(verdict.rule), Some(Duration::from_secs(5)))
                }
            },
            // A tenant may not read the StorageClass, but its controller says as much in an Event.
            Some(Doubt::IdleClaim) => match events_about(cluster, object).await.unwrap_or_default().first() {
                Some(event) if event["reason"] == "WaitForFirstConsumer" => {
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
                let table: Value =
                    cluster.get_as(&kind.within(text("namespace")).named(text("name")).as_collection(), TABLE).await?;
                let mut columns = table["columnDefinitions"].as_array().into_iter().flatten();
                let shows_status =
                    columns.any(|column| column["name"].as_str().is_some_and(readiness::is_status_column));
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
