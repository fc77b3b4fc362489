//! What the other fields of a status say: phase words, flags, error texts and replica counts.

use keelson_api::inventory::State;
use serde_json::Value;

use super::{
    evidence::{Evidence, Weight},
    history,
    nature::Nature,
    verdict::Verdict,
    words::{self, Sentiment, is_past, mentions, sentiment, split},
};
use crate::json::{items, text};

pub const PHASES: &[&str] = &["health", "phase", "result", "state", "status"];
/// These hold a phase only if they are the whole name.
const OTHER_PHASES: &[&str] = &["condition", "lifecycle", "outcome", "stage"];
/// The same for flags.
const OTHER_FLAGS: &[&str] = &["complete", "completed", "connected", "done", "finished", "succeeded", "success"];
const FLAGS: &[&str] = &["available", "healthy", "ready", "synced"];
const ERRORS: &[&str] = &["error", "errors", "failed", "failure"];
/// A key with one of these describes a past or a desired state.
const NOT_NOW: &[&str] = &["desired", "previous", "requested", "target"];

fn has(list: &[&str], word: Option<&String>) -> bool {
    word.is_some_and(|word| list.contains(&word.as_str()))
}

pub fn add_evidence(object: &Value, evidence: &mut Evidence) {
    let status = &object["status"];
    let runs_to_an_end = evidence.nature == Nature::Task;
    let mut add_field = |path: String, key: &str, value: &Value, is_own: bool| {
        let words = split(key);
        if words.iter().any(|word| NOT_NOW.contains(&word.as_str())) {
            return;
        }
        let Some((state, rule)) = read(&words, value, runs_to_an_end) else { return };
        let weight = match words.as_slice() {
            [word] if OTHER_PHASES.contains(&word.as_str()) || OTHER_FLAGS.contains(&word.as_str()) => Weight::Hint,
            [_] if is_own => Weight::Summary,
            _ => Weight::Detail,
        };
        let shown = value.as_str().or(value["message"].as_str()).map_or_else(|| value.to_string(), Into::into);
        let detail = Some(text(&status["message"])).filter(|message| !message.is_empty() && state != State::Ready);
        let message = format!("{path} is {shown}{}", detail.map(|detail| format!(": {detail}")).unwrap_or_default());
        let verdict = Verdict::new(state, message).by(rule);
        // `syncStatus: Succeeded` has its step in the name.
        match words::phase_step(text(value)).or_else(|| words::step(key)).filter(|_| state == State::Ready) {
            Some(step) => evidence.add_step(step, weight, verdict),
            None => evidence.add(weight, verdict),
        }
    };
    if status.is_string() {
        add_field("status".into(), "status", status, true);
    }
    let has_phase = PHASES.iter().any(|field| !text(&status[field]).is_empty());
    for (key, value) in status.as_object().into_iter().flatten().filter(|(key, _)| !is_superseded(key, status)) {
        if let Some(latest) = history::latest_phase(key, value).filter(|_| !has_phase) {
            let mut phases = ["phase", "state", "status", "type"].iter().map(|field| &latest[field]);
            let phase = phases.find(|phase| phase.is_string()).unwrap_or(&Value::Null);
            add_field(format!("the latest of status.{key}"), "phase", phase, false);
        }
        if key == "conditions" {
            continue;
        }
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
    add_revision_evidence(status, evidence);
    if let Some(verdict) = replica_counts(object) {
        evidence.add(Weight::Detail, verdict.by("convention/replicas"));
    }
}

/// A history, or `lastState` beside `state`.
fn is_superseded(key: &str, status: &Value) -> bool {
    let has_present = |noun: &str| PHASES.contains(&noun) && !status[noun].is_null();
    is_past(key) || key.strip_prefix("last").is_some_and(|noun| has_present(&noun.to_lowercase()))
}

/// Pairs such as `currentVersion` and `targetVersion`. They can count against the object, but not for it.
fn add_revision_evidence(status: &Value, evidence: &mut Evidence) {
    for noun in ["Version", "Revision"] {
        let of = |adjective: &str| Some(text(&status[format!("{adjective}{noun}")])).filter(|text| !text.is_empty());
        // "1.4" may be how "1.4.2" was asked for.
        let pair = of("current").zip(of("desired").or(of("target")));
        if let Some((current, wanted)) = pair.filter(|(current, wanted)| !current.contains(wanted)) {
            let message = format!("status.current{noun} is {current}, not {wanted}");
            evidence.add(Weight::Detail, Verdict::new(State::Progressing, message).by("convention/revision"));
        }
    }
}

/// The members of a list or a map in the status. Their phases can count against the whole, but not for it.
fn add_member_evidence(object: &Value, evidence: &mut Evidence) {
    let status = &object["status"];
    add_count_evidence(status, &object["spec"], "status", evidence);
    for (key, group) in status.as_object().into_iter().flatten() {
        let words = split(key);
        if key == "conditions"
            || words.iter().any(|word| NOT_NOW.contains(&word.as_str()) || word == "last")
            || is_past(key)
            || history::latest_phase(key, group).is_some()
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

/// Pairs such as `readyMembers` and `members`, or `availableNodes` and `desiredNodes`.
fn add_count_evidence(counts: &Value, spec: &Value, path: &str, evidence: &mut Evidence) {
    for (key, ready) in counts.as_object().into_iter().flatten() {
        let Some((adjective, noun)) =
            ["ready", "available", "healthy"].into_iter().find_map(|start| Some((start, key.strip_prefix(start)?)))
        else {
            continue;
        };
        let plain = noun.to_lowercase();
        // Of the object's own replicas more is known, and `replica_counts` reads it.
        if plain == "replicas" && (path == "status" || adjective != "ready") {
            continue;
        }
        let named = |start: &str| counts[format!("{start}{noun}")].as_i64();
        let wanted = spec[&plain].as_i64().or(named("desired")).or(named("expected")).or(counts[&plain].as_i64());
        // What is available out of a total may be spare capacity.
        let wanted = wanted.or(named("total").filter(|_| adjective != "available"));
        if let Some((ready, wanted)) = ready.as_i64().zip(wanted) {
            let state = if ready < wanted { State::Progressing } else { State::Ready };
            let counted = format!("{ready} of {wanted} {plain}");
            let message = format!("{} in {path} are {adjective}", counted.trim_end());
            evidence.add(Weight::Detail, Verdict::new(state, message).by("convention/replicas"));
        }
    }
}

/// What a field of this name and value says, if anything.
pub fn state_of(name: &str, value: &Value, nature: Nature) -> Option<State> {
    read(&split(name), value, nature == Nature::Task).map(|(state, _)| state)
}

fn read(key: &[String], value: &Value, runs_to_an_end: bool) -> Option<(State, &'static str)> {
    let is_only = |list| key.len() == 1 && has(list, key.first());
    let is_flag = has(FLAGS, key.first()) || has(FLAGS, key.last()) || is_only(OTHER_FLAGS);
    let is_phase = has(PHASES, key.last()) || is_only(OTHER_PHASES);
    let is_error =
        has(ERRORS, key.first()) && (key.len() == 1 || has(&["description", "message", "msg", "reason"], key.last()));
    // `syncError` is cleared once it is over, but `lastError` may not be.
    let holds_text =
        value.is_array() || (value.is_string() && !words::is_in(&["0", "false", "none"], &text(value).to_lowercase()));
    let is_error = is_error || (holds_text && has(&["error", "errors"], key.last()) && !has(&["last"], key.first()));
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
        Value::String(phase) if is_phase => {
            let state = match sentiment(phase).or(words::step(phase).map(|_| Sentiment::Good))? {
                Sentiment::Good if runs_to_an_end && mentions(phase, &["active", "running"]) => State::Progressing,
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
