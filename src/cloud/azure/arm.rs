//! Calls to the Resource Manager. None is retried here, so that every failed attempt reaches the Service.

use std::{cell::RefCell, collections::HashMap, time::Duration};

use http::{
    Method, Request,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, IF_MATCH, IF_NONE_MATCH},
};
use serde_json::Value;
use tokio::time::Instant;

use super::{
    config::Access,
    operation::{self, Progress, Watch},
    refusal,
    sign_in::SignIn,
};
use crate::{
    cloud::{
        fault::{Fault, Kind},
        metrics::CloudMetrics,
    },
    cluster::http::{Http, Limits, Origin, Reply, escape},
    json::text,
};

const API_VERSION: &str = "2025-05-01";
/// ARM gives a resource provider 60 s and 8 MB.
const LIMITS: Limits = Limits { time: Duration::from_secs(70), bytes: 16 << 20 };
const MOST_PAGES: usize = 1000;
const THROTTLED_BY_DEFAULT: Duration = Duration::from_secs(10);
const FIRST_POLL: Duration = Duration::from_millis(50);
const LONGEST_POLL: Duration = Duration::from_secs(10);
const MOST_LOST_POLLS: u32 = 5;

pub struct Arm {
    http: Http,
    sign_in: SignIn,
    metrics: CloudMetrics,
    /// Reads, writes and deletions each have a budget. While one is spent, its calls fail without being sent.
    gates: RefCell<HashMap<Method, (Instant, Fault)>>,
}

#[derive(Clone, Copy)]
pub struct Write<'a> {
    pub operation: &'static str,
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
pub struct Operation {
    name: &'static str,
    pub id: String,
    is_deletion: bool,
    watch: Watch,
    pause: Duration,
    pub next_poll: Instant,
    lost_polls: u32,
}

impl Arm {
    pub fn new(access: Access, metrics: &CloudMetrics) -> Self {
        Self {
            http: Http::with_system_roots(),
            sign_in: SignIn::new(access),
            metrics: metrics.clone(),
            gates: RefCell::default(),
        }
    }

    fn url(&self, id: &str) -> String {
        let path: Vec<_> = id.split('/').map(escape).collect();
        format!("{}{}?api-version={API_VERSION}", self.sign_in.resource_manager(), path.join("/"))
    }

    fn fault(&self, operation: &'static str, reply: &Reply) -> Fault {
        refusal::fault(operation, &self.sign_in.redacted(reply))
    }

    /// Null if the resource is absent. An absent resource group is a fault.
    pub async fn get(&self, operation: &'static str, id: &str) -> Result<Value, Fault> {
        let reply = self.call(operation, Method::GET, &self.url(id), None).await?;
        if reply.status == 404 && matches!(refusal::outer_code(&reply).as_str(), "ResourceNotFound" | "NotFound") {
            return Ok(Value::Null);
        }
        self.read(operation, &reply, |body| body["properties"].is_object())
    }

    pub async fn list(&self, operation: &'static str, collection: &str) -> Result<Vec<Value>, Fault> {
        let (mut all, mut url) = (Vec::new(), self.url(collection));
        for _ in 0..MOST_PAGES {
            let reply = self.call(operation, Method::GET, &url, None).await?;
            let mut page = self.read(operation, &reply, |page| page["value"].is_array())?;
            all.extend(page["value"].as_array_mut().map(std::mem::take).unwrap_or_default());
            // A page may be empty and still have a next one.
            match text(&page["nextLink"]) {
                "" => return Ok(all),
                next => url = next.into(),
            }
        }
        Err(Fault::new(operation, Kind::Passing, format!("the list has more than the limit of {MOST_PAGES} pages")))
    }

    /// A 200 that is no resource must never pass for an absent one.
    fn read(&self, operation: &'static str, reply: &Reply, is_sound: fn(&Value) -> bool) -> Result<Value, Fault> {
        if !reply.is_success() {
            return Err(self.fault(operation, reply));
        }
        let why = if reply.is_cut {
            "is larger than the limit of 16 MiB"
        } else {
            "is not from ARM; check resourceManagerEndpoint"
        };
        Some(reply.json())
            .filter(is_sound)
            .ok_or_else(|| Fault::new(operation, Kind::Passing, format!("the reply {why}")))
    }

