//! Calls to the Resource Manager. None is retried here, so that every failed attempt reaches the Service.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use http::{
    Method, Request,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, IF_MATCH, IF_NONE_MATCH},
};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    auth::SignIn,
    config::ArmAccess,
    error,
    operation::{self, OperationState, PollTarget},
};
use crate::{
    cloud::{
        error::{CloudError, CloudErrorKind},
        metrics::CloudMetrics,
        reason::CloudReason,
    },
    http::client::{Http, Limits, Origin, Reply, escape},
    json::text,
};

const API_VERSION: &str = "2025-05-01";
/// A resource provider is described by ARM itself, which has its own versions.
const PROVIDERS_API_VERSION: &str = "2021-04-01";
/// ARM gives a resource provider 60 s and 8 MB.
const LIMITS: Limits = Limits { time: Duration::from_secs(70), bytes: 16 << 20 };
const MAX_PAGES: usize = 1000;
const THROTTLED_BY_DEFAULT: Duration = Duration::from_secs(10);
const FIRST_POLL: Duration = Duration::from_millis(50);
const LONGEST_POLL: Duration = Duration::from_secs(10);
const MAX_FAILED_POLLS: u32 = 5;

pub struct Arm {
    http: Http,
    sign_in: SignIn,
    metrics: CloudMetrics,
    /// Azure throttles reads, writes and deletions apart. Until a throttle ends, its calls fail without being sent.
    throttled_until: RefCell<HashMap<Method, (Instant, CloudError)>>,
}

#[derive(Clone, Copy)]
pub struct ArmWrite<'a> {
    pub operation: CloudReason,
    pub id: &'a str,
    /// `None` deletes.
    pub body: Option<&'a Value>,
    pub only_if: OnlyIf<'a>,
}

#[derive(Clone, Copy)]
pub enum OnlyIf<'a> {
    Always,
    /// The resource is still as it was read here. Null: it is still absent.
    Unchanged(&'a Value),
}

/// A write that ARM has accepted and not finished.
pub struct ArmOperation {
    name: CloudReason,
    pub id: String,
    is_deletion: bool,
    target: PollTarget,
    pause: Duration,
    pub next_poll: Instant,
    failed_polls: u32,
}

impl Arm {
    pub fn new(access: ArmAccess, metrics: &CloudMetrics) -> Self {
        Self {
            http: Http::with_system_roots(),
            sign_in: SignIn::new(access),
            metrics: metrics.clone(),
            throttled_until: RefCell::default(),
        }
    }

    fn url(&self, id: &str) -> String {
        self.url_in(API_VERSION, id)
    }

    fn url_in(&self, version: &str, id: &str) -> String {
        let path: Vec<_> = id.split('/').map(escape).collect();
        format!("{}{}?api-version={version}", self.sign_in.resource_manager(), path.join("/"))
    }

    fn error_from(&self, operation: CloudReason, reply: &Reply) -> CloudError {
        error::from_reply(operation, &self.sign_in.redacted(reply))
    }

    /// Null if the resource is absent. An absent resource group is an error.
    pub async fn get(&self, operation: CloudReason, id: &str) -> Result<Value, CloudError> {
        let reply = self.call(operation, Method::GET, &self.url(id), None).await?;
        if reply.status == 404 && matches!(error::outer_code(&reply).as_str(), "ResourceNotFound" | "NotFound") {
            return Ok(Value::Null);
        }
        self.read(operation, &reply, |body| body["properties"].is_object())
    }

    /// The description of a resource provider: its types, and where each is offered.
    pub async fn get_provider(&self, operation: CloudReason, id: &str) -> Result<Value, CloudError> {
        let reply = self.call(operation, Method::GET, &self.url_in(PROVIDERS_API_VERSION, id), None).await?;
        self.read(operation, &reply, |body| body["resourceTypes"].is_array())
    }

    pub async fn list(&self, operation: CloudReason, collection: &str) -> Result<Vec<Value>, CloudError> {
        let (mut all, mut url) = (Vec::new(), self.url(collection));
        for _ in 0..MAX_PAGES {
            let reply = self.call(operation, Method::GET, &url, None).await?;
            let mut page = self.read(operation, &reply, |page| page["value"].is_array())?;
            all.extend(page["value"].as_array_mut().map(std::mem::take).unwrap_or_default());
            // A page may be empty and still have a next one.
            match text(&page["nextLink"]) {
                "" => return Ok(all),
                next => url = next.into(),
            }
        }
        Err(CloudError::new(
            operation,
            CloudErrorKind::Transient,
            format!("the list has more than the limit of {MAX_PAGES} pages"),
        ))
    }

    /// A 200 that is no resource must never pass for an absent one.
    fn read(
        &self,
        operation: CloudReason,
        reply: &Reply,
        is_expected: fn(&Value) -> bool,
    ) -> Result<Value, CloudError> {
        if !reply.is_success() {
            return Err(self.error_from(operation, reply));
        }
        let why = if reply.is_cut {
            "is larger than the limit of 16 MiB"
        } else {
            "is not from ARM; check resourceManagerEndpoint"
        };
        Some(reply.json())
            .filter(is_expected)
            .ok_or_else(|| CloudError::new(operation, CloudErrorKind::Transient, format!("the reply {why}")))
    }

