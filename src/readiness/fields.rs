//! What the other fields of a status say: phase words, flags, error texts and replica counts.

use keelson_api::inventory::State;
use serde_json::Value;

use super::{
    evidence::{Evidence, Weight},
    verdict::Verdict,
    words::{Sentiment, sentiment, split},
};
use crate::json::{items, text};

const PHASES: &[&str] = &["health", "phase", "result", "state", "status"];
const FLAGS: &[&str] = &["available", "healthy", "ready", "synced"];
const ERRORS: &[&str] = &["error", "errors", "failed", "failure"];
/// A key with one of these describes a past or a desired state.
const NOT_NOW: &[&str] = &["desired", "previous", "requested", "target"];

const PAST: &[&str] = &["events", "history", "last", "revisions", "transitions"];

fn has(list: &[&str], word: Option<&String>) -> bool {
    word.is_some_and(|word| list.contains(&word.as_str()))
}

pub fn add_evidence(object: &Value, evidence: &mut Evidence) {
    let status = &object["status"];
    let runs_to_an_end = runs_to_an_end(object);
    let mut add_field = |path: String, key: &str, value: &Value, is_own: bool| {
        let words = split(key);
        if words.iter().any(|word| NOT_NOW.contains(&word.as_str())) {
            return;
        }
        let Some((state, rule)) = read(&words, value, runs_to_an_end) else { return };
        let weight = if is_own && words.len() == 1 { Weight::Summary } else { Weight::Detail };
        let shown = value.as_str().or(value["message"].as_str()).map_or_else(|| value.to_string(), Into::into);
        let detail = Some(text(&status["message"])).filter(|message| !message.is_empty() && state != State::Ready);
        let message = format!("{path} is {shown}{}", detail.map(|detail| format!(": {detail}")).unwrap_or_default());
        evidence.add(weight, Verdict::new(state, message).by(rule));
    };
    for (key, value) in status.as_object().into_iter().flatten().filter(|(key, _)| *key != "conditions") {
        add_field(format!("status.{key}"), key, value, true);
        let words = split(key);
        if !words.iter().any(|word| NOT_NOW.contains(&word.as_str())) {
            let is_plain = |inner: &str| has(PHASES, split(inner).first()) || has(FLAGS, split(inner).first());
            for (inner, value) in value.as_object().into_iter().flatten().filter(|(inner, _)| is_plain(inner)) {
                add_field(format!("status.{key}.{inner}"), inner, value, false);
            }
        }
    }
    add_member_evidence(object, evidence);
    if let Some(verdict) = replica_counts(object) {
        evidence.add(Weight::Detail, verdict.by("convention/replicas"));
    }
}

/// The members of a list or a map in the status. Their phases can count against the whole, but not for it.
fn add_member_evidence(object: &Value, evidence: &mut Evidence) {
    let status = &object["status"];
    add_count_evidence(status, &object["spec"], "status", evidence);
    for (key, group) in status.as_object().into_iter().flatten() {
        let words = split(key);
        if key == "conditions"
            || words.iter().any(|word| NOT_NOW.contains(&word.as_str()) || PAST.contains(&word.as_str()))
        {
            continue;
        }
        for member in items(group).iter().chain(group.as_object().into_iter().flat_map(|map| map.values())) {
            add_count_evidence(member, &Value::Null, &format!("status.{key}"), evidence);
            for field in ["phase", "state", "health"] {
                let (weight, state) = match read(&[field.into()], &member[field], false) {
                    // The whole may yet get over a member's failure.
                    Some((State::Failed | State::Progressing, _)) => (Weight::Detail, State::Progressing),
                    // These are not members but reports on the object, one from each controller that serves it.
                    Some((State::Ready, _)) if key == "statuses" => (Weight::Hint, State::Ready),
                    _ => continue,
                };
                let message = format!("a {field} in status.{key} is {}", text(&member[field]));
                evidence.add(weight, Verdict::new(state, message).by("convention/phase"));
            }
        }
    }
}

