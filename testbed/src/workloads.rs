//! Workloads and Keelson's own resources, as tests need them.

use serde_json::{Value, json};

use crate::{
    World,
    api::{NODES, REQUESTS, text},
    wait::until,
};

/// Merges as a JSON merge patch does, without its deletions.
pub fn merged(mut base: Value, extra: Value) -> Value {
    match (&mut base, extra) {
        (Value::Object(base), Value::Object(extra)) => {
            for (key, value) in extra {
                let old = base.remove(&key).unwrap_or_default();
                base.insert(key, merged(old, value));
            }
        }
        (base, extra) => *base = extra,
    }
    base
}

pub fn deployment(app: &str, replicas: usize) -> Value {
    let spec = json!({"replicas": replicas, "selector": {"matchLabels": {"app": app}}, "template": pod_template(app)});
    json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": app}, "spec": spec})
}

pub fn job(app: &str, ttl_seconds: u32) -> Value {
    let template = merged(pod_template(app), json!({"spec": {"restartPolicy": "Never"}}));
    json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": app}, "spec": {"ttlSecondsAfterFinished": ttl_seconds, "template": template}})
}

pub fn config_map(name: &str, value: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": {"key": value}})
}

pub fn service(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": name}, "spec": {"selector": {"app": name}, "ports": [{"port": 80}]}})
}

pub fn pod_template(app: &str) -> Value {
    json!({"metadata": {"labels": {"app": app}}, "spec": {"containers": [{"name": "app", "image": "app"}]}})
}

/// A pod spec that the scheduler puts on this node whenever it can.
pub fn preferring(node: &str) -> Value {
    let term = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": term}]}}})
}

impl World {
    /// A Deployment, StatefulSet, ReplicaSet or DaemonSet with `app: NAME`, once all its pods are ready.
    pub async fn workload(&self, kind: &str, app: &str, replicas: usize, pod_spec: Value) -> String {
        let template = merged(pod_template(app), json!({"spec": pod_spec}));
        let mut spec = json!({"selector": {"matchLabels": {"app": app}}, "template": template});
        if kind != "DaemonSet" {
            spec["replicas"] = json!(replicas);
        }
        let workload = json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": app, "namespace": self.namespace}, "spec": spec});
        let path = crate::api::path_of(&self.api.apply(workload).await);
        let field = if kind == "DaemonSet" { "numberReady" } else { "readyReplicas" };
        until(&format!("{kind} {app}"), async || self.api.get(&path).await["status"][field] == replicas).await;
        path
    }

    /// A Deployment with `extra` merged into it, once all its pods are ready.
    pub async fn deploy(&self, app: &str, replicas: usize, extra: Value) -> String {
        let placed = merged(deployment(app, replicas), json!({"metadata": {"namespace": self.namespace}}));
        let path = crate::api::path_of(&self.api.apply(merged(placed, extra)).await);
        until(&format!("Deployment {app}"), async || self.api.get(&path).await["status"]["readyReplicas"] == replicas)
            .await;
        path
    }

    /// A running pod on a node, with no controller unless `extra` gives it one.
    pub async fn pod(&self, app: &str, node: &str, extra: Value) -> String {
        let placed = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": app, "namespace": self.namespace}, "spec": {"nodeName": node}});
        let path = crate::api::path_of(&self.api.apply(merged(merged(pod_template(app), placed), extra)).await);
        until(&format!("pod {app}"), async || self.api.get(&path).await["status"]["phase"] == "Running").await;
        path
    }

    /// A ready mirror pod in kube-system, as kubeadm makes them. Its `app` label is its name.
    pub async fn static_pod(&self, component: &str, node: &str) -> String {
        let (name, uid) =
            (format!("{component}-{node}"), self.api.get(&format!("{NODES}/{node}")).await["metadata"]["uid"].take());
        let metadata = json!({
            "namespace": "kube-system",
            "labels": {"component": component, "tier": "control-plane"},
            "annotations": {"kubernetes.io/config.mirror": "x"},
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": node, "uid": uid, "controller": true}],
        });
        self.pod(&name, node, json!({"metadata": metadata})).await
    }

    pub async fn pods(&self, app: &str) -> Vec<Value> {
        self.api.list(&format!("/api/v1/namespaces/{}/pods?labelSelector=app%3D{app}", self.namespace)).await
    }

    /// Ends a running pod as Succeeded or Failed.
    pub async fn finish_pod(&self, app: &str, phase: &str) {
        let pod =
            until("the pod", async || self.pods(app).await.pop().filter(|pod| pod["status"]["phase"] == "Running"))
                .await;
        let path = format!("/api/v1/namespaces/{}/pods/{}/status", self.namespace, crate::api::name(&pod));
        self.api.patch(&path, json!({"status": {"phase": phase}})).await;
    }

    /// A PodDisruptionBudget, once its controller has seen this version of it.
    pub async fn budget(&self, name: &str, app: &str, limit: Value) {
        let spec = merged(json!({"selector": {"matchLabels": {"app": app}}}), limit);
        let metadata = json!({"name": name, "namespace": self.namespace});
        let budget = self
            .api
            .apply(
                json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": metadata, "spec": spec}),
            )
            .await;
        let (path, generation) = (crate::api::path_of(&budget), &budget["metadata"]["generation"]);
        until(&format!("budget {name}"), async || {
            self.api.get(&path).await["status"]["observedGeneration"] == *generation
        })
        .await;
    }

    pub async fn policy(&self, name: &str, spec: Value) {
        self.api.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "RebootPolicy", "metadata": {"name": name}, "spec": spec})).await;
    }

    /// A node's NodeReboots.
    pub async fn requests(&self, node: &str) -> Vec<Value> {
        self.api.list(&format!("{REQUESTS}?fieldSelector=spec.nodeName%3D{node}")).await
    }

    /// Waits until one of the node's NodeReboots has this phase or this reason, and returns it.
    pub async fn reaches(&self, node: &str, state: &str) -> Value {
        until(&format!("{node} to reach {state}"), async || {
            let has_state = |request: &Value| {
                [&request["status"]["phase"], &request["status"]["reason"]].map(text).contains(&state)
                    && !crate::world::is_incidental(&request["status"])
            };
            self.requests(node).await.into_iter().find(has_state)
        })
        .await
    }
}