    /// Polls the write for up to `wait_limit`, and returns the operation if it is still running then.
    pub async fn write(&self, write: ArmWrite<'_>, wait_limit: Duration) -> Result<Option<ArmOperation>, CloudError> {
        let method = if write.body.is_some() { Method::PUT } else { Method::DELETE };
        let reply = self.call(write.operation, method, &self.url(write.id), Some(write)).await?;
        if !reply.is_success() {
            return Err(self.error_from(write.operation, &reply));
        }
        let Some(target) = operation::poll_target(&reply) else { return Ok(None) };
        let mut operation = ArmOperation {
            name: write.operation,
            id: write.id.into(),
            is_deletion: write.body.is_none(),
            target,
            pause: FIRST_POLL,
            next_poll: Instant::now(),
            failed_polls: 0,
        };
        operation.wait(error::retry_after(&reply));
        self.follow(operation, wait_limit).await
    }

    pub async fn follow(
        &self,
        mut operation: ArmOperation,
        wait_limit: Duration,
    ) -> Result<Option<ArmOperation>, CloudError> {
        let until = Instant::now() + wait_limit;
        while operation.next_poll <= until {
            tokio::time::sleep_until(operation.next_poll).await;
            let url = match &operation.target {
                PollTarget::Status(url) | PollTarget::Location(url) => url.clone(),
                PollTarget::Resource => self.url(&operation.id),
            };
            let poll_error = match self.call(operation.name, Method::GET, &url, None).await {
                Ok(poll) => match operation::state_of(&operation.target, operation.is_deletion, &poll) {
                    OperationState::Succeeded => return Ok(None),
                    OperationState::Failed if operation.target == PollTarget::Resource => {
                        return Err(CloudError::new(
                            operation.name,
                            CloudErrorKind::Refused,
                            "Azure left the resource Failed, and gave no reason",
                        ));
                    }
                    OperationState::Failed => return Err(self.error_from(operation.name, &poll)),
                    OperationState::Unknown => self.error_from(operation.name, &poll),
                    OperationState::Running => {
                        operation.failed_polls = 0;
                        operation.wait(error::retry_after(&poll));
                        continue;
                    }
                },
                Err(error) => error,
            };
            operation.failed_polls += 1;
            if operation.failed_polls == MAX_FAILED_POLLS {
                // The next pass reads the outcome from the resource.
                return Err(CloudError { kind: CloudErrorKind::Transient, ..poll_error });
            }
            operation.wait(poll_error.retry_after);
        }
        Ok(Some(operation))
    }

    async fn call(
        &self,
        operation: CloudReason,
        method: Method,
        url: &str,
        write: Option<ArmWrite<'_>>,
    ) -> Result<Reply, CloudError> {
        // Poll URLs and next pages come from replies.
        if Origin::of(url) != Origin::of(self.sign_in.resource_manager()) {
            let why =
                "Azure's reply points outside resourceManagerEndpoint, where no token is sent; check that endpoint";
            return Err(CloudError::new(operation, CloudErrorKind::Account, why));
        }
        if let Some((ends, error)) =
            self.throttled_until.borrow().get(&method).filter(|(ends, _)| Instant::now() < *ends)
        {
            return Err(CloudError { reason: operation, retry_after: Some(*ends - Instant::now()), ..error.clone() });
        }
        let mut reply = self.send(operation, &method, url, write).await?;
        // A token can be revoked, or expire by another clock than ours.
        if reply.status == 401 {
            reply = self.send(operation, &method, url, write).await?;
        }
        if error::is_throttled(&reply) {
            let wait = error::retry_after(&reply).unwrap_or(THROTTLED_BY_DEFAULT);
            let error = CloudError { retry_after: Some(wait), ..self.error_from(operation, &reply) };
            self.throttled_until.borrow_mut().insert(method, (Instant::now() + wait, error.clone()));
            return Err(error);
        }
        Ok(reply)
    }

    async fn send(
        &self,
        operation: CloudReason,
        method: &Method,
        url: &str,
        write: Option<ArmWrite<'_>>,
    ) -> Result<Reply, CloudError> {
        let token = self.sign_in.token(&self.http, &self.metrics).await?;
        let mut request = Request::builder().method(method).uri(url).header(AUTHORIZATION, format!("Bearer {token}"));
        request = request.header(ACCEPT, "application/json").header("x-ms-client-request-id", random_guid());
        request = match write.map(|write| write.only_if) {
            Some(OnlyIf::Unchanged(Value::Null)) => request.header(IF_NONE_MATCH, "*"),
            Some(OnlyIf::Unchanged(read)) if read["etag"].is_string() => request.header(IF_MATCH, text(&read["etag"])),
            _ => request,
        };
        let body = write.and_then(|write| write.body).map(Value::to_string);
        if body.is_some() {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        let reply = self.http.send(request, body.unwrap_or_default().into(), LIMITS).await;
        let status = reply.as_ref().map_or(0, |reply| reply.status);
        self.metrics.count_call(operation, status);
        tracing::debug!(operation = operation.as_str(), %method, status, path = url.split('?').next(), "called Azure");
        if status == 401 {
            self.sign_in.forget(&token).await;
        }
        let host = self.sign_in.resource_manager();
        reply.map_err(|why| {
            CloudError::new(operation, CloudErrorKind::Transient, format!("{host} cannot be reached ({why})"))
        })
    }
}

impl ArmOperation {
    fn wait(&mut self, asked: Option<Duration>) {
        self.next_poll = Instant::now()
            + asked.unwrap_or_default().max(self.pause.min(asked.map_or(LONGEST_POLL, |_| Duration::from_secs(1))));
        self.pause = (self.pause * 2).min(LONGEST_POLL);
    }
}

fn random_guid() -> String {
    let hex = format!("{:032x}", fastrand::u128(..));
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
