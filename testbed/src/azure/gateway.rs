//! What ARM does for every resource: rights, budgets, locks, etags, paging and long-running operations. Also the
//! faults that tests inject.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use serde_json::{Value, json};

use super::{Call, Reply, SUBSCRIPTION, guid, network::Address, schema};

pub enum Effect {
    /// The call is not carried out.
    Reply(Reply),
    /// The call is carried out, and this is the reply all the same.
    ReplyAfterwards(Reply),
    /// The write is accepted, and its operation ends with this status body. The resource is left `Failed`.
    FailLate(Value),
    /// The write's operation runs until [`Cloud::heal`].
    Hang,
}

/// How a write says that it is still running.
#[derive(Clone, Copy, PartialEq)]
pub enum Polling {
    AsyncOperation,
    Location,
    ProvisioningState,
}

type Injection = Box<dyn FnMut(&Call) -> Option<Effect> + Send>;

struct Operation {
    /// The id of the top-level resource, in lower case.
    resource: String,
    deletes: bool,
    /// `None` while it hangs.
    ends: Option<Instant>,
    outcome: Value,
    has_ended: bool,
}

pub struct Cloud {
    pub calls: Vec<Call>,
    pub secret: String,
    pub token_life: Duration,
    /// Tokens that were given out, and when they expire.
    pub tokens: BTreeMap<String, Instant>,
    pub operation_time: Duration,
    pub polling: Polling,
    /// Where poll URLs and next pages point.
    pub links_to: String,
    pub page_size: usize,
    /// Writes that may still be made at once, and how many more each second.
    pub write_budget: (f64, f64),
    pub address_quota: usize,
    pub frontend_limit: usize,
    pub taken_labels: BTreeSet<String>,
    /// Names of resources that cannot be deleted.
    pub locked: BTreeSet<String>,
    /// Names of public IPs that no balancer may use.
    pub unjoinable: BTreeSet<String>,
    /// Actions that the role lacks, such as `publicIPAddresses/write`.
    pub denied: BTreeSet<String>,
    /// Those of West Europe.
    pub zones: Vec<&'static str>,
    pub checks_schema: bool,
    pub schema_violations: Vec<String>,
    /// Operations that another write cancelled.
    pub superseded: usize,
    /// By id in lower case.
    pub(super) resources: BTreeMap<String, Value>,
    pub(super) addresses_given: u32,
    groups: BTreeSet<String>,
    operations: BTreeMap<String, Operation>,
    injections: Vec<Injection>,
    refilled: Instant,
}

impl Cloud {
    pub fn new(url: &str) -> Self {
        Self {
            calls: Vec::new(),
            secret: format!("secret~{}+/=", guid()),
            token_life: Duration::from_secs(3600),
            tokens: BTreeMap::new(),
            operation_time: Duration::from_millis(30),
            polling: Polling::AsyncOperation,
            links_to: url.into(),
            page_size: 50,
            write_budget: (200.0, 10.0),
            address_quota: 1000,
            frontend_limit: 600,
            taken_labels: BTreeSet::new(),
            locked: BTreeSet::new(),
            unjoinable: BTreeSet::new(),
            denied: BTreeSet::new(),
            zones: vec!["2", "3", "1"],
            checks_schema: true,
            schema_violations: Vec::new(),
            superseded: 0,
            resources: BTreeMap::new(),
            addresses_given: 0,
            groups: BTreeSet::new(),
            operations: BTreeMap::new(),
            injections: Vec::new(),
            refilled: Instant::now(),
        }
    }

    pub fn add_group(&mut self, group: &str) {
        self.groups.insert(group.to_lowercase());
    }

    pub fn inject(&mut self, injection: impl FnMut(&Call) -> Option<Effect> + Send + 'static) {
        self.injections.push(Box::new(injection));
    }

    /// Gives this reply to every call of a method on a type of resource.
    pub fn refuse(&mut self, method: &'static str, kind: &'static str, reply: Reply) {
        self.inject(move |call| call.is(method, kind).then(|| Effect::Reply(reply.clone())));
    }

    /// Ends every injected fault.
    pub fn heal(&mut self) {
        self.injections.clear();
        self.operations.values_mut().for_each(|operation| _ = operation.ends.get_or_insert(Instant::now()));
    }

    /// Every resource of a type, in any group.
    pub fn all(&self, kind: &str) -> Vec<Value> {
        let of_kind =
            self.resources.values().filter(|resource| resource["type"] == format!("Microsoft.Network/{kind}"));
        of_kind.map(|resource| self.with_users(resource)).collect()
    }

    /// Writes as a person would in the portal: at once, and past every injected fault. A null body deletes.
    pub fn put(&mut self, id: &str, body: Value) -> Value {
        let address = Address::parse(id).unwrap();
        self.end_operations(true);
        let written =
            self.carry_out(&address, &Call::new(if body.is_null() { "DELETE" } else { "PUT" }, id, &body), None);
        assert!(written.status < 300, "{written:?}");
        self.end_operations(true);
        self.read(&address).unwrap_or_default()
    }