/// Pairs such as `readyMembers` and `members`.
fn add_count_evidence(counts: &Value, spec: &Value, path: &str, evidence: &mut Evidence) {
    for (key, ready) in counts.as_object().into_iter().flatten() {
        let Some(noun) =
            key.strip_prefix("ready").map(str::to_lowercase).filter(|noun| noun != "replicas" || spec.is_null())
        else {
            continue;
        };
        if let Some((ready, wanted)) = ready.as_i64().zip(spec[&noun].as_i64().or(counts[&noun].as_i64())) {
            let state = if ready < wanted { State::Progressing } else { State::Ready };
            evidence.add(
                Weight::Detail,
                Verdict::new(state, format!("{ready} of {wanted} {noun} in {path} are ready"))
                    .by("convention/replicas"),
            );
        }
    }
}

/// For such an object "Running" means unfinished. For a server it means well.
fn runs_to_an_end(object: &Value) -> bool {
    let has_start =
        ["startTime", "startedAt", "startTimestamp"].iter().any(|field| object["status"][field].is_string());
    let is_named_so = has(&["job", "run"], split(text(&object["kind"])).last());
    is_named_so || (has_start && object["spec"]["replicas"].is_null())
}

fn read(key: &[String], value: &Value, runs_to_an_end: bool) -> Option<(State, &'static str)> {
    let is_flag = has(FLAGS, key.first()) || has(FLAGS, key.last());
    let is_error =
        has(ERRORS, key.first()) && (key.len() == 1 || has(&["description", "message", "reason"], key.last()));
    let met = |met| Some((if met { State::Ready } else { State::Progressing }, "convention/flags"));
    match value {
        Value::Bool(true) if is_error => Some((State::Failed, "convention/errors")),
        Value::Bool(holds) if is_flag => met(*holds),
        Value::String(words) if is_error && !words.is_empty() => Some((State::Failed, "convention/errors")),
        Value::Array(list) if is_error && !list.is_empty() => Some((State::Failed, "convention/errors")),
        Value::Object(map) if is_error && !map.is_empty() => Some((State::Failed, "convention/errors")),
        Value::String(share) if is_flag && !has(PHASES, key.last()) => match share.split_once('/') {
            Some((have, want)) => met(have.trim().parse::<u32>().ok()? >= want.trim().parse().ok()?),
            None => met(share.to_lowercase().parse().ok()?),
        },
        Value::String(phase) if has(PHASES, key.last()) => {
            let state = match sentiment(phase)? {
                Sentiment::Good if runs_to_an_end && split(phase).iter().any(|word| word == "running") => {
                    State::Progressing
                }
                Sentiment::Good => State::Ready,
                Sentiment::Busy => State::Progressing,
                Sentiment::Paused => State::Suspended,
                Sentiment::Bad => State::Failed,
            };
            Some((state, "convention/phase"))
        }
        _ => None,
    }
}

fn replica_counts(object: &Value) -> Option<Verdict> {
    let count = |field: &str| object["status"][field].as_i64();
    if let Some(wanted) = count("desiredNumberScheduled").filter(|wanted| *wanted > 0) {
        let done = count("numberReady").unwrap_or(0).min(count("updatedNumberScheduled").unwrap_or(0));
        let state = if done < wanted { State::Progressing } else { State::Ready };
        return Some(Verdict::new(state, format!("{done} of {wanted} nodes have an updated, ready pod")));
    }
    // Counts of zero are left out, so a missing one says something only beside others of its family.
    let ready = match (count("readyReplicas").or(count("updatedReadyReplicas")), count("availableReplicas")) {
        (Some(ready), Some(available)) => ready.min(available),
        (ready, available) => {
            ready.or(available).or(count("updatedReplicas").or(count("unavailableReplicas")).map(|_| 0))?
        }
    };
    let wanted = object["spec"]["replicas"].as_i64().or(count("desiredReplicas")).or(count("replicas")).unwrap_or(1);
    let (updated, total) = (count("updatedReplicas").unwrap_or(wanted), count("replicas").unwrap_or(0));
    Some(match () {
        () if updated < wanted => {
            Verdict::new(State::Progressing, format!("{updated} of {wanted} replicas are updated"))
        }
        () if ready < wanted => Verdict::new(State::Progressing, format!("{ready} of {wanted} replicas are ready")),
        () if count("updatedReplicas").is_some() && total > updated => {
            Verdict::new(State::Progressing, "old replicas are still there")
        }
        () => Verdict::new(State::Ready, format!("{ready} of {wanted} replicas are ready")),
    })
}
