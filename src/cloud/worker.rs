//! One provider's passes: one when something that matters has changed, when a retry is due, and now and then for drift.

use std::{collections::BTreeMap, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Namespace;
use kube::core::Selector;
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{
    azure::Azure,
    controller::Context,
    fault::{Fault, Kind},
    journal::Journal,
    progress::Retry,
    provider::{Keeper, Provider, Report, Task, Uid, Wanted},
    publisher::{self, WRITES_AT_ONCE},
    setup::{Setup, SetupWatch},
    wishes::{self, Backends, Wish, wish},
};
use crate::cluster::{Target, stored::Stored};

/// A pass waits for a lull of this length, so that a burst of changes is one write.
const LULL: Duration = Duration::from_millis(200);
const LONGEST_BURST: Duration = Duration::from_secs(2);

/// All that a pass depends on in the cluster.
#[derive(PartialEq)]
struct Inputs {
    setup: Result<Setup, Fault>,
    wishes: BTreeMap<Uid, Wish>,
    backends: Backends,
}

impl Inputs {
    fn ask_more_than(&self, earlier: &Self) -> bool {
        // A Service that was let go after its removal is no news.
        let has_vanished = |(uid, wish): (&Uid, &Wish)| *wish != Wish::Removal && !self.wishes.contains_key(uid);
        (&self.setup, &self.backends) != (&earlier.setup, &earlier.backends)
            || self.wishes.iter().any(|(uid, wish)| earlier.wishes.get(uid) != Some(wish))
            || earlier.wishes.iter().any(has_vanished)
    }
}

struct Worker<'a> {
    journal: &'a Journal<'a>,
    setup: SetupWatch,
    cloud: Option<Azure>,
    /// Those of the last pass.
    inputs: Option<Inputs>,
    /// The last pass could not use the cloud at all.
    is_cut_off: bool,
    retry: Retry,
    next_pass: Instant,
}

/// Ends when nothing names the provider any more.
pub async fn run(context: &Context<'_>, name: &str) {
    let journal = Journal::new(context, name);
    let mut worker = Worker {
        journal: &journal,
        setup: SetupWatch::default(),
        cloud: None,
        inputs: None,
        is_cut_off: false,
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
        never = publisher::run(&journal) => match never {},
    }
}