    pub fn answer(&mut self, mut call: Call) -> Reply {
        self.end_operations(false);
        let reply = match self.injections.iter_mut().find_map(|injection| injection(&call)) {
            Some(Effect::Reply(reply)) => reply,
            Some(Effect::ReplyAfterwards(reply)) => {
                self.route(&call, None);
                reply
            }
            effect => self.route(&call, effect),
        };
        call.status = reply.status;
        self.calls.push(call);
        reply.with("x-ms-request-id", guid())
    }

    fn route(&mut self, call: &Call, effect: Option<Effect>) -> Reply {
        if call.path.ends_with("/token") {
            return self.sign_in(call);
        }
        if let Err(refusal) = self.check_token(call) {
            return refusal;
        }
        if !call.query.contains_key("api-version") {
            return Reply::error(400, "MissingApiVersionParameter", "The api-version query parameter is required.");
        }
        if let Some((kind, id)) =
            call.path.split_once("/locations/").and_then(|(_, rest)| rest.split_once('/')?.1.split_once('/'))
        {
            return self.poll(kind, id, call);
        }
        if call.path == format!("/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Network") {
            return self.describe_provider(call);
        }
        let Some(address) = Address::parse(&call.path) else {
            return Reply::error(404, "InvalidResourceType", format!("Nothing is simulated at {}.", call.path));
        };
        match self.admit(&address, call) {
            Ok(()) => self.carry_out(&address, call, effect),
            Err(refusal) => refusal,
        }
    }

    fn describe_provider(&self, call: &Call) -> Reply {
        if call.query["api-version"] != "2021-04-01" {
            return Reply::error(400, "InvalidApiVersionParameter", "That is no version of the Resource Manager.");
        }
        if self.denied.contains("subscriptions/providers/read") {
            let message = "The client may not perform action 'Microsoft.Resources/subscriptions/providers/read'.";
            return Reply::error(403, "AuthorizationFailed", message);
        }
        let mapping = |location: &str, zones: &[&str]| json!({"location": location, "zones": zones});
        let types = json!([
            {"resourceType": "loadBalancers"},
            {"resourceType": "natGateways", "zoneMappings": [mapping("West Europe", &["4"])]},
            {"resourceType": "publicIPAddresses", "zoneMappings": [mapping("East US 2", &["5"]), mapping("West Europe", &self.zones)]},
        ]);
        Reply::new(200, &json!({"namespace": "Microsoft.Network", "resourceTypes": types}))
    }

    fn admit(&mut self, address: &Address, call: &Call) -> Result<(), Reply> {
        let verb = match call.method.as_str() {
            "GET" => "read",
            "DELETE" => "delete",
            _ => "write",
        };
        let action = format!("{}/{verb}", address.kind_path());
        if self.denied.contains(&action) {
            let message =
                format!("The client may not perform action 'Microsoft.Network/{action}' over scope '{}'.", call.path);
            return Err(Reply::error(403, "AuthorizationFailed", message));
        }
        if address.subscription != SUBSCRIPTION {
            return Err(Reply::error(
                404,
                "SubscriptionNotFound",
                format!("There is no subscription '{}'.", address.subscription),
            ));
        }
        if !self.groups.contains(&address.group.to_lowercase()) {
            return Err(Reply::error(
                404,
                "ResourceGroupNotFound",
                format!("There is no resource group '{}'.", address.group),
            ));
        }
        if verb == "delete" && self.locked.contains(&address.name) {
            return Err(Reply::error(
                409,
                "ScopeLocked",
                format!("The scope '{}' is locked. Remove the lock.", call.path),
            ));
        }
        if verb == "write" {
            let (left, rate) = &mut self.write_budget;
            *left = (*left + *rate * std::mem::replace(&mut self.refilled, Instant::now()).elapsed().as_secs_f64())
                .min(200.0);
            if *left < 1.0 {
                let refusal = Reply::error(
                    429,
                    "SubscriptionRequestsThrottled",
                    "The subscription's 'write' requests are used up.",
                );
                return Err(refusal.with("retry-after", 1));
            }
            *left -= 1.0;
        }
        if verb == "write" && self.checks_schema {
            schema::check(address, &call.body).map_err(|violation| {
                self.schema_violations.push(violation.clone());
                Reply::error(400, "InvalidRequestFormat", violation)
            })?;
        }
        Ok(())
    }

