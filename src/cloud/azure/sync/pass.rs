//! The state of one pass, which all of its stages share.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use keelson_api::values::show_duration;
use serde_json::Value;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use crate::cloud::{
    azure::{
        annotations::AzureSettings,
        arm::ArmWrite,
        client::{Azure, RunningOperation},
        names::{Names, Side},
        resource::{Provisioning, provisioning},
    },
    error::{CloudError, CloudErrorKind},
    provider::{DesiredState, ProviderReport, Reporter, ServiceAction, Uid},
    reason::CloudReason,
};

/// How long one kind of per-Service work may keep a pass from ending, and so the pools from their next update.
pub const TIME_SLICE: Duration = Duration::from_secs(10);
/// How soon to read again a resource that is busy.
pub const BUSY_RECHECK: Duration = Duration::from_secs(2);

const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// What this pass does for one Service.
pub struct ServicePlan<'a> {
    /// `None`: it is being removed.
    pub settings: Option<AzureSettings<'a>>,
    /// The id of its public IP.
    pub public_ip: Option<String>,
    pub address: Option<Ipv4Addr>,
}

pub struct SyncPass<'a, K> {
    pub azure: &'a Azure,
    pub names: &'a Names,
    pub wanted: &'a DesiredState,
    pub reporter: &'a K,
    /// By side. Null if absent.
    pub balancers: [RefCell<Value>; 2],
    /// Those that failed or must wait.
    pub stopped: RefCell<BTreeSet<Uid>>,
    /// Those for which something was written.
    pub changed: RefCell<BTreeSet<Uid>>,
    /// When the next pass is due, if work is left.
    pub next_pass: Cell<Option<Instant>>,
}

pub type ServicePlans<'a> = BTreeMap<Uid, ServicePlan<'a>>;

impl<'a, K: Reporter> SyncPass<'a, K> {
    pub fn new(azure: &'a Azure, wanted: &'a DesiredState, reporter: &'a K) -> Self {
        Self {
            azure,
            names: &azure.names,
            wanted,
            reporter,
            balancers: Default::default(),
            stopped: RefCell::default(),
            changed: RefCell::default(),
            next_pass: Cell::new(None),
        }
    }

    pub async fn read_balancer(&self, side: Side) -> Result<(), CloudError> {
        let id = self.names.balancer(side);
        let live = self.azure.arm.get(CloudReason::GetLoadBalancer, &id).await?;
        if live.is_null() && !self.is_running(&id) {
            self.reporter.report(ProviderReport::PlaceEmptied(id));
        }
        self.balancer(side).replace(live);
        Ok(())
    }

    pub fn is_busy(&self, side: Side) -> bool {
        provisioning(&self.balancer(side).borrow()) == Provisioning::Busy || self.is_running(&self.names.balancer(side))
    }

    pub fn balancer(&self, side: Side) -> &RefCell<Value> {
        &self.balancers[side as usize]
    }

    pub fn in_progress<'c>(&self, plans: &'c ServicePlans<'a>) -> Vec<(&'c Uid, &'c ServicePlan<'a>)> {
        plans.iter().filter(|(service, _)| !self.is_stopped(service)).collect()
    }

    pub fn is_stopped(&self, service: &str) -> bool {
        self.stopped.borrow().contains(service)
    }

    pub fn fail(&self, service: &str, error: CloudError) {
        if self.stopped.borrow_mut().insert(service.into()) {
            self.reporter.report(ProviderReport::Failed(service.into(), error));
        }
    }

    /// This pass has no time left for it.
    pub fn postpone(&self, service: &str) {
        self.stopped.borrow_mut().insert(service.into());
        self.requeue_at(Instant::now());
    }

    pub fn wait_for(&self, resource: &str, service: &str) {
        self.requeue_at(Instant::now() + BUSY_RECHECK);
        self.record_wait(resource, service);
    }

    /// A wait that lasts is a failure, so that it has a cause on the Service.
    fn record_wait(&self, resource: &str, service: &str) {
        let since = *self.azure.waiting_since.borrow_mut().entry(service.into()).or_insert_with(Instant::now);
        if since.elapsed() > LONGEST_WAIT {
            let why = format!(
                "Azure has been working on {resource} for over {}; see its activity log",
                show_duration(LONGEST_WAIT)
            );
            self.fail(service, CloudError::new(CloudReason::WaitingForCloud, CloudErrorKind::Transient, why));
        }
        self.stopped.borrow_mut().insert(service.into());
    }

    pub fn requeue_at(&self, at: Instant) {
        self.next_pass.set(Some(self.next_pass.get().map_or(at, |earlier| earlier.min(at))));
    }

    /// Whether the write has ended. If not, its Services wait, and later passes follow it.
    pub async fn write(
        &self,
        write: ArmWrite<'_>,
        wait_limit: Duration,
        services: &[&str],
    ) -> Result<bool, CloudError> {
        self.changed.borrow_mut().extend(services.iter().map(|service| service.to_string()));
        let span = if let [only] = services { self.reporter.service_span(only) } else { Span::none() };
        let Some(operation) = self.azure.arm.write(write, wait_limit).instrument(span).await? else { return Ok(true) };
        self.leave_running(RunningOperation {
            operation,
            services: services.iter().map(|service| service.to_string()).collect(),
        });
        Ok(false)
    }

    fn leave_running(&self, running: RunningOperation) {
        let is_due = |service: &&Uid| {
            self.wanted.tasks.get(*service).is_none_or(|task| !matches!(task.action, ServiceAction::Keep))
        };
        running.services.iter().filter(is_due).for_each(|service| self.record_wait(&running.operation.id, service));
        self.requeue_at(running.operation.next_poll.max(Instant::now() + BUSY_RECHECK));
        self.azure.running.borrow_mut().push(running);
    }

    /// Whether a write of ours to this resource, or to a child of it, is still under way.
    pub fn is_running(&self, id: &str) -> bool {
        self.azure.running.borrow().iter().any(|running| running.operation.id.starts_with(id))
    }

    pub async fn follow_running(&self) {
        for RunningOperation { operation, services } in self.azure.running.take() {
            match self.azure.arm.follow(operation, Duration::ZERO).await {
                Ok(Some(operation)) => self.leave_running(RunningOperation { operation, services }),
                Ok(None) => self.changed.borrow_mut().extend(services),
                Err(error) if services.is_empty() => {
                    self.reporter.report(ProviderReport::SharedFailure(services, error))
                }
                Err(error) => services.iter().for_each(|service| self.fail(service, error.clone())),
            }
        }
    }
}
