//! One provider's passes: one when something that matters has changed, when a retry is due, and now and then for drift.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::Selector;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    azure::Azure,
    context::CloudContext,
    desired::{self, Backends, DesiredService, desired_service},
    error::CloudError,
    objects::CloudService,
    provider::{DesiredState, Provider, ProviderReport, Reporter, ServiceAction, Uid},
    service_status::Retry,
    setup::{ProviderSetup, SetupWatch},
    state::StatusTracker,
    status_writer::{self, WRITES_AT_ONCE},
};
use crate::cluster::{ResourceRef, meta::Meta};

/// A pass waits for this long without a change, so that a burst of changes is one write.
const DEBOUNCE: Duration = Duration::from_millis(200);
const LONGEST_DEBOUNCE: Duration = Duration::from_secs(2);

/// All that a pass depends on in the cluster.
#[derive(PartialEq)]
struct PassInputs {
    setup: Result<ProviderSetup, CloudError>,
    desired_services: BTreeMap<Uid, DesiredService>,
    backends: Backends,
}

impl PassInputs {
    fn need_pass_after(&self, earlier: &Self) -> bool {
        // A Service that disappears after its removal needs no pass.
        let has_vanished = |(uid, desired): (&Uid, &DesiredService)| {
            *desired != DesiredService::Removal && !self.desired_services.contains_key(uid)
        };
        (&self.setup, &self.backends) != (&earlier.setup, &earlier.backends)
            || self.desired_services.iter().any(|(uid, desired)| earlier.desired_services.get(uid) != Some(desired))
            || earlier.desired_services.iter().any(has_vanished)
    }
}

struct ProviderWorker<'a> {
    tracker: &'a StatusTracker<'a>,
    setup: SetupWatch,
    cloud: Option<Azure>,
    /// Those of the last pass.
    inputs: Option<PassInputs>,
    /// The last pass could not use the cloud at all.
    is_cloud_unusable: bool,
    retry: Retry,
    next_pass: Instant,
}

/// Ends when nothing names the provider any more.
pub async fn run(context: &CloudContext<'_>, name: &str) {
    let tracker = StatusTracker::new(context, name);
    let mut worker = ProviderWorker {
        tracker: &tracker,
        setup: SetupWatch::default(),
        cloud: None,
        inputs: None,
        is_cloud_unusable: false,
        retry: Retry::default(),
        next_pass: Instant::now(),
    };
    let passes = async {
        while let Some(inputs) = worker.wait().await {
            worker.pass(inputs).await;
        }
    };
    tokio::select! {
        () = passes => {}
        never = status_writer::run(&tracker) => match never {},
    }
}

