//! Settles an ambiguous verdict with what the cluster knows of the kind: its printer columns and its schema.

use std::time::Duration;

use keelson_api::{inventory::State, marks};
use serde_json::Value;

use super::{
    conventions::is_bookkeeping,
    fields::{self, PHASES},
    nature::Nature,
    verdict::Verdict,
    words::{Sentiment, is_in, mentions, sentiment, split, step},
};
use crate::json::{items, text};

/// Columns that give the outcome itself.
const OUTCOMES: &[&str] = &["available", "healthy", "programmed", "ready", "succeeded"];

/// What the cluster says about a kind's status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StatusHint {
    /// It has a column or a field such as READY or PHASE, so a controller is meant to fill it.
    Shown,
    /// It has a status subresource, which some kinds declare and never write.
    Declared,
    Absent,
    /// Its schema has no room for a status.
    Impossible,
}

pub fn is_status_column(name: &str) -> bool {
    mentions(name, OUTCOMES) || mentions(name, &["health", "phase", "state", "status", "synced"])
}

/// What is kept of the schema of a kind's status.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StatusSchema {
    /// Whether it can hold fields that it does not list.
    is_open: bool,
    /// Each field, with the values that it is limited to.
    fields: Vec<(String, Vec<String>)>,
}

impl StatusSchema {
    pub fn of(definition: &Value, version: &str) -> Option<Self> {
        let version = items(&definition["spec"]["versions"]).iter().find(|served| served["name"] == version)?;
        let root = version["schema"].get("openAPIV3Schema")?;
        let status = root["properties"].get("status");
        let holder = status.unwrap_or(root);
        let is_open = holder["x-kubernetes-preserve-unknown-fields"] == true
            || !holder["additionalProperties"].is_null()
            || holder["type"] != "object";
        let values = |field: &Value| items(&field["enum"]).iter().map(|value| text(value).into()).collect();
        let fields = status.and_then(|status| status["properties"].as_object()).into_iter().flatten();
        Some(Self { is_open, fields: fields.map(|(name, field)| (name.clone(), values(field))).collect() })
    }

    /// Conditions alone promise nothing: many kinds declare them for an optional feature.
    pub fn hint(&self) -> StatusHint {
        match () {
            () if !self.is_open && self.fields.is_empty() => StatusHint::Impossible,
            () if self.fields.iter().any(|(name, _)| is_in(&["phase", "ready", "state"], name)) => StatusHint::Shown,
            () => StatusHint::Declared,
        }
    }

    /// `Ready` if the object has got as far as its kind can say.
    pub fn settle(&self, object: &Value) -> Option<Verdict> {
        let ready = |message: String| Verdict::new(State::Ready, message).by("convention/schema");
        if !self.is_open && self.fields.iter().all(|(name, _)| is_bookkeeping(name)) {
            return Some(ready("its controller has seen it, and its kind has no field for health".into()));
        }
        let (name, values) = self.fields.iter().find(|(name, values)| is_in(PHASES, name) && !values.is_empty())?;
        let (phase, reached) = object["status"][name].as_str().and_then(|phase| Some((phase, step(phase)?)))?;
        let is_no_better = |other: &String| match step(other) {
            Some(step) => step <= reached,
            None => other.is_empty() || sentiment(other) > Some(Sentiment::Good),
        };
        values.iter().all(is_no_better).then(|| ready(format!("status.{name} is {phase}, the last that its kind has")))
    }
}

/// What an object's row in `kubectl get` says, given as headings and cells. The worst cell decides.
pub fn from_columns(object: &Value, row: &[(String, Value)]) -> Option<Verdict> {
    let nature = Nature::of(object);
    let shows_outcome = |heading: &str| matches!(&split(heading)[..], [word] if is_in(OUTCOMES, word));
    let has_outcome = row.iter().any(|(heading, _)| shows_outcome(heading));
    let read = |(heading, cell): &(String, Value)| {
        let shown = cell.as_str().map_or_else(|| cell.to_string(), Into::into);
        let (state, shown) = match shown.to_lowercase().as_str() {
            "" | "null" => (shows_outcome(heading).then_some(State::Progressing)?, "nothing"),
            // A column such as STATUS or SYNCED often shows whether a condition holds.
            "true" if shows_outcome(heading) || !has_outcome => (State::Ready, shown.as_str()),
            "true" => return None,
            "false" | "unknown" => (State::Progressing, shown.as_str()),
            _ if step(&shown).is_some() => return None,
            _ => {
                let state = fields::state_of(heading, cell, nature).or(fields::state_of("phase", cell, nature));
                (state?, shown.as_str())
            }
        };
        // A part that is well, as in SYNCED or TLS READY, does not make something that runs ready.
        let is_whole = shows_outcome(heading) || is_in(PHASES, &heading.to_lowercase());
        let message = format!("`kubectl get` shows {shown} under {}", heading.to_uppercase());
        (state != State::Ready || is_whole || (heading.eq_ignore_ascii_case("synced") && nature != Nature::Task))
            .then(|| Verdict::new(state, message).by("convention/columns"))
    };
    let verdicts = row.iter().filter(|(heading, _)| is_status_column(heading)).filter_map(read);
    verdicts.max_by_key(|verdict| (verdict.state != State::Ready, verdict.state != State::Progressing))
}

/// Decides for an object of this age that has no status. The second value says when to ask again.
pub fn without_status(hint: StatusHint, age: Duration) -> (Verdict, Option<Duration>) {
    let grace = match hint {
        StatusHint::Shown => {
            let message = format!(
                "its controller has written no status; check that it runs, or annotate the object {}=ignore",
                marks::READINESS
            );
            return (Verdict::new(State::Progressing, message).by("convention/no-status"), None);
        }
        StatusHint::Declared => Duration::from_secs(9),
        StatusHint::Absent => Duration::from_secs(3),
        StatusHint::Impossible => Duration::ZERO,
    };
    let left = grace.checked_sub(age).filter(|left| !left.is_zero());
    let verdict = match left {
        Some(_) => Verdict::new(State::Progressing, "waiting a moment for a first status"),
        None => Verdict::new(State::Ready, "it exists, and nothing reports on it"),
    };
    (verdict.by("convention/no-status"), left)
}
