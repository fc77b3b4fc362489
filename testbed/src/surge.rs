//! Evictions, and what shows that the surge controller holds one.

use serde_json::{Value, json};

use crate::api::{Api, Refusal, name, text};

/// The API server names this webhook in every refusal that comes from it.
pub const WEBHOOK: &str = "evictions.surge.keelson.dev";
/// The label of a pod whose eviction the webhook holds.
pub const REQUESTED: &str = "keelson.dev/surge-requested";

/// `version` is that of the `policy` group, and `options` are DeleteOptions.
pub async fn evict(api: &Api, pod: &Value, version: &str, options: Value) -> Result<Value, Refusal> {
    let (namespace, name) = (text(&pod["metadata"]["namespace"]), name(pod));
    let eviction = json!({
        "apiVersion": format!("policy/{version}"), "kind": "Eviction",
        "metadata": {"name": name, "namespace": namespace}, "deleteOptions": options,
    });
    api.try_create(&format!("/api/v1/namespaces/{namespace}/pods/{name}/eviction"), eviction).await
}
