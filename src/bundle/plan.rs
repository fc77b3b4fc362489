//! What to do with one object. Pure.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{inventory::Entry, marks};
use serde_json::Value;

use super::{desired::Desired, managed_fields, set_id::SetId};
use crate::readiness::State;

#[derive(Clone, Debug, PartialEq)]
pub enum NeededChange {
    Nothing,
    /// A Job that its TTL has removed. One that was seen to go unfinished is recorded as Terminating, and is not this.
    Finished,
    /// The manifest is new, or has changed.
    Apply,
    /// The manifest is as it was, but someone else has changed the object.
    Repair,
    /// Another set owns it.
    Foreign(SetId),
}

pub fn needed_change(
    set: &SetId,
    desired: &Desired,
    entry: Option<&Entry>,
    live: Option<&Value>,
    now: Timestamp,
) -> NeededChange {
    if let Some(owner) = live.and_then(SetId::owning).filter(|owner| owner != set) {
        return NeededChange::Foreign(owner);
    }
    let secret_digest = |object: &Value| object["metadata"]["annotations"].get(marks::DIGEST).cloned();
    let same_values =
        live.and_then(secret_digest).is_none_or(|applied| Some(applied) == secret_digest(&desired.object));
    let Some(entry) = entry.filter(|entry| !entry.uid.is_empty() && entry.digest == desired.digest && same_values)
    else {
        return NeededChange::Apply;
    };
    let expires =
        entry.expires_from.as_ref().is_some_and(|from| from.0 <= now) && entry.state != Some(State::Terminating);
    match live.filter(|live| !expires || live["metadata"]["deletionTimestamp"].is_null()) {
        None if expires => NeededChange::Finished,
        Some(live)
            if live["metadata"]["uid"] == entry.uid
                && managed_fields::fingerprint(live, &set.manager()) == entry.fields =>
        {
            NeededChange::Nothing
        }
        _ => NeededChange::Repair,
    }
}

pub fn earliest_expiry(desired: &Desired, applied: &Value) -> Option<Time> {
    let ttl = applied["spec"]["ttlSecondsAfterFinished"].as_i64().filter(|_| desired.is("batch", "Job"))?;
    let created: Timestamp = applied["metadata"]["creationTimestamp"].as_str()?.parse().ok()?;
    // Less a minute, for the difference between this clock and the cluster's.
    created.checked_add(SignedDuration::from_secs(ttl - 60)).ok().map(Time)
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
    // Giving up a field that nobody else owns resets it to 1. So keep what is there, until somebody else sets it.
    if !spec.contains_key("replicas") && managed_fields::owns_replicas(live, &set.manager()) {
        spec.insert("replicas".into(), live["spec"]["replicas"].clone());
        body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
    }
    body
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PruneAction {
    /// It is gone, or no longer this set's.
    Forget,
    /// It stays, without the set's label and annotation.
    Keep(WhyKept),
    Delete,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WhyKept {
    PruningOff,
    HoldsData,
    Annotated,
}

impl std::fmt::Display for WhyKept {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::PruningOff => "pruning is off",
            Self::HoldsData => "deleting one of its kind would delete data",
            Self::Annotated => "it is annotated keelson.dev/prune: \"false\"",
        })
    }
}

/// For an object that is no longer in the set.
/// The inventory, the UID and the owner annotation must all agree before it is deleted.
pub fn prune_action(set: &SetId, entry: &Entry, live: Option<&Value>, prune: bool) -> PruneAction {
    let is_ours = |live: &&Value| {
        SetId::owning(live).as_ref() == Some(set) && (entry.uid.is_empty() || live["metadata"]["uid"] == entry.uid)
    };
    let Some(live) = live.filter(is_ours) else { return PruneAction::Forget };
    let key = entry.key();
    match (key.group.as_str(), key.kind.as_str()) {
        _ if !prune => PruneAction::Keep(WhyKept::PruningOff),
        ("", "Namespace" | "PersistentVolumeClaim") | ("apiextensions.k8s.io", _) => {
            PruneAction::Keep(WhyKept::HoldsData)
        }
        _ if live["metadata"]["annotations"][marks::PRUNE].as_str().is_some_and(|prune| !marks::is_on(Some(prune))) => {
            PruneAction::Keep(WhyKept::Annotated)
        }
        _ => PruneAction::Delete,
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
            prop_assert_eq!(prune_action(&set, &entry, Some(&live), prune) == PruneAction::Delete, may);
        }
    }
}
