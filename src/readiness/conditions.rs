//! What status conditions say, going by their names, their polarity and their reasons.

use keelson_api::inventory::State;
use serde_json::Value;

use super::{
    evidence::{Evidence, Weight, generation},
    history,
    nature::Nature,
    verdict::Verdict,
    words::{self, Sentiment, Step, is_work_under_way, mentions, sentiment, split},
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
    let own = match history::latest_condition(&status["conditions"]) {
        // These are read as phases, with the other fields.
        _ if history::latest_phase("conditions", &status["conditions"]).is_some() => Vec::new(),
        Some(latest) => vec![RawCondition(latest)],
        None => current(&status["conditions"]),
    };
    let has_ended = own.iter().any(|condition| {
        mentions(condition.name(), &["complete", "completed", "finished", "succeeded"])
            && condition.holds() == Some(true)
    });
    let is_unfinished_task = evidence.nature == Nature::Task && !has_ended;
    let is_ready = own.iter().any(|condition| condition.name() == "Ready" && condition.holds() == Some(true));
    let is_retrying = own.iter().any(|condition| condition.name() == "Reconciling" && condition.holds() == Some(true));

    let parts = status.as_object().into_iter().flatten().filter(|(key, _)| !words::is_past(key));
    let parts = parts.flat_map(|(_, part)| items(part).iter().chain([part]));
    let mut of_parts: Vec<_> = parts.flat_map(|part| current(&part["conditions"])).collect();
    // A controller that no longer serves the object leaves its list behind.
    let seen = |condition: &RawCondition| generation(&condition.0["observedGeneration"]).filter(|seen| *seen > 0);
    let latest = of_parts.iter().filter_map(seen).max();
    of_parts.retain(|condition| seen(condition).is_none_or(|seen| Some(seen) == latest));
    for condition in own.into_iter().chain(of_parts) {
        let Some((mut state, mut weight)) = read(condition) else { continue };
        if state == State::Ready && is_unfinished_task && mentions(condition.name(), &["active", "running"]) {
            (state, weight) = (State::Progressing, Weight::Detail);
        }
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
        let verdict = Verdict::new(state, message).by("convention/conditions");
        // That a part of a task is ready says only that it can run.
        let is_preparation = is_unfinished_task && weight < Weight::Summary && mentions(condition.name(), &["ready"]);
        match step(condition).or(is_preparation.then_some(Step::Applied)).filter(|_| state == State::Ready) {
            Some(step) => evidence.add_step(step, Weight::Detail, verdict),
            None => evidence.add(weight, verdict),
        }
    }
}

/// The step that a true condition reports, if it claims no more.
fn step(condition: RawCondition) -> Option<Step> {
    let step = words::step(condition.name().rsplit('/').next()?)?;
    // "Synced" can mean that the object matches its source, or only that a reconcile returned no error.
    let is_only_reconciled = mentions(condition.name(), &["synced"]) && mentions(condition.reason(), &["reconcile"]);
    Some(if is_only_reconciled { Step::Begun } else { step })
}

/// Whether the object has conditions such as `Degraded` and no others, all of them false. One about a part is not enough.
pub fn denies_all_trouble(object: &Value) -> bool {
    let denies = |condition: &RawCondition| {
        sentiment(condition.name()) == Some(Sentiment::Bad) && condition.holds() == Some(false)
    };
    let own = current(&object["status"]["conditions"]);
    let is_about_the_whole = |condition: &RawCondition| {
        split(condition.name()).len() == 1 || mentions(condition.name(), &["error", "failed", "failure"])
    };
    own.iter().any(is_about_the_whole) && own.iter().all(denies)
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
            (Some(true), _) if mentions(condition.reason(), &["created", "found"]) => {
                Some((State::Progressing, Weight::Detail))
            }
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
        Some(true) if is_being_reconciled(condition) => (State::Progressing, weight.max(Weight::Detail)),
        Some(true) if last == "running" => (State::Ready, Weight::Detail),
        Some(true) => (State::Ready, weight),
        Some(false) if unmet == State::Failed => (unmet, weight.max(Weight::Detail)),
        _ => (unmet, weight),
    })
}

/// It is true, but its reason or message says that this is about work under way.
fn is_being_reconciled(condition: RawCondition) -> bool {
    let runs_a_reconcile = condition.name() == "Running"
        && ["", "Running"].contains(&condition.reason())
        && mentions(condition.message(), &["reconcile", "reconciliation", "reconciling"]);
    runs_a_reconcile || is_work_under_way(condition.reason())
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
