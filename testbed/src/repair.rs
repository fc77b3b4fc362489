//! NodePowers, the power controller, and simulated hosts that die.

use std::sync::Arc;

use futures::FutureExt;
use http::Method;
use serde_json::{Value, json};

use crate::{
    World,
    api::{Api, POWERS, items},
    bmc::{Bmc, PASSWORD, USERNAME},
    machine::Machine,
    wait::until,
    workloads::merged,
    world::Operator,
};

pub const OUT_OF_SERVICE: &str = "node.kubernetes.io/out-of-service";

pub fn is_out_of_service(node: &Value) -> bool {
    items(&node["spec"]["taints"]).iter().any(|taint| taint["key"] == OUT_OF_SERVICE)
}

/// The part of a policy that power-cycles a node as soon as it is Unknown, with this merged into `repair`.
pub fn power_cycling(repair: Value) -> Value {
    let conditions = [json!({"type": "Ready", "status": "Unknown", "action": "PowerCycle"})];
    json!({"repair": merged(json!({"conditions": conditions}), repair)})
}

impl Api {
    pub async fn bmc_secret(&self, name: &str, password: &str) {
        let (metadata, data) =
            (json!({"name": name, "namespace": "keelson-power"}), json!({"username": USERNAME, "password": password}));
        self.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": data})).await;
    }

    /// With the right credentials, unless `redfish` names another Secret.
    pub async fn node_power(&self, node: &str, redfish: Value) {
        self.bmc_secret("bmc", PASSWORD).await;
        let spec = json!({"redfish": merged(json!({"credentialsSecret": "bmc"}), redfish)});
        self.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "NodePower", "metadata": {"name": node}, "spec": spec})).await;
    }

    /// Waits until a condition of the NodePower, or its cycle, has this reason or stage. Returns that one's message.
    pub async fn power_reaches(&self, node: &str, state: &str) -> String {
        until(&format!("NodePower {node} to reach {state}"), async || {
            let power = self.get(&format!("{POWERS}/{node}")).await;
            let status =
                Some(&power["status"]).filter(|it| it["observedGeneration"] == power["metadata"]["generation"])?;
            let mut parts = items(&status["conditions"]).iter().chain([&status["cycle"]]);
            parts.find(|it| it["reason"] == state || it["stage"] == state)?["message"].as_str().map(String::from)
        })
        .await
    }
}

impl Machine {
    pub fn uuid(&self) -> String {
        let name = self.name.bytes().fold(0_u64, |sum, byte| sum.wrapping_mul(257).wrapping_add(byte.into()));
        format!("4c4c4544-0042-3510-8052-{:012x}", name & 0xffff_ffff_ffff)
    }

    /// Until its next boot.
    pub async fn set_condition(&self, api: &Api, kind: &str, status: &str) {
        let now = jiff::Timestamp::now().strftime("%FT%TZ").to_string();
        let patch = json!({"status": {"conditions": [{"type": kind, "status": status, "lastTransitionTime": now}]}});
        let path = format!("{}/status", self.path());
        api.send(Method::PATCH, &path, "application/strategic-merge-patch+json", &patch).await.unwrap();
    }

    /// It stops with its power on, and Kubernetes notices at once.
    pub async fn hang(&self, api: &Api) {
        self.power_off();
        self.set_condition(api, "Ready", "Unknown").await;
    }

    pub async fn start_bmc(self: &Arc<Self>, tls: Option<&std::path::Path>) -> Bmc {
        let machine = self.clone();
        let switch = move |is_on: bool| {
            let machine = machine.clone();
            async move { if is_on { machine.boot(true).await } else { machine.power_off() } }.boxed()
        };
        Bmc::start("127.0.0.1", tls, &self.uuid(), Arc::new(switch)).await
    }
}

impl World {
    /// A management controller for the machine, and a NodePower for that.
    pub async fn add_bmc(&self, number: usize) -> Bmc {
        let bmc = self.node(number).start_bmc(None).await;
        self.api.node_power(&self.node(number).name, json!({"url": bmc.url})).await;
        bmc
    }

    pub async fn start_power_controller(&self) -> Operator {
        let operator = self.spawn_operator("power", &self.account("power").await, &[]);
        operator.process.logged("leading").await;
        operator
    }
}
