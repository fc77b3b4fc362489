//! Which workloads a drain would take down or wait for today, and which of them a surge saves. Pure.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::NodeSpec;
use kube::api::ObjectMeta;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use super::vetoes::Surroundings;
use super::{registration::exempt_namespaces, summaries::is_draining, vetoes};
use crate::{
    cluster::meta::Meta,
    disruption::{
        constraints::SurgeConstraints,
        deployment::DeploymentPods,
        owner_kind::OwnerKind,
        pdb::{Pdb, covering},
        pod::Pod,
    },
};

const SPREAD: &str = "run two replicas on different nodes";

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PlannedNode {
    pub metadata: ObjectMeta,
    spec: NodeSpec,
}

/// One namespace, as it was listed.
#[derive(Default)]
pub struct NamespaceObjects {
    pub pods: Vec<Arc<Pod>>,
    /// By UID.
    pub replica_sets: BTreeMap<String, ObjectMeta>,
    /// Deployments and Rollouts, by UID.
    pub owners: BTreeMap<String, Value>,
    /// With every claim of the namespace.
    pub surroundings: Surroundings,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum DrainEffect {
    /// It has no available pod until a new one is ready.
    Down,
    /// Its budget holds the drain.
    Blocks,
    /// Nothing makes its pod again.
    Lost,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadAtRisk {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    /// Those whose drain has that effect.
    pub nodes: Vec<String>,
    pub today: DrainEffect,
    pub saved_by_surge: bool,
    /// Why a surge does not save it.
    pub reason: Option<String>,
    /// What would.
    pub change: Option<String>,
}

pub struct SurgePlanner<'a> {
    /// By name. Empty if they may not be read.
    pub nodes: &'a BTreeMap<String, PlannedNode>,
    /// Those that are drained together. Empty: each node by itself.
    pub drained: &'a [String],
    pub own_namespace: &'a str,
    pub timeout: Duration,
    pub now: Timestamp,
}

/// A workload's kind, name and UID.
type WorkloadKey<'a> = (&'a str, &'a str, &'a str);

impl NamespaceObjects {
    /// `None` for a pod that no drain evicts, or that runs to completion.
    fn workload_of<'a>(&'a self, pod: &'a Pod) -> Option<WorkloadKey<'a>> {
        if pod.daemon_set().is_some() || pod.is_mirror() || ["Never", "OnFailure"].contains(&&*pod.spec.restart_policy)
        {
            return None;
        }
        let Some(controller) = pod.controller() else { return Some(("Pod", pod.name(), pod.uid())) };
        let owners =
            self.replica_sets.get(&controller.uid).and_then(|replica_set| replica_set.owner_references.as_ref());
        let top = owners.into_iter().flatten().find(|owner| owner.controller == Some(true)).unwrap_or(controller);
        Some((&top.kind, &top.name, &top.uid))
    }
}

