//! Calls to servers other than the API server. Each has a deadline and a size limit. None is retried or redirected.

use std::{net::IpAddr, sync::Arc, time::Duration};

use http::{
    HeaderMap, Request, Uri,
    header::{PROXY_AUTHORIZATION, USER_AGENT},
};
use http_body_util::{BodyExt, Full};
use hyper::body::Bytes;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioTimer},
};
use keelson_api::values::show_duration;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use super::{
    connector::Connector,
    proxy::Proxies,
    trust::{self, Authorities},
};
use crate::text::causes;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');
const AGENT: &str = concat!("keelson/", env!("CARGO_PKG_VERSION"));

#[derive(Clone)]
pub struct Http {
    client: Client<HttpsConnector<Connector>, Full<Bytes>>,
    proxies: Arc<Proxies>,
}

#[derive(Clone, Copy)]
pub struct Limits {
    pub time: Duration,
    pub bytes: usize,
}

#[derive(Default)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
    /// The body went on past the limit, and the rest was not read.
    pub is_cut: bool,
}

/// Why there was no whole answer. It never quotes the request, whose URL may be a secret.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error(transparent)]
    BadRequest(#[from] http::Error),
    #[error("no answer in {}", show_duration(*.0))]
    Timeout(Duration),
    #[error("{0}")]
    Transport(String),
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    pub fn is_success(&self) -> bool {
        (200..300).contains(&self.status)
    }

    /// Null if the body is not JSON.
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_slice(self.body.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&self.body)).unwrap_or_default()
    }
}

impl Http {
    /// Trusts the system's certificate authorities, or those in `SSL_CERT_FILE`, and honours the proxy variables.
    pub fn with_system_roots() -> Self {
        Self::new(None, None, Proxies::from_environment())
    }

    /// For an admission step, which is always called directly.
    pub fn trusting(authorities: Option<Authorities>, name: Option<&str>) -> Self {
        Self::new(authorities, name, Proxies::None)
    }

    /// Without `authorities`, the system's. With `name`, the certificate must have that instead of the URL's host.
    pub fn new(authorities: Option<Authorities>, name: Option<&str>, proxies: Proxies) -> Self {
        Self::with_tls(
            authorities.map_or_else(|| trust::system_roots_and(&[]), Authorities::into_config),
            name,
            proxies,
        )
    }

    pub fn with_tls(tls: rustls::ClientConfig, name: Option<&str>, proxies: Proxies) -> Self {
        let tcp = Connector::new(proxies, &[]);
        let mut connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http();
        if let Some(name) = name.and_then(|name| name.to_owned().try_into().ok()) {
            connector = connector.with_server_name_resolver(FixedServerNameResolver::new(name));
        }
        let mut client = Client::builder(TokioExecutor::new());
        client.pool_timer(TokioTimer::new()).pool_idle_timeout(Duration::from_secs(30));
        Self { proxies: tcp.proxies.clone(), client: client.build(connector.enable_http1().wrap_connector(tcp)) }
    }

    pub async fn send(
        &self,
        request: http::request::Builder,
        body: Vec<u8>,
        limits: Limits,
    ) -> Result<Reply, HttpError> {
        let mut request = request.header(USER_AGENT, AGENT).body(body.into())?;
        let for_proxy = self.proxies.authorization(request.uri());
        request.headers_mut().extend(for_proxy.map(|value| (PROXY_AUTHORIZATION, value)));
        let reply = tokio::time::timeout(limits.time, self.exchange(request, limits.bytes)).await;
        reply.map_err(|_| HttpError::Timeout(limits.time))?
    }

    async fn exchange(&self, request: Request<Full<Bytes>>, most_bytes: usize) -> Result<Reply, HttpError> {
        let (head, mut body) =
            self.client.request(request).await.map_err(|error| HttpError::Transport(causes(&error)))?.into_parts();
        let mut reply = Reply { status: head.status.as_u16(), headers: head.headers, ..Reply::default() };
        while let Some(frame) = body.frame().await {
            reply
                .body
                .extend(frame.map_err(|error| HttpError::Transport(causes(&error)))?.into_data().unwrap_or_default());
            if reply.body.len() > most_bytes {
                reply.body.truncate(most_bytes);
                reply.is_cut = true;
                break;
            }
        }
        Ok(reply)
    }
}

/// Text as one segment of a path.
pub fn escape(text: &str) -> String {
    utf8_percent_encode(text, ESCAPED).to_string()
}

pub fn form(pairs: &[(&str, &str)]) -> String {
    form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish()
}

/// Who answers at a URL.
#[derive(Debug, PartialEq)]
pub struct Origin {
    is_tls: bool,
    host: String,
    port: u16,
}

impl Origin {
    /// `None` for anything but an absolute http or https URL with no user name in it.
    pub fn of(url: &str) -> Option<Self> {
        let url: Uri = url.parse().ok()?;
        let is_tls = url.scheme_str().filter(|scheme| matches!(*scheme, "http" | "https"))? == "https";
        let authority = url.authority().filter(|authority| !authority.as_str().contains('@'))?;
        let port = authority.port_u16().unwrap_or(if is_tls { 443 } else { 80 });
        Some(Self { is_tls, host: authority.host().to_lowercase(), port })
    }

    /// Nobody on the way can read what is sent there.
    pub fn is_private(&self) -> bool {
        let address = self.host.trim_matches(['[', ']']).parse::<IpAddr>();
        self.is_tls || self.host == "localhost" || address.is_ok_and(|address| address.is_loopback())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_origin_is_the_scheme_the_host_and_the_port() {
        let home = Origin::of("https://arm.example");
        assert_eq!(Origin::of("https://ARM.example:443/a?b"), home);
        for other in
            ["http://arm.example", "https://arm.example:8", "https://arm.example.org", "https://arm.example@x", "/a"]
        {
            assert_ne!(Origin::of(other), home, "{other}");
        }
    }

    #[test]
    fn plain_http_is_private_on_loopback_only() {
        let is_private = |url| Origin::of(url).unwrap().is_private();
        assert!(
            ["https://a.example", "http://127.0.0.1:1", "http://[::1]", "http://localhost"].into_iter().all(is_private)
        );
        assert!(!["http://a.example", "http://127.0.0.1.example", "http://10.0.0.1"].into_iter().any(is_private));
    }
}
