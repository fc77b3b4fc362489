//! `keelson operator cloud`.

use std::sync::Arc;

use super::{
    ControllerOptions, StartError,
    leadership::Replica,
    server::{self, Endpoints},
};
use crate::{
    cloud::{
        context::{CloudCaches, CloudContext},
        controller,
        metrics::CloudMetrics,
    },
    cluster::{Cluster, metrics::ControllerMetrics},
};

pub const NAME: &str = "keelson-cloud";

pub async fn run(cluster: &Cluster, options: &ControllerOptions) -> Result<(), StartError> {
    let mut shutdown = std::pin::pin!(super::shutdown()?);
    let mut registry = super::registry();
    let (metrics, cloud_metrics) = (ControllerMetrics::register(&mut registry), CloudMetrics::register(&mut registry));
    let caches = Arc::new(CloudCaches::start(cluster));
    let (scraped, probed, gauges) = (caches.clone(), caches.clone(), cloud_metrics.clone());
    let before_scrape = Box::new(move || gauges.refresh(&scraped.services.all()));
    let is_ready = Box::new(move || probed.are_current());
    server::serve(options.listen.as_ref(), Endpoints { registry, before_scrape, is_ready }).await?;
    tokio::select! {
        () = super::until(&caches.signal, || caches.are_current()) => {}
        () = &mut shutdown => return Ok(()),
    }

    let replica = Replica::new(cluster, NAME, options);
    let (recorder, namespace) = (&replica.recorder, options.namespace.as_str());
    let context = CloudContext {
        cluster,
        caches: &caches,
        recorder,
        metrics: &metrics,
        cloud_metrics: &cloud_metrics,
        namespace,
    };
    replica.lead_until(shutdown, &metrics, async |_| controller::run(&context).await).await;
    Ok(())
}
