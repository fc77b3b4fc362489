//! The progress of one Service's load balancer, and the status that shows it. Pure.

use std::{collections::BTreeSet, time::Duration};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, LoadBalancerStatus, ServiceStatus};
use keelson_api::marks;
use tokio::time::Instant;

use super::{
    desired::DesiredService,
    error::{CloudError, CloudErrorKind, cause_of},
    objects::CloudService,
    provider::{ServiceAction, ServiceTask},
    reason::CloudReason,
};
use crate::cluster::{backoff::Backoff, conditions::Conditions};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(120);

/// Growing waits, never shorter than the cloud asks.
#[derive(Default)]
pub struct Retry {
    backoff: Backoff,
    pub at: Option<Instant>,
}

impl Retry {
    pub fn fail(&mut self, error: &CloudError, now: Instant) {
        let wait = self.backoff.next_wait_between(FIRST_RETRY, LONGEST_RETRY);
        self.at = Some(now + wait.max(error.retry_after.unwrap_or_default()));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum ServicePhase {
    /// An earlier leader's status is kept until a pass says otherwise.
    Inherited,
    Waiting,
    Failed(CloudError),
    Served,
    Removed,
}

pub struct ServiceProgress {
    pub desired: DesiredService,
    pub phase: ServicePhase,
    /// The last address that the cloud confirmed.
    pub address: Option<String>,
    pub retry: Retry,
    /// The causes of the Warnings that did not stop it, so that a pass at rest posts none again.
    pub warned_of: BTreeSet<String>,
}

impl ServiceProgress {
    pub fn new(service: &CloudService, desired: DesiredService, earlier: Option<Self>) -> Self {
        let was_ready = service.address().is_some() && service.condition().is_some_and(|ready| ready.status == "True");
        let phase = match &desired {
            DesiredService::Unsupported(error) => ServicePhase::Failed(error.clone()),
            DesiredService::Balancer(_) if earlier.is_none() && was_ready => ServicePhase::Inherited,
            _ => ServicePhase::Waiting,
        };
        // What was removed since is no longer its address, and the API server has cleared it.
        let confirmed =
            earlier.filter(|earlier| earlier.desired != DesiredService::Removal).and_then(|earlier| earlier.address);
        Self {
            desired,
            phase,
            address: confirmed.or(service.address().map(Into::into)),
            retry: Retry::default(),
            warned_of: BTreeSet::new(),
        }
    }

    pub fn error(&self) -> Option<&CloudError> {
        match &self.phase {
            ServicePhase::Failed(error) => Some(error),
            _ => None,
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, ServicePhase::Waiting | ServicePhase::Failed(_))
    }

    /// Whether a retry can help, with no edit of the Service.
    pub fn waits_for_cloud(&self) -> bool {
        self.is_waiting() && self.error().is_none_or(|error| error.kind != CloudErrorKind::Invalid)
    }

    pub fn fail(&mut self, error: CloudError, now: Instant) {
        self.retry.fail(&error, now);
        self.retry.at.take_if(|_| error.kind == CloudErrorKind::Invalid);
        self.phase = ServicePhase::Failed(error);
    }

    pub fn try_again(&mut self) {
        self.retry = Retry::default();
        if self.error().is_some_and(|error| error.kind == CloudErrorKind::Invalid)
            && !matches!(self.desired, DesiredService::Unsupported(_))
        {
            self.phase = ServicePhase::Waiting;
        }
    }

    pub fn task(&self, now: Instant) -> ServiceTask {
        let is_due = self.retry.at.is_none_or(|at| at <= now) && (self.waits_for_cloud() || !self.is_waiting());
        let action = match &self.desired {
            DesiredService::Balancer(request) if is_due => ServiceAction::Serve(request.clone()),
            DesiredService::Removal if is_due => ServiceAction::Remove,
            _ => ServiceAction::Keep,
        };
        ServiceTask { action, is_served: self.address.is_some(), is_waiting: self.is_waiting() }
    }

    /// The Service's status with this progress in it, and everyone else's conditions kept.
    pub fn status(&self, service: &CloudService, now: Timestamp) -> ServiceStatus {
        let mut status = service.status.clone();
        let is_removal = self.desired == DesiredService::Removal;
        // After a change of class, the status belongs to the new provider.
        let has_changed_class =
            is_removal && service.provider().is_some() && service.metadata.deletion_timestamp.is_none();
        let condition = match &self.phase {
            _ if has_changed_class => return status,
            ServicePhase::Inherited => return status,
            ServicePhase::Waiting if is_removal => return status,
            // A cause that an earlier leader found is kept until this one has a result.
            ServicePhase::Waiting if service.condition().is_some_and(|ready| ready.status == "False") => return status,
            ServicePhase::Waiting => Some((
                false,
                CloudReason::EnsuringLoadBalancer,
                "waiting for the cloud to create or update the load balancer".into(),
            )),
            ServicePhase::Failed(error) => Some((false, error.reason, error.summary())),
            ServicePhase::Served => {
                Some((true, CloudReason::EnsuredLoadBalancer, "the load balancer matches the Service's spec".into()))
            }
            ServicePhase::Removed => None,
        };
        if let Some(address) =
            self.address.as_deref().filter(|address| !is_removal && service.address() != Some(address))
        {
            let ingress =
                LoadBalancerIngress { ip: Some(address.into()), ip_mode: Some("VIP".into()), ..Default::default() };
            status.load_balancer = Some(LoadBalancerStatus { ingress: Some(vec![ingress]) });
        }
        let is_unchanged = |(_, reason, message): &(bool, CloudReason, String)| {
            service
                .condition()
                .is_some_and(|old| old.reason == reason.as_str() && cause_of(&old.message) == cause_of(message))
        };
        if !condition.as_ref().is_some_and(is_unchanged) {
            let before = status.conditions.take().unwrap_or_default();
            let conditions = Conditions { before: &before, generation: service.metadata.generation, now };
            let ours = condition.map(|(is_true, reason, message)| {
                conditions.make(marks::BALANCER_CONDITION, is_true, reason.as_str(), &message)
            });
            let others = before.iter().filter(|condition| condition.type_ != marks::BALANCER_CONDITION).cloned();
            status.conditions = Some(others.chain(ours).collect::<Vec<_>>()).filter(|all| !all.is_empty());
        }
        status
    }
}