impl ProviderWorker<'_> {
    fn observe(&mut self) -> Option<PassInputs> {
        let (caches, name) = (self.tracker.context.caches, self.tracker.name);
        let setup = self.setup.read(self.tracker.context, name).filter(|_| caches.are_current())?;
        let everyone = Selector::default();
        let backends = desired::backends(&caches.nodes.all(), setup.as_ref().map_or(&everyone, |setup| &setup.nodes));
        let services = caches.services_of(name);
        let desired_services = services
            .iter()
            .filter_map(|service| Some((service.uid().into(), desired_service(service, name)?)))
            .collect();
        Some(PassInputs { setup, desired_services, backends })
    }

    /// Until a pass is due.
    async fn wait(&mut self) -> Option<PassInputs> {
        let caches = self.tracker.context.caches;
        let mut changes = caches.signal.subscribe();
        while caches.provider_names().contains(self.tracker.name) {
            let Some(inputs) = self.observe() else {
                let _ = changes.changed().await;
                continue;
            };
            let has_changed = self.inputs.as_ref().is_none_or(|earlier| inputs.need_pass_after(earlier));
            if has_changed {
                let latest = Instant::now() + LONGEST_DEBOUNCE;
                while Instant::now() < latest && timeout_at(Instant::now() + DEBOUNCE, changes.changed()).await.is_ok()
                {
                }
                match self.observe() {
                    Some(inputs) => return Some(inputs),
                    None => continue,
                }
            }
            if self.next_pass <= Instant::now() {
                return Some(inputs);
            }
            tokio::select! {
                _ = changes.changed() => {}
                () = sleep_until(self.next_pass) => {}
            }
        }
        None
    }

    #[tracing::instrument(name = "cloud_pass", skip_all, fields(provider = self.tracker.name))]
    async fn pass(&mut self, inputs: PassInputs) {
        let (tracker, began) = (self.tracker, Instant::now());
        if self.inputs.as_ref().is_none_or(|earlier| earlier.setup != inputs.setup) {
            self.reset();
        }
        tracker.update_services(&tracker.context.caches.services_of(tracker.name));
        let outcome = match &inputs.setup {
            Ok(setup) => self.sync_cloud(setup, &inputs.backends).await,
            Err(error) => Err(error.clone()),
        };
        if let Err(error) = &outcome {
            tracker.fail_all(error);
        }
        let now = Instant::now();
        // The Services that got no finalizer while the cloud was unusable are next.
        let has_recovered = std::mem::replace(&mut self.is_cloud_unusable, outcome.is_err()) && outcome.is_ok();
        let mut state = tracker.state.borrow_mut();
        let shared_error = outcome.as_ref().err().cloned().or(state.shared_error.take());
        match &shared_error {
            Some(error) => self.retry.fail(error, now),
            None => self.retry = Retry::default(),
        }
        state.health = Some(shared_error.map_or(Ok(()), Err));
        let retries = state.services.values().filter_map(|(_, progress)| progress.retry.at).filter(|at| *at > began);
        let unfinished = outcome.ok().flatten().or(has_recovered.then_some(Duration::ZERO)).map(|wait| now + wait);
        let resync = inputs.setup.as_ref().ok().filter(|_| !self.is_cloud_unusable).map(|setup| now + setup.resync);
        self.next_pass = retries.chain(unfinished).chain(self.retry.at).chain(resync).min().unwrap_or(now);
        self.inputs = Some(inputs);
        tracker.status_changed.notify_one();
    }

    /// With a new configuration, everything that failed is tried again at once.
    fn reset(&mut self) {
        (self.cloud, self.retry) = (None, Retry::default());
        let mut state = self.tracker.state.borrow_mut();
        for (_, progress) in state.services.values_mut() {
            progress.try_again();
        }
    }

    async fn sync_cloud(&mut self, setup: &ProviderSetup, backends: &Backends) -> Result<Option<Duration>, CloudError> {
        let tracker = self.tracker;
        let cloud = match self.cloud.take() {
            Some(cloud) => cloud,
            None => Azure::new(&setup.azure, &setup.config.0, &self.owner().await?, tracker.context.cloud_metrics)?,
        };
        // A Service gets no finalizer from a provider that is known not to work, so it can still be deleted.
        if !self.is_cloud_unusable {
            self.add_finalizers(setup).await;
        }
        let wanted = self.wanted(backends);
        let paused = async {
            let mut changes = tracker.context.caches.signal.subscribe();
            while !tracker.provider().is_some_and(|provider| provider.is_paused()) {
                let _ = changes.changed().await;
            }
        };
        let outcome = tokio::select! {
            outcome = cloud.pass(&wanted, tracker) => outcome,
            () = paused => Ok(Some(Duration::ZERO)),
        };
        self.cloud = Some(cloud);
        outcome
    }

    /// Distinguishes this provider's resources from those of any other, in any cluster. `default` can never be deleted,
    /// so its UID outlives a reinstall.
    async fn owner(&self) -> Result<String, CloudError> {
        let target = ResourceRef::all::<Namespace>().named("default");
        let namespace =
            self.tracker.context.cluster.get::<Namespace>(&target).await.map_err(CloudError::sync_failed)?;
        let namespace = namespace.ok_or_else(|| CloudError::sync_failed("the namespace default is absent"))?;
        Ok(format!("{}/{}", namespace.uid(), self.tracker.name))
    }

    async fn add_finalizers(&self, setup: &ProviderSetup) {
        let (tracker, now) = (self.tracker, Instant::now());
        let mut services = tracker.context.caches.services_of(tracker.name);
        services.retain(|service| {
            let state = tracker.state.borrow();
            let is_due = state
                .services
                .get(service.uid())
                .is_some_and(|(_, progress)| matches!(progress.task(now).action, ServiceAction::Serve(_)));
            is_due && !service.has_finalizer_of(tracker.name)
        });
        let writes = stream::iter(services).for_each_concurrent(WRITES_AT_ONCE, async |service| {
            let error = match setup.is_terminating {
                true => CloudError::unsupported(format!(
                    "cloudprovider/{} is being deleted, so it serves no new Service; create it again once it is gone, or use another loadBalancerClass",
                    tracker.name
                )),
                false => match status_writer::add_finalizer(tracker, &service).await {
                    Ok(()) => return,
                    Err(error) => CloudError::sync_failed(error),
                },
            };
            tracker.report(ProviderReport::Failed(service.uid().into(), error));
        });
        writes.await;
    }

    fn wanted(&self, backends: &Backends) -> DesiredState {
        let (tracker, now) = (self.tracker, Instant::now());
        for (node, why) in &backends.ineligible {
            tracker.report(ProviderReport::NodeLeftOut { node: node.clone(), why: (*why).into() });
        }
        let services = tracker.context.caches.services_of(tracker.name);
        let places = tracker.places();
        let mut state = tracker.state.borrow_mut();
        state.leaving = backends.leaving.clone();
        let task = |service: &std::sync::Arc<CloudService>| {
            let mut task = state.services.get(service.uid())?.1.task(now);
            // The finalizer comes before any call.
            if !service.has_finalizer_of(tracker.name) {
                task.action = ServiceAction::Keep;
            }
            Some((service.uid().to_owned(), task))
        };
        DesiredState { tasks: services.iter().filter_map(task).collect(), backends: backends.members.clone(), places }
    }
}
