//! Objects for the tests of pure decisions.

use std::sync::Arc;

use keelson_api::{RebootPolicy, marks};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{
    model::{
        ledger::Ledger, objects::Node, policy::Policies, templates::JobTemplates, upgrade::Upgrades, verify::Verifier,
    },
    schedule::{
        fleet::Fleet,
        pass::Pass,
        queue::{QueueEntry, QueueState},
    },
};
use crate::{cluster::meta::Meta, testing::NOW};

fn object<K: DeserializeOwned>(name: &str, mut body: Value) -> K {
    body["metadata"] = json!({"name": name, "uid": format!("uid-{name}")});
    serde_json::from_value(body).unwrap()
}

pub fn node(name: &str) -> Node {
    object(name, json!({"status": {"conditions": [{"type": "Ready", "status": "True"}], "nodeInfo": {"bootID": "1"}}}))
}

pub fn control_plane(mut node: Node) -> Node {
    node.metadata.labels = Some([(marks::CONTROL_PLANE_ROLES[0].into(), String::new())].into());
    node
}

pub fn policy(name: &str, spec: Value) -> Arc<RebootPolicy> {
    object(name, json!({"spec": spec}))
}

/// The NodeUpgrade `u`, with this merged into its spec, and the PodTemplate `install`.
pub fn upgrades(change: Value) -> Upgrades {
    let mut spec = json!({"run": {"podTemplate": "install"}});
    json_patch::merge(&mut spec, &change);
    let verifier = Verifier::default().for_sources(spec["verify"].as_str().into_iter());
    Upgrades::parse(vec![object("u", json!({"spec": spec}))], templates(), &verifier)
}

pub fn templates() -> JobTemplates {
    JobTemplates::of(vec![object("install", json!({"template": {}}))])
}

/// Every node has a running agent and a person's request.
pub fn fleet(nodes: Vec<Node>, policies: Vec<Arc<RebootPolicy>>) -> Fleet {
    let agent = |node: &Node| {
        object(node.name(), json!({"spec": {"nodeUID": node.uid()}, "status": {"running": true, "bootID": "1"}}))
    };
    let request = |node: &Node| object(&format!("r-{}", node.name()), json!({"spec": {"nodeName": node.name()}}));
    let (agents, requests) = (nodes.iter().map(agent).collect(), nodes.iter().map(request).collect());
    let pdb_usages = nodes.iter().map(|node| (node.name().into(), Arc::default())).collect();
    let (nodes, policies) = (nodes.into_iter().map(Arc::new).collect(), Policies::parse(policies, &[]));
    Fleet { pdb_usages, ..Fleet::new(nodes, agents, requests, policies, Ledger::default()) }
}

pub fn give_slots(fleet: &mut Fleet, nodes: &[String]) {
    let slot =
        |name| json!({"turn": name, "nodeName": name, "requestUID": format!("uid-r-{name}"), "policyUID": "uid-p"});
    let slots: Map<_, _> = nodes.iter().map(|name| (format!("uid-{name}"), slot(name))).collect();
    fleet.ledger = Ledger(Some(object("cluster", json!({"spec": {"slots": slots}}))));
}

/// Of each entry in the queue.
pub fn states(fleet: &Fleet) -> Vec<&'static str> {
    let reason = |entry: &QueueEntry| match &entry.state {
        QueueState::Starts => "Starts",
        QueueState::Held(blocker) => blocker.reason.into(),
        QueueState::SetBack => "SetBack",
        QueueState::Undecided => "Undecided",
    };
    Pass::new(fleet, NOW).queue().iter().map(reason).collect()
}
