//! `keelson operator surge`.

use std::{sync::Arc, time::Duration};

use super::{
    ControllerOptions, StartError, WebhookOptions, leadership,
    server::{self, Endpoints},
};
use crate::{
    cluster::{Cluster, metrics::ControllerMetrics},
    surge::{
        self, NAME, controller,
        metrics::SurgeMetrics,
        replica::{SurgeOptions, SurgeReplica},
    },
};

pub async fn run(
    cluster: &Cluster,
    options: &ControllerOptions,
    WebhookOptions { listen, url, rotate_after }: WebhookOptions,
    timeout: Duration,
) -> Result<(), StartError> {
    let shutdown = std::pin::pin!(super::shutdown()?);
    let mut registry = super::registry();
    let (metrics, surge_metrics) = (ControllerMetrics::register(&mut registry), SurgeMetrics::register(&mut registry));
    let (listener, candidate) =
        (listen.bind("--webhook-listen").await?, leadership::Replica::new(cluster, NAME, options));
    let surge_options = SurgeOptions { namespace: options.namespace.clone(), url, timeout };
    let replica =
        Arc::new(SurgeReplica::start(cluster, surge_options, &candidate.recorder, (&surge_metrics, &metrics)));
    let (scraped, probed) = (replica.clone(), replica.clone());
    let (before_scrape, is_ready) = (Box::new(move || scraped.update_metrics()), Box::new(move || probed.is_ready()));
    server::serve(options.listen.as_ref(), Endpoints { registry, before_scrape, is_ready }).await?;

    let lead = candidate.lead_until(shutdown, &metrics, async |_| controller::run(&replica, rotate_after).await);
    tokio::select! {
        () = surge::server::serve(listener, replica.clone(), lead) => Ok(()),
        never = replica.identity.follow_secret() => match never {},
    }
}
