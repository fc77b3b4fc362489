//! Works out a change here, for the few that a server-side apply cannot make. Pure.
//!
//! An apply only removes what the set owns. So it is refused if the manifest excludes a field that the server defaulted
//! or a person set, and it doubles a list entry whose key was edited. The result of this merge is sent as a patch.

use kube::core::response::StatusCause;
use serde_json::{Map, Value};

use super::managed_fields;
use crate::json::items;

/// How the API server words two fields that exclude each other.
const EXCLUSIONS: [&str; 8] = [
    "may not specify more than",
    "may not be specified when",
    "may not be used when",
    "may not have more than one",
    "only allowed for",
    "mutually exclusive",
    "exactly one of",
    "only one of",
];

pub struct MergedObject {
    live: Value,
    merged: Value,
    /// The manifest, with each list entry at its place in `merged`, and null in the places of others' entries.
    wanted: Value,
    /// An entry that somebody gave another key has been dropped.
    pub has_edited_key: bool,
}

/// The parts of the managed fields that speak of one field.
#[derive(Clone, Default)]
struct FieldOwners<'a> {
    own: Option<&'a Value>,
    others: Vec<&'a Value>,
}

impl<'a> FieldOwners<'a> {
    fn child(&self, is_it: impl Fn(&str) -> bool) -> Self {
        let find = |fields: &'a Value| fields.as_object()?.iter().find(|(key, _)| is_it(key)).map(|(_, child)| child);
        Self { own: self.own.and_then(find), others: self.others.iter().copied().filter_map(find).collect() }
    }

    fn field(&self, name: &str) -> Self {
        let key = format!("f:{name}");
        Self {
            own: self.own.and_then(|own| own.get(&key)),
            others: self.others.iter().filter_map(|other| other.get(&key)).collect(),
        }
    }

    fn all(&self) -> impl Iterator<Item = &'a Map<String, Value>> {
        self.own.iter().chain(&self.others).filter_map(|fields| fields.as_object())
    }

    /// The fields that identify this list's entries, or none if the entries are values. `None` if the list is atomic.
    fn list_keys(&self) -> Option<Vec<String>> {
        self.all().flat_map(Map::keys).find_map(|key| match key.split_once(':')? {
            ("k", key) => Some(serde_json::from_str::<Map<_, _>>(key).ok()?.keys().cloned().collect()),
            (kind, _) => (kind == "v").then(Vec::new),
        })
    }

    fn entry(&self, entry: &Value, keys: &[String]) -> Self {
        self.child(|key| {
            key.get(2..).and_then(|key| serde_json::from_str(key).ok()).is_some_and(|key| same_key(&key, entry, keys))
        })
    }

    fn is_only_own(&self) -> bool {
        self.own.is_some() && self.others.is_empty()
    }
}

fn same_key(one: &Value, other: &Value, keys: &[String]) -> bool {
    // The only key that the built-in kinds default.
    let is_same = |key: &String| {
        one[key] == other[key]
            || (key == "protocol" && [&one[key], &other[key]].iter().all(|it| it.is_null() || *it == "TCP"))
    };
    if keys.is_empty() { one == other } else { keys.iter().all(is_same) }
}

fn contains(whole: &Value, part: &Value) -> bool {
    match part {
        Value::Object(fields) => fields.iter().all(|(key, value)| contains(&whole[key], value)),
        Value::Array(list) => {
            list.len() == items(whole).len() && items(whole).iter().zip(list).all(|(whole, part)| contains(whole, part))
        }
        _ => whole == part,
    }
}

impl MergedObject {
    /// `live` must have the managed fields that hold once the set has taken over. Only a repair looks for edited keys.
    pub fn new(mut live: Value, manifest: &Value, manager: &str, is_repair: bool) -> Self {
        let is_other = |entry: &&Value| entry["manager"] != manager;
        let others = managed_fields::managers(&live).filter(is_other).map(|entry| &entry["fieldsV1"]).collect();
        let owners = FieldOwners { own: Some(managed_fields::owned(&live, manager)), others };
        let mut merge = ThreeWayMerge { is_repair, has_edited_key: false };
        let (mut merged, wanted) = merge.value(&live, manifest, &owners);
        for object in [&mut live, &mut merged] {
            object["metadata"]["managedFields"] = Value::Null;
        }
        Self { live, merged, wanted, has_edited_key: merge.has_edited_key }
    }

