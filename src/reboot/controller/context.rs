//! What the dispatcher and the workers share while this replica leads.

use std::cell::RefCell;

use tokio::sync::{OnceCell, watch};

use super::{
    metrics::RebootMetrics,
    notice,
    notifier::Notifier,
    watches::RebootWatches,
    writes::{self, Written},
};
use crate::{
    cluster::{
        ApiError, Cluster, access_review,
        discovery::DiscoveryCache,
        events::{PendingEvent, Recorder},
        lease::{Election, ServiceClock},
        metrics::ControllerMetrics,
    },
    reboot::{
        model::{event_reasons::RebootEventReason, repair::ApiContact},
        schedule::{actions::FleetContext, tasks::Housekeeping},
        turn::Step,
    },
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
    pub election: &'a Election,
    /// When this replica's caches were first filled.
    pub started_at: jiff::Timestamp,
    /// The name of this replica's pod.
    pub pod: Option<String>,
    /// The name of this controller's account, once it has asked.
    pub username: OnceCell<String>,
    /// Held from the live read of a Deployment until its pod is detached, so that two nodes do not both surge it.
    pub surging: tokio::sync::Mutex<()>,
    /// This replica's writes to the ledger take turns, so they never conflict with each other.
    pub ledger_writes: tokio::sync::Mutex<()>,
    pub fleet_context: RefCell<FleetContext>,
    pub missing_rights: watch::Receiver<Option<String>>,
}

impl RebootContext<'_> {
    pub fn contact(&self) -> ApiContact {
        let last_lost_at = self.election.last_failure().max(self.watches.nodes.recovered_at());
        ApiContact { started_at: Some(self.started_at), last_lost_at }
    }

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
    pub async fn do_housekeeping(&self, task: Housekeeping) -> Result<bool, ApiError> {
        let mut username = "";
        match &task {
            Housekeeping::CreateRequest { .. } => {
                username = self.username.get_or_try_init(|| access_review::username(self.cluster)).await?;
            }
            // The Events go out before they are noted, so that a crash repeats them and loses none.
            Housekeeping::GiveNotice { request, message } => {
                for workload in notice::workloads_on(self.cluster, &request.spec.node_name).await? {
                    self.recorder.record(PendingEvent::normal(
                        vec![workload],
                        RebootEventReason::MaintenanceNotice,
                        message,
                    ));
                }
                self.recorder.flush().await;
            }
            _ => {}
        }
        self.absorb(writes::task(self.cluster, task, username).await)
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
            Written::Upgrade(upgrade) => self.watches.upgrades.upgrades.remember(*upgrade),
            Written::Ledger(ledger) => self.watches.ledger.remember(*ledger),
        }
        Ok(true)
    }
}
