//! What Kubernetes does with pods: `web` has a budget, `solo` needs a surge, and `db` has a fixed name and a volume.

use std::{collections::BTreeMap, sync::Arc};

use keelson_api::{marks, workload::Workload};
use serde_json::json;

use super::{
    caches::{Object, SimCaches},
    timeline::{SECOND, Sim, Who},
};
use crate::{
    cluster::{meta::Meta, write::Write},
    disruption::{
        deployment::DeploymentPods,
        pdb::{Pdb, PdbSpec, PdbStatus},
        pod::Pod,
        surge::{NameAndUid, hash_of},
        workload::Owner,
    },
    reboot::{drain::owners::WorkloadState, schedule::idle_nodes::NodeIndex, turn::NodeWorkloads},
};

pub struct Workloads {
    /// Replicas by name, which is also the UID.
    pub wanted: BTreeMap<&'static str, i64>,
    pods_made: u32,
    is_due: bool,
}

pub fn app(pod: &Pod) -> &str {
    marks::label(&pod.metadata, "app").unwrap()
}

pub fn ready(seen: &SimCaches, name: &str) -> i64 {
    seen.pods.all().filter(|pod| app(pod) == name && pod.is_serving() && hash_of(pod).is_some()).count() as i64
}

impl Workloads {
    pub fn drawn(rng: &mut fastrand::Rng) -> Self {
        let wanted = [("web", 2), ("solo", 1), ("db", 1)].into_iter().filter(|_| rng.u8(..3) > 0).collect();
        Self { wanted, pods_made: 0, is_due: false }
    }

    pub fn pdbs(&self, truth: &SimCaches) -> Vec<Arc<Pdb>> {
        let Some(wanted) = self.wanted.get("web") else { return Vec::new() };
        let healthy = truth.pods.all().filter(|pod| app(pod) == "web" && pod.is_serving()).count() as i64;
        let metadata =
            kube::api::ObjectMeta { resource_version: Some(format!("{healthy}/{wanted}")), ..Default::default() };
        let spec = PdbSpec {
            selector: Some([("app", "web")].into_iter().collect()),
            unhealthy_pods: "AlwaysAllow".into(),
            has_max_unavailable: true,
            min_available: None,
        };
        let status = PdbStatus {
            observed_generation: 0,
            expected_pods: *wanted,
            current_healthy: healthy,
            desired_healthy: wanted - 1,
            disruptions_allowed: (healthy + 1 - wanted).max(0),
        };
        vec![Arc::new(Pdb { metadata, spec, status })]
    }

    pub fn owners(&self, truth: &SimCaches) -> BTreeMap<String, Owner> {
        let owner = |name: &&str| {
            let workload = Workload {
                name: (*name).into(),
                uid: (*name).into(),
                ready: ready(truth, name),
                ..Workload::default()
            };
            let deployment = (*name != "db").then(|| NameAndUid { name: (*name).into(), uid: (*name).into() });
            ((*name).into(), Owner { workload: Some(workload), deployment, ..Owner::default() })
        };
        self.wanted.keys().map(owner).collect()
    }

    pub fn deployments(&self, seen: &SimCaches) -> BTreeMap<String, DeploymentPods> {
        let deployment_pods = |(name, wanted): (&&str, &i64)| {
            let pods = seen.pods.all().filter(|pod| app(pod) == *name).cloned().collect();
            (
                (*name).into(),
                DeploymentPods { wanted: *wanted, allows_extra_pod: true, pods, ..DeploymentPods::default() },
            )
        };
        self.wanted.iter().map(deployment_pods).collect()
    }

    /// Without owners.
    pub fn workloads(&self, node: &str, seen: &SimCaches, truth: &SimCaches) -> NodeWorkloads {
        let state = |(name, wanted): (&&str, &i64)| {
            (
                (*name).into(),
                WorkloadState { wanted: Some(*wanted), available: ready(seen, name), ..WorkloadState::default() },
            )
        };
        NodeWorkloads {
            pods: seen.pods_on(node),
            pdbs: self.pdbs(truth),
            attached: seen.attachments.by_index(node).iter().map(|_| "disk".into()).collect(),
            states: self.wanted.iter().map(state).collect(),
            deployments: self.deployments(seen),
            ..NodeWorkloads::default()
        }
    }
}

