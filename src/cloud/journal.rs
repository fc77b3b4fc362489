//! What one worker knows: it takes in the provider's reports, and posts each as an Event at once.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::ObjectReference;
use serde_json::json;
use tokio::{
    sync::{Mutex, Notify},
    time::Instant,
};

use super::{
    controller::Context,
    fault::{Fault, Kind},
    objects::Service,
    progress::{Progress, Retry, Standing},
    provider::{Keeper, Report, Uid},
    wishes::{Wish, wish},
};
use crate::{
    api::CloudProvider,
    cluster::{
        Target,
        events::{Notice, about},
        stored::Stored,
    },
    text::counted,
};

pub struct Journal<'a> {
    pub context: &'a Context<'a>,
    /// The provider's.
    pub name: &'a str,
    pub state: RefCell<State>,
    /// There is something to publish.
    pub news: Notify,
    /// Held from reading the provider's places until they are written.
    pub writing_places: Mutex<()>,
}

#[derive(Default)]
pub struct State {
    pub services: BTreeMap<Uid, (Vec<ObjectReference>, Progress)>,
    /// `None` until a pass has ended.
    pub health: Option<Result<(), Fault>>,
    /// What shared thing has failed in the pass that is running.
    pub trouble: Option<Fault>,
    /// Places to take off the provider's status.
    vacated: BTreeSet<String>,
    /// The nodes that turns had excluded when the running pass began, with their turns.
    pub leaving: BTreeMap<String, String>,
    /// The same, as of the last time that the cloud confirmed its pools.
    pub left: Option<BTreeMap<String, String>>,
    left_out: BTreeSet<(String, String)>,
}

impl<'a> Journal<'a> {
    pub fn new(context: &'a Context<'a>, name: &'a str) -> Self {
        Self { context, name, state: RefCell::default(), news: Notify::new(), writing_places: Mutex::default() }
    }

    pub fn provider(&self) -> Option<Arc<CloudProvider>> {
        self.context.caches.providers.get(self.name)
    }

    /// The status is the record, so a person can strike a place from it.
    pub fn places(&self) -> BTreeSet<String> {
        let stored = self.provider().and_then(|provider| provider.status.clone()).unwrap_or_default().places;
        stored.into_iter().filter(|place| !self.state.borrow().vacated.contains(place)).collect()
    }

    /// Starts over with each Service whose wish has changed.
    pub fn take_in(&self, services: &[Arc<Service>]) {
        let mut state = self.state.borrow_mut();
        let mut before = std::mem::take(&mut state.services);
        for (service, wish) in services.iter().filter_map(|service| Some((service, wish(service, self.name)?))) {
            let progress = match before.remove(service.id()) {
                Some((_, progress)) if progress.wish == wish => progress,
                earlier => {
                    let progress = Progress::new(service, wish, earlier.map(|(_, progress)| progress));
                    self.announce(about(&**service), &progress);
                    progress
                }
            };
            state.services.insert(service.id().into(), (about(&**service), progress));
        }
        self.news.notify_one();
    }

    fn announce(&self, about: Vec<ObjectReference>, progress: &Progress) {
        match (&progress.wish, &progress.standing) {
            (_, Standing::Held(fault)) => self.warn(about, fault),
            (Wish::Removal, _) => self.note(about, "DeletingLoadBalancer", "Deleting load balancer"),
            (_, Standing::Waiting) => self.note(about, "EnsuringLoadBalancer", "Ensuring load balancer"),
            _ => {}
        }
    }

    /// Nothing can be done for anyone. Services that are as they ask are left in peace.
    pub fn fail_all(&self, fault: &Fault) {
        let mut state = self.state.borrow_mut();
        for (about, progress) in state.services.values_mut().filter(|(_, progress)| progress.waits_for_cloud()) {
            self.warn(about.clone(), fault);
            progress.standing = Standing::Held(fault.clone());
            progress.retry = Retry::default();
        }
        self.warn_provider(fault);
    }

    fn note(&self, about: Vec<ObjectReference>, reason: &'static str, message: &str) {
        self.context.recorder.record(Notice::normal(about, reason, message).merged());
    }

    pub fn warn(&self, about: Vec<ObjectReference>, fault: &Fault) {
        if !about.is_empty() {
            self.context
                .recorder
                .record(Notice::warning(about, fault.operation, fault.in_full()).merged_by(fault.cause()));
        }
    }

