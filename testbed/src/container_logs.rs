//! The part of a kubelet that serves containers' logs, on loopback.

use axum::{Router, extract::Request};
use serde_json::json;
use tokio::{net::TcpListener, task::JoinSet};

use crate::{World, api::NODES, tls::TlsListener};

impl World {
    /// Every container on node-1 has logged this, followed by a line with the URL that the API server asked for.
    /// It is served until the result is dropped.
    pub async fn serve_logs(&self, log: &str) -> JoinSet<std::io::Result<()>> {
        let (tcp, folder, log) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), self.folder().join("kubelet"), log.to_owned());
        let status = json!({
            "addresses": [{"type": "InternalDNS", "address": "localhost"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": tcp.local_addr().unwrap().port()}},
        });
        self.api.patch(&format!("{NODES}/node-1/status"), json!({"status": status})).await;
        std::fs::create_dir_all(&folder).unwrap();
        let routes = Router::new().fallback(async move |request: Request| format!("{log}\n{}\n", request.uri()));
        let mut server = JoinSet::new();
        server.spawn(axum::serve(TlsListener::new(tcp, &folder, &["localhost".into()]), routes).into_future());
        server
    }
}
