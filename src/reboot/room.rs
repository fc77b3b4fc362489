//! Whether another node could take a pod. Pure, and rougher than the scheduler: it knows requests, pod counts, node
//! selectors, taints, required node affinity and required pod anti-affinity, but not volumes, ports or spread.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::Taint, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use super::{objects::Node, placement::Placement};
use crate::{
    api::marks,
    json::{items, text},
};

const REQUIRED: &str = "requiredDuringSchedulingIgnoredDuringExecution";

type Amounts = BTreeMap<String, f64>;

fn quantity(text: &str) -> Option<f64> {
    const DECIMAL: [&str; 10] = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    const BINARY: [&str; 6] = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"];
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let place = |suffixes: &[&str]| {
        suffixes.iter().position(|suffix| *suffix == &text[number.len()..]).map(|place| place as i32)
    };
    let scale =
        place(&DECIMAL).map(|place| 1000f64.powi(place - 3)).or_else(|| Some(1024f64.powi(place(&BINARY)? + 1)))?;
    Some(number.parse::<f64>().ok()? * scale)
}

fn amounts(list: &Value) -> impl Iterator<Item = (String, f64)> {
    list.as_object().into_iter().flatten().filter_map(|(name, amount)| Some((name.clone(), quantity(text(amount))?)))
}

fn requests(pod: &Value) -> Amounts {
    let mut sum = Amounts::from([("pods".into(), 1.0)]);
    let (sidecars, first): (Vec<_>, Vec<_>) =
        items(&pod["spec"]["initContainers"]).iter().partition(|init| init["restartPolicy"] == "Always");
    for (name, amount) in items(&pod["spec"]["containers"])
        .iter()
        .chain(sidecars)
        .flat_map(|container| amounts(&container["resources"]["requests"]))
    {
        *sum.entry(name).or_default() += amount;
    }
    for (name, amount) in first.into_iter().flat_map(|init| amounts(&init["resources"]["requests"])) {
        sum.entry(name).and_modify(|sum| *sum = sum.max(amount)).or_insert(amount);
    }
    sum
}

fn has_labels(selector: Value, object: &Value) -> bool {
    let labels = object["metadata"]["labels"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (key.clone(), text(value).into()));
    let selector =
        serde_json::from_value::<LabelSelector>(selector).ok().and_then(|selector| Selector::try_from(selector).ok());
    selector.is_none_or(|selector| selector.matches(&labels.collect()))
}

fn admits(node: &Node, placement: &Placement) -> bool {
    let is_passed = |taint: &Taint| taint.effect == "PreferNoSchedule" || placement.tolerates(taint);
    node.is_available() && placement.admits(&node.metadata, &node.spec.taints) && node.spec.taints.iter().all(is_passed)
}

/// The cluster's nodes and running pods, as JSON.
pub struct Room<'a> {
    nodes: BTreeMap<&'a str, (Node, Amounts)>,
    /// By namespace.
    pods: BTreeMap<&'a str, Vec<&'a Value>>,
}

/// What a drain's earlier pods have taken, by node.
#[derive(Default)]
pub struct Taken<'a>(BTreeMap<&'a str, Amounts>);

