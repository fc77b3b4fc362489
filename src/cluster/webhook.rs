//! What every admission webhook of Keelson's needs: a certificate, a registration, and a way to remove that.
//!
//! A webhook's registration, Service and ClusterRole all have its controller's name.

pub mod cleanup;
pub mod identity;
mod platform_edits;
pub mod registrar;

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::marks;
use serde_json::{Value, json};

pub fn secret_name(controller: &str) -> String {
    format!("{controller}-tls")
}

pub fn resume_command(controller: &str, namespace: &str) -> String {
    format!("kubectl -n {namespace} annotate secret {} {}-", secret_name(controller), marks::PAUSED)
}

/// How the API server calls the webhook: at `url`, or else by its Service.
pub fn client_config(controller: &str, namespace: &str, url: Option<&str>, path: &str, ca_bundle: &str) -> Value {
    let mut config = match url {
        Some(url) => json!({"url": format!("{}{path}", url.trim_end_matches('/'))}),
        None => json!({"service": {"namespace": namespace, "name": controller, "port": 443, "path": path}}),
    };
    config["caBundle"] = json!(BASE64_STANDARD.encode(ca_bundle));
    config
}
