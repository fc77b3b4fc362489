//! Calls to the API server. Each has a deadline, none is retried here, and every error says what was tried.

use std::{sync::Arc, time::Duration};

use http::{HeaderValue, Request, header::ACCEPT};
use kube::{
    Resource,
    api::{ListParams, PatchParams, Preconditions},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use super::{
    error::{ApiError, ErrorKind},
    request::ApiCall,
    resource_ref::ResourceRef,
    write::{Verb, Write},
};
use crate::text::causes;

const DEADLINE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    permits: Option<Arc<Semaphore>>,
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
        Self { client, permits: None }
    }

    /// Calls of the result queue once this many are in flight, since each takes a connection. Watches do not count.
    pub fn limited_to(&self, calls: usize) -> Self {
        Self { client: self.client(), permits: Some(Arc::new(Semaphore::new(calls))) }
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
    pub async fn get_as<K: DeserializeOwned>(
        &self,
        target: &ResourceRef,
        representation: &'static str,
    ) -> Result<K, ApiError> {
        let call = ApiCall::List(ListParams::default().limit(1));
        self.send(target, call, Some(representation)).await
    }

    /// Server-side apply. An unknown field is an error.
    pub async fn apply(&self, target: &ResourceRef, object: Value, how: Apply<'_>) -> Result<Value, ApiError> {
        let params = PatchParams {
            force: how.force,
            dry_run: how.dry_run,
            ..PatchParams::apply(how.manager).validation_strict()
        };
        self.call(target, ApiCall::Apply(params, &object)).await
    }

    pub async fn get<K: DeserializeOwned>(&self, target: &ResourceRef) -> Result<Option<K>, ApiError> {
        match self.call(target, ApiCall::Get).await {
            Err(error) if error.is_absent() => Ok(None),
            answer => answer.map(Some),
        }
    }

    pub async fn list<K: DeserializeOwned>(&self, target: &ResourceRef) -> Result<Vec<K>, ApiError> {
        let (mut all, mut next) = (Vec::new(), String::new());
        loop {
            let page: Page<K> =
                self.call(target, ApiCall::List(ListParams::default().limit(500).continue_token(&next))).await?;
            all.extend(page.items.unwrap_or_default());
            next = page.metadata.continue_.unwrap_or_default();
            if next.is_empty() {
                return Ok(all);
            }
        }
    }

    /// A long list comes from the API server's cache, which is many times quicker and may be a moment behind.
    pub async fn list_quickly<K: DeserializeOwned>(&self, target: &ResourceRef) -> Result<Vec<K>, ApiError> {
        let mut page: Page<K> = self.call(target, ApiCall::List(ListParams::default().limit(100))).await?;
        if page.metadata.continue_.is_some_and(|next| !next.is_empty()) {
            page = self.call(target, ApiCall::List(ListParams::default().at("0"))).await?;
        }
        Ok(page.items.unwrap_or_default())
    }

    /// Whether the collection can be listed, at the cost of one object.
    pub async fn probe(&self, target: &ResourceRef) -> Result<(), ApiError> {
        self.call::<serde::de::IgnoredAny>(target, ApiCall::List(ListParams::default().limit(1))).await.map(drop)
    }

    pub async fn create<K: DeserializeOwned>(
        &self,
        target: &ResourceRef,
        body: &impl Serialize,
    ) -> Result<K, ApiError> {
        self.call(target, ApiCall::Create(&json!(body))).await
    }

    /// A merge patch. It is a compare-and-swap if it carries a resourceVersion.
    pub async fn merge<K: DeserializeOwned>(&self, target: &ResourceRef, patch: Value) -> Result<K, ApiError> {
        self.call(target, ApiCall::Merge(&patch)).await
    }

    pub async fn json_patch<K: DeserializeOwned>(&self, target: &ResourceRef, patch: Value) -> Result<K, ApiError> {
        self.call(target, ApiCall::JsonPatch(&patch)).await
    }

    /// The answer to a deletion is null.
    pub async fn write<K: DeserializeOwned>(&self, Write { verb, target, body }: Write) -> Result<K, ApiError> {
        match verb {
            Verb::Create => self.create(&target, &body).await,
            Verb::Merge => self.merge(&target, body).await,
            Verb::JsonPatch => self.json_patch(&target, body).await,
            Verb::Delete => {
                self.delete(&target, body).await?;
                let unreadable = |error| ApiError::new("delete", &target, ErrorKind::Unreadable(format!("{error}")));
                K::deserialize(Value::Null).map_err(unreadable)
            }
        }
    }

    pub async fn patch_if_unchanged<K>(&self, seen: &K, patch: Value) -> Result<K, ApiError>
    where
        K: Resource<DynamicType = ()> + DeserializeOwned,
    {
        self.write(Write::patch_if_unchanged(seen, patch)).await
    }

    pub async fn replace_status_if_unchanged<K: DeserializeOwned>(
        &self,
        target: &ResourceRef,
        seen_version: Option<&str>,
        status: &impl Serialize,
    ) -> Result<K, ApiError> {
        self.write(Write::replace_status_if_unchanged(target, seen_version, status)).await
    }

    /// Deletes the object unless it fails the preconditions (`uid`, `resourceVersion`). An absent one counts as deleted.
    pub async fn delete(&self, target: &ResourceRef, preconditions: Value) -> Result<(), ApiError> {
        let field = |name: &str| preconditions[name].as_str().map(String::from);
        let preconditions = Preconditions { uid: field("uid"), resource_version: field("resourceVersion") };
        match self.call::<serde::de::IgnoredAny>(target, ApiCall::Delete(preconditions)).await {
            Err(error) if !error.is_absent() => Err(error),
            _ => Ok(()),
        }
    }

    async fn call<K: DeserializeOwned>(&self, target: &ResourceRef, call: ApiCall<'_>) -> Result<K, ApiError> {
        self.send(target, call, None).await
    }

    async fn send<K: DeserializeOwned>(
        &self,
        target: &ResourceRef,
        call: ApiCall<'_>,
        accept: Option<&'static str>,
    ) -> Result<K, ApiError> {
        let verb = call.verb();
        let exchange = async {
            let mut request =
                call.to(target).map_err(|error| ErrorKind::refused(400, "BadRequest", &error.to_string()))?;
            request.headers_mut().extend(accept.map(|accept| (ACCEPT, HeaderValue::from_static(accept))));
            let _permit = futures::future::OptionFuture::from(self.permits.as_deref().map(Semaphore::acquire)).await;
            let text = tokio::time::timeout(DEADLINE, self.answer(request))
                .await
                .map_err(|_| ErrorKind::timeout(DEADLINE))??;
            serde_json::from_str(&text).map_err(|error| ErrorKind::Unreadable(error.to_string()))
        };
        exchange.await.map_err(|cause| ApiError::new(verb, target, cause))
    }

    /// Read as it comes, since kube's own text holds a long list three times over.
    async fn answer(&self, request: Request<Vec<u8>>) -> Result<String, ErrorKind> {
        let (body, mut bytes) = (self.client.request_stream(request).await?, Vec::new());
        futures::io::copy_buf(body, &mut bytes).await.map_err(|error| ErrorKind::Unreachable(causes(&error)))?;
        String::from_utf8(bytes).map_err(|error| ErrorKind::Unreadable(error.to_string()))
    }
}
