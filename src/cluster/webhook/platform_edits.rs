//! What a platform adds to the registration, and would add again if it were taken off. Pure.
//!
//! AKS keeps every webhook out of its own namespaces, by expressions in each `namespaceSelector`.

use serde_json::Value;

use crate::json::{items, text};

const AKS_KEYS: [&str; 2] = ["kubernetes.azure.com/managedby", "control-plane"];

fn is_platforms(expression: &Value) -> bool {
    AKS_KEYS.contains(&text(&expression["key"])) && matches!(text(&expression["operator"]), "NotIn" | "DoesNotExist")
}

fn expressions(entry: &Value) -> &[Value] {
    items(&entry["namespaceSelector"]["matchExpressions"])
}

fn expressions_mut(entry: &mut Value) -> Option<&mut Vec<Value>> {
    entry.pointer_mut("/namespaceSelector/matchExpressions")?.as_array_mut()
}

/// Two lists of webhooks are equal after this if only the platform has edited one.
pub fn without(mut webhooks: Value) -> Value {
    for list in webhooks.as_array_mut().into_iter().flatten().filter_map(expressions_mut) {
        list.retain(|expression| !is_platforms(expression));
    }
    webhooks
}

/// `wanted`, with what the platform has added to `stored`. A step may use the same keys, so what Keelson itself
/// `wanted_before` is not kept.
pub fn kept(mut wanted: Value, stored: &Value, wanted_before: &Value) -> Value {
    for (index, entry) in wanted.as_array_mut().into_iter().flatten().enumerate() {
        let Some(list) = expressions_mut(entry) else { continue };
        for added in expressions(&stored[index]).iter().filter(|expression| is_platforms(expression)) {
            if !list.contains(added) && !expressions(&wanted_before[index]).contains(added) {
                list.push(added.clone());
            }
        }
    }
    wanted
}

#[test]
fn only_what_the_platform_added_is_kept() {
    use serde_json::json;
    let webhooks = |keys: &[&str]| {
        let expressions = Value::from_iter(keys.iter().map(|key| json!({"key": key, "operator": "DoesNotExist"})));
        json!([{"namespaceSelector": {"matchExpressions": expressions}}])
    };
    let stored = webhooks(&["control-plane", "somebodys", AKS_KEYS[0]]);
    assert_eq!(kept(webhooks(&["new"]), &stored, &webhooks(&["control-plane"])), webhooks(&["new", AKS_KEYS[0]]));
    assert_eq!(without(stored), webhooks(&["somebodys"]));
}
