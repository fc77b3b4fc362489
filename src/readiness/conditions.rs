//! What status conditions say, going by their names, their polarity and their reasons.

use keelson_api::inventory::State;
use serde_json::Value;

use super::{
    evidence::{Evidence, Weight, generation},
    verdict::Verdict,
    words::{Sentiment, sentiment, split},
};
use crate::json::{items, text};

/// Conditions that sum an object up. Any of them being false means that it is not ready.
const SUMMARIES: &[&str] = &[
    "accepted",
    "admitted",
    "available",
    "complete",
    "completed",
    "established",
    "healthy",
    "programmed",
    "ready",
    "reconciled",
    "succeeded",
    "success",
    "successful",
    "synced",
    "valid",
];
/// Each is true in one stage of a lifecycle, and rightly false in the others.
const LIFECYCLE_STAGES: &[&str] = &["active", "created", "running"];

#[derive(Clone, Copy)]
pub struct RawCondition<'a>(&'a Value);

impl<'a> RawCondition<'a> {
    pub fn name(self) -> &'a str {
        text(&self.0["type"])
    }

    pub fn reason(self) -> &'a str {
        text(&self.0["reason"])
    }

    pub fn message(self) -> &'a str {
        text(&self.0["message"])
    }

    /// `None` for Unknown. Some controllers write booleans, or lower case.
    pub fn holds(self) -> Option<bool> {
        let status = &self.0["status"];
        status.as_bool().or_else(|| text(status).to_lowercase().parse().ok())
    }

    pub fn describe(self) -> String {
        let status = self.holds().map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let summary = format!("{} is {status}", self.name());
        let parts = [summary.as_str(), if self.reason() == self.name() { "" } else { self.reason() }, self.message()];
        parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    }

    fn time(self) -> Option<jiff::Timestamp> {
        text(&self.0["lastTransitionTime"]).parse().ok()
    }
}

/// One condition per type: the newest, and the last among equals.
pub fn current(list: &Value) -> Vec<RawCondition<'_>> {
    let all: Vec<&Value> = list.as_object().map_or_else(|| items(list).iter().collect(), |map| map.values().collect());
    let mut newest = std::collections::BTreeMap::<&str, (usize, RawCondition)>::new();
    for (index, condition) in all.into_iter().map(RawCondition).enumerate() {
        let held = newest.entry(condition.name()).or_insert((index, condition));
        if condition.time() >= held.1.time() {
            *held = (index, condition);
        }
    }
    let mut kept: Vec<_> = newest.into_values().collect();
    kept.sort_by_key(|(index, _)| *index);
    kept.into_iter().map(|(_, condition)| condition).collect()
}

pub fn find<'a>(object: &'a Value, name: &str) -> Option<RawCondition<'a>> {
    current(&object["status"]["conditions"]).into_iter().find(|condition| condition.name() == name)
}

pub fn find_true<'a>(object: &'a Value, name: &str) -> Option<RawCondition<'a>> {
    find(object, name).filter(|condition| condition.holds() == Some(true))
}