impl Worker<'_> {
    fn observe(&mut self) -> Option<Inputs> {
        let (caches, name) = (self.journal.context.caches, self.journal.name);
        let setup = self.setup.read(self.journal.context, name).filter(|_| caches.are_current())?;
        let everyone = Selector::default();
        let backends = wishes::backends(&caches.nodes.all(), setup.as_ref().map_or(&everyone, |setup| &setup.nodes));
        let services = caches.services_of(name);
        let wishes = services.iter().filter_map(|service| Some((service.id().into(), wish(service, name)?))).collect();
        Some(Inputs { setup, wishes, backends })
    }

    /// Until a pass is due.
    async fn wait(&mut self) -> Option<Inputs> {
        let caches = self.journal.context.caches;
        let mut changes = caches.bell.subscribe();
        while caches.provider_names().contains(self.journal.name) {
            let Some(inputs) = self.observe() else {
                let _ = changes.changed().await;
                continue;
            };
            let is_news = self.inputs.as_ref().is_none_or(|earlier| inputs.ask_more_than(earlier));
            if is_news {
                let latest = Instant::now() + LONGEST_BURST;
                while Instant::now() < latest && timeout_at(Instant::now() + LULL, changes.changed()).await.is_ok() {}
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

    async fn pass(&mut self, inputs: Inputs) {
        let (journal, began) = (self.journal, Instant::now());
        if self.inputs.as_ref().is_none_or(|earlier| earlier.setup != inputs.setup) {
            self.start_afresh();
        }
        journal.take_in(&journal.context.caches.services_of(journal.name));
        let outcome = match &inputs.setup {
            Ok(setup) => self.ask_cloud(setup, &inputs.backends).await,
            Err(fault) => Err(fault.clone()),
        };
        if let Err(fault) = &outcome {
            journal.fail_all(fault);
        }
        let now = Instant::now();
        // The Services that got no finalizer while the cloud was out of reach are next.
        let is_back = std::mem::replace(&mut self.is_cut_off, outcome.is_err()) && outcome.is_ok();
        let mut state = journal.state.borrow_mut();
        let trouble = outcome.as_ref().err().cloned().or(state.trouble.take());
        match &trouble {
            Some(fault) => self.retry.fail(fault, now),
            None => self.retry = Retry::default(),
        }
        state.health = Some(trouble.map_or(Ok(()), Err));
        let retries = state.services.values().filter_map(|(_, progress)| progress.retry.at).filter(|at| *at > began);
        let unfinished = outcome.ok().flatten().or(is_back.then_some(Duration::ZERO)).map(|wait| now + wait);
        let resync = inputs.setup.as_ref().ok().filter(|_| !self.is_cut_off).map(|setup| now + setup.resync);
        self.next_pass = retries.chain(unfinished).chain(self.retry.at).chain(resync).min().unwrap_or(now);
        self.inputs = Some(inputs);
        journal.news.notify_one();
    }

    /// With a new configuration, everything that failed deserves another try at once.
    fn start_afresh(&mut self) {
        (self.cloud, self.retry) = (None, Retry::default());
        let mut state = self.journal.state.borrow_mut();
        for (_, progress) in state.services.values_mut() {
            progress.try_again();
        }
    }

    async fn ask_cloud(&mut self, setup: &Setup, backends: &Backends) -> Result<Option<Duration>, Fault> {
        let journal = self.journal;
        let cloud = match self.cloud.take() {
            Some(cloud) => cloud,
            None => Azure::new(&setup.azure, &setup.config.0, &self.owner().await?, journal.context.cloud_metrics)?,
        };
        // A Service gets no finalizer from a provider that is known not to work, so it can still be deleted.
        if !self.is_cut_off {
            self.claim_services(setup).await;
        }
        let wanted = self.wanted(backends);
        let paused = async {
            let mut changes = journal.context.caches.bell.subscribe();
            while !journal.provider().is_some_and(|provider| provider.is_paused()) {
                let _ = changes.changed().await;
            }
        };
        let outcome = tokio::select! {
            outcome = cloud.pass(&wanted, journal) => outcome,
            () = paused => Ok(Some(Duration::ZERO)),
        };
        self.cloud = Some(cloud);
        outcome
    }

    /// Tells this provider's resources from those of any other, in any cluster. `default` can never be deleted,
    /// so its UID outlives a reinstall.
    async fn owner(&self) -> Result<String, Fault> {
        let failed = |why: String| Fault::new("SyncLoadBalancerFailed", Kind::Passing, why);
        let namespace =
            self.journal.context.cluster.get::<Namespace>(&Target::all::<Namespace>().named("default")).await;
        let namespace = namespace.map_err(|error| failed(error.to_string()))?;
        Ok(format!(
            "{}/{}",
            namespace.ok_or_else(|| failed("the namespace default is absent".into()))?.id(),
            self.journal.name
        ))
    }

    async fn claim_services(&self, setup: &Setup) {
        let (journal, now) = (self.journal, Instant::now());
        let mut services = journal.context.caches.services_of(journal.name);
        services.retain(|service| {
            let state = journal.state.borrow();
            let is_due = state
                .services
                .get(service.id())
                .is_some_and(|(_, progress)| matches!(progress.order(now).task, Task::Serve(_)));
            is_due && !service.is_held_by(journal.name)
        });
        let claims = stream::iter(services).for_each_concurrent(WRITES_AT_ONCE, async |service| {
            let fault = match setup.is_closing {
                true => Fault::unsupported(format!(
                    "cloudprovider/{} is being deleted, and takes no new Service",
                    journal.name
                )),
                false => match publisher::claim(journal, &service).await {
                    Ok(()) => return,
                    Err(error) => Fault::new("SyncLoadBalancerFailed", Kind::Passing, error.to_string()),
                },
            };
            journal.hear(Report::Failed(service.id().into(), fault));
        });
        claims.await;
    }

    fn wanted(&self, backends: &Backends) -> Wanted {
        let (journal, now) = (self.journal, Instant::now());
        for (node, why) in &backends.unfit {
            journal.hear(Report::NodeLeftOut { node: node.clone(), why: (*why).into() });
        }
        let services = journal.context.caches.services_of(journal.name);
        let places = journal.places();
        let mut state = journal.state.borrow_mut();
        state.leaving = backends.leaving.clone();
        let order = |service: &std::sync::Arc<super::objects::Service>| {
            let mut order = state.services.get(service.id())?.1.order(now);
            // The finalizer comes before any call.
            if !service.is_held_by(journal.name) {
                order.task = Task::Keep;
            }
            Some((service.id().to_owned(), order))
        };
        Wanted { orders: services.iter().filter_map(order).collect(), backends: backends.members.clone(), places }
    }
}
