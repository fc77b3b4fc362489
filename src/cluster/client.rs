//! Calls to the API server. Each has a deadline, only a throttled one is retried here, and every error says what was tried.

use std::{
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use http::{HeaderValue, Request, StatusCode, header::ACCEPT};
use hyper::body::Bytes;
use kube::{
    Resource,
    api::{DeleteParams, ListParams, LogParams, PatchParams, Preconditions, PropagationPolicy},
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    answer::{self, ApiAnswer},
    error::{ApiError, ErrorKind},
    request::ApiCall,
    resource_ref::ResourceRef,
    throttling,
    write::{Verb, Write},
};
use crate::{http::retry_after::retry_after, json::JsonText};

const DEADLINE: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub struct Cluster {
    client: kube::Client,
    permits: Option<Arc<Semaphore>>,
    bytes_left: Option<Arc<AtomicUsize>>,
}

#[derive(Clone, Copy)]
pub struct Apply<'a> {
    pub manager: &'a str,
    pub force: bool,
    pub dry_run: bool,
}

impl Apply<'_> {
    fn params(self) -> PatchParams {
        PatchParams { force: self.force, dry_run: self.dry_run, ..PatchParams::apply(self.manager).validation_strict() }
    }
}

#[derive(Deserialize)]
struct Page<K> {
    metadata: kube::core::ListMeta,
    items: Option<Vec<K>>,
}

impl Cluster {
    pub fn new(client: kube::Client) -> Self {
        Self { client, permits: None, bytes_left: None }
    }

    /// Calls of the result queue once this many are in flight, since each takes a connection. Watches do not count.
    pub fn limited_to(&self, calls: usize) -> Self {
        Self { permits: Some(Arc::new(Semaphore::new(calls))), ..self.clone() }
    }

    /// Calls of the result fail with [`answer::TOO_LARGE`] once their answers add up to this many bytes.
    pub fn reading_at_most(&self, bytes: usize) -> Self {
        Self { bytes_left: Some(Arc::new(bytes.into())), ..self.clone() }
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
        Ok(self.send(target, call, Some(representation)).await?.body)
    }

    /// Server-side apply. An unknown field is an error.
    pub async fn apply(&self, target: &ResourceRef, object: Value, how: Apply<'_>) -> Result<Value, ApiError> {
        self.apply_as(target, object, how).await
    }

    pub async fn apply_as<K: DeserializeOwned>(
        &self,
        target: &ResourceRef,
        object: Value,
        how: Apply<'_>,
    ) -> Result<K, ApiError> {
        self.call(target, ApiCall::Apply(how.params(), &JsonText::of(&object))).await
    }

    /// The same, for a caller that holds many objects, or shows the server's warnings.
    pub async fn apply_text(
        &self,
        target: &ResourceRef,
        object: &JsonText,
        how: Apply<'_>,
    ) -> Result<ApiAnswer<JsonText>, ApiError> {
        self.send(target, ApiCall::Apply(how.params(), object), None).await
    }

    /// A merge patch under a field manager. An unknown field is an error.
    pub async fn merge_text(
        &self,
        target: &ResourceRef,
        patch: &JsonText,
        how: Apply<'_>,
    ) -> Result<ApiAnswer<JsonText>, ApiError> {
        self.send(target, ApiCall::MergeWith(Apply { force: false, ..how }.params(), patch), None).await
    }

    /// A dry run of a create. The server checks the object in full before it finds that the name is taken.
    pub async fn try_create(&self, collection: &ResourceRef, object: &JsonText) -> Result<(), ApiError> {
        self.call::<serde::de::IgnoredAny>(collection, ApiCall::TryCreate(object)).await.map(drop)
    }

    pub async fn log(&self, pod: &ResourceRef, params: LogParams) -> Result<String, ApiError> {
        let answer = self.exchange(&pod.clone().subresource("log"), ApiCall::Log(params), None).await?;
        Ok(String::from_utf8_lossy(&answer.body).into_owned())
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
            Verb::StrategicMerge => self.call(&target, ApiCall::StrategicMerge(&body)).await,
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
        self.delete_with(target, preconditions, PropagationPolicy::Background).await.map(drop)
    }

