//! Whether a gate is open. Pure. What cannot be read is closed.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use jiff::Timestamp;
use keelson_api::{
    reboot_gates::{Gate, ResourceGate},
    values::show_duration,
};
use kube::core::ParseExpressionError;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use crate::{
    cluster::{ApiError, ResourceRef, discovery::DiscoveryError},
    http::client::{HttpError, Reply},
    json::text,
    readiness::{self, State, rules::Rules},
    text::{clip, one_line, some_of},
};

#[derive(Clone, Debug, PartialEq)]
pub enum GateState {
    /// Since it opened or the last turn ended, whichever is later.
    Open(Timestamp),
    Closed(String),
}

impl GateState {
    /// When a gate that must stay open for `open_for` lets a turn through.
    pub fn passable_at(&self, open_for: Duration) -> Option<Timestamp> {
        match self {
            Self::Open(since) => since.checked_add(open_for).ok(),
            Self::Closed(_) => None,
        }
    }

    pub fn blocker(&self, open_for: Duration, now: Timestamp) -> Option<String> {
        match self {
            Self::Closed(why) => Some(why.clone()),
            Self::Open(_) if self.passable_at(open_for).is_some_and(|at| at <= now) => None,
            Self::Open(_) => Some(format!(
                "it has not yet been open for {}, counted from when it opened or the last turn ended",
                show_duration(open_for)
            )),
        }
    }
}

/// A polled gate is read only while a node waits at it, and afresh after each turn. The others are watched.
pub fn is_polled(gate: &Gate) -> bool {
    gate.prometheus.is_some()
}

/// Why a gate is closed.
#[derive(Debug, thiserror::Error)]
pub enum GateClosed {
    #[error("set one of resource and prometheus")]
    NoSource,
    #[error("{0} is namespaced; set namespace")]
    NoNamespace(String),
    #[error("selector: {0}")]
    Selector(#[from] ParseExpressionError),
    #[error("{0}")]
    InvalidRule(String),
    #[error(transparent)]
    UnknownKind(#[from] DiscoveryError),
    #[error(
        "the operator may not read {0}. Add a ClusterRole labelled keelson.dev/aggregate-to-reboot: \"true\" with the rule \
         {{apiGroups: [{group:?}], resources: [{plural}], verbs: [get, list, watch]}}", group = .0.group, plural = .0.plural
    )]
    Forbidden(Box<ResourceRef>),
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("there is no {0}")]
    NotFound(String),
    #[error("no {0} matches; correct the selector, or set allowEmpty")]
    NoMatch(String),
    #[error("{0}")]
    NotReady(String),
    #[error("url must be an http or https URL, with no user name in it")]
    InvalidUrl,
    #[error("Prometheus at {0} cannot be reached ({1})")]
    Unreachable(String, HttpError),
    #[error("{0}")]
    NoCredentials(String),
    #[error("Prometheus answered HTTP {0}; set or correct authSecret")]
    Unauthorized(u16),
    #[error("the answer (HTTP {0}) is not a result from Prometheus; check the url")]
    NotPrometheus(u16),
    #[error("Prometheus refuses the query: {0}")]
    QueryRefused(String),
    #[error("the query has more results than can be read")]
    TooManyResults,
    #[error("the answer may be partial: {0}")]
    Warnings(String),
    #[error("the answer is partial")]
    Partial,
    #[error("the query returns {0}")]
    Matches(String),
}

pub fn check_objects(gate: &ResourceGate, objects: &[Value], rules: &Rules) -> Result<(), GateClosed> {
    let place = gate.namespace.as_ref().map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
    match &gate.name {
        _ if !objects.is_empty() || gate.allow_empty => {}
        Some(name) => return Err(GateClosed::NotFound(format!("{} {name}{place}", gate.kind))),
        None => return Err(GateClosed::NoMatch(format!("{}{place}", gate.kind))),
    }
    let mut unready = objects
        .iter()
        .map(|object| (object, readiness::judge(object, rules)))
        .filter(|(_, verdict)| verdict.state != State::Ready);
    let Some((object, verdict)) = unready.next() else { return Ok(()) };
    let more = if unready.next().is_some() { " (and others are not ready)" } else { "" };
    let name = text(&object["metadata"]["name"]);
    Err(GateClosed::NotReady(format!("{} {name} is {:?}: {}{more}", gate.kind, verdict.state, verdict.message)))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct QueryResponse {
    status: String,
    data: Option<QueryData>,
    error: Option<String>,
    /// Thanos and Mimir warn of a store that is away.
    warnings: Option<Vec<String>>,
    /// VictoriaMetrics says this instead.
    is_partial: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "resultType", content = "result", rename_all = "lowercase")]