    /// A merge patch that holds only for the version that was read.
    pub fn patch(&self) -> Value {
        let mut patch = difference(&self.live, &self.merged);
        patch["metadata"]["resourceVersion"] = self.live["metadata"]["resourceVersion"].clone();
        patch
    }

    /// Drops what the manifest does not set and the server finds in conflict with it. Returns whether there was any.
    pub fn resolve(&mut self, causes: &[StatusCause]) -> bool {
        // One at a time, since dropping an entry changes the indexes in the other causes.
        causes.iter().filter(|cause| is_conflict(cause)).any(|cause| {
            let path: Vec<_> = cause.field.split(['.', '[', ']']).filter(|part| !part.is_empty()).collect();
            if is_exclusion(cause) { self.drop_excluded(&path) } else { self.drop_double(&path) }
        })
    }

    fn at(&mut self, path: &[&str]) -> Option<(&mut Value, Option<&mut Value>)> {
        let pointer: String = path.iter().map(|part| format!("/{part}")).collect();
        Some((self.merged.pointer_mut(&pointer)?, self.wanted.pointer_mut(&pointer)))
    }

    /// The server names either of the two fields, or the one that holds them.
    fn drop_excluded(&mut self, path: &[&str]) -> bool {
        let Some((field, parent)) = path.split_last() else { return false };
        let Some((Value::Object(merged), wanted)) = self.at(parent) else { return false };
        let (wanted, before) = (wanted.map_or(&Value::Null, |wanted| wanted), merged.len());
        if wanted[field].is_null() && merged.remove(*field).is_some() {
            return true;
        }
        // Scalars beside a union, such as a probe's periods, are no part of it, unless it is a variable's value.
        if parent.len() > 1 && wanted.is_object() {
            merged.retain(|key, value| !wanted[key].is_null() || !(value.is_object() || key == "value"));
        }
        let has_dropped = merged.len() < before;
        match merged.get_mut(*field) {
            Some(Value::Object(inner)) if !has_dropped && !parent.is_empty() => {
                let before = inner.len();
                inner.retain(|key, _| !wanted[field][key].is_null());
                inner.len() < before
            }
            _ => has_dropped,
        }
    }

    /// For `list[index].field`: drops an entry of somebody else's that has the same there as one of the manifest's.
    fn drop_double(&mut self, path: &[&str]) -> bool {
        let [list @ .., _, field] = path else { return false };
        let Some((Value::Array(merged), Some(Value::Array(wanted)))) = self.at(list) else { return false };
        let is_double = |(entry, own): (&Value, &Value)| {
            own.is_null() && wanted.iter().any(|own| own.is_object() && own[field] == entry[field])
        };
        merged
            .iter()
            .zip(wanted.iter())
            .position(is_double)
            .map(|index| (merged.remove(index), wanted.remove(index)))
            .is_some()
    }
}

fn is_exclusion(cause: &StatusCause) -> bool {
    EXCLUSIONS.iter().any(|words| cause.message.contains(words))
}

/// Whether a refusal may come from something in the object that the manifest does not set.
pub fn is_conflict(cause: &StatusCause) -> bool {
    is_exclusion(cause)
        || matches!(cause.reason.as_str(), "FieldValueDuplicate" | "FieldValueRequired")
        || cause.message.contains("must be unique")
}

struct ThreeWayMerge {
    is_repair: bool,
    has_edited_key: bool,
}

impl ThreeWayMerge {
    /// Returns the merged value, and the manifest in its shape.
    fn value(&mut self, live: &Value, wanted: &Value, owners: &FieldOwners) -> (Value, Value) {
        // A map with content of which its managers list no field is atomic.
        let is_atomic = || {
            owners.all().count() > 0
                && owners.all().all(Map::is_empty)
                && wanted.as_object().is_some_and(|map| !map.is_empty())
        };
        match (live, wanted) {
            (Value::Object(live), Value::Object(_) | Value::Null) if !is_atomic() => self.map(live, wanted, owners),
            (Value::Array(live), Value::Array(_) | Value::Null) if let Some(keys) = owners.list_keys() => {
                self.list(live, items(wanted), &keys, owners)
            }
            (_, Value::Null) => (live.clone(), Value::Null),
            _ => (wanted.clone(), wanted.clone()),
        }
    }

    fn map(&mut self, live: &Map<String, Value>, wanted: &Value, owners: &FieldOwners) -> (Value, Value) {
        let (mut merged, mut shaped) = (wanted.as_object().cloned().unwrap_or_default(), wanted.clone());
        for (key, value) in live {
            let owners = owners.field(key);
            if wanted[key].is_null() && owners.is_only_own() {
                continue;
            }
            let (value, part) = self.value(value, &wanted[key], &owners);
            merged.insert(key.clone(), value);
            if !wanted[key].is_null() {
                shaped[key] = part;
            }
        }
        (merged.into(), shaped)
    }

