//! Calls to the API server. Each has a deadline, none is retried here, and every error says what was tried.

use std::{sync::Arc, time::Duration};

use http::{
    HeaderValue, Method, Request,
    header::{ACCEPT, CONTENT_TYPE},
};
use kube::Resource;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{
    ApiError, Target,
    error::Cause,
    write::{Verb, Write},
};
use crate::text::causes;

const DEADLINE: Duration = Duration::from_secs(15);
pub const MANAGER: &str = "keelson";
const FIELD_MANAGER: (&str, &str) = ("fieldManager", MANAGER);
const JSON: &str = "application/json";

#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    lanes: Option<Arc<Semaphore>>,
}

#[derive(Clone, Copy)]
pub struct Apply<'a> {
    pub manager: &'a str,
    pub force: bool,
    pub dry_run: bool,
}

#[derive(Deserialize)]
struct Page<K> {
    metadata: kube::core::ListMeta,
    items: Option<Vec<K>>,
}

impl Cluster {
    pub fn new(client: kube::Client) -> Self {
        Self { client, lanes: None }
    }

    /// Calls of the result queue once this many are in flight, since each takes a connection. Watches do not count.
    pub fn limited_to(&self, calls: usize) -> Self {
        Self { client: self.client(), lanes: Some(Arc::new(Semaphore::new(calls))) }
    }

    pub(super) fn client(&self) -> kube::Client {
        self.client.clone()
    }

    /// The namespace of the kubeconfig's context.
    pub fn namespace(&self) -> &str {
        self.client.default_namespace()
    }

    /// Every call and watch of the result is made as that account, over the same connections.
    pub fn impersonating(&self, namespace: &str, account: &str) -> Option<Self> {
        let user = HeaderValue::try_from(format!("system:serviceaccount:{namespace}:{account}")).ok()?;
        let inner = self.client.clone();
        let service = tower::service_fn(move |mut request: Request<kube::client::Body>| {
            request.headers_mut().insert("impersonate-user", user.clone());
            let inner = inner.clone();
            async move { inner.send(request).await }
        });
        Some(Self::new(kube::Client::new(service, namespace)))
    }

    /// Reads in another representation than the object's own, such as a table or aggregated discovery.
    pub async fn get_as<K: DeserializeOwned>(&self, target: &Target, representation: &str) -> Result<K, ApiError> {
        self.call("list", target, &[("limit", "1")], representation, None).await
    }

    /// Server-side apply. An unknown field is an error.
    pub async fn apply(&self, target: &Target, object: Value, how: Apply<'_>) -> Result<Value, ApiError> {
        let mut query = vec![("fieldManager", how.manager), ("fieldValidation", "Strict")];
        query.extend(how.force.then_some(("force", "true")));
        query.extend(how.dry_run.then_some(("dryRun", "All")));
        self.call("patch", target, &query, "application/apply-patch+yaml", Some(object)).await
    }

