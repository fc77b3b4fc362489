//! Access tokens. Every credential is remembered, so that it can be redacted from replies.

use std::{cell::RefCell, collections::VecDeque, time::Duration};

use http::{Request, header::CONTENT_TYPE, request::Builder};
use serde::{Deserialize, de::IgnoredAny};
use tokio::{sync::Mutex, time::Instant};

use super::{
    config::{ArmAccess, ClientAuth, Credential},
    error,
};
use crate::{
    cloud::{
        error::{CloudError, CloudErrorKind},
        metrics::CloudMetrics,
        reason::CloudReason,
    },
    http::client::{Http, Limits, Reply, escape, form},
};

const OPERATION: CloudReason = CloudReason::SignIn;
const LIMITS: Limits = Limits { time: Duration::from_secs(30), bytes: 1 << 20 };
const RENEW_EARLY: Duration = Duration::from_secs(300);
const REMEMBERED: usize = 8;

#[derive(Clone)]
struct AccessToken {
    text: String,
    renew_at: Instant,
    expires_at: Instant,
}

/// It has no `Debug`, since it holds a credential.
#[derive(Default, Deserialize)]
struct TokenReply {
    access_token: String,
    expires_in: Option<Seconds>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Seconds {
    Number(u64),
    /// As the metadata service writes it.
    Text(String),
    Other(IgnoredAny),
}

pub struct SignIn {
    access: ArmAccess,
    /// Locked while a token is fetched, so that calls in parallel share one.
    token: Mutex<Option<AccessToken>>,
    credentials: RefCell<VecDeque<String>>,
}

impl SignIn {
    pub fn new(access: ArmAccess) -> Self {
        Self { access, token: Mutex::default(), credentials: RefCell::default() }
    }

    pub fn resource_manager(&self) -> &str {
        &self.access.resource_manager
    }

    pub async fn token(&self, http: &Http, metrics: &CloudMetrics) -> Result<String, CloudError> {
        let mut cached = self.token.lock().await;
        if let Some(token) = cached.as_ref().filter(|token| Instant::now() < token.renew_at) {
            return Ok(token.text.clone());
        }
        match (self.fetch(http, metrics).await, cached.as_mut()) {
            (Ok(token), _) => Ok(cached.insert(token).text.clone()),
            // Renewing early is what lets a short outage of the sign-in service pass unnoticed.
            (Err(error), Some(old)) if error.kind == CloudErrorKind::Transient && Instant::now() < old.expires_at => {
                old.renew_at = old.expires_at.min(Instant::now() + LIMITS.time);
                Ok(old.text.clone())
            }
            (Err(error), _) => Err(error),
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
            let in_form = String::from_iter(form_urlencoded::byte_serialize(credential.as_bytes()));
            for spelling in [credential.as_str(), &in_form, &escape(credential), as_json.trim_matches('"')] {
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

    async fn fetch(&self, http: &Http, metrics: &CloudMetrics) -> Result<AccessToken, CloudError> {
        let ((request, body), asked) = (self.request()?, Instant::now());
        let host = request.uri_ref().and_then(|uri| uri.host()).unwrap_or_default().to_owned();
        let reply = http.send(request, body.into(), LIMITS).await;
        metrics.count_call(OPERATION, reply.as_ref().map_or(0, |reply| reply.status));
        let reply = reply.map_err(|why| {
            CloudError::new(OPERATION, CloudErrorKind::Transient, format!("{host} cannot be reached ({why})"))
        })?;
        if !reply.is_success() {
            let error = error::from_reply(OPERATION, &self.redacted(&reply));
            // The metadata service answers so while it is updated, or does not know a new identity yet.
            let is_metadata_not_ready =
                matches!(self.access.credential, Credential::Managed { .. }) && matches!(reply.status, 404 | 410);
            let is_transient = is_metadata_not_ready || error.kind == CloudErrorKind::Transient;
            let kind = if is_transient { CloudErrorKind::Transient } else { CloudErrorKind::Account };
            return Err(CloudError { kind, ..error });
        }
        let body = TokenReply::deserialize(reply.json()).unwrap_or_default();
        let token = body.access_token.as_str();
        if token.is_empty() || !token.chars().all(|c| c.is_ascii_graphic()) {
            return Err(CloudError::new(
                OPERATION,
                CloudErrorKind::Account,
                format!("{host} answered without a token; check authorityHost"),
            ));
        }
        self.remember(token);
        let seconds = match &body.expires_in {
            Some(Seconds::Number(seconds)) => Some(*seconds),
            Some(Seconds::Text(seconds)) => seconds.parse().ok(),
            Some(Seconds::Other(_)) | None => None,
        };
        let life = Duration::from_secs(seconds.unwrap_or(600).min(86_400));
        Ok(AccessToken {
            text: token.into(),
            renew_at: asked + life - RENEW_EARLY.min(life / 2),
            expires_at: asked + life,
        })
    }

    fn request(&self) -> Result<(Builder, String), CloudError> {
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
            Credential::Application { authority, tenant, client, client_auth } => {
                let (scope, credential) = (format!("{resource}.default"), read(client_auth)?);
                self.remember(&credential);
                let mut fields = vec![("grant_type", "client_credentials"), ("client_id", client), ("scope", &scope)];
                match client_auth {
                    ClientAuth::Secret(_) => fields.push(("client_secret", &credential)),
                    ClientAuth::TokenFile(_) => fields.extend([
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
fn read(client_auth: &ClientAuth) -> Result<String, CloudError> {
    let path = match client_auth {
        ClientAuth::Secret(secret) => return Ok(secret.clone()),
        ClientAuth::TokenFile(path) => path,
    };
    let unusable = |why: String| {
        CloudError::new(
            OPERATION,
            CloudErrorKind::Account,
            format!("the token file {path} {why}; check the pod's workload identity"),
        )
    };
    let read = || std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, LIMITS.bytes as u64));
    let token = read().map_err(|error| unusable(format!("cannot be read ({error})")))?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty()).ok_or_else(|| unusable("is empty".into()))
}