impl SurgePlanner<'_> {
    fn is_drained_with(&self, node: &str, first: &str) -> bool {
        node == first
            || self.drained.iter().any(|named| named == node)
            || self.nodes.get(node).is_some_and(|node| is_draining(&node.spec))
    }

    fn effect(&self, pod: &Pod, pods: &DeploymentPods, pdbs: &[Arc<Pdb>]) -> Option<DrainEffect> {
        let stands_in = |other: &Arc<Pod>| {
            pods.can_stand_in_after(other, self.now).is_some()
                && !self.is_drained_with(&other.spec.node_name, &pod.spec.node_name)
        };
        // A budget that is short of pods opens again by itself, or needs more than a surge.
        let never_opens = |pdb: &Pdb| pdb.is_exhausted() && pdb.status.desired_healthy >= pdb.status.expected_pods;
        if covering(pod, pdbs).any(never_opens) || covering(pod, pdbs).count() > 1 {
            Some(DrainEffect::Blocks)
        } else if pod.controller().is_none() {
            Some(DrainEffect::Lost)
        } else {
            (!pods.pods.iter().any(stands_in)).then_some(DrainEffect::Down)
        }
    }

    /// The reason and the change, unless a surge saves the pod.
    fn obstacle(
        &self,
        pod: &Pod,
        kind: &str,
        pods: &DeploymentPods,
        objects: &NamespaceObjects,
        effect: DrainEffect,
    ) -> Option<(String, &'static str)> {
        let usual = if effect == DrainEffect::Blocks { "let its budget allow one disruption" } else { SPREAD };
        if pod.controller().is_none() {
            return Some(("it has no controller".into(), "run it from a Deployment"));
        }
        if !OwnerKind::ALL.iter().any(|it| it.to_string() == kind) {
            return Some((format!("the pods of a {kind} cannot be surged"), usual));
        }
        if pods.is_gone {
            return Some((format!("its {kind} could not be read"), "run this with the right to list that kind"));
        }
        if exempt_namespaces(self.own_namespace).contains(&pod.namespace()) {
            return Some((format!("the webhook leaves {} alone", pod.namespace()), usual));
        }
        let Surroundings { namespace, pdbs, constraints } = &objects.surroundings;
        let claims = constraints.claims.iter().filter(|claim| pod.named_claims().any(|name| name == claim.name()));
        let constraints = SurgeConstraints {
            services: constraints.services.clone(),
            network_policies: constraints.network_policies.clone(),
            claims: claims.cloned().collect(),
        };
        let surroundings = Surroundings { namespace: namespace.clone(), pdbs: pdbs.clone(), constraints };
        if let Some(veto) = vetoes::veto(pod, pods, &surroundings, self.timeout) {
            return Some((veto.to_string(), veto.remedy()));
        }
        let could_take_it = |(name, node): (&String, &PlannedNode)| {
            !self.is_drained_with(name, &pod.spec.node_name)
                && pod.spec.placement.admits(&node.metadata, node.spec.taints.as_deref().unwrap_or_default())
        };
        (!self.nodes.is_empty() && !self.nodes.iter().any(could_take_it)).then(|| {
            (
                "no other node admits its pod, for which the drain would wait until the timeout".into(),
                "add such a node, unless an autoscaler will",
            )
        })
    }

    pub fn at_risk(&self, objects: &NamespaceObjects) -> Vec<WorkloadAtRisk> {
        let mut workloads: BTreeMap<WorkloadKey, Vec<Arc<Pod>>> = BTreeMap::new();
        for pod in objects.pods.iter().filter(|pod| pod.is_serving()) {
            objects.workload_of(pod).into_iter().for_each(|key| workloads.entry(key).or_default().push(pod.clone()));
        }
        let judge = |((kind, name, uid), serving): (WorkloadKey, Vec<Arc<Pod>>)| {
            let pods = DeploymentPods { pods: serving, ..DeploymentPods::of(objects.owners.get(uid), Vec::new()) };
            let asked =
                pods.pods.iter().filter(|pod| self.drained.is_empty() || self.drained.contains(&pod.spec.node_name));
            let hit = Vec::from_iter(
                asked.filter_map(|pod| Some((pod, self.effect(pod, &pods, &objects.surroundings.pdbs)?))),
            );
            let (first, today) = *hit.first()?;
            let obstacle = hit.iter().find_map(|(pod, effect)| self.obstacle(pod, kind, &pods, objects, *effect));
            let nodes = BTreeSet::from_iter(hit.iter().map(|(pod, _)| pod.spec.node_name.clone()));
            Some(WorkloadAtRisk {
                namespace: first.namespace().into(),
                kind: kind.into(),
                name: name.into(),
                nodes: nodes.into_iter().collect(),
                today,
                saved_by_surge: obstacle.is_none(),
                change: obstacle.as_ref().map(|(_, change)| (*change).into()),
                reason: obstacle.map(|(reason, _)| reason),
            })
        };
        workloads.into_iter().filter_map(judge).collect()
    }
}