impl<'a> Room<'a> {
    pub fn new(nodes: &'a [Value], pods: &'a [Value]) -> Self {
        let entry = |node: &'a Value| {
            (
                text(&node["metadata"]["name"]),
                (Node::deserialize(node).unwrap_or_default(), amounts(&node["status"]["allocatable"]).collect()),
            )
        };
        let mut room = Self { nodes: nodes.iter().map(entry).collect(), pods: BTreeMap::new() };
        for pod in pods.iter().filter(|pod| !matches!(text(&pod["status"]["phase"]), "Succeeded" | "Failed")) {
            room.pods.entry(text(&pod["metadata"]["namespace"])).or_default().push(pod);
            if let Some((_, free)) = room.nodes.get_mut(text(&pod["spec"]["nodeName"])) {
                requests(pod).into_iter().for_each(|(name, amount)| *free.entry(name).or_default() -= amount);
            }
        }
        room
    }

    /// The topology keys and values that the pod must stay out of.
    fn shunned(&self, pod: &'a Value) -> Vec<(&'a str, &str)> {
        let neighbours = || {
            self.pods
                .get(text(&pod["metadata"]["namespace"]))
                .into_iter()
                .flatten()
                .filter(|other| other["metadata"]["uid"] != pod["metadata"]["uid"])
        };
        let domains = |term: &'a Value| {
            let key = text(&term["topologyKey"]);
            let matching = neighbours()
                .filter(|other| term["labelSelector"].is_object() && has_labels(term["labelSelector"].clone(), other));
            matching.filter_map(move |other| {
                Some((key, marks::label(&self.nodes.get(text(&other["spec"]["nodeName"]))?.0.metadata, key)?))
            })
        };
        items(&pod["spec"]["affinity"]["podAntiAffinity"][REQUIRED]).iter().flat_map(domains).collect()
    }

    /// Finds the pod a place on another node, and notes it as taken.
    pub fn place(&self, pod: &'a Value, taken: &mut Taken<'a>) -> bool {
        let (needs, shunned) = (requests(pod), self.shunned(pod));
        let placement = Placement::deserialize(&pod["spec"]).unwrap_or_default();
        let found = self.nodes.iter().find(|(name, (node, free))| {
            let left = |resource: &String| {
                free.get(resource).unwrap_or(&0.0)
                    - taken.0.get(*name).and_then(|taken| taken.get(resource)).unwrap_or(&0.0)
            };
            pod["spec"]["nodeName"] != **name
                && needs.iter().all(|(resource, amount)| *amount == 0.0 || *amount <= left(resource) + 1e-9)
                && shunned.iter().all(|(key, value)| marks::label(&node.metadata, key) != Some(value))
                && admits(node, &placement)
        });
        found
            .map(|(name, _)| {
                needs.into_iter().for_each(|(resource, amount)| {
                    *taken.0.entry(name).or_default().entry(resource).or_default() += amount
                })
            })
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn quantities_read_in_every_spelling() {
        let read = ["250m", "2", "1Ki", "1.5Gi", "1e3", "1E", "x", "1Qi"].map(quantity);
        assert_eq!(
            read,
            [Some(0.25), Some(2.0), Some(1024.0), Some(1_610_612_736.0), Some(1000.0), Some(1e18), None, None]
        );
    }

    #[test]
    fn a_pod_needs_space_a_welcome_and_distance() {
        let node = |name: &str, taints: Value| {
            json!({
                "metadata": {"name": name, "labels": {"host": name}},
                "spec": {"taints": taints},
                "status": {"allocatable": {"cpu": "1", "pods": "9"}, "conditions": [{"type": "Ready", "status": "True"}]},
            })
        };
        let pod = |uid: &str, node: &str, cpu: &str| {
            json!({
                "metadata": {"uid": uid, "labels": {"app": "a"}},
                "spec": {"nodeName": node, "containers": [{"resources": {"requests": {"cpu": cpu}}}]},
            })
        };
        let nodes = [
            node("here", json!([])),
            node("there", json!([])),
            node("tainted", json!([{"key": "k", "effect": "NoSchedule"}])),
        ];
        let mut pods =
            [pod("1", "there", "500m"), pod("2", "here", "400m"), pod("3", "here", "400m"), pod("4", "here", "0")];
        pods[3]["spec"]["affinity"] = json!({"podAntiAffinity": {REQUIRED: [{"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "a"}}}]}});
        let (room, mut taken) = (Room::new(&nodes, &pods), Taken::default());
        assert_eq!([1, 2, 3].map(|index| room.place(&pods[index], &mut taken)), [true, false, false]);
    }
}
