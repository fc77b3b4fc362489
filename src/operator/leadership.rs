//! Runs a controller whenever this replica holds its Lease.

use std::{convert::Infallible, pin::Pin};

use super::ControllerOptions;
use crate::cluster::{
    Cluster,
    events::Recorder,
    lease::{Election, ServiceClock},
    metrics::ControllerMetrics,
    random_id,
};

pub struct Replica {
    pub election: Election,
    pub recorder: Recorder,
}

impl Replica {
    /// `name` is the controller's: that of its Lease, and the source of its Events.
    pub fn new(cluster: &Cluster, name: &str, options: &ControllerOptions) -> Self {
        // The suffix keeps a restarted container from inheriting the Lease of a process that may still run.
        let identity = format!("{}_{}", std::env::var("HOSTNAME").unwrap_or_else(|_| name.into()), random_id());
        tracing::info!(identity, namespace = options.namespace, version = env!("CARGO_PKG_VERSION"), "standing by");
        Self {
            election: Election::new(cluster, &options.namespace, name, &identity, options.lease_duration),
            recorder: Recorder::start(cluster, name, &identity),
        }
    }

    pub async fn lead_until(
        &self,
        mut shutdown: Pin<&mut impl Future<Output = ()>>,
        metrics: &ControllerMetrics,
        work: impl AsyncFn(ServiceClock) -> Infallible,
    ) {
        loop {
            let mut term = tokio::select! {
                term = self.election.acquire() => term,
                () = &mut shutdown => break,
            };
            tracing::info!("leading");
            metrics.leader.set(1);
            let clock = term.clock.clone();
            let until_shutdown = async {
                tokio::select! {
                    biased;
                    () = &mut shutdown => {}
                    never = work(clock) => match never {},
                }
            };
            let stopped = self.election.lead(&mut term, until_shutdown).await;
            metrics.leader.set(0);
            if stopped.is_some() {
                self.election.release(term).await;
                break;
            }
            tracing::warn!("could not renew the Lease; stopped acting, and standing by");
        }
        self.recorder.flush().await;
    }
}
