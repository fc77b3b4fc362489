//! `keelson operator reboot`.

use std::sync::{Arc, OnceLock};

use super::{
    ControllerOptions, StartError,
    leadership::Replica,
    server::{self, Endpoints},
};
use crate::{
    cluster::{Cluster, discovery::DiscoveryCache, metrics::ControllerMetrics},
    reboot::controller::{
        context::RebootContext, dispatcher, metrics::RebootMetrics, notifier::Notifier, preflight,
        watches::RebootWatches,
    },
};

pub const NAME: &str = "keelson-reboot";

pub async fn run(cluster: &Cluster, options: &ControllerOptions) -> Result<(), StartError> {
    let mut shutdown = std::pin::pin!(super::shutdown()?);
    let mut registry = super::registry();
    let (metrics, reboot_metrics) =
        (ControllerMetrics::register(&mut registry), RebootMetrics::register(&mut registry));
    let watches = Arc::new(OnceLock::<RebootWatches>::new());
    let (scraped, probed, gauges) = (watches.clone(), watches.clone(), reboot_metrics.clone());
    let endpoints = Endpoints {
        registry,
        before_scrape: Box::new(move || {
            if let Some(watches) = scraped.get() {
                gauges.refresh(&watches.whole_fleet(), jiff::Timestamp::now());
                gauges.refresh_powers(&watches.powers.all());
                gauges.refresh_upgrades(&watches.upgrades.upgrades.all());
            }
        }),
        is_ready: Box::new(move || probed.get().is_some_and(RebootWatches::are_current)),
    };
    server::serve(options.listen.as_ref(), endpoints).await?;

    let prepare = async {
        let missing_rights = preflight::wait(cluster).await;
        let watches = watches.get_or_init(|| RebootWatches::start(cluster));
        super::until(&watches.wakeups.signal, || watches.fleet_is_current()).await;
        (watches, missing_rights)
    };
    let (watches, missing_rights) = tokio::select! {
        prepared = prepare => prepared,
        () = &mut shutdown => return Ok(()),
    };

    let (replica, started_at) = (Replica::new(cluster, NAME, options), jiff::Timestamp::now());
    // The Lease and the Events do not queue behind the turns.
    let cluster = &cluster.limited_to(dispatcher::CALLS_AT_ONCE);
    let work = async |clock| {
        let context = RebootContext {
            cluster,
            discovery_cache: DiscoveryCache::new(cluster),
            watches,
            recorder: &replica.recorder,
            notifier: Notifier::new(cluster, &replica.recorder, &options.namespace),
            metrics: &metrics,
            reboot_metrics: &reboot_metrics,
            namespace: &options.namespace,
            clock,
            election: &replica.election,
            started_at,
            pod: std::env::var("HOSTNAME").ok(),
            username: Default::default(),
            surging: Default::default(),
            ledger_writes: Default::default(),
            fleet_context: Default::default(),
            missing_rights: missing_rights.clone(),
        };
        dispatcher::run(&context).await
    };
    replica.lead_until(shutdown, &metrics, work).await;
    Ok(())
}
