//! The ValidatingWebhookConfiguration, and the probe which shows that the API server reaches the webhook.
//!
//! Exemptions are written here and not only in the handler, so that they cost nothing while Keelson is down.

use k8s_openapi::api::core::v1::Pod;
use keelson_api::marks;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::NAME;
use crate::{
    cluster::{ApiError, Cluster, ResourceRef, webhook::client_config},
    http::ca::CaSet,
    text::digest,
};

/// No pod can have this name.
pub(super) const PROBE: &str = "keelson_probe";
const PROBE_ANSWER: &str = "Keelson's surge webhook is reachable";

pub fn exempt_namespaces(own_namespace: &str) -> [&str; 2] {
    ["kube-system", own_namespace]
}

/// Both surge by themselves.
pub(super) fn exempt_users(own_namespace: &str) -> [String; 2] {
    ["keelson-reboot", NAME].map(|account| format!("system:serviceaccount:{own_namespace}:{account}"))
}

pub(super) fn webhooks(own_namespace: &str, url: Option<&str>, ca_set: &CaSet) -> Value {
    let is_wanted =
        format!("request.name == '{PROBE}' || !(request.userInfo.username in {})", json!(exempt_users(own_namespace)));
    json!([{
        "name": "evictions.surge.keelson.dev",
        "clientConfig": client_config(NAME, own_namespace, url, &format!("/{}", ca_set.token()), &ca_set.bundle()),
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods/eviction"], "operations": ["CREATE"], "scope": "Namespaced"}],
        "namespaceSelector": {"matchExpressions": [
            {"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": exempt_namespaces(own_namespace)},
            {"key": marks::SURGE, "operator": "NotIn", "values": ["false"]},
        ]},
        "matchConditions": [{"name": "not-keelson", "expression": is_wanted}],
        "failurePolicy": "Ignore",
        "timeoutSeconds": 2,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "NoneOnDryRun",
    }])
}

/// It tells the leader which token the API server uses, and tells nobody the token.
pub(super) fn probe_answer(token: &str) -> String {
    format!("{PROBE_ANSWER} ({})", digest(&format!("probe {token}"), 8))
}

/// The webhook's answer to a dry run, if it gave one. The API server would not say that it failed open.
pub async fn probe(cluster: &Cluster) -> Result<Option<String>, ApiError> {
    // One of the two may have opted out.
    for namespace in ["default", "kube-public"] {
        let target = ResourceRef::all::<Pod>().within(namespace).named(PROBE).subresource("eviction");
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": PROBE, "namespace": namespace},
            "deleteOptions": {"dryRun": ["All"]},
        });
        let Err(error) = cluster.create::<IgnoredAny>(&target, &eviction).await else { continue };
        match error.status() {
            Some(status) if status.message.contains(PROBE_ANSWER) => return Ok(Some(status.message.clone())),
            _ if error.code() == 404 => {}
            _ => return Err(error),
        }
    }
    Ok(None)
}
