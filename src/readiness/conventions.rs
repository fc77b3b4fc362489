//! Judges a kind that no rule knows, by conventions that controllers share. Nothing here names a vendor's group or kind.

use keelson_api::{inventory::State, marks};
use serde_json::Value;

use super::{
    conditions,
    evidence::{Evidence, generation},
    fields,
    nature::{self, Nature},
    verdict::{Ambiguity, SUSPENDED_BY_MANIFEST, Verdict},
    words::{Sentiment, is_in, sentiment, split},
};

pub fn unobserved(object: &Value) -> Option<Verdict> {
    let (wanted, seen) =
        (generation(&object["metadata"]["generation"])?, generation(&object["status"]["observedGeneration"])?);
    (seen < wanted)
        .then(|| Verdict::new(State::Progressing, format!("its controller has seen generation {seen}, not {wanted}")))
}

pub fn suspension(object: &Value) -> Option<Verdict> {
    let fields =
        ["suspend", "suspended", "paused", "pause", "updateStrategy/paused", "updateStrategy/rollingUpdate/paused"];
    let field =
        fields.into_iter().find(|field| object["spec"].pointer(&format!("/{field}")) == Some(&Value::Bool(true)));
    let is_pause = |(key, value): &(&String, &Value)| key.ends_with("/paused") && *value == "true";
    let annotation =
        || object["metadata"]["annotations"].as_object()?.iter().find(is_pause).map(|(key, _)| key.clone());
    let cause = field.map(|field| format!("spec.{}", field.replace('/', "."))).or_else(annotation)?;
    let as_asked = object["metadata"]["annotations"][marks::SUSPENDED].is_string();
    Some(Verdict::new(State::Suspended, format!("{cause} is true")).by(if as_asked {
        SUSPENDED_BY_MANIFEST
    } else {
        "convention/suspend"
    }))
}

pub fn judge(object: &Value) -> Verdict {
    if let Some(verdict) = suspension(object).or_else(|| Some(unobserved(object)?.by("convention/generation"))) {
        return verdict;
    }
    let mut evidence = Evidence::about(object);
    conditions::add_evidence(object, &mut evidence);
    fields::add_evidence(object, &mut evidence);
    evidence.conclusion().unwrap_or_else(|| without_evidence(object).by("convention/no-status"))
}

fn without_evidence(object: &Value) -> Verdict {
    let (status, nature) = (&object["status"], Nature::of(object));
    if is_blank(status) {
        let verdict = match nature::is_only_read(object) {
            true => Verdict::new(State::Ready, "it exists, and objects of its sort seldom get a status"),
            false => Verdict::new(State::Progressing, "it has no status yet"),
        };
        return verdict.unless(Ambiguity::NoStatus);
    }
    let only_keeps_books = status.as_object().is_some_and(|fields| {
        fields.iter().all(|(key, value)| is_bookkeeping(key) || (is_blank(value) && key != "conditions"))
    });
    let is_quiet = match nature {
        Nature::Task | Nature::Server => false,
        Nature::Schedule => is_blank(&status["conditions"]) || conditions::denies_all_trouble(object),
        Nature::Record => only_keeps_books || conditions::denies_all_trouble(object),
        Nature::Other => conditions::denies_all_trouble(object),
    };
    let verdict = match is_quiet {
        true => Verdict::new(State::Ready, "its controller has seen it, and reports no trouble"),
        false => Verdict::new(
            State::Unknown,
            "its status follows no convention that Keelson knows; add a ReadinessRule that says when this kind is ready",
        ),
    };
    verdict.unless(Ambiguity::NothingFits)
}

/// Whether a field of a status only names or dates something, and so cannot report trouble.
pub fn is_bookkeeping(key: &str) -> bool {
    let nouns =
        ["at", "checksum", "generation", "hash", "id", "name", "ref", "time", "timestamp", "uid", "url", "version"];
    split(key).last().is_some_and(|noun| is_in(&nouns, noun)) && sentiment(key) <= Some(Sentiment::Good)
}

/// Absent, or only what a schema's defaults and a client's zero values leave there.
fn is_blank(status: &Value) -> bool {
    match status {
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Array(list) => list.is_empty(),
        other => other.is_null() || other == "" || other == 0 || other == false,
    }
}
