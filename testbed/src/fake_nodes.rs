//! Thousands of nodes, whose kubelets and agents are all simulated in this process.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::{StreamExt, stream};
use http::Method;
use serde_json::{Value, json};
use tokio::{sync::Semaphore, task::JoinSet};

use crate::{
    World,
    api::{AGENTS, Api, NODES, REQUESTS, items, name, text},
    kubelet::container_status,
    pki::random_token,
};

const AT_ONCE: usize = 8;

#[derive(Default)]
struct Host {
    boot: u32,
    needs_reboot: bool,
    /// Its agent has reported.
    is_known: bool,
    pong: Value,
    claimed: Value,
}

struct Shared {
    api: Api,
    hosts: Mutex<BTreeMap<String, Host>>,
    boot_time: Duration,
    report_permits: Semaphore,
}

pub struct FakeNodes {
    shared: Arc<Shared>,
    tasks: JoinSet<()>,
}

pub fn node_name(number: usize) -> String {
    format!("aks-pool-{number:05}")
}

fn conditions() -> Value {
    let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
    let condition = |kind: &str| {
        json!({
            "type": kind, "status": if kind == "Ready" { "True" } else { "False" }, "reason": format!("Kubelet{kind}"),
            "message": "kubelet is posting its status", "lastHeartbeatTime": now, "lastTransitionTime": "2026-01-01T00:00:00Z",
        })
    };
    json!(["MemoryPressure", "DiskPressure", "PIDPressure", "Ready"].map(condition))
}

/// About 8 kB as it is stored, like a cloud's.
fn node(number: usize) -> Value {
    let (name, zone) = (node_name(number), format!("westeurope-{}", number % 3 + 1));
    let labels = json!({
        "kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64",
        "beta.kubernetes.io/os": "linux", "beta.kubernetes.io/arch": "amd64", "agentpool": "pool",
        "node.kubernetes.io/instance-type": "Standard_D16s_v5", "beta.kubernetes.io/instance-type": "Standard_D16s_v5",
        "topology.kubernetes.io/region": "westeurope", "topology.kubernetes.io/zone": zone,
        "failure-domain.beta.kubernetes.io/zone": zone, "topology.disk.csi.azure.com/zone": zone,
    });
    let annotations = json!({
        "node.alpha.kubernetes.io/ttl": "60", "volumes.kubernetes.io/controller-managed-attach-detach": "true",
        "csi.volume.kubernetes.io/nodeid": json!({"disk.csi.azure.com": name, "file.csi.azure.com": name}).to_string(),
    });
    let image = |nth| {
        let repository = format!("registry.example/team/service-{nth}");
        json!({"names": [format!("{repository}@sha256:{:064x}", nth), format!("{repository}:v1.2.{nth}")], "sizeBytes": 123_456_789})
    };
    let resources = json!({"cpu": "16", "memory": "65838412Ki", "pods": "250", "ephemeral-storage": "129886128Ki"});
    let status = json!({
        "capacity": resources, "allocatable": resources, "conditions": conditions(), "images": Vec::from_iter((0..22).map(image)),
        "addresses": [{"type": "InternalIP", "address": format!("10.0.{}.{}", number >> 8, number & 255)}, {"type": "Hostname", "address": name}],
        "nodeInfo": {
            "bootID": boot_id(0), "machineID": random_token(), "systemUUID": random_token(), "kernelVersion": "6.8.0-1030",
            "osImage": "Ubuntu 24.04 LTS", "containerRuntimeVersion": "containerd://2.0.0", "kubeletVersion": "v1.34.0",
        },
    });
    let spec = json!({"providerID": format!("azure:///subscriptions/{}/virtualMachines/{name}", random_token())});
    json!({"metadata": {"name": name, "labels": labels, "annotations": annotations}, "spec": spec, "status": status})
}

fn boot_id(boot: u32) -> String {
    format!("00000000-0000-4000-8000-{boot:012}")
}

impl Shared {
    async fn send_until_accepted(&self, method: Method, path: &str, body: Value) {
        crate::wait::until(path, async || self.api.send_blindly(method.clone(), path, &body).await).await;
    }

