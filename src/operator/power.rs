//! `keelson operator power`.

use std::sync::Arc;

use super::{
    ControllerOptions, StartError,
    leadership::Replica,
    server::{self, Endpoints},
};
use crate::{
    cluster::{Cluster, metrics::ControllerMetrics},
    power::{
        caches::PowerCaches,
        controller::{self, PowerContext},
    },
};

pub const NAME: &str = "keelson-power";

pub async fn run(cluster: &Cluster, options: &ControllerOptions) -> Result<(), StartError> {
    let mut shutdown = std::pin::pin!(super::shutdown()?);
    let mut registry = super::registry();
    let (metrics, caches) = (ControllerMetrics::register(&mut registry), Arc::new(PowerCaches::start(cluster)));
    let probed = caches.clone();
    let (before_scrape, is_ready) = (Box::new(|| ()), Box::new(move || probed.are_current()));
    server::serve(options.listen.as_ref(), Endpoints { registry, before_scrape, is_ready }).await?;
    tokio::select! {
        () = super::until(&caches.signal, || caches.are_current()) => {}
        () = &mut shutdown => return Ok(()),
    }

    let replica = Replica::new(cluster, NAME, options);
    let Replica { election, recorder } = &replica;
    let context = PowerContext { cluster, caches: &caches, election, recorder, metrics: &metrics };
    replica.lead_until(shutdown, &metrics, async |_| controller::run(&context).await).await;
    Ok(())
}
