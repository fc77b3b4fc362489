//! A loopback proxy for every service account, which fails calls and watches at random.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    body::{Body, Bytes},
    extract::{Request, State},
    response::{IntoResponse, Response},
};
use futures::{StreamExt, stream};
use serde_json::json;
use tokio::{sync::broadcast, task::JoinSet, time::sleep};

use crate::{World, api::Api};

const CALL_FAULTS: [&str; 7] = ["delay", "late delivery", "reset", "lost answer", "silence", "429", "500"];
const WATCH_FAULTS: [&str; 5] = ["expired watch", "expired watch", "reset watch", "reset watch", "silent watch"];

#[derive(Default)]
struct Faults {
    rng: fastrand::Rng,
    /// In how many of a thousand calls.
    per_thousand: u16,
    counts: BTreeMap<&'static str, usize>,
}

struct Shared {
    upstream: Api,
    faults: Mutex<Faults>,
    watch_rounds: broadcast::Sender<()>,
}

pub struct FlakyProxy {
    shared: Arc<Shared>,
    _server: JoinSet<std::io::Result<()>>,
}

impl FlakyProxy {
    /// Kubeconfigs that are made from now on lead through it.
    pub async fn start(world: &mut World, seed: u64) -> Self {
        world.discard_plane_afterwards();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let upstream = world.plane().divert_accounts(&format!("http://{}", listener.local_addr().unwrap())).await;
        let faults = Mutex::new(Faults { rng: fastrand::Rng::with_seed(seed), ..Faults::default() });
        let (shared, mut server) =
            (Arc::new(Shared { upstream, faults, watch_rounds: broadcast::channel(1).0 }), JoinSet::new());
        let routes = axum::Router::new()
            .fallback(async |State(shared), request| tokio::spawn(relay(shared, request)).await.unwrap());
        server.spawn(axum::serve(listener, routes.with_state(shared.clone())).into_future());
        Self { shared, _server: server }
    }

    /// Also puts every open watch at that risk, once.
    pub fn set(&self, faults_per_thousand: u16) {
        self.shared.faults.lock().unwrap().per_thousand = faults_per_thousand;
        let _ = self.shared.watch_rounds.send(());
    }

    pub fn counts(&self) -> BTreeMap<&'static str, usize> {
        self.shared.faults.lock().unwrap().counts.clone()
    }
}

impl Shared {
    fn draw(&self, faults: &[&'static str]) -> Option<&'static str> {
        let Faults { rng, per_thousand, counts } = &mut *self.faults.lock().unwrap();
        let fault = *rng.choice(faults).filter(|_| rng.u16(..1000) < *per_thousand)?;
        *counts.entry(fault).or_default() += 1;
        Some(fault)
    }
}

fn reset() -> std::io::Result<Bytes> {
    Err(std::io::ErrorKind::ConnectionReset.into())
}

fn status(code: u16) -> serde_json::Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "code": code, "message": "injected fault"})
}

async fn relay(shared: Arc<Shared>, request: Request) -> Response {
    let broken = || Body::from_stream(stream::iter([reset()])).into_response();
    let (mut head, body) = request.into_parts();
    let Ok(body) = axum::body::to_bytes(body, usize::MAX).await else { return broken() };
    let (fault, is_watch) = (shared.draw(&CALL_FAULTS), head.uri.to_string().contains("watch=true"));
    match fault {
        Some("delay") => sleep(Duration::from_secs(2)).await,
        // After its sender has given up.
        Some("late delivery" | "silence") => sleep(Duration::from_secs(20)).await,
        Some("429") => return (http::StatusCode::TOO_MANY_REQUESTS, status(429).to_string()).into_response(),
        Some("500") => return (http::StatusCode::INTERNAL_SERVER_ERROR, status(500).to_string()).into_response(),
        _ => {}
    }
    if matches!(fault, Some("reset" | "silence")) {
        return broken();
    }
    head.headers.remove(http::header::HOST);
    let answer = shared.upstream.client.send(http::Request::from_parts(head, body.to_vec().into())).await;
    let Some(answer) = answer.ok().filter(|_| fault != Some("lost answer")) else { return broken() };
    if !is_watch {
        return answer.map(Body::new);
    }
    let mut watch_rounds = shared.watch_rounds.subscribe();
    let watch_fault = async move {
        loop {
            let _ = watch_rounds.recv().await;
            if let Some(fault) = shared.draw(&WATCH_FAULTS) {
                return fault;
            }
        }
    };
    answer.map(|body| {
        let events = Body::new(body)
            .into_data_stream()
            .map(|chunk| chunk.or_else(|_| reset()))
            .take_until(Box::pin(watch_fault));
        Body::from_stream(stream::unfold(Some(events), async |events| {
            let mut events = events?;
            match (events.next().await, events.take_result()) {
                (Some(chunk), _) => Some((chunk, Some(events))),
                (None, None) => None,
                (None, Some("silent watch")) => std::future::pending().await,
                (None, Some("reset watch")) => Some((reset(), None)),
                (None, Some(_)) => {
                    Some((Ok(format!("{}\n", json!({"type": "ERROR", "object": status(410)})).into()), None))
                }
            }
        }))
    })
}
