//! What the dispatcher and the workers share while this replica leads.

use std::cell::{OnceCell, RefCell};

use tokio::sync::watch;

use super::{
    metrics::RebootMetrics,
    notifier::Notifier,
    watches::RebootWatches,
    writes::{self, Written},
};
use crate::{
    cluster::{
        ApiError, Cluster, discovery::DiscoveryCache, events::Recorder, lease::ServiceClock, metrics::ControllerMetrics,
    },
    http::client::Http,
    reboot::{schedule::actions::FleetContext, turn::Step},
};

pub struct RebootContext<'a> {
    pub cluster: &'a Cluster,
    pub discovery_cache: DiscoveryCache,
    pub watches: &'a RebootWatches,
    pub recorder: &'a Recorder,
    pub notifier: Notifier,
    pub metrics: &'a ControllerMetrics,
    pub reboot_metrics: &'a RebootMetrics,
    pub namespace: &'a str,
    pub clock: ServiceClock,
    /// The name of this replica's pod.
    pub pod: Option<String>,
    /// Made when a gate first needs it.
    pub http: OnceCell<Http>,
    /// Held from the live read of a Deployment until its pod is detached, so that two nodes do not both surge it.
    pub surging: tokio::sync::Mutex<()>,
    /// This replica's writes to the ledger take turns, so they never conflict with each other.
    pub ledger_writes: tokio::sync::Mutex<()>,
    pub fleet_context: RefCell<FleetContext>,
    pub missing_rights: watch::Receiver<Option<String>>,
}

impl RebootContext<'_> {
    pub async fn execute(&self, step: &Step) -> Result<(), ApiError> {
        let _lock = if matches!(step, Step::FreeSlot { .. } | Step::RevokeSlot { .. }) {
            Some(self.ledger_writes.lock().await)
        } else {
            None
        };
        self.absorb(writes::step(self.cluster, step).await)?;
        if let Step::Report { request, status, .. } = step {
            self.reboot_metrics.count_outcome(request, status);
        }
        Ok(())
    }

    /// Returns whether the caches now show the write.
    pub fn absorb(&self, outcome: writes::WriteResult) -> Result<bool, ApiError> {
        let (written, events) = outcome?;
        let (policy, node) = match &written {
            Written::Request(it) => (it.status.as_ref().and_then(|it| it.policy.as_ref()), Some(&*it.spec.node_name)),
            Written::Policy(policy) => (policy.metadata.name.as_ref(), None),
            _ => (None, None),
        };
        for event in events {
            policy
                .and_then(|name| self.watches.policies.get(name))
                .inspect(|it| self.notifier.notify(it, node, &event));
            self.recorder.record(event);
        }
        match written {
            Written::Nothing => return Ok(false),
            Written::Node(node) => self.watches.nodes.remember(*node),
            Written::Surged(pod) => self.watches.surged.remember(*pod),
            Written::Agent(agent) => self.watches.agents.remember(*agent),
            Written::Request(request) => self.watches.requests.remember(*request),
            Written::Policy(policy) => self.watches.policies.remember(*policy),
            Written::Ledger(ledger) => self.watches.ledger.remember(*ledger),
        }
        Ok(true)
    }
}
