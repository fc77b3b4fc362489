//! A real Prometheus on loopback, with one alert that a test turns on and off.

use std::{
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use serde_json::json;
use tokio::task::JoinSet;

use crate::{
    World, assets,
    process::{Process, free_port},
    wait::until,
    world::http_get,
};

pub struct Prometheus {
    pub url: String,
    port: u16,
    trouble: Arc<AtomicU8>,
    _process: Process,
    _exporter: JoinSet<std::io::Result<()>>,
}

impl Prometheus {
    /// It panics if Prometheus cannot be installed, so a test that calls this is `#[ignore]`d.
    pub async fn start(world: &World) -> Self {
        Self::scraping(world, &[]).await
    }

    /// It also scrapes these ports.
    pub async fn scraping(world: &World, ports: &[u16]) -> Self {
        Self::start_with(world, ports, json!({})).await
    }

    /// `web` is its web configuration, with TLS and users. With either, the other methods cannot reach it.
    pub async fn start_with(world: &World, ports: &[u16], web: serde_json::Value) -> Self {
        std::fs::write(world.folder().join("web.yml"), web.to_string()).unwrap();
        // An install can take a minute, and the world's kubelets must keep up their heartbeats meanwhile.
        let binary = tokio::task::spawn_blocking(|| assets::program("prometheus", "prometheus")).await.unwrap();
        let binary = binary.expect("Prometheus, from the PATH or from conda-forge");
        let (trouble, listener) =
            (Arc::<AtomicU8>::default(), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
        let targets = ports.iter().copied().chain([listener.local_addr().unwrap().port()]);
        let targets = Vec::from_iter(targets.map(|port| format!("127.0.0.1:{port}")));
        let scrape = json!({"job_name": "test", "static_configs": [{"targets": targets}]});
        let (value, mut exporter) = (trouble.clone(), JoinSet::new());
        let metrics = async move || format!("trouble {}\n", value.load(Ordering::Relaxed));
        exporter.spawn(axum::serve(listener, axum::Router::new().fallback(metrics)).into_future());

        let config = json!({"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "rule_files": ["rules.json"], "scrape_configs": [scrape]});
        let alert = json!({"alert": "Trouble", "expr": "trouble > 0", "labels": {"severity": "critical"}});
        std::fs::write(world.folder().join("prometheus.yml"), config.to_string()).unwrap();
        std::fs::write(
            world.folder().join("rules.json"),
            json!({"groups": [{"name": "test", "rules": [alert]}]}).to_string(),
        )
        .unwrap();
        let (port, mut command) = (free_port(), Command::new(binary));
        command.current_dir(world.folder()).args([
            "--config.file=prometheus.yml",
            "--web.config.file=web.yml",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address=127.0.0.1:{port}"),
        ]);
        let process = world.environment.processes.spawn("prometheus", &mut command).unwrap();
        Self { url: format!("http://127.0.0.1:{port}"), port, trouble, _process: process, _exporter: exporter }
    }

    pub fn has_result(&self, query: &str) -> bool {
        let query = form_urlencoded::Serializer::new(String::new()).append_pair("query", query).finish();
        let answer = http_get(self.port, &format!("/api/v1/query?{query}"));
        answer.is_some_and(|(code, body)| code == 200 && body.contains("\"value\""))
    }

    /// Returns once Prometheus says so too. The alert is `Trouble`, of severity `critical`.
    pub async fn set_firing(&self, is_firing: bool) {
        self.trouble.store(is_firing.into(), Ordering::Relaxed);
        let alerts = || http_get(self.port, "/api/v1/query?query=ALERTS").filter(|(code, _)| *code == 200);
        until("the alert", async || alerts().is_some_and(|(_, body)| body.contains("Trouble") == is_firing)).await;
    }
}
