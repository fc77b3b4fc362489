//! Judges a kind that no rule knows, by habits that controllers share. Nothing here names a vendor's group or kind.

use serde_json::Value;

use super::{Doubt, SUSPENDED_BY_MANIFEST, State, Verdict, conditions, fields};
use crate::api::marks;

/// How far a sign can be trusted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Weight {
    /// A guess from grammar. It counts only if there is nothing better.
    Hint,
    /// It speaks of a part of the object.
    Detail,
    /// It speaks of the whole.
    Summary,
}

#[derive(Default)]
pub struct Evidence(Vec<(Weight, Verdict)>);

impl Evidence {
    pub fn add(&mut self, weight: Weight, verdict: Verdict) {
        self.0.push((weight, verdict));
    }

    /// Any sign of trouble outweighs any sign of health. Among equals, the first speaks.
    fn conclusion(self) -> Option<Verdict> {
        let gravity = |state| {
            [State::Ready, State::Progressing, State::Failed, State::Suspended].iter().position(|s| *s == state)
        };
        let signs = self.0.into_iter().rev();
        signs
            .max_by_key(|(weight, verdict)| (*weight > Weight::Hint, gravity(verdict.state), *weight))
            .map(|(_, verdict)| verdict)
    }
}

/// Some controllers write generations as strings, and some of those write a hash instead, which says nothing.
pub fn generation(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| value.as_str()?.parse().ok())
}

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
    let mut evidence = Evidence::default();
    conditions::weigh(object, &mut evidence);
    fields::weigh(object, &mut evidence);
    evidence.conclusion().unwrap_or_else(|| {
        let verdict = match is_blank(&object["status"]) {
            true => {
                Verdict { doubt: Some(Doubt::NoStatus), ..Verdict::new(State::Progressing, "it has no status yet") }
            }
            false => {
                Verdict::new(State::Unknown, "no convention fits its status; a ReadinessRule can say what ready means")
            }
        };
        verdict.by("convention/no-status")
    })
}

/// Absent, or only what a schema's defaults and a client's zero values leave there.
fn is_blank(status: &Value) -> bool {
    match status {
        Value::Object(fields) => fields.values().all(is_blank),
        Value::Array(list) => list.is_empty(),
        other => other.is_null() || other == "" || other == 0 || other == false,
    }
}
