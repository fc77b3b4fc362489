//! `keelson operator reboot`.

use std::sync::{Arc, OnceLock};

use super::{
    Options, StartError,
    leadership::Replica,
    server::{self, Endpoints},
};
use crate::{
    cluster::{Cluster, discovery::Directory, metrics::ControllerMetrics},
    reboot::{self, controller::Context, metrics::RebootMetrics, notifier::Notifier, watches::Watches},
};

pub const NAME: &str = "keelson-reboot";

pub async fn run(cluster: &Cluster, options: &Options) -> Result<(), StartError> {
    let mut shutdown = std::pin::pin!(super::shutdown()?);
    let mut registry = super::registry();
    let (metrics, reboot_metrics) =
        (ControllerMetrics::register(&mut registry), RebootMetrics::register(&mut registry));
    let watches = Arc::new(OnceLock::<Watches>::new());
    let (scraped, probed, gauges) = (watches.clone(), watches.clone(), reboot_metrics.clone());
    let endpoints = Endpoints {
        registry,
        before_scrape: Box::new(move || {
            scraped.get().inspect(|watches| gauges.refresh(&watches.whole_fleet(), jiff::Timestamp::now()));
        }),
        is_ready: Box::new(move || probed.get().is_some_and(Watches::are_current)),
    };
    server::serve(options.listen.as_ref(), endpoints).await?;

    let prepare = async {
        let missing_rights = reboot::prerequisites::wait(cluster).await;
        let watches = watches.get_or_init(|| Watches::start(cluster));
        super::until(&watches.news.bell, || watches.fleet_is_current()).await;
        (watches, missing_rights)
    };
    let (watches, missing_rights) = tokio::select! {
        prepared = prepare => prepared,
        () = &mut shutdown => return Ok(()),
    };

    let replica = Replica::new(cluster, NAME, options);
    // The Lease and the Events do not queue behind the turns.
    let cluster = &cluster.limited_to(reboot::controller::CALLS_AT_ONCE);
    let work = async |clock| {
        let context = Context {
            cluster,
            directory: Directory::new(cluster),
            watches,
            recorder: &replica.recorder,
            notifier: Notifier::new(cluster, &replica.recorder, &options.namespace),
            metrics: &metrics,
            reboot_metrics: &reboot_metrics,
            namespace: &options.namespace,
            clock,
            pod: std::env::var("HOSTNAME").ok(),
            http: Default::default(),
            surging: Default::default(),
            ledger_writes: Default::default(),
            surroundings: Default::default(),
            missing_rights: missing_rights.clone(),
        };
        reboot::controller::run(&context).await
    };
    replica.lead_until(shutdown, &metrics, work).await;
    Ok(())
}
