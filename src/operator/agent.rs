//! `keelson agent`.

use super::{
    StartError,
    server::{self, Endpoints, Listen},
};
use crate::{
    agent::{Agent, AgentOptions},
    cluster::Cluster,
};

pub async fn run(cluster: &Cluster, options: AgentOptions, listen: Option<&Listen>) -> Result<(), StartError> {
    let shutdown = super::shutdown()?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), "starting");
    let mut registry = prometheus_client::registry::Registry::default();
    let agent = Agent::start(cluster, options, &mut registry);
    server::serve(
        listen,
        Endpoints { registry, before_scrape: Box::new(|| ()), is_ready: Box::new(agent.readiness()) },
    )
    .await?;
    tokio::select! {
        biased;
        () = shutdown => agent.report_stopped().await,
        never = agent.run() => match never {},
    }
    Ok(())
}
