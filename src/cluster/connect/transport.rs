//! Carries requests to the API server, with credentials that are renewed when they expire or are refused.
//!
//! kube's own stack runs a plugin three times, refuses X.509 v1, and chooses proxies by other rules than kubectl's.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use futures::FutureExt;
use http::{
    Request, Response, StatusCode,
    header::{AUTHORIZATION, PROXY_AUTHORIZATION},
};
use hyper::body::Incoming;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use jiff::Timestamp;
use kube::{
    Config,
    client::{Body, ConfigExt},
    config::AuthInfo,
};
use rustls::{ClientConfig, pki_types::ServerName, sign::SingleCertAndKey};
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder};

use super::{
    credentials::{self, Credential, Source},
    error::{ConnectError, KubeconfigError, SignInError},
    identity::Identity,
    kubeconfig::Selected,
};
use crate::http::{connector::Connector, trust::Authorities};

/// kube's name for it, since `RUST_LOG=kube_client=debug` is how users turn the log of requests on.
const REQUEST_LOG: &str = "kube_client::client::builder";

type Pool = Client<TimeoutConnector<HttpsConnector<Connector>>, Body>;

/// What it takes to open connections.
struct Endpoint {
    config: Config,
    tls: ClientConfig,
    name: Option<ServerName<'static>>,
    connector: Connector,
}

struct Session {
    endpoint: Endpoint,
    source: Source,
    credential: Credential,
    /// Each credential has its own, so that a late 401 does not discard the next.
    is_refused: Arc<AtomicBool>,
    pool: Pool,
}

pub async fn client(selected: Selected) -> Result<kube::Client, ConnectError> {
    let Selected { server: mut config, authorities, proxies, user, user_file } = selected;
    proxies.choose(&config.cluster_url)?;
    let proxy_authorization = proxies.authorization(&config.cluster_url);
    config.headers.extend(proxy_authorization.map(|value| (PROXY_AUTHORIZATION, value)));
    let connector = Connector::new(proxies, authorities.as_ref().map_or(&[], Authorities::certificates));
    let mut tls = config.rustls_client_config().map_err(KubeconfigError::library)?;
    if let Some(authorities) = authorities.filter(|_| !config.accept_invalid_certs) {
        tls.dangerous().set_certificate_verifier(Arc::new(authorities));
    }
    let name = config.tls_server_name.clone().map(ServerName::try_from).transpose();
    let name = name.map_err(|_| KubeconfigError::InvalidServerName)?;

    // The first sign-in is not left to a call, whose deadline is too short for a person at a browser.
    let certificate = credentials::client_certificate(&user)?;
    let mut source = Source::of(&user, user_file, certificate.is_some())?;
    let credential = source.fetch().await?;

    // Impersonation and the other auth-providers are left to kube.
    let provider = user.auth_provider.clone().filter(|provider| provider.name != "oidc");
    config.auth_info = AuthInfo { auth_provider: provider, ..AuthInfo::default() };
    let provider = config.auth_layer().map_err(KubeconfigError::library)?;
    config.auth_info = user;
    let headers = config.extra_headers_layer().map_err(KubeconfigError::library)?;
    let (base, namespace) = (config.base_uri_layer(), config.default_namespace.clone());

    let endpoint = Endpoint { config, tls, name, connector };
    let pool = endpoint.pool(credential.identity.clone().or(certificate));
    let session = Arc::new(Mutex::new(Session { endpoint, source, credential, is_refused: Arc::default(), pool }));
    let service = tower::service_fn(move |request: Request<Body>| send(session.clone(), request).boxed());
    let service = ServiceBuilder::new().layer(base).option_layer(provider).layer(headers).service(service);
    Ok(kube::Client::new(service, namespace))
}

async fn send(session: Arc<Mutex<Session>>, mut request: Request<Body>) -> Result<Response<Incoming>, BoxError> {
    let mut session = session.lock_owned().await;
    if session.needs_renewal() {
        // As a task it outlives this call's deadline, so that a slow sign-in is not lost.
        session = tokio::spawn(async move { session.renew().await.map(|()| session) }).await??;
    }
    request.headers_mut().extend(session.credential.authorization.clone().map(|value| (AUTHORIZATION, value)));
    let (method, url) = (request.method().clone(), request.uri().clone());
    tracing::debug!(target: REQUEST_LOG, %method, %url, "requesting");
    let (answer, is_refused) = (session.pool.request(request), session.is_refused.clone());
    drop(session);
    let answer = answer.await;
    let status = answer.as_ref().ok().map(Response::status);
    tracing::debug!(target: REQUEST_LOG, %method, %url, status = status.map(u16::from), "request ended");
    is_refused.fetch_or(status == Some(StatusCode::UNAUTHORIZED), Ordering::Relaxed);
    Ok(answer?)
}

impl Session {
    fn needs_renewal(&self) -> bool {
        self.is_refused.load(Ordering::Relaxed) || self.credential.expires.is_some_and(|time| time <= Timestamp::now())
    }

    async fn renew(&mut self) -> Result<(), SignInError> {
        let credential = self.source.fetch().await?;
        // An open connection keeps the certificate that it was made with.
        if credential.identity.is_some() || self.credential.identity.is_some() {
            self.pool = self.endpoint.pool(credential.identity.clone());
        }
        (self.credential, self.is_refused) = (credential, Arc::default());
        Ok(())
    }
}

impl Endpoint {
    fn pool(&self, identity: Option<Identity>) -> Pool {
        let mut tls = self.tls.clone();
        if let Some(identity) = identity {
            tls.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(identity));
        }
        let mut https = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = self.name.clone() {
            https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let mut connector = TimeoutConnector::new(https.enable_http1().wrap_connector(self.connector.clone()));
        connector.set_connect_timeout(self.config.connect_timeout);
        connector.set_write_timeout(self.config.write_timeout);
        Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector)
    }
}
