//! The leader's loop: survey the fleet when it changes, give slots, do chores, and keep a worker on every busy node.
//!
//! Everything that writes runs inside this one future, so dropping it stops all writing at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use tokio::{sync::watch, time::Instant};

use super::{
    intake,
    metrics::RebootMetrics,
    queue::{Entry, Place, Survey},
    summary,
    turn::Step,
    watches::Watches,
    worker,
    writes::{self, Written},
};
use crate::{
    api::{marks, reboot_ledger::Slot},
    cluster::stored::Stored,
    cluster::{
        ApiError, Cluster, backoff::Backoff, discovery::Directory, events::Recorder, lease::ServiceClock,
        metrics::ControllerMetrics, random_id,
    },
};

const CHORES_AT_ONCE: usize = 16;
/// Calendars follow the wall clock, which can be set while a timer runs.
const LONGEST_NAP: Duration = Duration::from_secs(60);
/// How long a write that leaves nothing for the cache is given to show up in the watch.
const WATCH_LAG: Duration = Duration::from_millis(250);
const LEDGER: &str = "ledger";

pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub directory: Directory,
    pub watches: &'a Watches,
    pub recorder: &'a Recorder,
    pub metrics: &'a ControllerMetrics,
    pub reboot_metrics: &'a RebootMetrics,
    pub namespace: &'a str,
    pub clock: ServiceClock,
    pub missing_rights: watch::Receiver<Option<String>>,
}

impl Context<'_> {
    pub(super) async fn take(&self, step: &Step) -> Result<(), ApiError> {
        self.absorb(writes::step(self.cluster, step).await)?;
        if let Step::Report { request, status } = step {
            self.reboot_metrics.count_outcome(request, status);
        }
        Ok(())
    }

    /// Returns whether the caches now show the write.
    fn absorb(&self, outcome: writes::Outcome) -> Result<bool, ApiError> {
        let (written, notices) = outcome?;
        notices.into_iter().for_each(|notice| self.recorder.record(notice));
        match written {
            Written::Nothing => return Ok(false),
            Written::Node(node) => self.watches.nodes.remember(*node),
            Written::Agent(agent) => self.watches.agents.remember(*agent),
            Written::Request(request) => self.watches.requests.remember(*request),
            Written::Policy(policy) => self.watches.policies.remember(*policy),
            Written::Ledger(ledger) => self.watches.ledger.remember(*ledger),
        }
        Ok(true)
    }
}

/// Work under way, by key, and work that must wait after a failure.
#[derive(Default)]
struct Jobs<'a> {
    running: FuturesUnordered<LocalBoxFuture<'a, (String, Result<bool, ApiError>)>>,
    keys: BTreeSet<String>,
    delayed: BTreeMap<String, (Instant, Backoff)>,
}

impl<'a> Jobs<'a> {
    fn start(&mut self, key: String, job: impl Future<Output = Result<bool, ApiError>> + 'a) {
        let waiting = self.delayed.get(&key).is_some_and(|(until, _)| *until > Instant::now());
        if !waiting && self.keys.insert(key.clone()) {
            self.running.push(job.map(|result| (key, result)).boxed_local());
        }
    }

    fn finish(&mut self, context: &Context, key: String, result: Result<bool, ApiError>) {
        self.keys.remove(&key);
        let mut backoff = self.delayed.remove(&key).map(|(_, backoff)| backoff).unwrap_or_default();
        let wait = match result {
            Ok(true) => return,
            Ok(false) => WATCH_LAG.max(backoff.next_wait()),
            Err(error) if error.is_race() => backoff.next_wait() / 4,
            Err(error) => {
                context.metrics.count_error(&error);
                if backoff.is_news(&error.to_string()) {
                    tracing::warn!("{error}");
                }
                backoff.next_wait()
            }
        };
        self.delayed.insert(key, (Instant::now() + wait, backoff));
    }

    fn next_retry(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.delayed.retain(|_, (until, _)| *until + LONGEST_NAP > now);
        self.delayed.values().map(|(until, _)| *until).filter(|until| *until > now).min()
    }
}

pub async fn run(context: &Context<'_>) -> std::convert::Infallible {
    let (mut changes, mut rights) = (context.watches.fleet_bell.subscribe(), context.missing_rights.clone());
    let (mut chores, mut workers) = (Jobs::default(), Jobs::default());
    loop {
        changes.mark_unchanged();
        let mut wake = Instant::now() + LONGEST_NAP;
        let retry = chores.next_retry();
        if context.watches.fleet_is_current() {
            let fleet = context.watches.fleet(rights.borrow_and_update().clone());
            let survey = Survey::new(&fleet, Timestamp::now());
            dispatch(context, &survey, &mut chores, &mut workers);
            if let Some(change) = survey.next_change() {
                wake = wake.min(Instant::now() + change.duration_since(survey.now).unsigned_abs().min(LONGEST_NAP));
            }
        }
        tokio::select! {
            _ = changes.changed() => {}
            Ok(()) = rights.changed() => {}
            Some((key, result)) = chores.running.next() => chores.finish(context, key, result),
            Some((key, result)) = workers.running.next() => workers.finish(context, key, result),
            () = tokio::time::sleep_until(retry.map_or(wake, |retry| retry.min(wake))) => {}
        }
    }
}

fn dispatch<'a>(context: &'a Context<'a>, survey: &Survey, chores: &mut Jobs<'a>, workers: &mut Jobs<'a>) {
    let (fleet, queue) = (survey.fleet, survey.queue());

    let unfinished = fleet
        .requests
        .iter()
        .filter(|request| request.is_obstructed() || marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER));
    for node in survey.busy.keys().copied().chain(unfinished.map(|request| request.spec.node_name.as_str())) {
        let name = node.to_owned();
        workers.start(name.clone(), async move {
            worker::run(context, &name).await;
            Ok(true)
        });
    }

    let slots: BTreeMap<_, _> = queue.iter().filter(|entry| matches!(entry.place, Place::Starts)).map(slot).collect();
    let forgotten = survey.moot_failures();
    if !slots.is_empty() || !forgotten.is_empty() {
        let seen = fleet.ledger.clone();
        chores.start(LEDGER.into(), async move {
            context.absorb(writes::amend_ledger(context.cluster, &seen, slots, &forgotten).await)
        });
    }

    for chore in summary::chores(survey, &queue).into_iter().chain(intake::chores(survey, &queue)) {
        if chores.keys.len() >= CHORES_AT_ONCE {
            break;
        }
        chores.start(chore.key(), async move { context.absorb(writes::chore(context.cluster, chore).await) });
    }
}

fn slot(Entry { request, standing, .. }: &Entry) -> (String, Slot) {
    let slot = Slot {
        turn: random_id(),
        node_name: standing.node.title().into(),
        request_uid: request.id().into(),
        policy_uid: standing.governor.policy.uid().into(),
        failed: false,
    };
    (standing.node.id().into(), slot)
}
