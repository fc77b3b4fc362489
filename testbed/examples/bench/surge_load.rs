//! Deployments with their ReplicaSets, ready pods and budgets, written as the control plane would leave them.
//!
//! The controller manager and the scheduler must be frozen. They would take many times as long to make the same.

use http::Method;
use keelson_testbed::{
    api::{Api, text},
    fake_nodes::node_name,
    workloads::merged,
};
use serde_json::{Value, json};

pub const REPLICAS: usize = 3;
const IMAGE: &str = "registry.example/shop/checkout-service:v1.24.3";
const STARTED: &str = "2026-01-01T00:00:00Z";

pub struct App {
    pub namespace: String,
    pub number: usize,
}

impl App {
    pub fn has_budget(&self) -> bool {
        self.number % 5 == 4
    }

    fn name(&self) -> String {
        format!("checkout-service-{}", self.number)
    }

    fn hash(&self) -> String {
        format!("{:010x}", 0x5d_4f8b_7c69 + self.number)
    }

    pub fn pod_name(&self, replica: usize) -> String {
        format!("{}-{}-x7k2{replica}", self.name(), self.hash())
    }

    /// Each replica has another.
    pub fn node(&self, replica: usize, nodes: usize) -> String {
        node_name((self.number * REPLICAS + replica) % nodes)
    }

    fn template(&self) -> Value {
        let labels = json!({
            "app.kubernetes.io/name": self.name(), "app.kubernetes.io/instance": format!("{}-production", self.name()),
            "app.kubernetes.io/version": "1.24.3", "app.kubernetes.io/managed-by": "Helm", "team": self.namespace,
        });
        let annotations = json!({
            "checksum/config": format!("{:064x}", self.number), "prometheus.io/scrape": "true", "prometheus.io/port": "9090",
        });
        let variable =
            |nth| json!({"name": format!("SETTING_{nth}"), "value": format!("https://service-{nth}.example")});
        let container = json!({
            "name": "app", "image": IMAGE, "env": Vec::from_iter((0..6).map(variable)), "ports": [{"name": "http", "containerPort": 8080}],
            "resources": {"requests": {"cpu": "100m", "memory": "256Mi"}, "limits": {"memory": "512Mi"}},
            "readinessProbe": {"httpGet": {"path": "/readyz", "port": "http"}},
        });
        json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": {"containers": [container]}})
    }

    pub async fn create(&self, api: &Api, nodes: usize) {
        let (name, namespace, template) = (self.name(), &self.namespace, self.template());
        let create = async |plural: &str, object: Value| {
            let made = api.try_create(&format!("/apis/apps/v1/namespaces/{namespace}/{plural}"), object).await.unwrap();
            let [kind, name, uid] = [&made["kind"], &made["metadata"]["name"], &made["metadata"]["uid"]].map(text);
            json!([{"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": uid, "controller": true, "blockOwnerDeletion": true}])
        };
        let send = async |method: Method, path: &str, body: &Value| {
            assert!(api.send_blindly(method, path, body).await, "{path} was refused");
        };
        let selector = json!({"matchLabels": {"app.kubernetes.io/name": name}});
        let spec = json!({"replicas": REPLICAS, "selector": selector, "template": template});
        let deployment = create("deployments", json!({"metadata": {"name": name}, "spec": spec})).await;

        let hash = json!({"pod-template-hash": self.hash()});
        let mut pod = merged(template, json!({"metadata": {"labels": hash}}));
        let metadata = json!({"name": format!("{name}-{}", self.hash()), "ownerReferences": deployment});
        let spec = merged(spec, json!({"selector": {"matchLabels": hash}, "template": pod}));
        pod["metadata"]["ownerReferences"] = create("replicasets", json!({"metadata": metadata, "spec": spec})).await;

        let pods = format!("/api/v1/namespaces/{namespace}/pods");
        for replica in 0..REPLICAS {
            pod["metadata"]["name"] = json!(self.pod_name(replica));
            pod["spec"]["nodeName"] = json!(self.node(replica, nodes));
            send(Method::POST, &pods, &pod).await;
            let path = format!("{pods}/{}/status", self.pod_name(replica));
            send(Method::PATCH, &path, &running(self.number * REPLICAS + replica)).await;
        }
        if self.has_budget() {
            let budgets = format!("/apis/policy/v1/namespaces/{namespace}/poddisruptionbudgets");
            let spec = json!({"selector": selector, "maxUnavailable": 1});
            send(Method::POST, &budgets, &json!({"metadata": {"name": name}, "spec": spec})).await;
            let status = json!({"status": {
                "observedGeneration": 1, "disruptionsAllowed": 1,
                "expectedPods": REPLICAS, "currentHealthy": REPLICAS, "desiredHealthy": REPLICAS - 1,
            }});
            send(Method::PATCH, &format!("{budgets}/{name}/status"), &status).await;
        }
    }
}

fn running(number: usize) -> Value {
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"]
        .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": STARTED}));
    let container = json!({
        "name": "app", "image": IMAGE, "imageID": format!("{IMAGE}@sha256:{:064x}", 1), "containerID": format!("containerd://{number:064x}"),
        "ready": true, "started": true, "restartCount": 0, "state": {"running": {"startedAt": STARTED}},
    });
    let address = format!("10.{}.{}.{}", 64 + (number >> 16), (number >> 8) & 255, number & 255);
    json!({"status": {"phase": "Running", "startTime": STARTED, "podIP": address, "conditions": conditions, "containerStatuses": [container]}})
}
