//! Ordinary admission webhooks, well and badly behaved, and the means to make them steps.

use std::{
    net::TcpListener,
    path::Path,
    sync::{Arc, Mutex},
};

use axum::{
    body::{Body, Bytes},
    extract::State,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use tokio::task::JoinSet;

use crate::{
    World,
    api::{Api, STEPS, items, text},
    process::free_port,
    tls::TlsListener,
    wait::until,
    workloads::merged,
    world::Operator,
};

/// The rules for creating one resource.
pub fn creating(resource: &str) -> Value {
    json!([{"apiGroups": [if resource == "jobs" { "batch" } else { "" }], "apiVersions": ["v1"], "resources": [resource], "operations": ["CREATE"]}])
}

/// The path says what it does: `append/WORD` to the annotation `trail`, `label/KEY/VALUE`, `script/NAME`,
/// `deny`, `warn`, or one of `hang`, `reset`, `garbage`, `error`, `wrong-uid`, `huge` and `bad-patch`.
pub struct StepServer {
    pub port: u16,
    pub url: String,
    pub ca_bundle: String,
    calls: Arc<Mutex<usize>>,
    /// Kept for the next server. Closing it would not free the port while a child that is being started has a copy.
    listener: TcpListener,
    server: JoinSet<std::io::Result<()>>,
}

impl StepServer {
    /// Its certificate is for loopback and for `names`. No other test gets its port after it is dropped.
    pub async fn start(address: &str, names: &[String]) -> Self {
        Self::serve(TcpListener::bind((address, free_port())).unwrap(), names)
    }

    /// On the same socket, with a certificate for loopback that the former `ca_bundle` does not verify.
    pub async fn with_new_authority(mut self) -> Self {
        self.server.shutdown().await;
        Self::serve(self.listener, &[])
    }

    fn serve(listener: TcpListener, names: &[String]) -> Self {
        listener.set_nonblocking(true).unwrap();
        let tcp = tokio::net::TcpListener::from_std(listener.try_clone().unwrap()).unwrap();
        let (address, keys) = (listener.local_addr().unwrap(), tempfile::tempdir().unwrap());
        let (calls, mut server) = (Arc::default(), JoinSet::new());
        let routes = axum::Router::new()
            .fallback(answer)
            .layer(axum::extract::DefaultBodyLimit::disable())
            .with_state(Arc::clone(&calls));
        server.spawn(axum::serve(TlsListener::new(tcp, keys.path(), names), routes).into_future());
        let ca_bundle = BASE64_STANDARD.encode(std::fs::read(keys.path().join("ca.crt")).unwrap());
        Self { port: address.port(), url: format!("https://{address}"), ca_bundle, calls, listener, server }
    }

    /// A step's spec: fail-closed, for new ConfigMaps, with `extra` merged in.
    pub fn step(&self, path: &str, extra: Value) -> Value {
        let webhook = json!({"url": format!("{}/{path}", self.url), "caBundle": self.ca_bundle});
        merged(json!({"rules": creating("configmaps"), "failurePolicy": "Fail", "webhook": webhook}), extra)
    }

    pub fn calls(&self) -> usize {
        *self.calls.lock().unwrap()
    }
}

fn patch(operations: Value) -> Value {
    json!({"patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(operations.to_string())})
}

/// Follows the JSON in the annotation `script.NAME`. Its `patch` is sent only once for an object. With `records`, each
/// call adds the labels and the spec that it saw to the annotation `seen`. Its `response` is merged in.
fn scripted(name: &str, object: &Value) -> Value {
    let (annotations, done) = (&object["metadata"]["annotations"], format!("done.{name}"));
    let script: Value = serde_json::from_str(text(&annotations[format!("script.{name}")])).unwrap_or_default();
    let annotate =
        |key: &str, value: &str| json!({"op": "add", "path": format!("/metadata/annotations/{key}"), "value": value});
    let mut operations = Vec::new();
    if annotations[&done].is_null() && !items(&script["patch"]).is_empty() {
        operations.extend_from_slice(items(&script["patch"]));
        operations.push(annotate(&done, ""));
    }
    if script["records"] == true {
        let seen =
            format!("{} {name}: {} {}", text(&annotations["seen"]), object["metadata"]["labels"], object["spec"]);
        operations.push(annotate("seen", &seen));
    }
    let response = json!(script["response"].as_object().cloned().unwrap_or_default());
    merged(patch(operations.into()), response)
}

async fn answer(State(calls): State<Arc<Mutex<usize>>>, uri: http::Uri, body: Bytes) -> (http::StatusCode, Body) {
    let review: Value = serde_json::from_slice(&body).unwrap();
    let metadata = &review["request"]["object"]["metadata"];
    // The controller manager makes one in every namespace, whenever it likes.
    *calls.lock().unwrap() += usize::from(metadata["name"] != "kube-root-ca.crt");
    let set = |part: &str, entry: Value| {
        patch(
            json!([{"op": "add", "path": format!("/metadata/{part}"), "value": merged(metadata[part].clone(), entry)}]),
        )
    };
    let extra = match uri.path().split('/').skip(1).collect::<Vec<_>>()[..] {
        ["append", word] => {
            set("annotations", json!({"trail": format!("{} {word}", text(&metadata["annotations"]["trail"])).trim()}))
        }
        ["label", key, value] => set("labels", json!({key: value})),
        ["script", name] => scripted(name, &review["request"]["object"]),
        ["deny"] => json!({"allowed": false, "status": {"code": 403, "message": "not on my watch"}}),
        ["warn"] => json!({"warnings": ["mind the gap"]}),
        ["wrong-uid"] => json!({"uid": "another"}),
        ["huge"] => json!({"padding": "x".repeat(8 << 20)}),
        ["bad-patch"] => patch(json!([{"op": "remove", "path": "/absent"}])),
        ["hang"] => std::future::pending().await,
        ["reset"] => {
            return (
                http::StatusCode::OK,
                Body::from_stream(futures::stream::iter([Err::<Bytes, _>(std::io::Error::other("reset"))])),
            );
        }
        ["garbage"] => return (http::StatusCode::OK, "<html>".into()),
        _ => return (http::StatusCode::INTERNAL_SERVER_ERROR, "out of order".into()),
    };
    let response = merged(json!({"uid": review["request"]["uid"], "allowed": true}), extra);
    (
        http::StatusCode::OK,
        json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
            .to_string()
            .into(),
    )
}

impl Api {
    /// Creates an object, and returns it or the whole Status of the refusal.
    pub async fn object_or_status(&self, path: &str, object: &Value) -> Value {
        let request = http::Request::post(path).header("content-type", "application/json");
        match self.client.request(request.body(object.to_string().into_bytes()).unwrap()).await {
            Ok(created) => created,
            Err(kube::Error::Api(status)) => json!(status),
            Err(error) => panic!("POST {path}: {error}"),
        }
    }

    /// Applies a step, and returns its status once that says whether this generation is in force.
    pub async fn step(&self, name: &str, spec: Value) -> Value {
        self.apply(json!({"apiVersion": "keelson.dev/v1alpha1", "kind": "AdmissionStep", "metadata": {"name": name}, "spec": spec})).await;
        until(&format!("the status of step {name}"), async || {
            let step = self.get(&format!("{STEPS}/{name}")).await;
            let is_settled = |active: &Value| {
                active["observedGeneration"] == step["metadata"]["generation"] && active["reason"] != "Registering"
            };
            items(&step["status"]["conditions"]).iter().any(is_settled).then(|| step["status"].clone())
        })
        .await
    }

    pub async fn active_step(&self, name: &str, spec: Value) {
        let status = self.step(name, spec).await;
        assert_eq!(status["conditions"][0]["status"], "True", "{status}");
    }
}

impl World {
    /// A replica that serves on `port`, and registers `registered_port` if it leads.
    pub fn spawn_admission(&self, kubeconfig: &Path, port: u16, registered_port: u16, flags: &[&str]) -> Operator {
        let (listen, url) = (
            format!("--webhook-listen=127.0.0.1:{port}"),
            format!("--webhook-url=https://127.0.0.1:{registered_port}"),
        );
        self.spawn_operator("admission", kubeconfig, &[&[listen.as_str(), &url], flags].concat())
    }

    /// A replica that leads and serves.
    pub async fn start_admission(&self, flags: &[&str]) -> Operator {
        let port = free_port();
        let operator = self.spawn_admission(&self.account("admission").await, port, port, flags);
        until("the admission controller", async || operator.is_ready() && operator.leads()).await;
        operator
    }
}

#[tokio::test]
async fn a_server_keeps_its_port_through_renewals_while_processes_start() {
    let _spawning = crate::process::keep_spawning();
    let mut server = StepServer::start("127.0.0.1", &[]).await;
    for _ in 0..300 {
        let (url, ca_bundle) = (server.url.clone(), server.ca_bundle.clone());
        server = server.with_new_authority().await;
        assert_eq!(server.url, url);
        assert_ne!(server.ca_bundle, ca_bundle);
    }
}
