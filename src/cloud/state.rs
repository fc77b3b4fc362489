//! What one worker knows of its Services. Each report from the provider updates it, and is posted as an Event at once.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use k8s_openapi::api::core::v1::ObjectReference;
use keelson_api::CloudProvider;
use serde_json::json;
use tokio::{
    sync::{Mutex, Notify},
    time::Instant,
};
use tracing::Span;

use super::{
    context::CloudContext,
    desired::{DesiredService, desired_service},
    error::{CloudError, CloudErrorKind, cause_of},
    objects::CloudService,
    provider::{ProviderReport, Reporter, Uid},
    reason::CloudReason,
    service_status::{Retry, ServicePhase, ServiceProgress},
};
use crate::{
    cluster::{
        ResourceRef,
        events::{PendingEvent, about},
        meta::Meta,
    },
    text::counted,
};

pub struct StatusTracker<'a> {
    pub context: &'a CloudContext<'a>,
    /// The CloudProvider's name.
    pub name: &'a str,
    pub state: RefCell<TrackedState>,
    /// Wakes the status writer.
    pub status_changed: Notify,
    /// Held from reading the provider's places until they are written.
    pub writing_places: Mutex<()>,
}

#[derive(Default)]
pub struct TrackedState {
    pub services: BTreeMap<Uid, (Vec<ObjectReference>, ServiceProgress)>,
    /// `None` until a pass has ended.
    pub health: Option<Result<(), CloudError>>,
    /// What shared thing has failed in the pass that is running.
    pub shared_error: Option<CloudError>,
    /// Places to take off the provider's status.
    emptied_places: BTreeSet<String>,
    /// The nodes that turns had excluded when the running pass began, with their turns.
    pub leaving: BTreeMap<String, String>,
    /// The same, as of the last time that the cloud confirmed its pools.
    pub left: Option<BTreeMap<String, String>>,
    left_out: BTreeSet<(String, String)>,
}

impl<'a> StatusTracker<'a> {
    pub fn new(context: &'a CloudContext<'a>, name: &'a str) -> Self {
        Self {
            context,
            name,
            state: RefCell::default(),
            status_changed: Notify::new(),
            writing_places: Mutex::default(),
        }
    }

    pub fn provider(&self) -> Option<Arc<CloudProvider>> {
        self.context.caches.providers.get(self.name)
    }

    /// The status is the record, so a person can remove an entry from it.
    pub fn places(&self) -> BTreeSet<String> {
        let stored = self.provider().and_then(|provider| provider.status.clone()).unwrap_or_default().places;
        stored.into_iter().filter(|place| !self.state.borrow().emptied_places.contains(place)).collect()
    }

    /// Starts over with each Service whose desired state has changed.
    pub fn update_services(&self, services: &[Arc<CloudService>]) {
        let mut state = self.state.borrow_mut();
        let mut before = std::mem::take(&mut state.services);
        for (service, desired) in
            services.iter().filter_map(|service| Some((service, desired_service(service, self.name)?)))
        {
            let progress = match before.remove(service.uid()) {
                Some((_, progress)) if progress.desired == desired => progress,
                earlier => {
                    let progress = ServiceProgress::new(service, desired, earlier.map(|(_, progress)| progress));
                    self.announce(about(&**service), &progress);
                    progress
                }
            };
            state.services.insert(service.uid().into(), (about(&**service), progress));
        }
        self.status_changed.notify_one();
    }

    fn announce(&self, about: Vec<ObjectReference>, progress: &ServiceProgress) {
        match (&progress.desired, &progress.phase) {
            (_, ServicePhase::Failed(error)) => self.warn(about, error),
            (DesiredService::Removal, _) => {
                self.record_normal(about, CloudReason::DeletingLoadBalancer, "Deleting load balancer")
            }
            (_, ServicePhase::Waiting) => {
                self.record_normal(about, CloudReason::EnsuringLoadBalancer, "Ensuring load balancer")
            }
            _ => {}
        }
    }

    /// The cloud cannot be used at all. Services that are already served get no Warning.
    pub fn fail_all(&self, error: &CloudError) {
        let mut state = self.state.borrow_mut();
        for (about, progress) in state.services.values_mut().filter(|(_, progress)| progress.waits_for_cloud()) {
            self.warn(about.clone(), error);
            progress.phase = ServicePhase::Failed(error.clone());
            progress.retry = Retry::default();
        }
        self.warn_provider(error);
    }

    fn record(&self, event: PendingEvent) {
        span_of(&event.about).in_scope(|| self.context.recorder.record(event));
    }

    fn record_normal(&self, about: Vec<ObjectReference>, reason: CloudReason, message: &str) {
        self.record(PendingEvent::normal(about, reason.as_str(), message).merged());
    }

    pub fn warn(&self, about: Vec<ObjectReference>, error: &CloudError) {
        if !about.is_empty() {
            self.record(PendingEvent::warning(about, error.reason.as_str(), error.in_full()).merged_by(error.cause()));
        }
    }

    fn warn_provider(&self, error: &CloudError) {
        self.warn(self.provider().map(|provider| about(&*provider)).unwrap_or_default(), error);
    }

