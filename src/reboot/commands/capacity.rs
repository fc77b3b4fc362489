//! Whether another node could take a pod. Pure, and rougher than the scheduler: it knows requests, pod counts, node
//! selectors, taints, required node affinity and required pod anti-affinity, but not volumes, ports or spread.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{self as core, Container, PodAffinityTerm, Taint},
    apimachinery::pkg::api::resource::Quantity,
};
use keelson_api::marks;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::json;

use crate::{
    cluster::meta::{Meta, selects},
    disruption::placement::Placement,
    reboot::model::objects::Node,
};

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

fn amounts(list: Option<&BTreeMap<String, Quantity>>) -> impl Iterator<Item = (String, f64)> {
    list.into_iter().flatten().filter_map(|(name, amount)| Some((name.clone(), quantity(&amount.0)?)))
}

fn requests_of(container: &Container) -> impl Iterator<Item = (String, f64)> {
    amounts(container.resources.as_ref().and_then(|resources| resources.requests.as_ref()))
}

fn requests(pod: &core::Pod) -> Amounts {
    let mut sum = Amounts::from([("pods".into(), 1.0)]);
    let init_containers = pod.spec.iter().flat_map(|spec| spec.init_containers.iter().flatten());
    let (sidecars, first): (Vec<_>, Vec<_>) =
        init_containers.partition(|init| init.restart_policy.as_deref() == Some("Always"));
    for (name, amount) in pod.spec.iter().flat_map(|spec| &spec.containers).chain(sidecars).flat_map(requests_of) {
        *sum.entry(name).or_default() += amount;
    }
    for (name, amount) in first.into_iter().flat_map(requests_of) {
        sum.entry(name).and_modify(|sum| *sum = sum.max(amount)).or_insert(amount);
    }
    sum
}

fn node_name(pod: &core::Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

pub fn phase(pod: &core::Pod) -> &str {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or_default()
}

fn anti_affinity(pod: &core::Pod) -> Option<&[PodAffinityTerm]> {
    let anti_affinity = pod.spec.as_ref()?.affinity.as_ref()?.pod_anti_affinity.as_ref()?;
    anti_affinity.required_during_scheduling_ignored_during_execution.as_deref()
}

fn admits(node: &Node, placement: &Placement) -> bool {
    let is_passed = |taint: &Taint| taint.effect == "PreferNoSchedule" || placement.tolerates(taint);
    node.is_available() && placement.admits(&node.metadata, &node.spec.taints) && node.spec.taints.iter().all(is_passed)
}

/// The cluster's nodes, with what is free on each, and its running pods.
pub struct Capacity<'a> {
    nodes: BTreeMap<&'a str, (Node, Amounts)>,
    /// By namespace.
    pods: BTreeMap<&'a str, Vec<&'a core::Pod>>,
}

/// What a drain's earlier pods have taken, by node.
#[derive(Default)]
pub struct Reserved<'a>(BTreeMap<&'a str, Amounts>);

impl<'a> Capacity<'a> {
    pub fn new(nodes: &'a [core::Node], pods: &'a [core::Pod]) -> Self {
        let entry = |node: &'a core::Node| {
            let allocatable = amounts(node.status.as_ref().and_then(|status| status.allocatable.as_ref()));
            (node.name(), (Node::deserialize(json!(node)).unwrap_or_default(), allocatable.collect()))
        };
        let mut capacity = Self { nodes: nodes.iter().map(entry).collect(), pods: BTreeMap::new() };
        for pod in pods.iter().filter(|pod| !matches!(phase(pod), "Succeeded" | "Failed")) {
            capacity.pods.entry(pod.namespace()).or_default().push(pod);
            if let Some((_, free)) = capacity.nodes.get_mut(node_name(pod)) {
                requests(pod).into_iter().for_each(|(name, amount)| *free.entry(name).or_default() -= amount);
            }
        }
        capacity
    }

    /// The topology keys and values that the pod's anti-affinity keeps it out of.
    fn forbidden_domains(&self, pod: &'a core::Pod) -> Vec<(&'a str, &str)> {
        let mut domains = Vec::new();
        for term in anti_affinity(pod).unwrap_or_default() {
            let Some(selector) = term.label_selector.clone() else { continue };
            let (key, selector) = (term.topology_key.as_str(), Selector::try_from(selector).unwrap_or_default());
            let others = self.pods.get(pod.namespace()).into_iter().flatten().filter(|other| other.uid() != pod.uid());
            let nodes = others
                .filter(|other| selects(&selector, &other.metadata))
                .filter_map(|other| self.nodes.get(node_name(other)));
            domains.extend(nodes.filter_map(|(node, _)| Some((key, marks::label(&node.metadata, key)?))));
        }
        domains
    }

    /// Finds the pod a place on another node, and notes it as taken.
    pub fn place(&self, pod: &'a core::Pod, taken: &mut Reserved<'a>) -> bool {
        let (needs, forbidden) = (requests(pod), self.forbidden_domains(pod));
        let placement = Placement::deserialize(json!(pod.spec)).unwrap_or_default();
        let found = self.nodes.iter().find(|(name, (node, free))| {
            let left = |resource: &String| {
                free.get(resource).unwrap_or(&0.0)
                    - taken.0.get(*name).and_then(|taken| taken.get(resource)).unwrap_or(&0.0)
            };
            node_name(pod) != **name
                && needs.iter().all(|(resource, amount)| *amount == 0.0 || *amount <= left(resource) + 1e-9)
                && forbidden.iter().all(|(key, value)| marks::label(&node.metadata, key) != Some(value))
                && admits(node, &placement)
        });
        let Some((name, _)) = found else { return false };
        for (resource, amount) in needs {
            *taken.0.entry(name).or_default().entry(resource).or_default() += amount;
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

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
    fn a_pod_needs_free_resources_tolerated_taints_and_its_anti_affinity() {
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
        pods[3]["spec"]["affinity"] = json!({"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": "host", "labelSelector": {"matchLabels": {"app": "a"}}}]}});
        let (nodes, pods) =
            (nodes.map(|it| serde_json::from_value(it).unwrap()), pods.map(|it| serde_json::from_value(it).unwrap()));
        let (room, mut taken) = (Capacity::new(&nodes, &pods), Reserved::default());
        assert_eq!([1, 2, 3].map(|index| room.place(&pods[index], &mut taken)), [true, false, false]);
    }
}
