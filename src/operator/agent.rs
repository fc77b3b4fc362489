//! `keelson agent`.

use super::{
    StartError,
    server::{self, Endpoints, Listen},
};
use crate::{
    agent::{Agent, Options},
    cluster::Cluster,
};

pub async fn run(cluster: &Cluster, options: Options, listen: Option<&Listen>) -> Result<(), StartError> {
    let shutdown = super::shutdown()?;
    tracing::info!(node = options.node, version = env!("CARGO_PKG_VERSION"), "starting");
    let mut registry = prometheus_client::registry::Registry::default();
    let agent = Agent::start(cluster, options, &mut registry);
    server::serve(
        listen,
        Endpoints { registry, before_scrape: Box::new(|| ()), is_ready: Box::new(agent.readiness()) },
    )
    .await?;
    tokio::select! {
        biased;
        () = shutdown => agent.say_goodbye().await,
        never = agent.run() => match never {},
    }
    Ok(())
}