/// The object's own conditions, and those of its parts: one list per parent, listener or binding.
pub fn add_evidence(object: &Value, evidence: &mut Evidence) {
    let status = &object["status"];
    let wanted = generation(&object["metadata"]["generation"]);
    let mut own = current(&status["conditions"]);
    // A list with repeats is a history, in which an entry stays true after the next has replaced it.
    let repeats = items(&status["conditions"]).len() > own.len() + 1;
    if repeats && own.len() > 1 && own.iter().all(|condition| condition.holds() == Some(true)) {
        own = own.into_iter().max_by_key(|condition| condition.time()).into_iter().collect();
    }
    let is_ready = own.iter().any(|condition| condition.name() == "Ready" && condition.holds() == Some(true));
    let is_retrying = own.iter().any(|condition| condition.name() == "Reconciling" && condition.holds() == Some(true));

    let parts = status.as_object().into_iter().flatten().filter(|(key, _)| !key.to_lowercase().contains("history"));
    let parts = parts.flat_map(|(_, part)| items(part).iter().chain([part]));
    let mut of_parts: Vec<_> = parts.flat_map(|part| current(&part["conditions"])).collect();
    // A controller that no longer serves the object leaves its list behind.
    let seen = |condition: &RawCondition| generation(&condition.0["observedGeneration"]).filter(|seen| *seen > 0);
    let latest = of_parts.iter().filter_map(seen).max();
    of_parts.retain(|condition| seen(condition).is_none_or(|seen| Some(seen) == latest));
    for condition in own.into_iter().chain(of_parts) {
        let Some((mut state, mut weight)) = read(condition) else { continue };
        let mut message = condition.describe();
        if let Some((seen, wanted)) = seen(&condition).zip(wanted).filter(|(seen, wanted)| seen < wanted) {
            if weight < Weight::Summary {
                continue;
            }
            (state, message) =
                (State::Progressing, format!("{} describes generation {seen}, not {wanted}", condition.name()));
        }
        // Ready is the controller's own summary of its other conditions, unless one of them reports an error.
        if is_ready && state == State::Progressing && weight == Weight::Detail && condition.holds() != Some(true) {
            weight = Weight::Hint;
        }
        if is_retrying && state == State::Failed && condition.name() == "Ready" {
            state = State::Progressing;
        }
        evidence.add(weight, Verdict::new(state, message).by("convention/conditions"));
    }
}

fn read(condition: RawCondition) -> Option<(State, Weight)> {
    let name = condition.name().rsplit('/').next().unwrap_or_default();
    let words = split(name);
    let (last, reason) = (words.last()?.as_str(), sentiment(condition.reason()));
    let unmet = match reason {
        Some(Sentiment::Bad) => State::Failed,
        Some(Sentiment::Paused) => State::Suspended,
        _ => State::Progressing,
    };
    if last == "progressing" && words.len() == 1 {
        // Modelled on a Deployment's, it stays true after the rollout; only its reason says whether it has ended.
        return match (condition.holds(), reason) {
            (_, Some(Sentiment::Bad | Sentiment::Paused)) => Some((unmet, Weight::Detail)),
            (_, Some(Sentiment::Good)) | (Some(false), _) => None,
            _ => Some((State::Progressing, Weight::Detail)),
        };
    }

    let is_negated = words.iter().any(|word| ["no", "not", "partially"].contains(&word.as_str()));
    let ends_well = sentiment(last) == Some(Sentiment::Good) && !is_negated && sentiment(name) != Some(Sentiment::Bad);
    let weight = match () {
        () if ends_well && words.len() == 1 && SUMMARIES.contains(&last) => Weight::Summary,
        () if ends_well && !LIFECYCLE_STAGES.contains(&last)
            || (sentiment(name) == Some(Sentiment::Good) && !ends_well && !is_negated) =>
        {
            Weight::Detail
        }
        // Going by grammar alone, "Promoted" and "Discoverable" are things to have achieved.
        () if ends_well
            || (sentiment(name).is_none() && !is_negated && (last.ends_with("ed") || last.ends_with("able"))) =>
        {
            Weight::Hint
        }
        () => return read_warning(condition, name, unmet),
    };
    Some(match condition.holds() {
        Some(true) if reason == Some(Sentiment::Bad) => (State::Failed, weight),
        Some(true) if last == "running" => (State::Ready, Weight::Detail),
        Some(true) => (State::Ready, weight),
        Some(false) if unmet == State::Failed => (unmet, weight.max(Weight::Detail)),
        _ => (unmet, weight),
    })
}

/// A condition such as Degraded, Paused or Reconciling, which is false while all is well.
fn read_warning(condition: RawCondition, name: &str, unmet: State) -> Option<(State, Weight)> {
    let state = match (sentiment(name), condition.holds()) {
        (Some(Sentiment::Bad), Some(true)) => State::Failed,

        (Some(Sentiment::Paused), Some(true)) => State::Suspended,
        (Some(Sentiment::Busy), Some(true)) if sentiment(condition.reason()) != Some(Sentiment::Good) => unmet,
        (None | Some(Sentiment::Good), Some(false)) if unmet == State::Failed => unmet,
        _ => return None,
    };
    Some((state, Weight::Detail))
}
