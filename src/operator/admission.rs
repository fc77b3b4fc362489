//! `keelson operator admission`.

use std::sync::Arc;

use super::{
    ControllerOptions, StartError, WebhookOptions, leadership,
    server::{self, Endpoints},
};
use crate::{
    admission::{self, NAME, controller, metrics::AdmissionMetrics, replica::AdmissionReplica},
    cluster::{Cluster, metrics::ControllerMetrics},
};

pub async fn run(cluster: &Cluster, options: &ControllerOptions, webhook: WebhookOptions) -> Result<(), StartError> {
    let shutdown = std::pin::pin!(super::shutdown()?);
    let mut registry = super::registry();
    let (metrics, admission_metrics) =
        (ControllerMetrics::register(&mut registry), AdmissionMetrics::register(&mut registry));
    let (listener, candidate) =
        (webhook.listen.bind("--webhook-listen").await?, leadership::Replica::new(cluster, NAME, options));
    let replica = Arc::new(AdmissionReplica::start(
        cluster,
        &options.namespace,
        webhook.url,
        &candidate.recorder,
        (&admission_metrics, &metrics),
    ));
    let probed = replica.clone();
    server::serve(
        options.listen.as_ref(),
        Endpoints { registry, before_scrape: Box::new(|| ()), is_ready: Box::new(move || probed.is_ready()) },
    )
    .await?;

    let lead = candidate
        .lead_until(shutdown, &metrics, async |clock| controller::run(&replica, webhook.rotate_after, clock).await);
    tokio::select! {
        () = admission::server::serve(listener, replica.clone(), lead) => Ok(()),
        never = replica.run() => match never {},
    }
}
