//! The API server as paths and JSON. The plain methods panic on a refusal; `send` hands it back.

use std::path::Path;

use futures::{Stream, StreamExt};
use http::Method;
use kube::{
    api::{ApiResource, DynamicObject},
    config::{KubeConfigOptions, Kubeconfig},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};

pub const NODES: &str = "/api/v1/nodes";
pub const POLICIES: &str = "/apis/keelson.dev/v1alpha1/rebootpolicies";
pub const REQUESTS: &str = "/apis/keelson.dev/v1alpha1/nodereboots";
pub const UPGRADES: &str = "/apis/keelson.dev/v1alpha1/nodeupgrades";
pub const POWERS: &str = "/apis/keelson.dev/v1alpha1/nodepowers";
pub const JOBS: &str = "/apis/batch/v1/namespaces/keelson-jobs/jobs";
pub const TEMPLATES: &str = "/api/v1/namespaces/keelson-jobs/podtemplates";
pub const RULES: &str = "/apis/keelson.dev/v1alpha1/readinessrules";
pub const PROVIDERS: &str = "/apis/keelson.dev/v1alpha1/cloudproviders";
pub const STEPS: &str = "/apis/keelson.dev/v1alpha1/admissionsteps";
pub const WEBHOOKS: &str = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
pub const SURGE_REGISTRATION: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations/keelson-surge";
pub const AGENTS: &str = "/apis/keelson.dev/v1alpha1/nodeagents";
pub const LEDGERS: &str = "/apis/keelson.dev/v1alpha1/rebootledgers";
pub const ATTACHMENTS: &str = "/apis/storage.k8s.io/v1/volumeattachments";
pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/keelson-system/leases";

#[derive(Debug)]
pub struct Refusal {
    /// 0 if the server was not reached.
    pub code: u16,
    pub message: String,
}

#[derive(Clone)]
pub struct Api {
    pub(crate) client: kube::Client,
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap_or_default()
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The object's URL, for kinds with a regular plural.
pub fn path_of(object: &Value) -> String {
    let (api_version, kind) = (text(&object["apiVersion"]), text(&object["kind"]).to_lowercase());
    let plural = match (kind.strip_suffix('y'), kind.ends_with('s')) {
        (Some(stem), _) => format!("{stem}ies"),
        (None, true) => format!("{kind}es"),
        (None, false) => format!("{kind}s"),
    };
    let namespace = object["metadata"]["namespace"].as_str().map(|namespace| format!("/namespaces/{namespace}"));
    let root = if api_version.contains('/') { "apis" } else { "api" };
    format!("/{root}/{api_version}{}/{plural}/{}", namespace.unwrap_or_default(), name(object))
}

impl Api {
    pub async fn connect(kubeconfig: &Path) -> Self {
        let file = Kubeconfig::read_from(kubeconfig).unwrap();
        let mut config = kube::Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await.unwrap();
        (config.default_retry, config.proxy_url) = (false, None);
        Self { client: config.try_into().unwrap() }
    }

    pub async fn send(&self, method: Method, path: &str, content_type: &str, body: &Value) -> Result<Value, Refusal> {
        let body = if body.is_null() { Vec::new() } else { body.to_string().into_bytes() };
        let request =
            http::Request::builder().method(method).uri(path).header("content-type", content_type).body(body).unwrap();
        match self.client.request_text(request).await {
            Ok(answer) => Ok(serde_json::from_str(&answer).unwrap_or(Value::String(answer))),
            Err(kube::Error::Api(status)) => Err(Refusal { code: status.code, message: status.message }),
            Err(error) => Err(Refusal { code: 0, message: error.to_string() }),
        }
    }

    pub async fn try_get(&self, path: &str) -> Result<Value, Refusal> {
        self.send(Method::GET, path, "application/json", &Value::Null).await
    }

    /// Null if it is absent.
    pub async fn get(&self, path: &str) -> Value {
        absent_is_null(self.try_get(path).await).unwrap_or_else(|refusal| panic!("GET {path}: {refusal:?}"))
    }

    pub async fn list(&self, path: &str) -> Vec<Value> {
        items(&self.get(path).await["items"]).to_vec()
    }

    pub async fn try_create(&self, path: &str, body: Value) -> Result<Value, Refusal> {
        self.send(Method::POST, path, "application/json", &body).await
    }

    pub async fn try_apply(&self, object: Value) -> Result<Value, Refusal> {
        let path = format!("{}?fieldManager=testbed&force=true", path_of(&object));
        self.send(Method::PATCH, &path, "application/apply-patch+yaml", &object).await
    }

    pub async fn apply(&self, object: Value) -> Value {
        self.try_apply(object).await.unwrap()
    }

    /// The least that a client can do: nothing is built, and nothing is parsed.
    pub async fn apply_text(&self, path: &str, body: &str) {
        let request = http::Request::patch(format!("{path}?fieldManager=testbed"))
            .header("content-type", "application/apply-patch+yaml");
        self.client.request_text(request.body(body.into()).unwrap()).await.unwrap();
    }

    /// The answer is not parsed, which matters for thousands of large objects.
    pub async fn send_blindly(&self, method: Method, path: &str, body: &Value) -> bool {
        let content_type = if method == Method::PATCH { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).uri(path).header("content-type", content_type);
        self.client.request_text(request.body(body.to_string().into_bytes()).unwrap()).await.is_ok()
    }

    pub async fn try_patch(&self, path: &str, patch: Value) -> Result<Value, Refusal> {
        self.send(Method::PATCH, path, "application/merge-patch+json", &patch).await
    }

    pub async fn patch(&self, path: &str, patch: Value) -> Value {
        self.try_patch(path, patch).await.unwrap_or_else(|refusal| panic!("PATCH {path}: {refusal:?}"))
    }

    /// An object or a whole collection, with no grace period.
    pub async fn delete(&self, path: &str) {
        let answer = self
            .send(
                Method::DELETE,
                path,
                "application/json",
                &json!({"gracePeriodSeconds": 0, "propagationPolicy": "Background"}),
            )
            .await;
        absent_is_null(answer).unwrap_or_else(|refusal| panic!("DELETE {path}: {refusal:?}"));
    }

    /// Every state of every object of a kind, with whether it is its last.
    pub fn watch(&self, api_version: &str, plural: &str) -> impl Stream<Item = (Value, bool)> + Send + Unpin + use<> {
        self.watch_where(api_version, plural, "")
    }

    /// An object that no longer has these fields is at its last state too.
    pub fn watch_where(
        &self,
        api_version: &str,
        plural: &str,
        fields: &str,
    ) -> futures::stream::BoxStream<'static, (Value, bool)> {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let (group, version, plural) = (group.into(), version.into(), plural.into());
        let resource = ApiResource { group, version, api_version: api_version.into(), kind: String::new(), plural };
        let api = kube::Api::<DynamicObject>::all_with(self.client.clone(), &resource);
        let change = async |event| match event {
            Ok(watcher::Event::Apply(object) | watcher::Event::InitApply(object)) => Some((json!(object), false)),
            Ok(watcher::Event::Delete(object)) => Some((json!(object), true)),
            _ => None,
        };
        watcher(api, watcher::Config::default().fields(fields)).default_backoff().filter_map(change).boxed()
    }
}

fn absent_is_null(answer: Result<Value, Refusal>) -> Result<Value, Refusal> {
    answer.or_else(|refusal| if refusal.code == 404 { Ok(Value::Null) } else { Err(refusal) })
}