    fn host<T>(&self, node: &str, change: impl FnOnce(&mut Host) -> T) -> T {
        change(self.hosts.lock().unwrap().entry(node.into()).or_default())
    }

    async fn report(&self, node: &str) {
        let status = self.host(node, |host| {
            let need = if host.needs_reboot { "Required" } else { "NotRequired" };
            let message = if host.needs_reboot { "/run/reboot-required exists" } else { "" };
            json!({
                "running": true, "version": "0.1.0", "bootID": boot_id(host.boot), "bootedAt": "2026-01-01T00:00:00Z",
                "need": need, "message": message, "triggers": [{"name": "sentinel", "need": need, "message": message}],
                "pong": host.pong, "claim": host.claimed.is_string().then(|| json!({"turn": host.claimed, "attempts": 1})),
            })
        });
        let path = format!("{AGENTS}/{node}/status");
        while !self.api.send_blindly(Method::PATCH, &path, &json!({"status": status})).await {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }

    async fn run_agent(self: Arc<Self>, object: Value) {
        let (node, spec) = (name(&object), &object["spec"]);
        let (must_report, reboots) = self.host(node, |host| {
            let reboots = text(&spec["order"]["bootID"]) == boot_id(host.boot) && host.claimed != spec["turn"];
            if reboots {
                host.claimed = spec["turn"].clone();
            }
            let is_pinged = std::mem::replace(&mut host.pong, spec["ping"].clone()) != spec["ping"];
            (!std::mem::replace(&mut host.is_known, true) || is_pinged || reboots, reboots)
        });
        if must_report {
            let _permit = self.report_permits.acquire().await;
            self.report(node).await;
        }
        if reboots {
            self.reboot(node).await;
            self.report(node).await;
        }
    }

    async fn reboot(&self, node: &str) {
        tokio::time::sleep(self.boot_time).await;
        let boot = self.host(node, |host| {
            (host.boot, host.needs_reboot) = (host.boot + 1, false);
            host.boot
        });
        let status = json!({"status": {"nodeInfo": {"bootID": boot_id(boot)}, "conditions": conditions()}});
        let path = format!("{NODES}/{node}/status");
        assert!(self.api.send_blindly(Method::PATCH, &path, &status).await);
    }

    async fn start_pod(&self, pod: &Value) {
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"]
            .map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
        let containers = items(&pod["spec"]["containers"]).iter().map(|spec| container_status(spec, true, false, &now));
        let patch = json!({"status": {"phase": "Running", "conditions": conditions, "containerStatuses": Vec::from_iter(containers)}});
        let path = format!("/api/v1/namespaces/{}/pods/{}", text(&pod["metadata"]["namespace"]), name(pod));
        while !self.api.send_blindly(Method::PATCH, &format!("{path}/status"), &patch).await {
            if self.api.try_get(&path).await.is_err_and(|refusal| refusal.code == 404) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    }
}

impl FakeNodes {
    /// Two cores cannot bear thousands of node Leases or DaemonSet pods, so this cluster has neither.
    pub fn start(world: &mut World, boot_time: Duration) -> Self {
        world.discard_plane_afterwards();
        world.plane().kubectl(&["delete", "daemonsets,deployments", "--all", "--namespace=keelson-system"]).unwrap();
        world.plane().restart("kube-controller-manager", "--controllers=*,-node-lifecycle-controller").unwrap();
        let report_permits = Semaphore::new(2 * AT_ONCE);
        let shared = Arc::new(Shared { api: world.api.clone(), hosts: Mutex::default(), boot_time, report_permits });
        let (mut agents, for_task) = (JoinSet::new(), shared.clone());
        agents.spawn(async move {
            let (mut changes, mut runs) = (for_task.api.watch("keelson.dev/v1alpha1", "nodeagents"), JoinSet::new());
            while let Some((object, _)) = changes.next().await {
                runs.spawn(for_task.clone().run_agent(object));
                while runs.try_join_next().is_some() {}
            }
        });
        Self { shared, tasks: agents }
    }

    /// Each node comes with this many finished NodeReboots.
    pub async fn add(&self, numbers: std::ops::Range<usize>, history: usize) {
        let shared = &self.shared;
        let add = async |number| {
            shared.send_until_accepted(Method::POST, NODES, node(number)).await;
            for nth in 1..=history {
                let (node, day) = (node_name(number), format!("2026-01-{nth:02}"));
                let metadata = json!({"name": format!("{node}-{nth}"), "labels": {"keelson.dev/automatic": "true"}});
                let spec = json!({"nodeName": node, "reason": "/run/reboot-required exists"});
                let request = json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "NodeReboot", "metadata": metadata, "spec": spec});
                shared.send_until_accepted(Method::POST, REQUESTS, request).await;
                let status = json!({
                    "phase": "Succeeded", "reason": "Rebooted", "policy": "all", "nodeUID": boot_id(0),
                    "message": format!("{node} rebooted into boot {}, is Ready, and its workloads are back", boot_id(0)),
                    "startedAt": format!("{day}T00:00:00Z"), "finishedAt": format!("{day}T00:01:00Z"),
                });
                let path = format!("{REQUESTS}/{node}-{nth}");
                shared.send_until_accepted(Method::PATCH, &format!("{path}/status"), json!({"status": status})).await;
            }
        };
        stream::iter(numbers).for_each_concurrent(AT_ONCE, add).await;
    }

