//! `/metrics`, `/healthz` and `/readyz`.

use std::{str::FromStr, sync::Arc};

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header::CONTENT_TYPE},
    response::IntoResponse,
    routing::get,
};
use prometheus_client::{encoding::text::encode, registry::Registry};
use tokio::net::TcpListener;

use super::error::StartError;

/// `HOST:PORT`, or `:PORT` for every address of both IP families.
#[derive(Clone, Debug)]
pub struct Listen(String);

#[derive(Debug, thiserror::Error)]
#[error("write it as HOST:PORT or :PORT")]
pub struct ListenSyntaxError;

impl FromStr for Listen {
    type Err = ListenSyntaxError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let has_port = text.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        has_port.then(|| Self(text.into())).ok_or(ListenSyntaxError)
    }
}

impl Listen {
    pub async fn bind(&self, flag: &'static str) -> Result<TcpListener, StartError> {
        let bound = match self.0.starts_with(':') {
            true => match TcpListener::bind(format!("[::]{}", self.0)).await {
                Err(_) => TcpListener::bind(format!("0.0.0.0{}", self.0)).await,
                bound => bound,
            },
            false => TcpListener::bind(&self.0).await,
        };
        bound.map_err(|source| StartError::Listen { address: self.0.clone(), source, flag })
    }
}

pub struct Endpoints {
    pub registry: Registry,
    pub before_scrape: Box<dyn Fn() + Send + Sync>,
    pub is_ready: Box<dyn Fn() -> bool + Send + Sync>,
}

pub async fn serve(listen: Option<&Listen>, endpoints: Endpoints) -> Result<(), StartError> {
    let Some(listen) = listen else { return Ok(()) };
    let listener = listen.bind("--listen").await?;
    tracing::info!(address = %listener.local_addr()?, "serving /metrics, /healthz and /readyz");
    let routes = Router::new()
        .route("/healthz", get(async || "ok\n"))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
        .with_state(Arc::new(endpoints));
    tokio::spawn(axum::serve(listener, routes).into_future());
    Ok(())
}

async fn ready(State(endpoints): State<Arc<Endpoints>>) -> impl IntoResponse {
    match (endpoints.is_ready)() {
        true => (StatusCode::OK, "ok\n"),
        false => (
            StatusCode::SERVICE_UNAVAILABLE,
            "not ready: still waiting for data from the API server; the log says why\n",
        ),
    }
}

async fn metrics(State(endpoints): State<Arc<Endpoints>>) -> impl IntoResponse {
    (endpoints.before_scrape)();
    let mut text = String::new();
    let status = encode(&mut text, &endpoints.registry).map_or(StatusCode::INTERNAL_SERVER_ERROR, |()| StatusCode::OK);
    (status, [(CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