impl Sim {
    /// A write of the operator's, which may be an eviction.
    pub fn serve(&mut self, who: Who, write: Write) -> Result<Object, u16> {
        if write.target.subresource != Some("eviction") {
            return self.write(who, write);
        }
        let pod = self.truth.pods.get("", write.target.name.as_ref().unwrap()).ok_or(404u16)?;
        let pdbs = self.workloads.pdbs(&self.truth);
        if write.body["deleteOptions"]["preconditions"]["uid"].as_str().is_some_and(|uid| uid != pod.uid()) {
            return Err(409);
        } else if pod.is_serving() && pdbs.iter().any(|it| it.covers(&pod) && it.status.disruptions_allowed == 0) {
            return Err(429);
        }
        self.judge_eviction(&pod);
        self.delete(Who::Kubernetes, "pods", pod.name(), false);
        Ok(Object::Pod(pod))
    }

    pub fn run_controllers_soon(&mut self) {
        if !self.workloads.wanted.is_empty() && !std::mem::replace(&mut self.workloads.is_due, true) {
            let lag = if self.chance(self.faults.bad_boots) { 0..200 * SECOND } else { 10..2 * SECOND };
            self.after(lag, |sim| {
                sim.workloads.is_due = false;
                sim.tend_pods();
                sim.workloads.wanted.clone().into_iter().for_each(|(name, wanted)| sim.tend_replicas(name, wanted));
            });
        }
    }

    fn tend_pods(&mut self) {
        for attachment in Vec::from_iter(self.truth.attachments.all().cloned()) {
            if !self.truth.pods_on(&attachment.spec.node_name).iter().any(|pod| app(pod) == "db") {
                self.delete(Who::Kubernetes, "volumeattachments", attachment.name(), false);
            }
        }
        for pod in Vec::from_iter(self.truth.pods.all().cloned()) {
            let is_running = self.hosts.iter().any(|host| host.name == pod.spec.node_name && host.is_up);
            let is_ready = self.truth.node(&pod.spec.node_name).is_some_and(|node| node.status.ready);
            if pod.is_terminating() && is_running {
                self.delete(Who::Kubernetes, "pods", pod.name(), true);
            } else if pod.status.ready != is_ready && (is_running || !is_ready) {
                let conditions = json!([{"type": "Ready", "status": if is_ready { "True" } else { "False" }}]);
                self.merge(
                    Who::Kubernetes,
                    "pods",
                    pod.name(),
                    json!({"status": {"phase": "Running", "conditions": conditions}}),
                );
            }
        }
    }

    fn tend_replicas(&mut self, name: &str, wanted: i64) {
        let is_counted = |pod: &&Arc<Pod>| app(pod) == name && hash_of(pod).is_some() && !pod.is_terminating();
        let pods: Vec<_> = self.truth.pods.all().filter(is_counted).cloned().collect();
        let open: Vec<_> = self.truth.nodes.all().filter(|node| node.is_available()).cloned().collect();
        if pods.len() as i64 > wanted {
            self.delete(Who::Kubernetes, "pods", pods.iter().min_by_key(|pod| pod.status.ready).unwrap().name(), false);
        } else if let Some(node) = self.rng.choice(&open).filter(|_| (pods.len() as i64) < wanted) {
            self.workloads.pods_made += u32::from(name != "db");
            let pod = format!("{name}-{}", if name == "db" { 0 } else { self.workloads.pods_made });
            if self.truth.pods.get("", &pod).is_some() {
                return;
            }
            let labels = json!({"app": name, marks::TEMPLATE_HASH: "h"});
            let metadata = json!({"name": pod, "labels": labels, "finalizers": ["kubelet"], "ownerReferences": owner_references(name)});
            let spec = json!({"nodeName": node.name()});
            self.create(Who::Kubernetes, "pods", json!({"metadata": metadata, "spec": spec}));
            if name == "db" {
                self.create(
                    Who::Kubernetes,
                    "volumeattachments",
                    json!({"metadata": {"name": node.name()}, "spec": spec}),
                );
            }
        }
    }
}

fn owner_references(name: &str) -> serde_json::Value {
    json!([{"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": name, "uid": name, "controller": true}])
}
