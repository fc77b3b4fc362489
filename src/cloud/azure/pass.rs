//! One pass over Azure: pools first, since a drain may wait for them; then addresses, balancers and security rules;
//! and last the addresses that nothing uses any more.
//!
//! A Service that fails, or must wait, takes no further part in the pass and keeps what it has.

mod addresses;
mod balancers;
mod pools;
mod rules;

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    time::Duration,
};

use serde_json::Value;
use tokio::time::Instant;

use super::{
    Azure,
    arm::{Operation, Write},
    balancer,
    names::{Names, SIDES, Side},
    security,
    settings::{self, Settings},
};
use crate::api::values::show_duration;
use crate::cloud::{
    fault::{Fault, Kind},
    provider::{Keeper, Report, Task, Uid, Wanted},
};

/// How long one kind of per-Service work may keep a pass from ending, and so the pools from their next update.
const SLICE: Duration = Duration::from_secs(10);
/// How soon to look again at a resource that is busy.
const BUSY: Duration = Duration::from_secs(2);

const LONGEST_WAIT: Duration = Duration::from_secs(120);

pub struct Running {
    operation: Operation,
    /// Those that wait for it.
    services: Vec<Uid>,
}

/// A Service that is still on course in this pass.
struct Course<'a> {
    /// `None`: it is being removed.
    settings: Option<Settings<'a>>,
    /// The id of its public IP.
    public_ip: Option<String>,
    address: Option<Ipv4Addr>,
}

struct Pass<'a, K> {
    azure: &'a Azure,
    names: &'a Names,
    wanted: &'a Wanted,
    keeper: &'a K,
    /// By side. Null if absent.
    balancers: [RefCell<Value>; 2],
    /// Those that failed or must wait.
    stopped: RefCell<BTreeSet<Uid>>,
    changed: RefCell<BTreeSet<Uid>>,
    again: Cell<Option<Instant>>,
}

type Courses<'a> = BTreeMap<Uid, Course<'a>>;

pub async fn run(azure: &Azure, wanted: &Wanted, keeper: &impl Keeper) -> Result<Option<Duration>, Fault> {
    let pass = Pass {
        azure,
        names: &azure.names,
        wanted,
        keeper,
        balancers: Default::default(),
        stopped: RefCell::default(),
        changed: RefCell::default(),
        again: Cell::new(None),
    };
    pass.follow_running().await;
    pass.refuse_a_move().await?;
    for side in SIDES {
        pass.read_balancer(side).await?;
    }
    pass.update_pools().await;

    let mut courses = pass.courses();
    let groups = pass.read_addresses(&courses).await?;
    let mut security_group = pass.read_security_group().await?;
    pass.add_orphans(&mut courses, &groups, &security_group).await;

    pass.ensure_addresses(&mut courses, &groups).await;
    pass.write_balancers(&mut courses).await;
    pass.write_rules(&courses, &mut security_group).await;
    for (service, course) in pass.on_course(&courses) {
        if let Some(address) = course.address {
            keeper.hear(Report::Served {
                service: service.clone(),
                address,
                changed: pass.changed.borrow().contains(service),
            });
        }
    }
    pass.release_addresses(&courses, &groups).await;
    for (service, _) in pass.on_course(&courses).into_iter().filter(|(_, course)| course.settings.is_none()) {
        keeper.hear(Report::Removed(service.clone()));
    }
    let is_kept = |service: &Uid| wanted.orders.get(service).is_some_and(|order| matches!(order.task, Task::Keep));
    azure.waiting_since.borrow_mut().retain(|service, _| pass.is_stopped(service) || is_kept(service));
    Ok(pass.again.get().map(|at| at.saturating_duration_since(Instant::now())))
}

impl<'a, K: Keeper> Pass<'a, K> {
    fn balancer(&self, side: Side) -> &RefCell<Value> {
        &self.balancers[side as usize]
    }

