//! The executor for Redfish. It signs in with each call, so that it leaves no session to exhaust a controller.

use std::{sync::LazyLock, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{
    HeaderValue, Method, Request, Uri,
    header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE},
};
use k8s_openapi::api::core::v1::Secret;
use keelson_api::node_power::{PowerState, Redfish, SECRETS_NAMESPACE};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    executor::{Machine, PowerError, PowerExecutor, PowerReason, Reset},
    redfish_system as system,
    uuid::MachineUuid,
};
use crate::{
    http::{
        client::{Http, Limits, Origin, Reply, escape},
        pinned::PinnedCertificate,
        proxy::Proxies,
        trust::{self, Authorities},
    },
    json::{items, text},
};

const SYSTEMS: &str = "/redfish/v1/Systems";
const LIMITS: Limits = Limits { time: Duration::from_secs(20), bytes: 1 << 20 };
const MOST_SYSTEMS: usize = 64;
const MOST_REDIRECTS: usize = 3;
/// Controllers lock an account after a few wrong passwords.
const SIGN_IN_AGAIN_AFTER: Duration = Duration::from_secs(60);

static SYSTEM_ROOTS: LazyLock<rustls::ClientConfig> = LazyLock::new(|| trust::system_roots_and(&[]));

pub struct RedfishExecutor {
    http: Http,
    base: String,
    authorization: HeaderValue,
    named_system: Option<String>,
    /// The link to the system that had the UUID.
    found_system: Option<String>,
    /// As last read.
    system: Value,
    action_info: Option<Value>,
    refused_at: Option<Instant>,
}

fn invalid(message: &str) -> PowerError {
    PowerReason::InvalidSpec.because(format!("spec.redfish.{message}"))
}

fn tls(spec: &Redfish) -> Result<rustls::ClientConfig, PowerError> {
    match (&spec.ca_bundle, &spec.certificate_sha256) {
        (Some(_), Some(_)) => Err(invalid("caBundle: certificateSha256 is set too; remove one")),
        (Some(bundle), None) => {
            let pem = BASE64_STANDARD.decode(bundle.trim()).unwrap_or_else(|_| bundle.clone().into());
            let authorities =
                Authorities::from_pem(&pem).ok_or_else(|| invalid("caBundle: it holds no PEM certificate"));
            authorities.map(Authorities::into_config)
        }
        (None, Some(digest)) => (PinnedCertificate::parse(digest).map(PinnedCertificate::into_config))
            .ok_or_else(|| invalid("certificateSha256: it must be 64 hex digits")),
        (None, None) => Ok(SYSTEM_ROOTS.clone()),
    }
}

