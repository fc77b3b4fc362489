//! Which nodes a pod may run on, by its node selector, required node affinity and tolerations. Pure.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{NodeSelector, NodeSelectorRequirement, NodeSelectorTerm, Taint, Toleration};
use keelson_api::marks;
use serde::Deserialize;

/// Read from a pod's spec, or a template's.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Placement {
    pub node_selector: BTreeMap<String, String>,
    pub affinity: Affinity,
    pub tolerations: Vec<Toleration>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: Option<NodeSelector>,
}

fn is_met(requirement: &NodeSelectorRequirement, value: Option<&str>) -> bool {
    let values = requirement.values.as_deref().unwrap_or_default();
    let is_listed = value.is_some_and(|value| values.iter().any(|listed| listed == value));
    let numbers = || Some((value?.parse::<i64>().ok()?, values.first()?.parse::<i64>().ok()?));
    match requirement.operator.as_str() {
        "In" => is_listed,
        "NotIn" => !is_listed,
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        "Lt" => numbers().is_some_and(|(value, bound)| value < bound),
        // An operator of a later Kubernetes gets the benefit of the doubt.
        _ => true,
    }
}

impl Placement {
    /// Whether the node's labels and taints let the pod in. Taints that Kubernetes sets for a node's passing state,
    /// such as the cordon, are the caller's to judge.
    pub fn admits(&self, node: &kube::api::ObjectMeta, taints: &[Taint]) -> bool {
        let matches = |term: &NodeSelectorTerm| {
            let by_label = term.match_expressions.iter().flatten().map(|it| is_met(it, marks::label(node, &it.key)));
            let by_name = term.match_fields.iter().flatten().map(|it| is_met(it, node.name.as_deref()));
            by_label.chain(by_name).reduce(|a, b| a && b).unwrap_or(false)
        };
        let is_lasting =
            |taint: &&Taint| taint.effect != "PreferNoSchedule" && !taint.key.starts_with("node.kubernetes.io/");
        self.node_selector.iter().all(|(key, value)| marks::label(node, key) == Some(value))
            && self.affinity.node_affinity.required.iter().all(|it| it.node_selector_terms.iter().any(matches))
            && taints.iter().filter(is_lasting).all(|taint| self.tolerates(taint))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.tolerations.iter().any(|toleration| {
            let fits =
                |given: &Option<String>, actual: &str| given.as_deref().is_none_or(|it| it.is_empty() || it == actual);
            let same_value =
                toleration.value.as_deref().unwrap_or_default() == taint.value.as_deref().unwrap_or_default();
            fits(&toleration.key, &taint.key)
                && fits(&toleration.effect, &taint.effect)
                && (same_value || toleration.operator.as_deref().is_some_and(|operator| operator != "Equal"))
        })
    }

    pub fn tolerates_cordon(&self) -> bool {
        self.tolerates(&Taint { key: marks::CORDON_TAINT.into(), effect: "NoSchedule".into(), ..Taint::default() })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn a_node_must_match_the_selector_one_term_and_the_tolerations() {
        let node = serde_json::from_value(json!({"name": "n", "labels": {"pool": "a", "cores": "8"}})).unwrap();
        let admits = |spec: Value, taints: Value| {
            let taints: Vec<Taint> = serde_json::from_value(taints).unwrap();
            Placement::deserialize(spec).unwrap().admits(&node, &taints)
        };
        let terms = |terms| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
        let term =
            |part: &str, key, operator, value| json!({part: [{"key": key, "operator": operator, "values": [value]}]});
        let (gpu, none) = (json!([{"key": "gpu", "value": "x", "effect": "NoSchedule"}]), json!([]));
        for (spec, taints, expected) in [
            (json!({"nodeSelector": {"pool": "a"}}), &none, true),
            (json!({"nodeSelector": {"pool": "b"}}), &none, false),
            (
                terms(json!([
                    term("matchExpressions", "pool", "In", "b"),
                    term("matchExpressions", "cores", "Gt", "4")
                ])),
                &none,
                true,
            ),
            (terms(json!([term("matchFields", "metadata.name", "In", "other")])), &none, false),
            (terms(json!([{}])), &none, false),
            (json!({}), &gpu, false),
            (json!({"tolerations": [{"key": "gpu", "value": "y"}]}), &gpu, false),
            (json!({"tolerations": [{"operator": "Exists"}]}), &gpu, true),
            (json!({}), &json!([{"key": marks::CORDON_TAINT, "effect": "NoSchedule"}]), true),
        ] {
            assert_eq!(admits(spec.clone(), taints.clone()), expected, "{spec} {taints}");
        }
    }
}
