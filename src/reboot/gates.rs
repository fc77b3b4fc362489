//! Whether a gate is open. Pure. What cannot be read is closed.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use crate::{
    api::{reboot_gates::ResourceGate, values::show_duration},
    cluster::http::Reply,
    json::{items, text},
    readiness::{self, State, rules::Rules},
    text::{clip, one_line, some_of},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Reading {
    /// Since it opened or the last turn ended, whichever is later.
    Open(Timestamp),
    Closed(String),
}

impl Reading {
    /// When a gate that must stay open for `open_for` lets a turn through.
    pub fn passable_at(&self, open_for: Duration) -> Option<Timestamp> {
        match self {
            Self::Open(since) => since.checked_add(open_for).ok(),
            Self::Closed(_) => None,
        }
    }

    pub fn objection(&self, open_for: Duration, now: Timestamp) -> Option<String> {
        match self {
            Self::Closed(why) => Some(why.clone()),
            Self::Open(_) if self.passable_at(open_for).is_some_and(|at| at <= now) => None,
            Self::Open(_) => {
                Some(format!("it has not yet been open for {} since the last turn", show_duration(open_for)))
            }
        }
    }
}

/// Why these objects close their gate.
pub fn judge_objects(gate: &ResourceGate, objects: &[Value], rules: &Rules) -> Result<(), String> {
    let place = gate.namespace.as_ref().map(|namespace| format!(" in namespace {namespace}")).unwrap_or_default();
    match &gate.name {
        _ if !objects.is_empty() || gate.allow_empty => {}
        Some(name) => return Err(format!("there is no {} {name}{place}", gate.kind)),
        None => return Err(format!("no {}{place} matches; correct the selector, or set allowEmpty", gate.kind)),
    }
    let mut unready = objects
        .iter()
        .map(|object| (object, readiness::judge(object, rules)))
        .filter(|(_, verdict)| verdict.state != State::Ready);
    let Some((object, verdict)) = unready.next() else { return Ok(()) };
    let more = if unready.next().is_some() { " (and others are not ready)" } else { "" };
    Err(format!(
        "{} {} is {:?}: {}{more}",
        gate.kind,
        text(&object["metadata"]["name"]),
        verdict.state,
        verdict.message
    ))
}

/// Why this answer from Prometheus closes its gate. Values are left out: they change with every scrape.
pub fn judge_query(reply: &Reply) -> Result<(), String> {
    let body = reply.json();
    let (result, warnings) = (&body["data"]["result"], items(&body["warnings"]));
    let series = |series: &Value| {
        let labels = &series["metric"];
        labels["alertname"].as_str().or(labels["__name__"].as_str()).map_or_else(|| labels.to_string(), Into::into)
    };
    let why = match (text(&body["status"]), text(&body["data"]["resultType"])) {
        _ if reply.is_cut => "the query has more results than can be read".into(),
        // Thanos and Mimir warn of a store that is away, and VictoriaMetrics says `isPartial`.
        ("success", _) if !warnings.is_empty() => {
            format!("the answer may be partial: {}", some_of(warnings.iter().map(text)))
        }
        ("success", _) if body["isPartial"] == true => "the answer is partial".into(),
        ("success", "vector" | "matrix") if result.as_array().is_some_and(Vec::is_empty) => return Ok(()),
        ("success", "vector" | "matrix") => {
            format!(
                "the query returns {}",
                some_of(items(result).iter().map(series).collect::<std::collections::BTreeSet<_>>())
            )
        }
        ("success", "scalar") if result[1] == "0" => return Ok(()),
        ("success", "scalar") => "the query returns a number other than 0".into(),
        ("error", _) => format!("Prometheus refuses the query: {}", text(&body["error"])),
        _ => format!("the answer (HTTP {}) is not a result from Prometheus; check the url", reply.status),
    };
    Err(clip(&one_line(&why), 400))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn judged(body: &Value) -> Result<(), String> {
        judge_query(&Reply { status: 200, body: body.to_string().into(), ..Reply::default() })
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