    fn warn_provider(&self, fault: &Fault) {
        self.warn(self.provider().map(|provider| about(&*provider)).unwrap_or_default(), fault);
    }

    fn references(&self, services: &[Uid]) -> Vec<ObjectReference> {
        let state = self.state.borrow();
        services.iter().filter_map(|uid| state.services.get(uid)).flat_map(|(about, _)| about.clone()).collect()
    }

    /// Whether it is a Service that this worker knows.
    fn amend(&self, uid: &str, change: impl FnOnce(Vec<ObjectReference>, &mut Progress)) -> bool {
        let mut state = self.state.borrow_mut();
        state.services.get_mut(uid).map(|(about, progress)| change(about.clone(), progress)).is_some()
    }

    fn hear_failure(&self, uid: &str, fault: Fault) {
        let is_known = self.amend(uid, |about, progress| {
            self.warn(about, &fault);
            progress.hold(fault.clone(), Instant::now());
        });
        if !is_known {
            self.hear(Report::Troubled(Vec::new(), fault));
        } else if matches!(fault.kind, Kind::Account | Kind::Quota) {
            self.warn_provider(&fault);
        }
    }

    fn hear_of_node(&self, node: String, why: String) {
        let Some(about) = self.context.caches.nodes.get(&node).map(|node| about(&*node)) else { return };
        let message = format!("cloudprovider/{} sends no traffic to {node}: {why}", self.name);
        let mut state = self.state.borrow_mut();
        state.left_out.retain(|(node, _)| self.context.caches.nodes.get(node).is_some());
        if state.left_out.insert((node, super::fault::cause_of(&why))) {
            self.context.recorder.record(Notice::warning(about, "NodeLeftOut", message).merged());
        }
    }
}

impl Keeper for Journal<'_> {
    fn hear(&self, report: Report) {
        match report {
            Report::Served { service, address, changed } => {
                self.amend(&service, |about, progress| {
                    if changed || progress.is_waiting() {
                        self.note(about, "EnsuredLoadBalancer", &format!("Ensured load balancer at {address}"));
                    }
                    (progress.standing, progress.retry) = (Standing::Served, Retry::default());
                    progress.address = Some(address.to_string());
                });
            }
            Report::Removed(service) => {
                self.amend(&service, |about, progress| {
                    if progress.is_waiting() {
                        self.note(about, "DeletedLoadBalancer", "Deleted load balancer");
                    }
                    (progress.standing, progress.retry) = (Standing::Removed, Retry::default());
                });
            }
            Report::Failed(service, fault) => self.hear_failure(&service, fault),
            Report::Troubled(services, fault) => {
                self.warn(self.references(&services), &fault);
                self.warn_provider(&fault);
                self.state.borrow_mut().trouble = Some(fault);
            }
            Report::NodeLeftOut { node, why } => self.hear_of_node(node, why),
            Report::BackendsChanged { services, count } if !services.is_empty() => {
                let message = format!("Updated load balancer with {}", counted(count, "node"));
                self.note(self.references(&services), "UpdatedLoadBalancer", &message);
            }
            Report::BackendsChanged { .. } => {}
            Report::BackendsSettled => {
                let mut state = self.state.borrow_mut();
                state.left = Some(state.leaving.clone());
            }
            Report::Vacated(place) => drop(self.state.borrow_mut().vacated.insert(place)),
        }
        self.news.notify_one();
    }

    async fn remember(&self, place: &str) -> Result<(), Fault> {
        let _alone = self.writing_places.lock().await;
        self.state.borrow_mut().vacated.remove(place);
        let mut places = self.places();
        if !places.insert(place.into()) {
            return Ok(());
        }
        let target = Target::all::<CloudProvider>().named(self.name).subresource("status");
        let written = self.context.cluster.merge(&target, json!({"status": {"places": places}})).await;
        let written =
            written.map_err(|error| Fault::new("SyncLoadBalancerFailed", Kind::Passing, error.to_string()))?;
        self.context.caches.providers.remember(written);
        Ok(())
    }

    async fn gone(&self, mut strangers: BTreeSet<Uid>) -> BTreeSet<Uid> {
        match self.context.cluster.list::<Service>(&Target::all::<Service>()).await {
            Ok(live) => {
                for service in live.iter().filter(|service| wish(service, self.name).is_some()) {
                    strangers.remove(service.id());
                }
                strangers
            }
            Err(error) => {
                self.context.metrics.count_error(&error);
                BTreeSet::new()
            }
        }
    }
}
