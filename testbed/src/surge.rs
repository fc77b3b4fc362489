//! The surge controller as processes, and the evictions that it reviews.

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::{
    World,
    api::{Api, Refusal, name, text},
    process::free_port,
    wait::until,
    world::Operator,
};

pub const REGISTRATION: &str = "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/keelson-surge";
/// The API server names it in every refusal that comes from it.
pub const WEBHOOK: &str = "evictions.surge.keelson.dev";
/// The label of a pod whose eviction the webhook holds.
pub const REQUESTED: &str = "keelson.dev/surge-requested";

/// Starts replicas. There is no Service on loopback, so the API server calls only the one that `answers`.
pub struct Launcher<'a> {
    world: &'a World,
    account: PathBuf,
    port: u16,
    flags: Vec<String>,
}

impl<'a> Launcher<'a> {
    pub async fn new(world: &'a World, flags: &[String]) -> Self {
        Self { world, account: world.account("surge").await, port: free_port(), flags: flags.into() }
    }

    pub fn spawn(&self, answers: bool) -> Operator {
        let listen = format!("--webhook-listen=127.0.0.1:{}", if answers { self.port } else { free_port() });
        let url = format!("--webhook-url=https://127.0.0.1:{}", self.port);
        let flags = [&listen, &url].into_iter().chain(&self.flags).map(String::as_str);
        self.world.spawn_operator("surge", &self.account, &Vec::from_iter(flags))
    }

    /// A lone replica, once the API server calls it.
    pub async fn start(&self) -> Operator {
        let replica = self.spawn(true);
        until("the webhook", async || replica.is_ready() && is_reached(&replica)).await;
        replica
    }
}

/// Whether this replica leads, and the API server has called the webhook.
pub fn is_reached(replica: &Operator) -> bool {
    replica.metric("keelson_surge_webhook_reachable") == Some(1.0)
}

/// `version` is that of the `policy` group, and `options` are DeleteOptions.
pub async fn evict(api: &Api, pod: &Value, version: &str, options: Value) -> Result<Value, Refusal> {
    let (namespace, name) = (text(&pod["metadata"]["namespace"]), name(pod));
    let eviction = json!({
        "apiVersion": format!("policy/{version}"), "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace}, "deleteOptions": options,
    });
    api.try_create(&format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), eviction).await
}
