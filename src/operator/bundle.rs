//! `keelson operator bundle`.

use std::sync::Arc;

use super::{
    ControllerOptions, StartError,
    leadership::Replica,
    server::{self, Endpoints},
};
use crate::{
    bundle::{
        context::{BundleCaches, BundleContext},
        controller,
        metrics::BundleMetrics,
    },
    cluster::{Cluster, metrics::ControllerMetrics},
};

pub const NAME: &str = "keelson-bundle";

pub async fn run(cluster: &Cluster, options: &ControllerOptions) -> Result<(), StartError> {
    let mut shutdown = std::pin::pin!(super::shutdown()?);
    let mut registry = super::registry();
    let (metrics, bundle_metrics) =
        (ControllerMetrics::register(&mut registry), BundleMetrics::register(&mut registry));
    let caches = Arc::new(BundleCaches::start(cluster));
    let (scraped, probed, gauges) = (caches.clone(), caches.clone(), bundle_metrics.clone());
    let before_scrape = Box::new(move || gauges.refresh(&scraped.bundles.all()));
    server::serve(
        options.listen.as_ref(),
        Endpoints { registry, before_scrape, is_ready: Box::new(move || probed.are_current()) },
    )
    .await?;
    tokio::select! {
        () = super::until(&caches.signal, || caches.are_current()) => {}
        () = &mut shutdown => return Ok(()),
    }

    let replica = Replica::new(cluster, NAME, options);
    let (recorder, namespace) = (&replica.recorder, options.namespace.as_str());
    let context = BundleContext {
        cluster,
        caches: &caches,
        recorder,
        metrics: &metrics,
        bundle_metrics: &bundle_metrics,
        namespace,
    };
    replica.lead_until(shutdown, &metrics, async |_| controller::run(&context).await).await;
    Ok(())
}