    fn on_course<'c>(&self, courses: &'c Courses<'a>) -> Vec<(&'c Uid, &'c Course<'a>)> {
        courses.iter().filter(|(service, _)| !self.is_stopped(service)).collect()
    }

    fn is_stopped(&self, service: &str) -> bool {
        self.stopped.borrow().contains(service)
    }

    fn fail(&self, service: &str, fault: Fault) {
        if self.stopped.borrow_mut().insert(service.into()) {
            self.keeper.hear(Report::Failed(service.into(), fault));
        }
    }

    /// This pass has no time left for it.
    fn postpone(&self, service: &str) {
        self.stopped.borrow_mut().insert(service.into());
        self.come_back(Instant::now());
    }

    fn wait_for(&self, resource: &str, service: &str) {
        self.come_back(Instant::now() + BUSY);
        self.note_wait(resource, service);
    }

    /// A wait that lasts is a failure, so that it has a cause on the Service.
    fn note_wait(&self, resource: &str, service: &str) {
        let since = *self.azure.waiting_since.borrow_mut().entry(service.into()).or_insert_with(Instant::now);
        if since.elapsed() > LONGEST_WAIT {
            let why = format!(
                "Azure has been working on {resource} for over {}; see its activity log",
                show_duration(LONGEST_WAIT)
            );
            self.fail(service, Fault::new("WaitingForCloud", Kind::Passing, why));
        }
        self.stopped.borrow_mut().insert(service.into());
    }

    fn come_back(&self, at: Instant) {
        self.again.set(Some(self.again.get().map_or(at, |earlier| earlier.min(at))));
    }

    /// Whether the write has ended. If not, its Services wait, and later passes follow it.
    async fn write(&self, write: Write<'_>, patience: Duration, services: &[&str]) -> Result<bool, Fault> {
        self.changed.borrow_mut().extend(services.iter().map(|service| service.to_string()));
        let Some(operation) = self.azure.arm.write(write, patience).await? else { return Ok(true) };
        self.leave_running(Running {
            operation,
            services: services.iter().map(|service| service.to_string()).collect(),
        });
        Ok(false)
    }

    fn leave_running(&self, running: Running) {
        let is_due =
            |service: &&Uid| self.wanted.orders.get(*service).is_none_or(|order| !matches!(order.task, Task::Keep));
        running.services.iter().filter(is_due).for_each(|service| self.note_wait(&running.operation.id, service));
        self.come_back(running.operation.next_poll.max(Instant::now() + BUSY));
        self.azure.running.borrow_mut().push(running);
    }

    /// Whether a write of ours to this resource, or to a child of it, is still under way.
    fn is_running(&self, id: &str) -> bool {
        self.azure.running.borrow().iter().any(|running| running.operation.id.starts_with(id))
    }

    async fn follow_running(&self) {
        for Running { operation, services } in self.azure.running.take() {
            match self.azure.arm.follow(operation, Duration::ZERO).await {
                Ok(Some(operation)) => self.leave_running(Running { operation, services }),
                Ok(None) => self.changed.borrow_mut().extend(services),
                Err(fault) if services.is_empty() => self.keeper.hear(Report::Troubled(services, fault)),
                Err(fault) => services.iter().for_each(|service| self.fail(service, fault.clone())),
            }
        }
    }

    fn courses(&self) -> Courses<'a> {
        let mut courses = Courses::new();
        for (service, order) in &self.wanted.orders {
            let settings = match &order.task {
                Task::Keep => continue,
                Task::Remove => Ok(None),
                Task::Serve(request) => settings::read(request, &self.names.site).map(Some),
            };
            match settings {
                Ok(settings) => {
                    drop(courses.insert(service.clone(), Course { settings, public_ip: None, address: None }))
                }
                Err(why) => self.fail(service, Fault::unsupported(why)),
            }
        }
        courses
    }

    /// What this provider made for Services that no longer exist is removed like anything else.
    async fn add_orphans(&self, courses: &mut Courses<'a>, groups: &addresses::Groups, security_group: &Value) {
        let mut strangers = security::services_in(self.names, security_group);
        strangers.extend(SIDES.into_iter().flat_map(|side| balancer::services_on(&self.balancer(side).borrow())));
        strangers.extend(groups.values().flatten().flatten().filter_map(|address| self.names.maker_of(address)));
        strangers.retain(|service| !self.wanted.orders.contains_key(service));
        if !strangers.is_empty() {
            for orphan in self.keeper.gone(strangers).await {
                tracing::info!(service = orphan, "sweeping what was made for a Service that is gone");
                courses.insert(orphan, Course { settings: None, public_ip: None, address: None });
            }
        }
    }
}