    fn carry_out(&mut self, address: &Address, call: &Call, effect: Option<Effect>) -> Reply {
        if call.method == "GET" {
            return match self.read(address) {
                Ok(Value::Array(all)) => self.page(&all, call),
                Ok(resource) => Reply::new(200, &resource).with("etag", crate::api::text(&resource["etag"])),
                Err(refusal) => refusal,
            };
        }
        let before = self.read(address).ok();
        let etag = before.as_ref().and_then(|before| before["etag"].as_str());
        if call.header("if-match").is_some_and(|wanted| Some(wanted) != etag)
            || (call.header("if-none-match") == Some("*") && etag.is_some())
        {
            return Reply::nested(
                412,
                "PreconditionFailed",
                "PreconditionFailedEtagMismatch",
                format!("The etag of {} has changed.", call.path),
            );
        }
        let (key, deletes) = (address.top_id().to_lowercase(), call.method == "DELETE");
        let is_running = |operation: &Operation| operation.resource == key && !operation.has_ended;
        if address.kind != "loadBalancers" && self.operations.values().any(is_running) {
            return Reply::nested(
                429,
                "RetryableError",
                "RetryableErrorDueToAnotherOperation",
                format!("{} is being updated.", address.top_id()),
            );
        }
        if deletes && before.is_none() {
            return Reply::new(204, &Value::Null);
        }
        let is_noted_as_done =
            match self.write(address, (!deletes).then(|| serde_json::from_str(&call.body).unwrap_or_default())) {
                Ok(is_unchanged) => is_unchanged || address.kind_path() == "loadBalancers",
                Err(refusal) => return refusal,
            };
        for earlier in self.operations.values_mut().filter(|operation| is_running(operation)) {
            earlier.outcome = Reply::nested(
                200,
                "Canceled",
                "CanceledAndSupersededDueToAnotherOperation",
                "A later write took over.",
            )
            .json();
            (earlier.outcome["status"], earlier.has_ended) = (json!("Canceled"), true);
            self.superseded += 1;
        }
        let deletes_whole = deletes && address.child.is_none();
        self.set_state(&key, if deletes_whole { "Deleting" } else { "Updating" });
        let ends = (!matches!(effect, Some(Effect::Hang))).then(|| Instant::now() + self.operation_time);
        let outcome =
            if let Some(Effect::FailLate(outcome)) = effect { outcome } else { json!({"status": "Succeeded"}) };
        let id = guid();
        self.operations
            .insert(id.clone(), Operation { resource: key, deletes: deletes_whole, ends, outcome, has_ended: false });

        let mut body = if deletes { Value::Null } else { self.read(address).unwrap_or_default() };
        // As recorded: the reply may say this while its operation is still running.
        if !deletes && is_noted_as_done && self.polling == Polling::AsyncOperation {
            body["properties"]["provisioningState"] = json!("Succeeded");
        }
        self.accepted(&id, Reply::new(if deletes { 202 } else { 201 - u16::from(before.is_some()) }, &body))
    }

    fn accepted(&self, operation: &str, reply: Reply) -> Reply {
        let url = |kind| {
            let provider = format!("{}/subscriptions/{SUBSCRIPTION}/providers/Microsoft.Network", self.links_to);
            format!("{provider}/locations/westeurope/{kind}/{operation}?api-version=2025-05-01&t=a%2Fb")
        };
        match self.polling {
            Polling::AsyncOperation if reply.status == 202 => {
                reply.with("azure-asyncoperation", url("operations")).with("location", url("operationResults"))
            }
            Polling::AsyncOperation => reply.with("azure-asyncoperation", url("operations")),
            Polling::Location => Reply::new(202, &Value::Null).with("location", url("operationResults")),
            Polling::ProvisioningState => reply,
        }
    }

    fn poll(&self, kind: &str, id: &str, call: &Call) -> Reply {
        let Some(operation) =
            self.operations.get(id).filter(|_| call.query.get("t").is_some_and(|opaque| opaque == "a/b"))
        else {
            return Reply::error(404, "NotFound", format!("There is no operation {id}."));
        };
        match (kind, operation.has_ended) {
            ("operations", true) => Reply::new(200, &operation.outcome),
            ("operations", false) => Reply::new(200, &json!({"status": "InProgress"})),
            (_, true) if operation.outcome["status"] == "Succeeded" => Reply::new(204, &Value::Null),
            (_, true) => Reply::new(400, &json!({"error": operation.outcome["error"]})),
            (_, false) => Reply::new(202, &Value::Null),
        }
    }

    /// The first page is empty whenever there is more than one, which ARM's contract allows.
    fn page(&self, all: &[Value], call: &Call) -> Reply {
        let start: Option<usize> = call.query.get("skip").and_then(|skip| skip.parse().ok());
        let end = match start {
            None if all.len() > self.page_size => 0,
            start => (start.unwrap_or(0) + self.page_size).min(all.len()),
        };
        let mut page = json!({"value": all[start.unwrap_or(0).min(end)..end]});
        if end < all.len() {
            page["nextLink"] = json!(format!("{}{}?api-version=2025-05-01&skip={end}", self.links_to, call.path));
        }
        Reply::new(200, &page)
    }

    pub fn end_operations(&mut self, early: bool) {
        let is_due = |operation: &&mut Operation| {
            !operation.has_ended && operation.ends.is_some_and(|ends| early || ends <= Instant::now())
        };
        let mut ended = Vec::new();
        for operation in self.operations.values_mut().filter(is_due) {
            operation.has_ended = true;
            ended.push((operation.resource.clone(), operation.deletes, operation.outcome["status"] == "Succeeded"));
        }
        for (resource, deletes, succeeded) in ended {
            match (deletes, succeeded) {
                (true, true) => drop(self.resources.remove(&resource)),
                _ => self.set_state(&resource, if succeeded { "Succeeded" } else { "Failed" }),
            }
        }
    }
}