    pub async fn get<K: DeserializeOwned>(&self, target: &Target) -> Result<Option<K>, ApiError> {
        match self.call("get", target, &[], JSON, None).await {
            Err(error) if error.is_absent() => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub async fn list<K: DeserializeOwned>(&self, target: &Target) -> Result<Vec<K>, ApiError> {
        let (mut all, mut next) = (Vec::new(), String::new());
        loop {
            let page: Page<K> = self.call("list", target, &[("limit", "500"), ("continue", &next)], JSON, None).await?;
            all.extend(page.items.unwrap_or_default());
            next = page.metadata.continue_.unwrap_or_default();
            if next.is_empty() {
                return Ok(all);
            }
        }
    }

    /// A long list comes from the API server's cache, which is many times quicker and may be a moment behind.
    pub async fn list_quickly<K: DeserializeOwned>(&self, target: &Target) -> Result<Vec<K>, ApiError> {
        let mut page: Page<K> = self.call("list", target, &[("limit", "100")], JSON, None).await?;
        if page.metadata.continue_.is_some_and(|next| !next.is_empty()) {
            page = self.call("list", target, &[("resourceVersion", "0")], JSON, None).await?;
        }
        Ok(page.items.unwrap_or_default())
    }

    /// Whether the collection can be listed, at the cost of one object.
    pub async fn probe(&self, target: &Target) -> Result<(), ApiError> {
        self.call::<serde::de::IgnoredAny>("list", target, &[("limit", "1")], JSON, None).await.map(drop)
    }

    pub async fn create<K: DeserializeOwned>(&self, target: &Target, body: &impl Serialize) -> Result<K, ApiError> {
        self.call("create", target, &[FIELD_MANAGER], JSON, Some(json!(body))).await
    }

    /// A merge patch. It is a compare-and-swap if it carries a resourceVersion.
    pub async fn merge<K: DeserializeOwned>(&self, target: &Target, patch: Value) -> Result<K, ApiError> {
        self.call("patch", target, &[FIELD_MANAGER], "application/merge-patch+json", Some(patch)).await
    }

    pub async fn json_patch<K: DeserializeOwned>(&self, target: &Target, patch: Value) -> Result<K, ApiError> {
        self.call("patch", target, &[FIELD_MANAGER], "application/json-patch+json", Some(patch)).await
    }

    /// The answer to a deletion is null.
    pub async fn write<K: DeserializeOwned>(&self, Write { verb, target, body }: Write) -> Result<K, ApiError> {
        match verb {
            Verb::Create => self.create(&target, &body).await,
            Verb::Merge => self.merge(&target, body).await,
            Verb::JsonPatch => self.json_patch(&target, body).await,
            Verb::Delete => {
                self.delete(&target, body).await?;
                let unreadable = |error| ApiError::new("delete", &target, Cause::Unreadable(format!("{error}")));
                K::deserialize(Value::Null).map_err(unreadable)
            }
        }
    }

    pub async fn swap<K>(&self, seen: &K, patch: Value) -> Result<K, ApiError>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        self.write(Write::swap(seen, patch)).await
    }

    pub async fn swap_status<K: DeserializeOwned>(
        &self,
        target: &Target,
        seen_version: Option<&str>,
        status: &impl Serialize,
    ) -> Result<K, ApiError> {
        self.write(Write::swap_status(target, seen_version, status)).await
    }

    /// Deletes the object unless it fails the preconditions (`uid`, `resourceVersion`). An absent one counts as deleted.
    pub async fn delete(&self, target: &Target, preconditions: Value) -> Result<(), ApiError> {
        let options = json!({"preconditions": preconditions, "propagationPolicy": "Background"});
        match self.call::<serde::de::IgnoredAny>("delete", target, &[], JSON, Some(options)).await {
            Err(error) if !error.is_absent() => Err(error),
            _ => Ok(()),
        }
    }

    async fn call<K: DeserializeOwned>(
        &self,
        verb: &'static str,
        target: &Target,
        query: &[(&str, &str)],
        media_type: &str,
        body: Option<Value>,
    ) -> Result<K, ApiError> {
        let text = self.send(verb, target.url(query), media_type, body).await;
        text.and_then(|text| serde_json::from_str(&text).map_err(|error| Cause::Unreadable(error.to_string())))
            .map_err(|cause| ApiError::new(verb, target, cause))
    }

    async fn send(&self, verb: &str, url: String, media_type: &str, body: Option<Value>) -> Result<String, Cause> {
        let method = match verb {
            "create" => Method::POST,
            "patch" => Method::PATCH,
            "delete" => Method::DELETE,
            _ => Method::GET,
        };
        let header = if body.is_some() { CONTENT_TYPE } else { ACCEPT };
        let body = body.map(|body| escape_for_yaml(body.to_string()).into_bytes()).unwrap_or_default();
        let request = Request::builder().method(method).uri(url).header(header, media_type).body(body);
        let request = request.map_err(|error| Cause::Unreachable(error.to_string()))?;
        let _lane = futures::future::OptionFuture::from(self.lanes.as_deref().map(Semaphore::acquire)).await;
        tokio::time::timeout(DEADLINE, self.answer(request)).await.map_err(|_| Cause::silence(DEADLINE))?
    }

    /// Read as it comes, since kube's own text holds a long list three times over.
    async fn answer(&self, request: Request<Vec<u8>>) -> Result<String, Cause> {
        let (body, mut bytes) = (self.client.request_stream(request).await?, Vec::new());
        futures::io::copy_buf(body, &mut bytes).await.map_err(|error| Cause::Unreachable(causes(&error)))?;
        String::from_utf8(bytes).map_err(|error| Cause::Unreadable(error.to_string()))
    }
}

/// The server reads an apply as YAML, which refuses or folds some characters that JSON lets stand.
fn escape_for_yaml(json: String) -> String {
    let is_special =
        |c: char| matches!(c, '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}');
    if !json.contains(is_special) {
        return json;
    }
    json.chars().map(|c| if is_special(c) { format!("\\u{:04x}", u32::from(c)) } else { c.into() }).collect()
}
