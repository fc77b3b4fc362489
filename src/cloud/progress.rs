//! How far one Service has come, and the status that shows it. Pure.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{LoadBalancerIngress, LoadBalancerStatus, ServiceStatus};
use tokio::time::Instant;

use super::{
    fault::{Fault, Kind, cause_of},
    objects::Service,
    provider::{Order, Task},
    wishes::Wish,
};
use crate::{
    api::marks,
    cluster::{backoff::Backoff, conditions::Conditions},
};

const FIRST_RETRY: Duration = Duration::from_secs(2);
const LONGEST_RETRY: Duration = Duration::from_secs(120);

/// Growing waits, never shorter than the cloud asks.
#[derive(Default)]
pub struct Retry {
    backoff: Backoff,
    pub at: Option<Instant>,
}

impl Retry {
    pub fn fail(&mut self, fault: &Fault, now: Instant) {
        let wait = self.backoff.next_wait_between(FIRST_RETRY, LONGEST_RETRY);
        self.at = Some(now + wait.max(fault.retry_after.unwrap_or_default()));
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Standing {
    /// An earlier leader's status stands until a pass says otherwise.
    Inherited,
    Waiting,
    Held(Fault),
    Served,
    Removed,
}

pub struct Progress {
    pub wish: Wish,
    pub standing: Standing,
    /// The last address that the cloud confirmed.
    pub address: Option<String>,
    pub retry: Retry,
}

impl Progress {
    pub fn new(service: &Service, wish: Wish, earlier: Option<Self>) -> Self {
        let was_ready = service.address().is_some() && service.condition().is_some_and(|ready| ready.status == "True");
        let standing = match &wish {
            Wish::Impossible(fault) => Standing::Held(fault.clone()),
            Wish::Balancer(_) if earlier.is_none() && was_ready => Standing::Inherited,
            _ => Standing::Waiting,
        };
        // What was removed since is no longer its address, and the API server has cleared it.
        let confirmed = earlier.filter(|earlier| earlier.wish != Wish::Removal).and_then(|earlier| earlier.address);
        Self { wish, standing, address: confirmed.or(service.address().map(Into::into)), retry: Retry::default() }
    }

    pub fn fault(&self) -> Option<&Fault> {
        match &self.standing {
            Standing::Held(fault) => Some(fault),
            _ => None,
        }
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.standing, Standing::Waiting | Standing::Held(_))
    }

    /// Whether the next move is the cloud's, rather than the Service's author's.
    pub fn waits_for_cloud(&self) -> bool {
        self.is_waiting() && self.fault().is_none_or(|fault| fault.kind != Kind::Invalid)
    }

    pub fn hold(&mut self, fault: Fault, now: Instant) {
        self.retry.fail(&fault, now);
        self.retry.at.take_if(|_| fault.kind == Kind::Invalid);
        self.standing = Standing::Held(fault);
    }

    pub fn try_again(&mut self) {
        self.retry = Retry::default();
        if self.fault().is_some_and(|fault| fault.kind == Kind::Invalid) && !matches!(self.wish, Wish::Impossible(_)) {
            self.standing = Standing::Waiting;
        }
    }

    pub fn order(&self, now: Instant) -> Order {
        let is_due = self.retry.at.is_none_or(|at| at <= now) && (self.waits_for_cloud() || !self.is_waiting());
        let task = match &self.wish {
            Wish::Balancer(request) if is_due => Task::Serve(request.clone()),
            Wish::Removal if is_due => Task::Remove,
            _ => Task::Keep,
        };
        Order { task, is_served: self.address.is_some(), is_waiting: self.is_waiting() }
    }

    /// The Service's status with this progress in it, and everyone else's conditions kept.
    pub fn status(&self, service: &Service, now: Timestamp) -> ServiceStatus {
        let mut status = service.status.clone();
        let is_removal = self.wish == Wish::Removal;
        // After a change of class, the status belongs to the new provider.
        let has_moved_on = is_removal && service.provider().is_some() && service.metadata.deletion_timestamp.is_none();
        let said = match &self.standing {
            _ if has_moved_on => return status,
            Standing::Inherited => return status,
            Standing::Waiting if is_removal => return status,
            // A cause that an earlier leader found stands until this one knows better.
            Standing::Waiting if service.condition().is_some_and(|ready| ready.status == "False") => return status,
            Standing::Waiting => Some((false, "EnsuringLoadBalancer", "waiting for the cloud".into())),
            Standing::Held(fault) => Some((false, fault.operation, fault.summary())),
            Standing::Served => Some((true, "EnsuredLoadBalancer", "the load balancer is as the Service asks".into())),
            Standing::Removed => None,
        };
        if let Some(address) =
            self.address.as_deref().filter(|address| !is_removal && service.address() != Some(address))
        {
            let ingress =
                LoadBalancerIngress { ip: Some(address.into()), ip_mode: Some("VIP".into()), ..Default::default() };
            status.load_balancer = Some(LoadBalancerStatus { ingress: Some(vec![ingress]) });
        }
        let says_the_same = |(_, reason, message): &(bool, &str, String)| {
            service.condition().is_some_and(|old| old.reason == *reason && cause_of(&old.message) == cause_of(message))
        };
        if !said.as_ref().is_some_and(says_the_same) {
            let before = status.conditions.take().unwrap_or_default();
            let maker = Conditions { before: &before, generation: service.metadata.generation, now };
            let ours =
                said.map(|(holds, reason, message)| maker.make(marks::BALANCER_CONDITION, holds, reason, &message));
            let others = before.iter().filter(|condition| condition.type_ != marks::BALANCER_CONDITION).cloned();
            status.conditions = Some(others.chain(ours).collect::<Vec<_>>()).filter(|all| !all.is_empty());
        }
        status
    }
}
