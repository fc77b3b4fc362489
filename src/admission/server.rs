//! The webhook's HTTPS server. A caller without the secret path is answered before its body is read.

use std::{convert::Infallible, sync::Arc, time::Duration};

use http::{Method, Request, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full, Limited};
use hyper::{
    body::{Body, Bytes, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout, timeout_at},
};
use tokio_rustls::TlsAcceptor;

use super::{
    authority::pass_for,
    chain::{self, Call},
    registration::Entry,
    replica::Replica,
    review::MOST_BYTES,
};
use crate::api::values::parse_duration;

const HANDSHAKE_WITHIN: Duration = Duration::from_secs(10);
/// Longer than the API server keeps an idle connection, so that it is never the one to find it closed.
const IDLE_FOR: Duration = Duration::from_secs(120);
const LONGEST_CALL: Duration = Duration::from_secs(30);
/// Of the API server's time, for the answer to get back.
const WAY_BACK: Duration = Duration::from_millis(500);

struct Certificates(Arc<Replica>);

impl std::fmt::Debug for Certificates {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Certificates")
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.credentials().map(|credentials| credentials.leaf.clone())
    }
}

/// Serves until `stop`, and then finishes the calls that it has begun.
pub async fn serve(listener: TcpListener, replica: Arc<Replica>, stop: impl Future<Output = ()>) {
    #[expect(deprecated, reason = "rustls deprecates every way to choose ring, which kube uses too")]
    let tls = ServerConfig::builder().with_no_client_auth().with_cert_resolver(Arc::new(Certificates(replica.clone())));
    let (acceptor, stopping, mut connections) =
        (TlsAcceptor::from(Arc::new(tls)), watch::Sender::new(()), JoinSet::new());
    let mut stop = std::pin::pin!(stop);
    loop {
        tokio::select! {
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => drop(connections.spawn(connection(stream, acceptor.clone(), replica.clone(), stopping.subscribe()))),
                // Most likely out of file descriptors, which closing connections will give back.
                Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
            },
            Some(_) = connections.join_next() => {}
            () = &mut stop => break,
        }
    }
    drop((listener, stopping));
    let _ = timeout(LONGEST_CALL, connections.join_all()).await;
}

async fn connection(
    stream: TcpStream,
    acceptor: TlsAcceptor,
    replica: Arc<Replica>,
    mut stopping: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    let Ok(Ok(stream)) = timeout(HANDSHAKE_WITHIN, acceptor.accept(stream)).await else { return };
    let service = service_fn(|request| {
        let replica = replica.clone();
        async move { Ok::<_, Infallible>(respond(handle(&replica, request).await)) }
    });
    let mut serving = std::pin::pin!(
        http1::Builder::new()
            .timer(TokioTimer::new())
            .header_read_timeout(IDLE_FOR)
            .serve_connection(TokioIo::new(stream), service)
    );
    tokio::select! {
        _ = &mut serving => return,
        _ = stopping.changed() => serving.as_mut().graceful_shutdown(),
    }
    let _ = serving.await;
}

type Refusal = (StatusCode, String);

fn respond(answer: Result<Value, Refusal>) -> Response<Full<Bytes>> {
    let (status, kind, body) = match answer {
        Ok(review) => (StatusCode::OK, "application/json", review.to_string()),
        Err((status, why)) => (status, "text/plain", why),
    };
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, http::HeaderValue::from_static(kind));
    response
}

async fn handle(replica: &Replica, request: Request<Incoming>) -> Result<Value, Refusal> {
    let (head, body) = request.into_parts();
    let unknown = || (StatusCode::NOT_FOUND, "not found".to_owned());
    // From the end, since a URL in front of it may have a path of its own.
    let [revision, entry, token, ..] = head.uri.path().rsplit('/').collect::<Vec<_>>()[..] else {
        return Err(unknown());
    };
    let is_api_server = head.method == Method::POST
        && replica.credentials().is_some_and(|credentials| credentials.passes.contains(&pass_for(token)));
    let entry = [Entry::Closed, Entry::Open]
        .into_iter()
        .find(|known| known.name() == entry)
        .filter(|_| is_api_server)
        .ok_or_else(unknown)?;
    let time =
        head.uri.query().and_then(|query| parse_duration(query.strip_prefix("timeout=")?).ok()).unwrap_or(LONGEST_CALL);
    let deadline = Instant::now() + time.min(LONGEST_CALL).saturating_sub(WAY_BACK);

    let too_large = || {
        (
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the review is larger than the limit of {} MiB, or did not arrive", MOST_BYTES >> 20),
        )
    };
    if body.size_hint().lower() > MOST_BYTES as u64 {
        return Err(too_large());
    }
    let body = timeout_at(deadline, Limited::new(body, MOST_BYTES).collect())
        .await
        .ok()
        .and_then(Result::ok)
        .ok_or_else(too_large)?;
    let review =
        serde_json::from_slice::<Value>(&body.to_bytes()).ok().filter(|review| review["request"]["uid"].is_string());
    let review = review.ok_or((
        StatusCode::BAD_REQUEST,
        "this is not an AdmissionReview, or it nests deeper than the limit of 128".into(),
    ))?;
    let response = chain::answer(replica, &Call { entry, token, revision, deadline }, review).await;
    Ok(json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}))
}
