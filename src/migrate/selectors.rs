//! Label selectors, from their text and from where a DaemonSet may run.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use keelson_api::marks::{AUTOSCALER_DELETION_TAINT, CONTROL_PLANE_ROLES};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{install::Install, migration::Migration};
use crate::{
    json::{items, text},
    text::some_of,
};

/// They describe a node's present state, and not what it is for.
const TRANSIENT_TAINTS: [&str; 5] = [
    "node.kubernetes.io/",
    "node.cloudprovider.kubernetes.io/",
    "keelson.dev/",
    "karpenter.sh/",
    AUTOSCALER_DELETION_TAINT,
];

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

/// The policy governs the nodes on which the DaemonSet runs.
pub fn carry_nodes(daemon_set: Install, objects: &[Value], migration: &mut Migration) {
    let (pod, label) = (daemon_set.pod(), daemon_set.label());
    let terms =
        items(&pod["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"]);
    let mut expressions = terms.first().map(|term| items(&term["matchExpressions"]).to_vec()).unwrap_or_default();
    let compares = expressions.iter().any(|it| it["operator"] == "Gt" || it["operator"] == "Lt");
    if terms.len() > 1 || compares || terms.iter().any(|term| !items(&term["matchFields"]).is_empty()) {
        migration.only_observe(format!("the nodeAffinity of {label} says more than a nodeSelector can"));
        expressions.clear();
    }
    let labels = pod["nodeSelector"].as_object().cloned().unwrap_or_default();
    let nodes = Vec::from_iter(objects.iter().filter(|object| object["kind"] == "Node"));
    if nodes.is_empty() && !tolerates(pod, &json!({"effect": "NoSchedule"})) {
        migration.notes.push(format!(
            "note: taints may have kept {label} off some nodes, such as the control plane's, and no Nodes were read. Narrow nodeSelector to keep such nodes out"
        ));
    }
    let selected = selector(labels.clone(), expressions.clone());
    let selected = Vec::from_iter(nodes.into_iter().filter(|node| selects(&selected, node)));
    expressions.extend(exclude_tainted(daemon_set, selected, migration));
    let selector = selector(labels, expressions);
    if selector != json!({}) {
        migration.set("nodeSelector", selector);
    }
}

/// A selector that cannot be read selects every node, so that none goes unchecked.
fn selects(selector: &Value, node: &Value) -> bool {
    let selector = LabelSelector::deserialize(selector).ok().and_then(|it| Selector::try_from(it).ok());
    let labels = Deserialize::deserialize(&node["metadata"]["labels"]).unwrap_or_default();
    selector.is_none_or(|selector| selector.matches(&labels))
}

fn tolerates(pod: &Value, taint: &Value) -> bool {
    items(&pod["tolerations"]).iter().any(|toleration| {
        let covers = |field| ["", text(&taint[field])].contains(&text(&toleration[field]));
        let takes_value = toleration["operator"] == "Exists" || text(&toleration["value"]) == text(&taint["value"]);
        covers("key") && covers("effect") && takes_value
    })
}

/// Keelson's agent tolerates every taint, so only the selector can spare the nodes that the old tool never reached.
fn exclude_tainted(daemon_set: Install, mut nodes: Vec<&Value>, migration: &mut Migration) -> Option<Value> {
    let is_untolerated = |node: &&Value| {
        items(&node["spec"]["taints"]).iter().any(|taint| {
            let is_transient = TRANSIENT_TAINTS.iter().any(|prefix| text(&taint["key"]).starts_with(prefix));
            taint["effect"] != "PreferNoSchedule" && !is_transient && !tolerates(daemon_set.pod(), taint)
        })
    };
    let (role, label) = (CONTROL_PLANE_ROLES[0], daemon_set.label());
    let is_control_plane = |node: &&Value| node["metadata"]["labels"].get(role).is_some();
    let control_plane = Vec::from_iter(nodes.iter().copied().filter(is_control_plane));
    let excludes_control_plane = !control_plane.is_empty() && control_plane.iter().all(is_untolerated);
    if excludes_control_plane {
        nodes.retain(|node| !is_control_plane(node));
        migration.notes.push(format!("note: taints keep {label} off the control plane, so the policy leaves it out"));
    }
    let untolerated =
        Vec::from_iter(nodes.into_iter().filter(is_untolerated).map(|node| text(&node["metadata"]["name"])));
    if !untolerated.is_empty() {
        migration.only_observe(format!("taints keep {label} off {}, which nodeSelector selects", some_of(untolerated)));
    }
    excludes_control_plane.then(|| json!({"key": role, "operator": "DoesNotExist"}))
}