    /// The same, and returns whether the object is known to be gone. A finalizer or a grace period may still hold it.
    pub async fn delete_with(
        &self,
        target: &ResourceRef,
        preconditions: Value,
        propagation: PropagationPolicy,
    ) -> Result<bool, ApiError> {
        #[derive(Deserialize)]
        struct Deleted {
            #[serde(default)]
            metadata: kube::api::ObjectMeta,
        }
        let field = |name: &str| preconditions[name].as_str().map(String::from);
        let params = DeleteParams {
            grace_period_seconds: preconditions["gracePeriodSeconds"].as_u64().map(|seconds| seconds as u32),
            preconditions: Some(Preconditions { uid: field("uid"), resource_version: field("resourceVersion") }),
            propagation_policy: Some(propagation),
            ..DeleteParams::default()
        };
        match self.call::<Deleted>(target, ApiCall::Delete(params)).await {
            Ok(deleted) => Ok(deleted.metadata.deletion_timestamp.is_none()),
            Err(error) if error.is_absent() => Ok(true),
            Err(error) => Err(error),
        }
    }

    async fn call<K: DeserializeOwned>(&self, target: &ResourceRef, call: ApiCall<'_>) -> Result<K, ApiError> {
        Ok(self.send(target, call, None).await?.body)
    }

    async fn send<K: DeserializeOwned>(
        &self,
        target: &ResourceRef,
        call: ApiCall<'_>,
        accept: Option<&'static str>,
    ) -> Result<ApiAnswer<K>, ApiError> {
        let verb = call.verb();
        let ApiAnswer { body, warnings } = self.exchange(target, call, accept).await?;
        let unreadable =
            |error: serde_json::Error| ApiError::new(verb, target, ErrorKind::Unreadable(error.to_string()));
        Ok(ApiAnswer { body: serde_json::from_slice(&body).map_err(unreadable)?, warnings })
    }

    async fn exchange(
        &self,
        target: &ResourceRef,
        call: ApiCall<'_>,
        accept: Option<&'static str>,
    ) -> Result<ApiAnswer<Vec<u8>>, ApiError> {
        let verb = call.verb();
        let exchange = async {
            let mut request =
                call.to(target).map_err(|error| ErrorKind::refused(400, "BadRequest", &error.to_string()))?;
            request.headers_mut().extend(accept.map(|accept| (ACCEPT, HeaderValue::from_static(accept))));
            let _permit = futures::future::OptionFuture::from(self.permits.as_deref().map(Semaphore::acquire)).await;
            let answer = async {
                let response = self.send_with_retries(verb, target, request.map(Bytes::from)).await?;
                answer::read(response, self.bytes_left.as_deref()).await
            };
            tokio::time::timeout(DEADLINE, answer).await.map_err(|_| ErrorKind::timeout(DEADLINE))?
        };
        exchange.await.map_err(|cause| ApiError::new(verb, target, cause))
    }

    /// The last 429 is returned as it is, so that the caller sees the server's reason and not a timeout.
    async fn send_with_retries(
        &self,
        verb: &str,
        target: &ResourceRef,
        request: Request<Bytes>,
    ) -> Result<http::Response<kube::client::Body>, kube::Error> {
        let (began, mut retries) = (Instant::now(), 0);
        loop {
            let response = self.client.send(request.clone().map(Into::into)).await?;
            if response.status() != StatusCode::TOO_MANY_REQUESTS {
                return Ok(response);
            }
            let asked = retry_after(response.headers(), jiff::Timestamp::now());
            let wait = throttling::wait(asked, retries, DEADLINE.saturating_sub(began.elapsed()));
            let Some(wait) = wait.filter(|_| throttling::may_repeat(verb, target, request.body())) else {
                return Ok(response);
            };
            drop(response);
            tokio::time::sleep(wait).await;
            retries += 1;
        }
    }
}
