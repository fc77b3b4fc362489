//! What to do with one object. Pure.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    inventory::{Entry, Key},
    marks,
};
use serde_json::Value;

use super::{desired::Desired, hook, live_object::LiveObject, set_id::SetId};
use crate::{json::text, readiness::State};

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
    live: Option<&LiveObject>,
    now: Timestamp,
) -> NeededChange {
    if let Some(owner) = live.and_then(|live| live.owner.clone()).filter(|owner| owner != set) {
        return NeededChange::Foreign(owner);
    }
    let lacks = |key: &str, value: &Option<String>| {
        value.is_some() && live.and_then(|live| live.annotation(key)) != value.as_deref()
    };
    if lacks(marks::HOOK_RUN, &desired.hook_run) || (live.is_some() && lacks(marks::SALT, &desired.salt)) {
        return NeededChange::Apply;
    }
    // A hook that has been made for this operation is left alone, whatever becomes of it.
    if desired.hook_run.is_some() {
        return NeededChange::Nothing;
    }
    let is_applied = |entry: &&Entry| {
        !entry.uid.is_empty() && entry.digest == desired.digest && !has_other_secret_values(desired, live)
    };
    let Some(entry) = entry.filter(is_applied) else { return NeededChange::Apply };
    let expires =
        entry.expires_from.as_ref().is_some_and(|from| from.0 <= now) && entry.state != Some(State::Terminating);
    match live.filter(|live| !expires || !live.is_terminating) {
        None if expires => NeededChange::Finished,
        Some(live) if live.uid == entry.uid && live.fingerprint == entry.fields => NeededChange::Nothing,
        _ => NeededChange::Repair,
    }
}

pub fn has_other_secret_values(desired: &Desired, live: Option<&LiveObject>) -> bool {
    live.and_then(|live| live.annotation(marks::DIGEST))
        .is_some_and(|applied| Some(applied) != desired.secret_digest.as_deref())
}

pub fn earliest_expiry(desired: &Desired, applied: &LiveObject) -> Option<Time> {
    let ttl = applied.ttl_seconds.filter(|_| desired.is("batch", "Job"))?;
    // Less a minute, for the difference between this clock and the cluster's.
    applied.created?.checked_add(SignedDuration::from_secs(ttl - 60)).ok().map(Time)
}

pub fn holds_data(group: &str, kind: &str) -> bool {
    matches!((group, kind), ("", "Namespace" | "PersistentVolumeClaim") | ("apiextensions.k8s.io", _))
}

/// Why an object is never deleted, be it to prune or to replace it.
pub fn protection(key: &Key, annotations: &Value) -> Option<WhyKept> {
    match () {
        () if holds_data(&key.group, &key.kind) => Some(WhyKept::HoldsData),
        () if annotations[marks::PRUNE].as_str().is_some_and(|prune| !marks::is_on(Some(prune))) => {
            Some(WhyKept::Annotated)
        }
        () if text(&annotations["helm.sh/resource-policy"]).trim().eq_ignore_ascii_case("keep") => {
            Some(WhyKept::HelmResourcePolicy)
        }
        () => None,
    }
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
    HelmResourcePolicy,
    HelmHook,
}

impl std::fmt::Display for WhyKept {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::PruningOff => "pruning is off",
            Self::HoldsData => "deleting one of its kind would delete data",
            Self::HelmResourcePolicy => "it is annotated helm.sh/resource-policy: keep",
            Self::HelmHook => "Helm leaves a hook in place unless its hook-delete-policy says otherwise",
            Self::Annotated => "it is annotated keelson.dev/prune: \"false\"",
        })
    }
}

/// Why an object is to go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Removal {
    LeftTheSet,
    /// It has left a set that does not prune.
    Orphaned,
    /// It is a hook that asks to be deleted once it has served.
    HookPolicy,
}

/// The inventory, the UID and the owner annotation must all agree before it is deleted.
pub fn prune_action(set: &SetId, entry: &Entry, live: Option<&Value>, removal: Removal) -> PruneAction {
    let is_ours = |live: &&Value| {
        SetId::owning(live).as_ref() == Some(set) && (entry.uid.is_empty() || live["metadata"]["uid"] == entry.uid)
    };
    let Some(live) = live.filter(is_ours) else { return PruneAction::Forget };
    let (key, annotations) = (entry.key(), &live["metadata"]["annotations"]);
    // A chart may render such a Secret or claim only at the install, and rely on it ever after.
    let is_helms_hook = annotations[hook::HELM_HOOK].is_string() && !hook::can_run(&key.group, &key.kind);
    match removal {
        Removal::Orphaned => Some(WhyKept::PruningOff),
        Removal::LeftTheSet => protection(&key, annotations).or(is_helms_hook.then_some(WhyKept::HelmHook)),
        Removal::HookPolicy => protection(&key, annotations),
    }
    .map_or(PruneAction::Delete, PruneAction::Keep)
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
            prop_assert_eq!(prune_action(&set, &entry, Some(&live), if prune { Removal::LeftTheSet } else { Removal::Orphaned }) == PruneAction::Delete, may);
        }
    }
}
