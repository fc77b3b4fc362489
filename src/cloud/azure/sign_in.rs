//! Access tokens, and the memory of every credential so that none is repeated in a message.

use std::{cell::RefCell, collections::VecDeque, time::Duration};

use http::{Request, header::CONTENT_TYPE, request::Builder};
use tokio::{sync::Mutex, time::Instant};

use super::{
    config::{Access, Credential, Proof},
    refusal,
};
use crate::{
    cloud::{
        fault::{Fault, Kind},
        metrics::CloudMetrics,
    },
    cluster::http::{Http, Limits, Reply, escape, form},
    json::text,
};

const OPERATION: &str = "SignIn";
const LIMITS: Limits = Limits { time: Duration::from_secs(30), bytes: 1 << 20 };
const RENEW_EARLY: Duration = Duration::from_secs(300);
const REMEMBERED: usize = 8;

#[derive(Clone)]
struct Token {
    text: String,
    renew_at: Instant,
    expires_at: Instant,
}

pub struct SignIn {
    access: Access,
    /// Locked while a token is fetched, so that calls in parallel share one.
    token: Mutex<Option<Token>>,
    credentials: RefCell<VecDeque<String>>,
}

impl SignIn {
    pub fn new(access: Access) -> Self {
        Self { access, token: Mutex::default(), credentials: RefCell::default() }
    }

    pub fn resource_manager(&self) -> &str {
        &self.access.resource_manager
    }

    pub async fn token(&self, http: &Http, metrics: &CloudMetrics) -> Result<String, Fault> {
        let mut held = self.token.lock().await;
        if let Some(token) = held.as_ref().filter(|token| Instant::now() < token.renew_at) {
            return Ok(token.text.clone());
        }
        match (self.fetch(http, metrics).await, held.as_mut()) {
            (Ok(token), _) => Ok(held.insert(token).text.clone()),
            // Renewing early is what lets a hiccup of the sign-in service pass unnoticed.
            (Err(fault), Some(old)) if fault.kind == Kind::Passing && Instant::now() < old.expires_at => {
                old.renew_at = old.expires_at.min(Instant::now() + LIMITS.time);
                Ok(old.text.clone())
            }
            (Err(fault), _) => Err(fault),
        }
    }

    pub async fn forget(&self, refused: &str) {
        self.token.lock().await.take_if(|token| token.text == refused);
    }

    /// A server or a proxy may quote the request in its reply. This runs before anything is cut to size.
    pub fn redacted(&self, reply: &Reply) -> Reply {
        let mut body = String::from_utf8_lossy(&reply.body).into_owned();
        for credential in self.credentials.borrow().iter() {
            let as_json = serde_json::Value::from(credential.as_str()).to_string();
            for spelling in [credential.as_str(), &escape(credential), as_json.trim_matches('"')] {
                body = body.replace(spelling, "[redacted]");
            }
        }
        Reply { status: reply.status, headers: reply.headers.clone(), body: body.into(), is_cut: reply.is_cut }
    }

    fn remember(&self, credential: &str) {
        let mut credentials = self.credentials.borrow_mut();
        credentials.retain(|known| known != credential);
        credentials.push_front(credential.into());
        credentials.truncate(REMEMBERED);
    }

    async fn fetch(&self, http: &Http, metrics: &CloudMetrics) -> Result<Token, Fault> {
        let ((request, body), asked) = (self.request()?, Instant::now());
        let host = request.uri_ref().and_then(|uri| uri.host()).unwrap_or_default().to_owned();
        let reply = http.send(request, body.into(), LIMITS).await;
        metrics.count_call(OPERATION, reply.as_ref().map_or(0, |reply| reply.status));
        let reply =
            reply.map_err(|why| Fault::new(OPERATION, Kind::Passing, format!("{host} cannot be reached ({why})")))?;
        if !reply.is_success() {
            let fault = refusal::fault(OPERATION, &self.redacted(&reply));
            return Err(Fault {
                kind: if fault.kind == Kind::Passing { Kind::Passing } else { Kind::Account },
                ..fault
            });
        }
        let body = reply.json();
        let token = text(&body["access_token"]);
        if token.is_empty() || !token.chars().all(|c| c.is_ascii_graphic()) {
            return Err(Fault::new(
                OPERATION,
                Kind::Account,
                format!("{host} answered without a token; check authorityHost"),
            ));
        }
        self.remember(token);
        // The metadata service writes the number as text.
        let seconds = body["expires_in"].as_u64().or_else(|| text(&body["expires_in"]).parse().ok());
        let life = Duration::from_secs(seconds.unwrap_or(600).min(86_400));
        Ok(Token { text: token.into(), renew_at: asked + life - RENEW_EARLY.min(life / 2), expires_at: asked + life })
    }

    fn request(&self) -> Result<(Builder, String), Fault> {
        let resource = format!("{}/", self.access.resource_manager);
        match &self.access.credential {
            Credential::Managed { endpoint, identity } => {
                let mut query = vec![("api-version", "2018-02-01"), ("resource", &resource)];
                query.extend(
                    identity.as_deref().map(|id| (if id.starts_with('/') { "msi_res_id" } else { "client_id" }, id)),
                );
                let url = format!("{endpoint}/metadata/identity/oauth2/token?{}", form(&query));
                Ok((Request::get(url).header("metadata", "true"), String::new()))
            }
            Credential::Application { authority, tenant, client, proof } => {
                let (scope, credential) = (format!("{resource}.default"), read(proof)?);
                self.remember(&credential);
                let mut fields = vec![("grant_type", "client_credentials"), ("client_id", client), ("scope", &scope)];
                match proof {
                    Proof::Secret(_) => fields.push(("client_secret", &credential)),
                    Proof::TokenFile(_) => fields.extend([
                        ("client_assertion_type", "urn:ietf:params:oauth:client-assertion-type:jwt-bearer"),
                        ("client_assertion", &credential),
                    ]),
                }
                let request = Request::post(format!("{authority}/{}/oauth2/v2.0/token", escape(tenant)));
                Ok((request.header(CONTENT_TYPE, "application/x-www-form-urlencoded"), form(&fields)))
            }
        }
    }
}

/// The kubelet rotates the token file, so it is read at every sign-in.
fn read(proof: &Proof) -> Result<String, Fault> {
    let path = match proof {
        Proof::Secret(secret) => return Ok(secret.clone()),
        Proof::TokenFile(path) => path,
    };
    let unusable = |why: String| {
        Fault::new(OPERATION, Kind::Account, format!("the token file {path} {why}; check the pod's workload identity"))
    };
    let read = || std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, LIMITS.bytes as u64));
    let token = read().map_err(|error| unusable(format!("cannot be read ({error})")))?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty()).ok_or_else(|| unusable("is empty".into()))
}
