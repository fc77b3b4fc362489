//! Who owns which field, from `metadata.managedFields`. Pure.
//!
//! Whoever changes or removes a field takes it from its manager. So while a set's fields are the ones that it had
//! after its last apply, nobody has touched them, and the object needs no call.

use std::collections::BTreeSet;

use serde_json::Value;

use super::set_id::digest;

pub fn managers(object: &Value) -> impl Iterator<Item = &Value> {
    object["metadata"]["managedFields"].as_array().into_iter().flatten()
}

pub fn owned<'a>(object: &'a Value, manager: &str) -> &'a Value {
    let is_ours =
        |entry: &&Value| entry["manager"] == manager && entry["operation"] == "Apply" && entry["subresource"].is_null();
    managers(object).find(is_ours).map_or(&Value::Null, |entry| &entry["fieldsV1"])
}

pub fn fingerprint(object: &Value, manager: &str) -> String {
    digest(&owned(object, manager).to_string())
}

pub fn overlap(one: &Value, other: &Value) -> bool {
    path_set(one).intersection(&path_set(other)).any(|path| !path.ends_with("/."))
}

/// The HorizontalPodAutoscaler controller has set its replicas.
pub fn was_autoscaled(object: &Value) -> bool {
    managers(object).any(|entry| entry["subresource"] == "scale" && entry["manager"] == "kube-controller-manager")
}

fn paths(fields: &Value, prefix: &str, into: &mut BTreeSet<String>) {
    match fields.as_object().filter(|children| !children.is_empty()) {
        Some(children) => children.iter().for_each(|(key, child)| paths(child, &format!("{prefix}/{key}"), into)),
        None => drop(into.insert(prefix.into())),
    }
}

fn path_set(fields: &Value) -> BTreeSet<String> {
    let mut set = BTreeSet::new();
    paths(fields, "", &mut set);
    set
}

/// Who held, in `drifted`, the fields that `manager` has back in `repaired`. A removed field has no owner, so for
/// that the latest writer is all that can be named.
pub fn other_writers(drifted: &Value, repaired: &Value, manager: &str) -> Vec<String> {
    let regained = &path_set(owned(repaired, manager)) - &path_set(owned(drifted, manager));
    let others = || managers(drifted).filter(|entry| entry["manager"] != manager && entry["subresource"] != "status");
    let name = |entry: &Value| match entry["manager"].as_str() {
        Some(name) if !name.is_empty() => name.to_owned(),
        _ => "an unnamed client".into(),
    };
    let holders: BTreeSet<_> =
        others().filter(|entry| !path_set(&entry["fieldsV1"]).is_disjoint(&regained)).map(name).collect();
    if holders.is_empty() {
        return others()
            .max_by_key(|entry| entry["time"].as_str())
            .map(|entry| format!("perhaps {}", name(entry)))
            .into_iter()
            .collect();
    }
    holders.into_iter().collect()
}
