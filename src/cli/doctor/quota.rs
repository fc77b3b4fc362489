//! Whether the pods of a critical priority class have the quota that GKE asks for. Pure.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::json::{items, text};

const CRITICAL_CLASSES: [&str; 2] = ["system-node-critical", "system-cluster-critical"];

fn covers(quota: &Value, class: &str) -> bool {
    let matches = |scope: &Value| {
        let is_listed = items(&scope["values"]).iter().any(|value| value == class);
        match text(&scope["operator"]) {
            "In" => is_listed,
            "NotIn" => !is_listed,
            operator => operator == "Exists",
        }
    };
    let selected = items(&quota["spec"]["scopeSelector"]["matchExpressions"]);
    selected.iter().any(|scope| scope["scopeName"] == "PriorityClass" && matches(scope))
        || items(&quota["spec"]["scopes"]).iter().any(|scope| scope == "PriorityClass")
}

/// The critical classes that these workloads use and no quota of their namespace covers.
pub fn uncovered_classes<'a>(workloads: &'a [Value], quotas: &[Value]) -> BTreeSet<&'a str> {
    let used = workloads.iter().map(|workload| text(&workload["spec"]["template"]["spec"]["priorityClassName"]));
    used.filter(|class| CRITICAL_CLASSES.contains(class) && !quotas.iter().any(|quota| covers(quota, class))).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_quota_scoped_to_a_class_covers_it() {
        let [node, cluster] = CRITICAL_CLASSES;
        let workloads =
            [node, cluster, "ours"].map(|class| json!({"spec": {"template": {"spec": {"priorityClassName": class}}}}));
        let scoped = |operator: &str, values: &[&str]| {
            let scope = json!({"scopeName": "PriorityClass", "operator": operator, "values": values});
            json!({"scopeSelector": {"matchExpressions": [scope]}})
        };
        for (spec, expected) in [
            (json!({"hard": {"pods": "10"}}), vec![cluster, node]),
            (scoped("In", &[node]), vec![cluster]),
            (scoped("NotIn", &[node]), vec![node]),
            (scoped("Exists", &[]), vec![]),
            (json!({"scopes": ["PriorityClass"]}), vec![]),
        ] {
            assert_eq!(Vec::from_iter(uncovered_classes(&workloads, &[json!({"spec": spec})])), expected);
        }
    }
}
