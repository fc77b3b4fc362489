//! A loopback proxy between the product and the API server, which can park calls, refuse them and freeze watches.

use std::{
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use axum::{
    body::Body,
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures::StreamExt;
use serde_json::{Value, json};
use tokio::{
    sync::{oneshot, watch},
    task::JoinSet,
};

use crate::{World, api::Api, control_plane::write_kubeconfig};

pub struct Call {
    pub method: http::Method,
    /// With the query.
    pub url: String,
    pub body: String,
}

impl Call {
    pub fn is_write(&self) -> bool {
        self.method != http::Method::GET
    }
}

type Test = Box<dyn FnMut(&Call) -> bool + Send>;

enum Effect {
    Park(oneshot::Sender<Parked>),
    Refuse(Value),
}

struct Shared {
    upstream: Api,
    rules: Mutex<Vec<(Test, Effect)>>,
    /// Watches whose URL holds one of these deliver nothing.
    frozen: watch::Sender<Vec<&'static str>>,
}

pub struct Proxy {
    pub kubeconfig: PathBuf,
    shared: Arc<Shared>,
    _server: JoinSet<std::io::Result<()>>,
}

/// A call that has left the product and not reached the server. Dropping it loses the call.
pub struct Parked(oneshot::Sender<oneshot::Sender<u16>>);

impl Parked {
    /// Delivers it, even if its sender has long given up, and returns the server's status code.
    pub async fn deliver(self) -> u16 {
        let (answer, code) = oneshot::channel();
        self.0.send(answer).unwrap();
        code.await.unwrap()
    }
}

impl Proxy {
    /// Calls go on as the owner of `kubeconfig`.
    pub async fn start(world: &World, kubeconfig: &Path) -> Self {
        let shared = Arc::new(Shared {
            upstream: Api::connect(kubeconfig).await,
            rules: Mutex::default(),
            frozen: watch::Sender::default(),
        });
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let kubeconfig = world.folder().join(format!("proxy-{}.kubeconfig", address.port()));
        write_kubeconfig(&kubeconfig, json!({"server": format!("http://{address}")}), json!({})).unwrap();
        let routes = axum::Router::new()
            .fallback(async |State(shared), request| tokio::spawn(relay(shared, request)).await.unwrap());
        let mut server = JoinSet::new();
        server.spawn(axum::serve(listener, routes.with_state(shared.clone())).into_future());
        Self { kubeconfig, shared, _server: server }
    }

    /// Parks the first call that passes the test.
    pub fn park<T: FnMut(&Call) -> bool + Send + 'static>(&self, test: T) -> impl Future<Output = Parked> + use<T> {
        let (arrived, parked) = oneshot::channel();
        self.shared.rules.lock().unwrap().push((Box::new(test), Effect::Park(arrived)));
        async { tokio::time::timeout(crate::wait::deadline(), parked).await.expect("the call to park").unwrap() }
    }

    /// Answers every call that passes the test with this Status.
    pub fn refuse(&self, test: impl FnMut(&Call) -> bool + Send + 'static, status: Value) {
        self.shared.rules.lock().unwrap().push((Box::new(test), Effect::Refuse(status)));
    }

    pub fn freeze_watches(&self, of: &'static str) {
        self.shared.frozen.send_modify(|frozen| frozen.push(of));
    }

    /// Drops every rule and thaws every watch.
    pub fn heal(&self) {
        self.shared.rules.lock().unwrap().clear();
        self.shared.frozen.send_modify(Vec::clear);
    }
}

impl Shared {
    fn effect_on(&self, call: &Call) -> Option<Effect> {
        let mut rules = self.rules.lock().unwrap();
        let index = rules.iter_mut().position(|(test, _)| test(call))?;
        Some(match &rules[index].1 {
            Effect::Refuse(status) => Effect::Refuse(status.clone()),
            Effect::Park(_) => rules.remove(index).1,
        })
    }
}

async fn relay(shared: Arc<Shared>, request: Request) -> Response {
    let (mut head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else {
        return http::StatusCode::BAD_REQUEST.into_response();
    };
    let call =
        Call { method: head.method.clone(), url: head.uri.to_string(), body: String::from_utf8_lossy(&body).into() };
    let mut listener = None;
    match shared.effect_on(&call) {
        Some(Effect::Refuse(status)) => {
            let code = http::StatusCode::from_u16(status["code"].as_u64().unwrap() as u16).unwrap();
            return (code, status.to_string()).into_response();
        }
        Some(Effect::Park(arrived)) => {
            let (release, released) = oneshot::channel();
            let _ = arrived.send(Parked(release));
            let Ok(answer) = released.await else { return http::StatusCode::BAD_GATEWAY.into_response() };
            listener = Some(answer);
        }
        None => {}
    }

    head.headers.remove(http::header::HOST);
    let Ok(answer) = shared.upstream.client.send(http::Request::from_parts(head, body.to_vec().into())).await else {
        return http::StatusCode::BAD_GATEWAY.into_response();
    };
    if let Some(listener) = listener {
        let _ = listener.send(answer.status().as_u16());
    }
    if !call.url.contains("watch=true") {
        return answer.map(Body::new);
    }
    let url = Arc::new(call.url);
    let gate = move |chunk| {
        let (mut frozen, url) = (shared.frozen.subscribe(), url.clone());
        async move {
            let _ = frozen.wait_for(|frozen| !frozen.iter().any(|part| url.contains(part))).await;
            chunk
        }
    };
    answer.map(|body| Body::from_stream(Body::new(body).into_data_stream().then(gate)))
}
