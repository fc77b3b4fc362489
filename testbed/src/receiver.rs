//! Takes notifications on loopback. Under `/hang` it never answers, and under `/error` it refuses, quoting the path.

use std::sync::{Arc, Mutex};

use serde_json::Value;
use tokio::task::JoinSet;

pub struct Receiver {
    pub url: String,
    heard: Arc<Mutex<Vec<(String, Value)>>>,
    _server: JoinSet<std::io::Result<()>>,
}

impl Receiver {
    pub async fn start() -> Self {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (url, heard) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<_>>>::default());
        let (log, mut server) = (heard.clone(), JoinSet::new());
        let answer = async move |uri: http::Uri, body: String| {
            log.lock().unwrap().push((uri.path().to_owned(), serde_json::from_str(&body).unwrap()));
            match uri.path().split('/').nth(1) {
                Some("hang") => std::future::pending().await,
                Some("error") => (http::StatusCode::INTERNAL_SERVER_ERROR, uri.to_string()),
                _ => (http::StatusCode::OK, "ok".into()),
            }
        };
        server.spawn(axum::serve(listener, axum::Router::new().fallback(answer)).into_future());
        Self { url, heard, _server: server }
    }

    pub fn bodies(&self, path: &str) -> Vec<Value> {
        self.heard.lock().unwrap().iter().filter(|(at, _)| at == path).map(|(_, body)| body.clone()).collect()
    }
}