fn authorization(name: &str, secret: Option<&Secret>) -> Result<HeaderValue, PowerError> {
    let unusable = |why: String| PowerReason::InvalidSecret.because(format!("Secret {SECRETS_NAMESPACE}/{name} {why}"));
    let secret = secret.ok_or_else(|| unusable("does not exist; create it, with username and password".into()))?;
    let value = |key: &str| {
        let text = secret.data.as_ref().and_then(|data| str::from_utf8(&data.get(key)?.0).ok());
        let text = text.ok_or_else(|| unusable(format!("has no text under the key {key}; add it")))?;
        Ok(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']))
    };
    let pair = BASE64_STANDARD.encode(format!("{}:{}", value("username")?, value("password")?));
    let mut header = HeaderValue::try_from(format!("Basic {pair}")).map_err(|error| unusable(error.to_string()))?;
    header.set_sensitive(true);
    Ok(header)
}

impl RedfishExecutor {
    pub fn new(spec: &Redfish, secret: Option<&Secret>) -> Result<Self, PowerError> {
        let base = spec.url.trim().trim_end_matches('/').trim_end_matches("/redfish/v1");
        let is_bare =
            !base.contains('#') && base.parse::<Uri>().is_ok_and(|url| url.path() == "/" && url.query().is_none());
        let origin = Origin::of(base).filter(|_| is_bare);
        if !origin.ok_or_else(|| invalid("url: write it as https://HOST or https://HOST:PORT"))?.is_private() {
            return Err(invalid("url: plain http would show the password to the network; use https"));
        }
        let link = |id: &String| if id.starts_with('/') { id.clone() } else { format!("{SYSTEMS}/{}", escape(id)) };
        Ok(Self {
            http: Http::with_tls(tls(spec)?, None, Proxies::from_environment()),
            base: base.into(),
            authorization: authorization(&spec.credentials_secret, secret)?,
            named_system: spec.system.as_ref().map(link),
            found_system: None,
            system: Value::Null,
            action_info: None,
            refused_at: None,
        })
    }

    async fn send(&mut self, link: &str, body: Option<Value>) -> Result<Reply, PowerError> {
        let refused = || {
            PowerReason::Unauthorized
                .because("the machine's controller refuses the username and password; correct the Secret")
        };
        if self.refused_at.is_some_and(|at| at.elapsed() < SIGN_IN_AGAIN_AFTER) {
            return Err(refused());
        }
        let url = system::resolve(&self.base, link).ok_or_else(|| {
            PowerReason::Unsupported
                .because("the machine's controller points to another address, which gets no password")
        })?;
        let mut request =
            Request::builder().uri(url).header(AUTHORIZATION, &self.authorization).header(ACCEPT, "application/json");
        if body.is_some() {
            request = request.method(Method::POST).header(CONTENT_TYPE, "application/json");
        }
        let body = body.map(|body| body.to_string().into()).unwrap_or_default();
        let reply = self.http.send(request, body, LIMITS).await.map_err(|error| {
            let is_of_trust = error.to_string().contains("certificate");
            let fix = if is_of_trust { "; set caBundle or certificateSha256 to match" } else { "" };
            PowerReason::Unreachable.because(format!("the machine's controller cannot be reached ({error}){fix}"))
        })?;
        self.refused_at = (reply.status == 401).then(Instant::now);
        if reply.status == 401 { Err(refused()) } else { Ok(reply) }
    }

    /// A reset is sent on only where the answer says that it was not carried out.
    async fn call(&mut self, link: &str, body: Option<Value>, what: &str) -> Result<Value, PowerError> {
        let mut reply = self.send(link, body.clone()).await?;
        for _ in 0..MOST_REDIRECTS {
            let has_moved = matches!(reply.status, 307 | 308) || (body.is_none() && matches!(reply.status, 301..=303));
            let Some(location) = reply.header("location").filter(|_| has_moved).map(String::from) else { break };
            reply = self.send(&location, body.clone()).await?;
        }
        let reason = match reply.status {
            _ if reply.is_cut => {
                return Err(PowerReason::Unsupported.because(format!("the answer to {what} is over 1 MiB")));
            }
            200..300 => return Ok(reply.json()),
            403 => PowerReason::Unauthorized,
            429 | 500.. => PowerReason::Unreachable,
            _ => PowerReason::Unsupported,
        };
        let hint = system::hint(&reply.body);
        Err(reason.because(format!("the machine's controller answers {what} with HTTP {}{hint}", reply.status)))
    }

    async fn read_system(&mut self, link: &str) -> Result<Value, PowerError> {
        self.call(link, None, "a read of its system").await
    }

    async fn find(&mut self, uuid: MachineUuid) -> Result<Value, PowerError> {
        let collection = self.call(SYSTEMS, None, "a list of its systems").await?;
        let members = items(&collection["Members"]);
        if members.len() > MOST_SYSTEMS || !collection["Members@odata.nextLink"].is_null() {
            return Err(invalid(&format!(
                "system: set it, since only a list of up to {MOST_SYSTEMS} systems is searched"
            )));
        }
        let mut found = Vec::new();
        for link in members.iter().map(|member| text(&member["@odata.id"])) {
            let system = self.read_system(link).await?;
            found.extend((members.len() == 1 || system::machine(&system).uuid == Some(uuid)).then_some((link, system)));
        }
        let [(link, system)] = <[_; 1]>::try_from(found).map_err(|found| {
            let (having, all) = (found.len(), members.len());
            let message = format!("{having} of the {all} systems at that address have the UUID {uuid}, and one must");
            PowerReason::UuidMismatch.because(message)
        })?;
        self.found_system = Some(link.into());
        // The answer above is old by as long as the later systems took.
        if members.len() == 1 { Ok(system) } else { self.read_system(link).await }
    }

    /// A list that lacks the reset is read again next time, since it may lag behind the machine's state.
    fn reset_call(&mut self, reset: Reset) -> Result<(String, &'static str), PowerError> {
        let kind = system::reset_type(&self.system, self.action_info.as_ref().unwrap_or(&Value::Null), reset);
        self.action_info.take_if(|_| kind.is_none());
        system::reset_target(&self.system).map(String::from).zip(kind).ok_or_else(|| {
            PowerReason::Unsupported.because(format!("the machine's controller does not offer the reset {reset:?}"))
        })
    }
}

impl PowerExecutor for RedfishExecutor {
    async fn read(&mut self, uuid: MachineUuid) -> Result<Machine, PowerError> {
        let read = match self.named_system.clone().or(self.found_system.clone()) {
            Some(link) => self.read_system(&link).await,
            None => self.find(uuid).await,
        };
        self.found_system.take_if(|_| !read.as_ref().is_ok_and(|it| system::machine(it).uuid == Some(uuid)));
        let machine = system::machine(read.as_ref().map_err(Clone::clone)?);
        // Some controllers list only the resets that fit the present state.
        self.action_info.take_if(|_| system::machine(&self.system).state != machine.state);
        self.system = read?;
        if machine.state == PowerState::On {
            self.read_action_info().await;
            self.reset_call(Reset::ForceOff)?;
        }
        Ok(machine)
    }

    async fn reset(&mut self, reset: Reset) -> Result<(), PowerError> {
        // Not before ForceOff, which must follow its checks at once.
        if reset == Reset::On {
            self.read_action_info().await;
        }
        let (target, kind) = self.reset_call(reset)?;
        self.call(&target, Some(json!({"ResetType": kind})), kind).await.map(drop)
    }
}

impl RedfishExecutor {
    /// Without it, the usual types are tried.
    async fn read_action_info(&mut self) {
        if let Some(link) = system::action_info(&self.system).filter(|_| self.action_info.is_none()).map(String::from) {
            self.action_info = self.call(&link, None, "a list of its resets").await.ok();
        }
    }
}