enum QueryData {
    #[serde(alias = "matrix")]
    Vector(Vec<Series>),
    Scalar(IgnoredAny, String),
}

#[derive(Deserialize)]
struct Series {
    #[serde(default)]
    metric: BTreeMap<String, String>,
}

impl Series {
    /// Values are left out: they change with every scrape.
    fn name(&self) -> String {
        let name = self.metric.get("alertname").or(self.metric.get("__name__"));
        name.cloned().unwrap_or_else(|| json!(self.metric).to_string())
    }
}

pub fn check_query(reply: &Reply) -> Result<(), GateClosed> {
    if reply.is_cut {
        return Err(GateClosed::TooManyResults);
    }
    if matches!(reply.status, 401 | 403) {
        return Err(GateClosed::Unauthorized(reply.status));
    }
    let response = QueryResponse::deserialize(reply.json()).map_err(|_| GateClosed::NotPrometheus(reply.status))?;
    let (warnings, short) = (response.warnings.unwrap_or_default(), |text: String| clip(&one_line(&text), 400));
    Err(match (response.status.as_str(), response.data) {
        ("success", _) if !warnings.is_empty() => GateClosed::Warnings(short(some_of(warnings))),
        ("success", _) if response.is_partial == Some(true) => GateClosed::Partial,
        ("success", Some(QueryData::Vector(series))) if series.is_empty() => return Ok(()),
        ("success", Some(QueryData::Vector(series))) => {
            GateClosed::Matches(short(some_of(BTreeSet::from_iter(series.iter().map(Series::name)))))
        }
        ("success", Some(QueryData::Scalar(_, value))) if value == "0" => return Ok(()),
        ("success", Some(QueryData::Scalar(..))) => GateClosed::Matches("a number other than 0".into()),
        ("error", _) => GateClosed::QueryRefused(short(response.error.unwrap_or_default())),
        _ => GateClosed::NotPrometheus(reply.status),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn judged(body: &Value) -> Result<(), String> {
        check_query(&Reply { status: 200, body: body.to_string().into(), ..Reply::default() })
            .map_err(|why| why.to_string())
    }

    #[test]
    fn only_a_clear_empty_result_opens_the_gate() {
        let result = |kind: &str, result| json!({"status": "success", "data": {"resultType": kind, "result": result}});
        assert_eq!(
            [judged(&result("vector", json!([]))), judged(&result("scalar", json!([1, "0"])))],
            [Ok(()), Ok(())]
        );
        assert_eq!(
            judged(&result("vector", json!([{"metric": {"alertname": "Down"}}]))),
            Err("the query returns Down".into())
        );
        assert!(
            [result("vector", json!(null)), result("scalar", json!([1, "NaN"])), result("string", json!([]))]
                .iter()
                .all(|body| judged(body).is_err())
        );
    }

    #[test]
    fn an_answer_that_may_be_partial_closes_it() {
        let with = |key: &str, value| {
            judged(&json!({"status": "success", key: value, "data": {"resultType": "vector", "result": []}}))
        };
        assert_eq!(
            with("warnings", json!(["store a is down"])),
            Err("the answer may be partial: store a is down".into())
        );
        assert!(with("isPartial", json!(true)).is_err());
        assert_eq!([with("warnings", json!([])), with("infos", json!(["a hint"]))], [Ok(()), Ok(())]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn any_other_json_closes_it(body in crate::testing::any_json()) {
            prop_assert!(judged(&body).is_err());
        }
    }
}
