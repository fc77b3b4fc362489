//! A simulated Azure on loopback: sign-in, and the Resource Manager for balancers, public IPs and security groups.

mod balancers;
mod gateway;
mod network;
mod schema;
mod services;
mod sign_in;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::{Arc, Mutex, MutexGuard},
    time::Instant,
};

use axum::{
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use serde_json::{Value, json};
use tokio::task::JoinSet;

pub use self::{
    gateway::{Cloud, Effect, Polling},
    services::balanced,
};
use crate::{api::text, tls::TlsListener};

pub const SUBSCRIPTION: &str = "00000000-0000-0000-0000-000000000000";
pub const TENANT: &str = "11111111-1111-1111-1111-111111111111";
pub const GROUP: &str = "cluster";

/// The id of a resource in [`GROUP`]: `id("publicIPAddresses/shop")`.
pub fn id(rest: &str) -> String {
    id_in(GROUP, rest)
}

pub fn id_in(group: &str, rest: &str) -> String {
    format!("/subscriptions/{SUBSCRIPTION}/resourceGroups/{group}/providers/Microsoft.Network/{rest}")
}

#[derive(Clone, Debug)]
pub struct Call {
    pub method: String,
    pub path: String,
    pub query: BTreeMap<String, String>,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    pub at: Instant,
    /// Of the reply, once there is one.
    pub status: u16,
}

impl Call {
    pub fn new(method: &str, url: &str, body: &Value) -> Self {
        let (path, query) = url.split_once('?').unwrap_or((url, ""));
        let body = if body.is_null() { String::new() } else { body.to_string() };
        let query = form_urlencoded::parse(query.as_bytes()).into_owned().collect();
        Self {
            method: method.into(),
            path: path.into(),
            query,
            headers: BTreeMap::new(),
            body,
            at: Instant::now(),
            status: 0,
        }
    }

    /// Whether it has this method, and is aimed at this type of resource or at a list of them.
    pub fn is(&self, method: &str, kind: &str) -> bool {
        self.method == method && self.path.rsplit('/').take(2).any(|segment| segment == kind)
    }

    pub fn is_write(&self) -> bool {
        matches!(self.method.as_str(), "PUT" | "DELETE")
    }

    fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(String::as_str)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Reply {
    pub status: u16,
    pub headers: Vec<(&'static str, String)>,
    pub body: String,
}

impl Reply {
    pub fn new(status: u16, body: &Value) -> Self {
        Self { status, headers: Vec::new(), body: if body.is_null() { String::new() } else { body.to_string() } }
    }

    pub fn error(status: u16, code: &str, message: impl AsRef<str>) -> Self {
        Self::new(status, &json!({"error": {"code": code, "message": message.as_ref()}}))
    }

    /// A bland error with the cause in its details.
    pub fn nested(status: u16, outer: &str, code: &str, message: impl AsRef<str>) -> Self {
        let details = [json!({"code": code, "message": message.as_ref()})];
        Self::new(status, &json!({"error": {"code": outer, "message": "See the details.", "details": details}}))
    }

    pub fn with(mut self, header: &'static str, value: impl ToString) -> Self {
        self.headers.push((header, value.to_string()));
        self
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.iter().find(|(key, _)| *key == name).map(|(_, value)| value.as_str())
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_default()
    }
}

pub struct Azure {
    pub url: String,
    /// The authority of its certificate, if it serves HTTPS.
    pub authority: Option<PathBuf>,
    cloud: Arc<Mutex<Cloud>>,
    _server: JoinSet<std::io::Result<()>>,
}

impl Azure {
    /// With a resource group and a security group. It serves HTTPS if given a folder for its keys.
    pub async fn start(keys: Option<&Path>) -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("{}://{}", if keys.is_some() { "https" } else { "http" }, listener.local_addr().unwrap());
        let mut cloud = Cloud::new(&url);
        cloud.add_group(GROUP);
        cloud.put(&id("networkSecurityGroups/nodes"), json!({"location": "westeurope"}));
        let (cloud, mut server) = (Arc::new(Mutex::new(cloud)), JoinSet::new());
        let routes = axum::Router::new().fallback(serve).with_state(cloud.clone());
        match keys {
            Some(folder) => server.spawn(axum::serve(TlsListener::new(listener, folder, &[]), routes).into_future()),
            None => server.spawn(axum::serve(listener, routes).into_future()),
        };
        Self { url, authority: keys.map(|folder| folder.join("ca.crt")), cloud, _server: server }
    }

    pub fn cloud(&self) -> MutexGuard<'_, Cloud> {
        let mut cloud = self.cloud.lock().unwrap();
        cloud.end_operations(false);
        cloud
    }

    /// An `azure.json` that works here.
    pub fn config(&self) -> Value {
        json!({
            "cloud": "AzurePublicCloud", "tenantId": TENANT, "subscriptionId": SUBSCRIPTION, "resourceGroup": GROUP,
            "location": "westeurope", "vnetName": "network", "subnetName": "nodes", "securityGroupName": "nodes",
            "aadClientId": "keelson", "aadClientSecret": self.cloud().secret, "loadBalancerName": "kubernetes",
        })
    }

    /// The calls so far that pass the test.
    pub fn calls(&self, test: impl Fn(&Call) -> bool) -> Vec<Call> {
        self.cloud().calls.iter().filter(|call| test(call)).cloned().collect()
    }
}

impl Drop for Azure {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            assert_eq!(self.cloud().schema_violations, [""; 0], "a body did not fit Microsoft's schema");
        }
    }
}

async fn serve(State(cloud): State<Arc<Mutex<Cloud>>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let mut call = Call::new(head.method.as_str(), &head.uri.to_string(), &Value::Null);
    call.headers =
        head.headers.iter().map(|(key, value)| (key.to_string(), value.to_str().unwrap_or_default().into())).collect();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
        return http::StatusCode::BAD_REQUEST.into_response();
    };
    call.body = String::from_utf8_lossy(&body).into();
    let reply = cloud.lock().unwrap().answer(call);
    let mut response = Response::builder().status(reply.status).header("content-type", "application/json");
    for (key, value) in reply.headers {
        response = response.header(key, value);
    }
    response.body(reply.body.into()).unwrap()
}

/// The exchanges of each file of recordings, in order.
pub fn recordings(folder: &Path) -> Vec<Vec<Value>> {
    let files = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files
        .filter(|file| file.extension().is_some_and(|extension| extension == "jsonl"))
        .map(|file| json_lines(&file))
        .collect()
}

pub fn json_lines(file: &Path) -> Vec<Value> {
    std::fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// One of the lists in a resource's properties.
pub fn children<'a>(resource: &'a Value, list: &str) -> &'a [Value] {
    crate::api::items(&resource["properties"][list])
}

fn same(one: &Value, other: &Value) -> bool {
    text(one).eq_ignore_ascii_case(text(other))
}

fn guid() -> String {
    let hex = crate::pki::random_token();
    format!("{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
}
