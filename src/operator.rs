//! Wiring for the long-running commands: leadership, shutdown, logs, `/metrics` and health.

pub mod admission;
pub mod agent;
pub mod bundle;
pub mod cloud;
mod leadership;
pub mod logs;
pub mod reboot;
pub mod server;

use std::time::Duration;

use prometheus_client::registry::Registry;
use tokio::signal::unix::{SignalKind, signal};

use self::server::Listen;

pub struct Options {
    pub namespace: String,
    pub listen: Option<Listen>,
    pub lease_duration: Duration,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {0}: {1}; choose another address with {2}")]
    Listen(String, std::io::Error, &'static str),
    #[error("cannot handle signals: {0}")]
    Signals(#[from] std::io::Error),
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

/// A replica whose caches are not in must not take the Lease from one whose caches are.
async fn until(bell: &crate::cluster::cache::Bell, are_current: impl Fn() -> bool) {
    let mut changes = bell.subscribe();
    while !are_current() {
        let _ = changes.changed().await;
    }
}