    fn list(&mut self, live: &[Value], wanted: &[Value], keys: &[String], owners: &FieldOwners) -> (Value, Value) {
        let in_live = |entry: &Value| live.iter().find(|live| same_key(live, entry, keys));
        let missing = Vec::from_iter(wanted.iter().enumerate().filter(|(_, entry)| in_live(entry).is_none()));
        let is_edit_of = |(index, entry): (usize, &Value), (own_index, own): (usize, &Value)| {
            let mut rest = own
                .as_object()
                .into_iter()
                .flatten()
                .filter(|(key, _)| !keys.contains(key) && *key != "protocol")
                .peekable();
            (index == own_index || rest.peek().is_some()) && rest.all(|(key, value)| contains(&entry[key], value))
        };
        let mut entries = Vec::new();
        for entry in wanted {
            let live = in_live(entry).unwrap_or(&Value::Null);
            entries.push(self.value(live, entry, &owners.entry(live, keys)));
        }
        for (index, entry) in
            live.iter().enumerate().filter(|(_, live)| !wanted.iter().any(|own| same_key(live, own, keys)))
        {
            if self.is_repair && !keys.is_empty() && missing.iter().any(|own| is_edit_of((index, entry), *own)) {
                self.has_edited_key = true;
            } else if !owners.entry(entry, keys).is_only_own() {
                entries.insert(index.min(entries.len()), (entry.clone(), Value::Null));
            }
        }
        let (merged, shaped): (Vec<_>, Vec<_>) = entries.into_iter().unzip();
        (merged.into(), shaped.into())
    }
}

/// As a merge patch.
fn difference(before: &Value, after: &Value) -> Value {
    let (Value::Object(old), Value::Object(new)) = (before, after) else { return after.clone() };
    let changed = old.keys().chain(new.keys()).filter(|key| before[key] != after[key]);
    changed.map(|key| (key.clone(), difference(&before[key], &after[key]))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn merged(live: Value, own: Value, others: Value, manifest: Value, is_repair: bool) -> MergedObject {
        let entry = |manager: &str, fields: Value| json!({"manager": manager, "operation": "Apply", "fieldsV1": {"f:spec": fields}});
        let live = json!({"metadata": {"managedFields": [entry("own", own), entry("other", others)]}, "spec": live});
        MergedObject::new(live, &json!({"spec": manifest}), "own", is_repair)
    }

    fn cause(field: &str, message: &str) -> [StatusCause; 1] {
        [StatusCause { reason: "FieldValueForbidden".into(), message: message.into(), field: field.into() }]
    }

    #[test]
    fn only_the_sets_own_fields_go_unless_the_server_finds_a_conflict() {
        let live =
            json!({"old": 1, "theirs": 2, "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": 1}}});
        let mut object = merged(
            live,
            json!({"f:old": {}}),
            json!({"f:theirs": {}}),
            json!({"strategy": {"type": "Recreate"}}),
            false,
        );
        assert_eq!(object.patch()["spec"], json!({"old": null, "strategy": {"type": "Recreate"}}));
        assert!(!object.resolve(&cause("spec.theirs", "must be greater than 2")));
        assert!(
            object.resolve(&cause(
                "spec.strategy.rollingUpdate",
                "may not be specified when strategy `type` is 'Recreate'"
            ))
        );
        assert_eq!(
            object.patch()["spec"],
            json!({"old": null, "strategy": {"type": "Recreate", "rollingUpdate": null}})
        );
    }

    #[test]
    fn an_entry_with_an_edited_key_goes_and_an_added_one_stays() {
        let (own, edited, added) = (
            json!({"name": "a", "value": "1"}),
            json!({"name": "b", "value": "1"}),
            json!({"name": "c", "value": "2"}),
        );
        let others = json!({"f:env": {r#"k:{"name":"b"}"#: {}, r#"k:{"name":"c"}"#: {}}});
        let env = |is_repair| {
            merged(json!({"env": [edited, added]}), json!({}), others.clone(), json!({"env": [own]}), is_repair).patch()
                ["spec"]["env"]
                .take()
        };
        assert_eq!(env(true), json!([own, added]));
        assert_eq!(items(&env(false)).len(), 3);
    }
}
