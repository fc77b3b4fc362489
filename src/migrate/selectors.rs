//! Label selectors, from their text and from where a DaemonSet may run.

use serde_json::{Value, json};

use super::{Install, Migration};
use crate::json::items;

/// As `kubectl -l` reads it. `None` also for `>` and `<`, which a LabelSelector cannot say.
pub fn parse(text: &str) -> Option<Value> {
    let mut depth = 0;
    let is_separator = |c: char| {
        depth += i32::from(c == '(') - i32::from(c == ')');
        c == ',' && depth == 0
    };
    let (mut labels, mut expressions) = (serde_json::Map::new(), Vec::new());
    for part in text.split(is_separator).filter(|_| !text.trim().is_empty()) {
        match requirement(part.trim())? {
            (key, "In", values) if values.len() == 1 && !labels.contains_key(key) => {
                _ = labels.insert(key.into(), values[0].into())
            }
            (key, operator, values) if values.is_empty() => expressions.push(json!({"key": key, "operator": operator})),
            (key, operator, values) => expressions.push(json!({"key": key, "operator": operator, "values": values})),
        }
    }
    Some(selector(labels, expressions))
}

fn selector(labels: serde_json::Map<String, Value>, expressions: Vec<Value>) -> Value {
    let labels = (!labels.is_empty()).then(|| ("matchLabels", labels.into()));
    let expressions = (!expressions.is_empty()).then(|| ("matchExpressions", Value::from(expressions)));
    Value::from_iter(labels.into_iter().chain(expressions))
}

fn requirement(text: &str) -> Option<(&str, &'static str, Vec<&str>)> {
    let is_word = |c: char| c.is_ascii_alphanumeric() || "-_./".contains(c);
    let negated = text.strip_prefix('!').map(str::trim_start);
    let text = negated.unwrap_or(text);
    let (key, rest) = text.split_at(text.find(|c| !is_word(c)).unwrap_or(text.len()));
    let rest = rest.trim();
    let set = |word| {
        Some(Vec::from_iter(rest.strip_prefix(word)?.trim_start().strip_prefix('(')?.strip_suffix(')')?.split(',')))
    };
    let single = |sign| rest.strip_prefix(sign).map(|value| vec![value]);
    let (operator, values) = match (negated, rest) {
        (Some(_), "") => ("DoesNotExist", Vec::new()),
        (Some(_), _) => return None,
        (None, "") => ("Exists", Vec::new()),
        _ => (single("!=").or_else(|| set("notin")).map(|values| ("NotIn", values)))
            .or_else(|| single("==").or_else(|| single("=")).or_else(|| set("in")).map(|values| ("In", values)))?,
    };
    let values: Vec<_> = values.into_iter().map(str::trim).collect();
    (!key.is_empty() && values.iter().all(|value| value.chars().all(is_word))).then_some((key, operator, values))
}

/// The policy governs the nodes that the DaemonSet selects.
pub fn carry_nodes(daemon_set: Install, migration: &mut Migration) {
    let (pod, label) = (daemon_set.pod(), daemon_set.label());
    let terms =
        items(&pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]);
    let mut expressions = terms.first().map(|term| items(&term["matchExpressions"]).to_vec()).unwrap_or_default();
    let compares = expressions.iter().any(|it| it["operator"] == "Gt" || it["operator"] == "Lt");
    if terms.len() > 1 || compares || terms.iter().any(|term| !items(&term["matchFields"]).is_empty()) {
        migration.only_observe(format!("the nodeAffinity of {label} says more than a nodeSelector can"));
        expressions.clear();
    }
    let tolerates = |key: &str| items(&pod["tolerations"]).iter().any(|it| it["key"].is_null() || it["key"] == key);
    let role = crate::api::marks::CONTROL_PLANE_ROLES[0];
    let control_plane = if tolerates(role) { String::new() } else { format!(" It does not tolerate {role}.") };
    if !tolerates("") {
        migration.remarks.push(format!(
            "note: taints may have kept {label} off some nodes, and Keelson's agent runs on all.{control_plane} Narrow nodeSelector to keep such nodes out"
        ));
    }
    let selector = selector(pod["nodeSelector"].as_object().cloned().unwrap_or_default(), expressions);
    if selector != json!({}) {
        migration.set("nodeSelector", selector);
    }
}
