//! Opens a connection to a server, directly or through its proxy. TLS with that server is added by the caller.

use std::{
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{
    client::{
        legacy::connect::{
            Connected, Connection, HttpConnector,
            proxy::{SocksV5, Tunnel},
        },
        proxy::matcher::Intercept,
    },
    rt::TokioIo,
};
use rustls::pki_types::CertificateDer;
use tokio::net::TcpStream;
use tower::{BoxError, Service, ServiceExt};

use super::{
    proxy::{Proxies, is_tls},
    trust,
};
use crate::text::causes;

const SOCKS_PORT: u16 = 1080;

type Socket = MaybeHttpsStream<TokioIo<TcpStream>>;

#[derive(Clone)]
pub struct Connector {
    pub proxies: Arc<Proxies>,
    /// Trusted for an https proxy, besides the system's authorities.
    proxy_authorities: Arc<[CertificateDer<'static>]>,
}

#[derive(Debug, thiserror::Error)]
#[error("through the proxy {proxy}: {why}")]
struct ProxyError {
    proxy: String,
    why: String,
}

pub struct Stream {
    socket: Socket,
    /// The other end is a proxy that takes whole URLs.
    is_forwarded: bool,
}

fn tcp() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp
}

impl Connector {
    pub fn new(proxies: Proxies, proxy_authorities: &[CertificateDer<'static>]) -> Self {
        Self { proxies: Arc::new(proxies), proxy_authorities: proxy_authorities.into() }
    }

    async fn open(self, url: Uri) -> Result<Stream, BoxError> {
        let Some(proxy) = self.proxies.choose(&url)? else {
            return Ok(Stream { socket: Socket::Http(tcp().oneshot(url).await?), is_forwarded: false });
        };
        let name = proxy.uri().authority().map(ToString::to_string).unwrap_or_default();
        self.open_through(proxy, url).await.map_err(|error| ProxyError { proxy: name, why: causes(&*error) }.into())
    }

    async fn open_through(self, proxy: Intercept, url: Uri) -> Result<Stream, BoxError> {
        let address = proxy.uri().clone();
        let (socket, is_forwarded) = match address.scheme_str() {
            Some("socks5" | "socks5h") => {
                let (host, port) = (address.host().unwrap_or_default(), address.port_u16().unwrap_or(SOCKS_PORT));
                let mut socks = SocksV5::new(format!("socks5://{host}:{port}").parse()?, tcp());
                if let Some((user, password)) = proxy.raw_auth() {
                    socks = socks.with_auth(user.into(), password.into());
                }
                (Socket::Http(socks.oneshot(url).await?), false)
            }
            // Proxies commonly refuse a tunnel to a port that is not for TLS.
            _ if !is_tls(&url) => (self.open_proxy(address).await?, true),
            _ => {
                let mut tunnel = Tunnel::new(address, tower::service_fn(move |to| self.open_proxy(to)));
                if let Some(credentials) = proxy.basic_auth() {
                    tunnel = tunnel.with_auth(credentials.clone());
                }
                std::future::poll_fn(|context| tunnel.poll_ready(context)).await?;
                (tunnel.call(url).await?, false)
            }
        };
        Ok(Stream { socket, is_forwarded })
    }

    fn open_proxy(&self, address: Uri) -> BoxFuture<'static, Result<Socket, BoxError>> {
        if is_tls(&address) {
            let tls = trust::system_roots_and(&self.proxy_authorities);
            return HttpsConnector::from((tcp(), tls)).call(address);
        }
        let connecting = tcp().call(address);
        Box::pin(async move { Ok(Socket::Http(connecting.await?)) })
    }
}

impl Service<Uri> for Connector {
    type Response = Stream;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Stream, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, url: Uri) -> Self::Future {
        Box::pin(self.clone().open(url))
    }
}

impl Connection for Stream {
    fn connected(&self) -> Connected {
        self.socket.connected().proxy(self.is_forwarded)
    }
}

impl Read for Stream {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, to: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, to)
    }
}

impl Write for Stream {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
