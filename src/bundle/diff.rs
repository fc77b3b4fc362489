//! How two versions of an object differ: as field paths for drift, and as a unified diff for people. Pure.

use std::collections::BTreeSet;

use keelson_api::marks;
use serde_json::Value;

use super::{desired::LAST_APPLIED, managed_fields};
use crate::text::some_of;

/// Without what the server keeps for itself.
fn comparable(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = object.get_mut("metadata").and_then(Value::as_object_mut) {
        metadata.retain(|field, _| {
            !["creationTimestamp", "generation", "managedFields", "resourceVersion", "uid"].contains(&field.as_str())
        });
        if let Some(annotations) = metadata.get_mut("annotations").and_then(Value::as_object_mut) {
            // The first holds a Secret's values too.
            annotations
                .retain(|key, _| ![LAST_APPLIED, marks::DIGEST, marks::SALT, marks::HOOK_RUN].contains(&key.as_str()));
        }
    }
    object
}

fn collect(before: &Value, after: &Value, path: String, into: &mut Vec<String>) {
    match (before, after) {
        _ if before == after => {}
        (Value::Object(old), Value::Object(new)) => {
            for key in old.keys().chain(new.keys()).collect::<BTreeSet<_>>() {
                collect(
                    &before[key],
                    &after[key],
                    if path.is_empty() { key.clone() } else { format!("{path}.{key}") },
                    into,
                );
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            old.iter()
                .zip(new)
                .enumerate()
                .for_each(|(index, (old, new))| collect(old, new, format!("{path}[{index}]"), into));
        }
        _ => into.push(path),
    }
}

pub fn paths(before: Value, after: Value) -> Vec<String> {
    let mut paths = Vec::new();
    collect(&comparable(before), &comparable(after), String::new(), &mut paths);
    paths
}

/// Paths and writers, and never a value. `None` if the two are the same.
pub fn drift(drifted: Value, repaired: Value, manager: &str) -> Option<String> {
    let writers = managed_fields::other_writers(&drifted, &repaired, manager);
    let paths = paths(drifted, repaired);
    let by = if writers.is_empty() { String::new() } else { format!(" by {}", some_of(writers)) };
    (!paths.is_empty()).then(|| crate::text::clip(&format!("{} changed{by}", some_of(paths)), 256))
}

/// Lines of a unified diff. Of a Secret's values it shows only which differ.
pub fn unified(before: Option<Value>, after: Option<Value>) -> Vec<String> {
    let (mut before, mut after) = (before.map(comparable), after.map(comparable));
    if before.iter().chain(&after).any(|object| object["apiVersion"] == "v1" && object["kind"] == "Secret") {
        let data = |side: &Option<Value>| side.as_ref().map_or(Value::Null, |secret| secret["data"].clone());
        let (old, new) = (data(&before), data(&after));
        for (side, changed) in [(&mut before, "(hidden, old)"), (&mut after, "(hidden, new)")] {
            let values = side.as_mut().and_then(|secret| secret.get_mut("data")?.as_object_mut());
            values
                .into_iter()
                .flatten()
                .for_each(|(key, value)| *value = if old[key] == new[key] { "(hidden)" } else { changed }.into());
        }
    }
    let yaml = |side: Option<Value>| side.and_then(|object| serde_saphyr::to_string(&object).ok()).unwrap_or_default();
    let (before, after) = (yaml(before), yaml(after));
    let diff = similar::TextDiff::configure().timeout(std::time::Duration::from_secs(2)).diff_lines(&before, &after);
    diff.unified_diff().to_string().lines().map(Into::into).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn a_diff_shows_which_secret_values_changed_and_none_of_them(old in "[A-Z]{12}", new in "[A-Z]{12}") {
            let secret = |value: &str| json!({
                "apiVersion": "v1", "kind": "Secret", "metadata": {"annotations": {LAST_APPLIED: value}}, "data": {"key": value, "same": old},
            });
            let (before, after) = (secret(&old), secret(&new));
            let shown = [unified(Some(before.clone()), Some(after.clone())), unified(None, Some(after.clone())), unified(Some(before.clone()), None)].concat().join("\n");
            prop_assert!(!shown.contains(&old) && !shown.contains(&new) && shown.contains("(hidden, new)"));
            prop_assert_eq!(drift(before, after, "m"), Some("data.key changed".into()));
        }
    }
}
