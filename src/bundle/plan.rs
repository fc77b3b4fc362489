//! What to do with one object. Pure.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;

use super::{
    desired::Desired,
    fields,
    identity::{SetId, digest},
};
use crate::{
    api::{inventory::Entry, marks},
    readiness::State,
};

#[derive(Clone, Debug, PartialEq)]
pub enum Need {
    Nothing,
    /// A Job that its TTL has removed. One that was seen to go unfinished is recorded as Terminating, and is not this.
    Finished,
    /// The manifest is new, or has changed.
    Apply,
    /// The manifest is as it was, but someone has been at the object.
    Repair,
    /// Another set has it.
    Foreign(SetId),
}

pub fn need(set: &SetId, desired: &Desired, entry: Option<&Entry>, live: Option<&Value>, now: Timestamp) -> Need {
    if let Some(owner) = live.and_then(SetId::owning).filter(|owner| owner != set) {
        return Need::Foreign(owner);
    }
    let secret_digest = |object: &Value| object["metadata"]["annotations"].get(marks::DIGEST).cloned();
    let same_values =
        live.and_then(secret_digest).is_none_or(|applied| Some(applied) == secret_digest(&desired.object));
    let Some(entry) = entry.filter(|entry| !entry.uid.is_empty() && entry.digest == desired.digest && same_values)
    else {
        return Need::Apply;
    };
    let expires =
        entry.expires_from.as_ref().is_some_and(|from| from.0 <= now) && entry.state != Some(State::Terminating);
    match live.filter(|live| !expires || live["metadata"]["deletionTimestamp"].is_null()) {
        None if expires => Need::Finished,
        Some(live)
            if live["metadata"]["uid"] == entry.uid && fields::fingerprint(live, &set.manager()) == entry.fields =>
        {
            Need::Nothing
        }
        _ => Need::Repair,
    }
}

pub fn earliest_expiry(desired: &Desired, applied: &Value) -> Option<Time> {
    let ttl = applied["spec"]["ttlSecondsAfterFinished"].as_i64().filter(|_| desired.is("batch", "Job"))?;
    let created: Timestamp = applied["metadata"]["creationTimestamp"].as_str()?.parse().ok()?;
    // Less a minute, for the difference between this clock and the cluster's.
    created.checked_add(SignedDuration::from_secs(ttl - 60)).ok().map(Time)
}

/// The same for objects that differ only in the digits within their text, or in a ConfigMap's values.
pub fn pattern(desired: &Desired) -> (String, String) {
    fn blur(value: &mut Value) {
        match value {
            Value::Array(list) => list.iter_mut().for_each(blur),
            Value::Object(map) => map.values_mut().for_each(blur),
            Value::String(text) => *text = text.replace(|c: char| c.is_ascii_digit(), "0"),
            _ => {}
        }
    }
    let mut object = desired.object.clone();
    if let Some(data) = object.get_mut("data").and_then(Value::as_object_mut).filter(|_| desired.is("", "ConfigMap")) {
        data.values_mut()
            .filter(|value| value.as_str().is_some_and(|text| text.len() < 4096))
            .for_each(|value| *value = "".into());
    }
    blur(&mut object);
    (desired.kind.within(&desired.key.namespace).url(&[]), digest(&object.to_string()))
}

pub fn may_take_over(desired: &Desired, owner: &SetId) -> bool {
    desired.object["metadata"]["annotations"][marks::TAKE_OVER] == owner.to_string()
}

/// What to send. It can only hit the object that was seen, and it leaves `replicas` to an autoscaler.
pub fn body(set: &SetId, desired: &Desired, live: Option<&Value>, autoscaled: bool) -> Value {
    let mut body = desired.object.clone();
    let Some(live) = live else { return body };
    body["metadata"]["uid"] = live["metadata"]["uid"].clone();
    let Some(spec) =
        body.get_mut("spec").and_then(Value::as_object_mut).filter(|_| live["spec"]["replicas"].is_number())
    else {
        return body;
    };
    if autoscaled {
        spec.remove("replicas");
    }
    // Letting go of a field that nobody else owns resets it to 1. So keep what is there, until somebody else sets it.
    if !spec.contains_key("replicas") && fields::owns_replicas(live, &set.manager()) {
        spec.insert("replicas".into(), live["spec"]["replicas"].clone());
        body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
    }
    body
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parting {
    /// It is gone, or no longer this set's.
    Forget,
    /// It stays, without the set's marks.
    Keep(&'static str),
    Delete,
}

/// For an object that has left the set. The inventory, the UID and the mark must all agree before it is deleted.
pub fn parting(set: &SetId, entry: &Entry, live: Option<&Value>, prune: bool) -> Parting {
    let is_ours = |live: &&Value| {
        SetId::owning(live).as_ref() == Some(set) && (entry.uid.is_empty() || live["metadata"]["uid"] == entry.uid)
    };
    let Some(live) = live.filter(is_ours) else { return Parting::Forget };
    let key = entry.key();
    match (key.group.as_str(), key.kind.as_str()) {
        _ if !prune => Parting::Keep("pruning is off"),
        ("", "Namespace" | "PersistentVolumeClaim") | ("apiextensions.k8s.io", _) => {
            Parting::Keep("deleting one of its kind would delete data")
        }
        _ if live["metadata"]["annotations"][marks::PRUNE].as_str().is_some_and(|prune| !marks::is_on(Some(prune))) => {
            Parting::Keep("it is annotated keelson.dev/prune: \"false\"")
        }
        _ => Parting::Delete,
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, sample::select};
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn only_what_is_ours_the_same_and_unprotected_is_deleted(
            kind in select(vec!["ConfigMap", "Namespace", "PersistentVolumeClaim"]),
            owner in select(vec![None, Some("set/a/ours"), Some("bundle/a/ours"), Some("set/b/ours")]),
            recorded in select(vec!["", "1", "2"]),
            annotation in select(vec![None, Some("false"), Some("False"), Some("true")]),
            prune: bool,
        ) {
            let set = SetId { is_bundle: false, namespace: "a".into(), name: "ours".into() };
            let entry = Entry { api_version: "v1".into(), kind: kind.into(), uid: recorded.into(), ..Entry::default() };
            let annotations = json!({marks::OWNER: owner, marks::PRUNE: annotation});
            let live = json!({"metadata": {"uid": "1", "labels": {marks::SET: set.label()}, "annotations": annotations}});
            let may = prune && kind == "ConfigMap" && owner == Some("set/a/ours") && recorded != "2" && matches!(annotation, None | Some("true"));
            prop_assert_eq!(parting(&set, &entry, Some(&live), prune) == Parting::Delete, may);
        }
    }
}