    /// Lets these nodes take pods, which no kubelet starts or ends.
    pub async fn accept_pods(&self, world: &World, numbers: std::ops::Range<usize>) {
        world.kubelet_task.abort();
        // The node lifecycle controller, which is off, would take the not-ready taint off a new node.
        let untaint = async |number| {
            let path = format!("{NODES}/{}", node_name(number));
            self.shared.send_until_accepted(Method::PATCH, &path, json!({"spec": {"taints": null}})).await;
        };
        stream::iter(numbers).for_each_concurrent(AT_ONCE, untaint).await;
    }

    /// Lets these nodes take pods, and makes each pod ready as soon as it is bound.
    ///
    /// Only pending pods are watched, which is what makes tens of thousands affordable. So nobody finishes a pod's
    /// termination, and pods must have a grace period of zero.
    pub async fn run_pods(&mut self, world: &World, numbers: std::ops::Range<usize>) {
        self.accept_pods(world, numbers).await;
        let shared = self.shared.clone();
        // Keelson's own pods have a grace period, so only a kubelet can end them.
        let api = shared.api.clone();
        self.tasks.spawn(async move {
            let mut pods = api.watch_where("v1", "pods", "metadata.namespace=keelson-system");
            while let Some((pod, is_gone)) = pods.next().await {
                if !is_gone && pod["metadata"]["deletionTimestamp"].is_string() {
                    api.delete(&format!("/api/v1/namespaces/keelson-system/pods/{}", name(&pod))).await;
                }
            }
        });
        self.tasks.spawn(async move {
            let mut pending = shared.api.watch_where("v1", "pods", "status.phase=Pending,spec.nodeName!=");
            let (mut starts, permits) = (JoinSet::new(), Arc::new(Semaphore::new(2 * AT_ONCE)));
            while let Some((pod, is_gone)) = pending.next().await {
                if !is_gone {
                    let (shared, permits) = (shared.clone(), permits.clone());
                    starts.spawn(async move {
                        let _permit = permits.acquire().await;
                        shared.start_pod(&pod).await;
                    });
                }
                while starts.try_join_next().is_some() {}
            }
        });
    }

    /// With no order and no agent. Returns once the Node shows its new boot id.
    pub async fn reboot(&self, number: usize) {
        self.shared.reboot(&node_name(number)).await;
    }

    pub async fn need_reboot(&self, numbers: std::ops::Range<usize>) {
        let report = async |number| {
            self.shared.host(&node_name(number), |host| host.needs_reboot = true);
            self.shared.report(&node_name(number)).await;
        };
        stream::iter(numbers).for_each_concurrent(AT_ONCE, report).await;
    }

    /// The status that a kubelet posts although nothing has changed.
    pub async fn heartbeat(&self, number: usize) {
        let path = format!("{NODES}/{}/status", node_name(number));
        self.shared.send_until_accepted(Method::PATCH, &path, json!({"status": {"conditions": conditions()}})).await;
    }
}
