//! Wiring for the long-running commands: leadership, shutdown, logs, `/metrics` and health.

pub mod admission;
pub mod agent;
pub mod bundle;
pub mod cloud;
mod error;
mod json_logs;
mod leadership;
pub mod logs;
pub mod power;
pub mod reboot;
pub mod server;
pub mod surge;

use std::time::Duration;

use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};

pub use self::error::StartError;
use self::server::Listen;

pub struct ControllerOptions {
    pub namespace: String,
    pub listen: Option<Listen>,
    pub lease_duration: Duration,
}

pub struct WebhookOptions {
    pub listen: Listen,
    /// `None`: the API server calls the Service.
    pub url: Option<String>,
    pub rotate_after: Duration,
}

fn registry() -> Registry {
    Registry::with_prefix("keelson")
}

/// Resolves on SIGTERM or SIGINT. The handlers are in place as soon as this returns.
fn shutdown() -> Result<impl Future<Output = ()>, StartError> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        tracing::info!("shutting down");
    })
}

/// A replica whose caches have not synced must not take the Lease from one whose caches have.
async fn until(signal: &crate::cluster::cache::ChangeSignal, are_current: impl Fn() -> bool) {
    let mut changes = signal.subscribe();
    while !are_current() {
        let _ = changes.changed().await;
    }
}