    fn references(&self, services: &[Uid]) -> Vec<ObjectReference> {
        let state = self.state.borrow();
        services.iter().filter_map(|uid| state.services.get(uid)).flat_map(|(about, _)| about.clone()).collect()
    }

    /// Whether it is a Service that this worker knows.
    fn update_service(&self, uid: &str, change: impl FnOnce(Vec<ObjectReference>, &mut ServiceProgress)) -> bool {
        let mut state = self.state.borrow_mut();
        state.services.get_mut(uid).map(|(about, progress)| change(about.clone(), progress)).is_some()
    }

    fn report_failure(&self, uid: &str, error: CloudError) {
        let is_known = self.update_service(uid, |about, progress| {
            self.warn(about, &error);
            progress.fail(error.clone(), Instant::now());
        });
        if !is_known {
            self.report(ProviderReport::SharedFailure(Vec::new(), error));
        } else if matches!(error.kind, CloudErrorKind::Account | CloudErrorKind::Quota) {
            self.warn_provider(&error);
        }
    }

    fn report_node_left_out(&self, node: String, why: String) {
        let Some(about) = self.context.caches.nodes.get(&node).map(|node| about(&*node)) else { return };
        let message = format!("cloudprovider/{} sends no traffic to {node}: {why}", self.name);
        let mut state = self.state.borrow_mut();
        state.left_out.retain(|(node, _)| self.context.caches.nodes.get(node).is_some());
        if state.left_out.insert((node, cause_of(&why))) {
            self.record(PendingEvent::warning(about, CloudReason::NodeLeftOut.as_str(), message).merged());
        }
    }
}

/// A span if these are exactly one Service, and otherwise none.
fn span_of(objects: &[ObjectReference]) -> Span {
    match objects {
        [only] if only.kind.as_deref() == Some("Service") => {
            tracing::info_span!("service", namespace = only.namespace.as_deref(), name = only.name.as_deref())
        }
        _ => Span::none(),
    }
}

impl Reporter for StatusTracker<'_> {
    fn report(&self, report: ProviderReport) {
        match report {
            ProviderReport::Served { service, address, changed } => {
                self.update_service(&service, |about, progress| {
                    if changed || progress.is_waiting() {
                        self.record_normal(
                            about,
                            CloudReason::EnsuredLoadBalancer,
                            &format!("Ensured load balancer at {address}"),
                        );
                    }
                    (progress.phase, progress.retry) = (ServicePhase::Served, Retry::default());
                    progress.address = Some(address.to_string());
                });
            }
            ProviderReport::Removed(service) => {
                self.update_service(&service, |about, progress| {
                    if progress.is_waiting() {
                        self.record_normal(about, CloudReason::DeletedLoadBalancer, "Deleted load balancer");
                    }
                    (progress.phase, progress.retry) = (ServicePhase::Removed, Retry::default());
                });
            }
            ProviderReport::Failed(service, error) => self.report_failure(&service, error),
            ProviderReport::Warning(service, warning) => {
                self.update_service(&service, |about, progress| {
                    if progress.warned_of.insert(warning.cause()) {
                        self.warn(about, &warning);
                    }
                });
            }
            ProviderReport::SharedFailure(services, error) => {
                self.warn(self.references(&services), &error);
                self.warn_provider(&error);
                self.state.borrow_mut().shared_error = Some(error);
            }
            ProviderReport::NodeLeftOut { node, why } => self.report_node_left_out(node, why),
            ProviderReport::BackendsChanged { services, count } if !services.is_empty() => {
                let message = format!("Updated load balancer with {}", counted(count, "node"));
                self.record_normal(self.references(&services), CloudReason::UpdatedLoadBalancer, &message);
            }
            ProviderReport::BackendsChanged { .. } => {}
            ProviderReport::BackendsSettled => {
                let mut state = self.state.borrow_mut();
                state.left = Some(state.leaving.clone());
            }
            ProviderReport::PlaceEmptied(place) => drop(self.state.borrow_mut().emptied_places.insert(place)),
        }
        self.status_changed.notify_one();
    }

    async fn remember(&self, place: &str) -> Result<(), CloudError> {
        let _guard = self.writing_places.lock().await;
        self.state.borrow_mut().emptied_places.remove(place);
        let mut places = self.places();
        if !places.insert(place.into()) {
            return Ok(());
        }
        let target = ResourceRef::all::<CloudProvider>().named(self.name).subresource("status");
        let written = self.context.cluster.merge(&target, json!({"status": {"places": places}})).await;
        let written = written.map_err(CloudError::sync_failed)?;
        self.context.caches.providers.remember(written);
        Ok(())
    }

    async fn confirm_deleted(&self, mut unknown: BTreeSet<Uid>) -> BTreeSet<Uid> {
        match self.context.cluster.list::<CloudService>(&ResourceRef::all::<CloudService>()).await {
            Ok(live) => {
                for service in live.iter().filter(|service| desired_service(service, self.name).is_some()) {
                    unknown.remove(service.uid());
                }
                unknown
            }
            Err(error) => {
                self.context.metrics.count_error(&error);
                BTreeSet::new()
            }
        }
    }

    fn service_span(&self, service: &str) -> Span {
        span_of(&self.references(&[service.into()]))
    }
}