    /// Follows the write for as long as `patience`, and hands back the operation if it is still running then.
    pub async fn write(&self, write: Write<'_>, patience: Duration) -> Result<Option<Operation>, Fault> {
        let method = if write.body.is_some() { Method::PUT } else { Method::DELETE };
        let reply = self.call(write.operation, method, &self.url(write.id), Some(write)).await?;
        if !reply.is_success() {
            return Err(self.fault(write.operation, &reply));
        }
        let Some(watch) = operation::watch_for(&reply) else { return Ok(None) };
        let mut operation = Operation {
            name: write.operation,
            id: write.id.into(),
            is_deletion: write.body.is_none(),
            watch,
            pause: FIRST_POLL,
            next_poll: Instant::now(),
            lost_polls: 0,
        };
        operation.wait(refusal::retry_after(&reply));
        self.follow(operation, patience).await
    }

    pub async fn follow(&self, mut operation: Operation, patience: Duration) -> Result<Option<Operation>, Fault> {
        let until = Instant::now() + patience;
        while operation.next_poll <= until {
            tokio::time::sleep_until(operation.next_poll).await;
            let url = match &operation.watch {
                Watch::Status(url) | Watch::Location(url) => url.clone(),
                Watch::Resource => self.url(&operation.id),
            };
            let lost = match self.call(operation.name, Method::GET, &url, None).await {
                Ok(poll) => match operation::progress(&operation.watch, operation.is_deletion, &poll) {
                    Progress::Succeeded => return Ok(None),
                    Progress::Failed if operation.watch == Watch::Resource => {
                        return Err(Fault::new(
                            operation.name,
                            Kind::Refused,
                            "Azure left the resource Failed, and gave no reason",
                        ));
                    }
                    Progress::Failed => return Err(self.fault(operation.name, &poll)),
                    Progress::Unknown => self.fault(operation.name, &poll),
                    Progress::Running => {
                        operation.lost_polls = 0;
                        operation.wait(refusal::retry_after(&poll));
                        continue;
                    }
                },
                Err(fault) => fault,
            };
            operation.lost_polls += 1;
            if operation.lost_polls == MOST_LOST_POLLS {
                // The next pass reads the outcome from the resource.
                return Err(Fault { kind: Kind::Passing, ..lost });
            }
            operation.wait(lost.retry_after);
        }
        Ok(Some(operation))
    }

    async fn call(
        &self,
        operation: &'static str,
        method: Method,
        url: &str,
        write: Option<Write<'_>>,
    ) -> Result<Reply, Fault> {
        // Poll URLs and next pages come from replies.
        if Origin::of(url) != Origin::of(self.sign_in.resource_manager()) {
            let why =
                "Azure's reply points outside resourceManagerEndpoint, where no token is sent; check that endpoint";
            return Err(Fault::new(operation, Kind::Account, why));
        }
        if let Some((opens, fault)) = self.gates.borrow().get(&method).filter(|(opens, _)| Instant::now() < *opens) {
            return Err(Fault { operation, retry_after: Some(*opens - Instant::now()), ..fault.clone() });
        }
        let mut reply = self.send(operation, &method, url, write).await?;
        // A token can be revoked, or expire by another clock than ours.
        if reply.status == 401 {
            reply = self.send(operation, &method, url, write).await?;
        }
        if refusal::is_budget_spent(&reply) {
            let wait = refusal::retry_after(&reply).unwrap_or(THROTTLED_BY_DEFAULT);
            let fault = Fault { retry_after: Some(wait), ..self.fault(operation, &reply) };
            self.gates.borrow_mut().insert(method, (Instant::now() + wait, fault.clone()));
            return Err(fault);
        }
        Ok(reply)
    }

    async fn send(
        &self,
        operation: &'static str,
        method: &Method,
        url: &str,
        write: Option<Write<'_>>,
    ) -> Result<Reply, Fault> {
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
        tracing::debug!(operation, %method, status, path = url.split('?').next(), "called Azure");
        if status == 401 {
            self.sign_in.forget(&token).await;
        }
        let host = self.sign_in.resource_manager();
        reply.map_err(|why| Fault::new(operation, Kind::Passing, format!("{host} cannot be reached ({why})")))
    }
}

impl Operation {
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
