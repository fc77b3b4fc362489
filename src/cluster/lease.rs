//! Leader election that compares no two machines' clocks.
//!
//! A candidate notes on its own monotonic clock when the Lease last changed, and takes over once it has stood still
//! for its whole duration. The leader stops after two thirds of that, counted from when it *sent* its last renewal.
//! This does not fence: writes that must not happen twice carry their own preconditions.

use std::{cell::Cell, time::Duration};

use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use keelson_api::marks;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::{
    backoff::Backoff,
    cache::{Cache, Cached, ChangeSignal},
    client::Cluster,
    error::ApiError,
    resource_ref::ResourceRef,
};

impl Cached for Lease {}

pub fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

fn stated_duration(lease: &Lease) -> Option<Duration> {
    Some(Duration::from_secs(lease.spec.as_ref()?.lease_duration_seconds?.try_into().ok()?))
}

/// Time served by all of a Lease's holders together. It stands still while nobody leads.
#[derive(Clone, Debug)]
pub struct ServiceClock {
    pub lease_uid: String,
    inherited: i64,
    began: Instant,
}

impl ServiceClock {
    fn resume(lease: Option<&Lease>) -> Self {
        let served = lease.and_then(|lease| marks::annotation(&lease.metadata, marks::SERVED)?.parse().ok());
        Self { lease_uid: String::new(), inherited: served.unwrap_or(0), began: Instant::now() }
    }

    pub fn millis(&self) -> i64 {
        self.inherited.saturating_add(self.began.elapsed().as_millis() as i64)
    }
}

pub struct Election {
    cluster: Cluster,
    target: ResourceRef,
    identity: String,
    duration: Duration,
    cache: Cache<Lease>,
    signal: ChangeSignal,
    last_failure: Cell<Option<Timestamp>>,
}

/// One spell of leadership.
pub struct Term {
    pub clock: ServiceClock,
    lease: Lease,
    renewed: Instant,
}

impl Election {
    pub fn new(cluster: &Cluster, namespace: &str, name: &str, identity: &str, duration: Duration) -> Self {
        let target = ResourceRef::all::<Lease>().within(namespace).named(name);
        let signal = ChangeSignal::default();
        let cache = Cache::watch(cluster, &target, &signal);
        Self {
            cluster: cluster.clone(),
            target,
            identity: identity.into(),
            duration,
            cache,
            signal,
            last_failure: Cell::default(),
        }
    }

    /// When a call for the Lease last failed, or a term last ran out.
    pub fn last_failure(&self) -> Option<Timestamp> {
        self.last_failure.get()
    }

    fn note_failure(&self) {
        self.last_failure.set(Some(Timestamp::now()));
    }

    /// By a live read, for an act that can carry no precondition.
    pub async fn is_held(&self) -> Result<bool, ApiError> {
        Ok(self.cluster.get::<Lease>(&self.target).await?.is_some_and(|lease| holder(&lease) == Some(&self.identity)))
    }

    pub async fn acquire(&self) -> Term {
        let mut changes = self.signal.subscribe();
        let mut backoff = Backoff::default();
        // The rival's record and when it runs out. A deleted Lease is waited out too: its holder may not know yet.
        let mut other_holder: Option<(Option<String>, Instant)> = None;
        loop {
            changes.mark_unchanged();
            let lease = self.cache.all().pop();
            if let Some(lease) = &lease {
                let version = &lease.metadata.resource_version;
                if holder(lease).is_none_or(|holder| holder == self.identity) {
                    other_holder = None;
                } else if other_holder.as_ref().is_none_or(|(seen, _)| seen != version) {
                    other_holder =
                        Some((version.clone(), Instant::now() + stated_duration(lease).unwrap_or(self.duration)));
                }
            }
            let mut wake = other_holder.as_ref().map_or_else(Instant::now, |(_, expiry)| *expiry);
            if !self.cache.is_current() {
                wake = Instant::now() + self.duration;
            } else if wake <= Instant::now() {
                match self.take(lease.as_deref()).await {
                    Ok(term) => return term,
                    Err(error) if error.is_conflict() => {}
                    Err(error) => {
                        self.note_failure();
                        backoff.is_new_error(&error.to_string()).then(|| tracing::warn!("{error}"));
                    }
                }
                wake = Instant::now() + backoff.next_wait();
            }
            let _ = tokio::time::timeout_at(wake, changes.changed()).await;
        }
    }

    async fn take(&self, seen: Option<&Lease>) -> Result<Term, ApiError> {
        let (mut clock, sent) = (ServiceClock::resume(seen), Instant::now());
        let mut record = self.record(&clock);
        record["spec"]["acquireTime"] = record["spec"]["renewTime"].clone();
        let lease: Lease = match seen {
            Some(seen) => {
                let transitions = seen.spec.as_ref().and_then(|spec| spec.lease_transitions).unwrap_or(0);
                record["spec"]["leaseTransitions"] = json!(transitions.saturating_add(1));
                self.cluster.patch_if_unchanged(seen, record).await?
            }
            None => {
                record["metadata"]["name"] = json!(self.target.name);
                self.cluster.create(&ResourceRef { name: None, ..self.target.clone() }, &record).await?
            }
        };
        clock.lease_uid = lease.metadata.uid.clone().unwrap_or_default();
        Ok(Term { clock, lease, renewed: sent })
    }

    fn record(&self, clock: &ServiceClock) -> Value {
        json!({
            "metadata": {"annotations": {marks::SERVED: clock.millis().to_string()}},
            "spec": {
                "holderIdentity": self.identity,
                "leaseDurationSeconds": self.duration.as_secs(),
                "renewTime": MicroTime(Timestamp::now()),
            },
        })
    }

    /// Runs `work` while renewing, and drops it as soon as the Lease is in doubt. `None` means that it was.
    pub async fn lead<T>(&self, term: &mut Term, work: impl Future<Output = T>) -> Option<T> {
        let renewed = Cell::new(term.renewed);
        let deadline = || renewed.get() + self.duration * 2 / 3;
        let overdue = async {
            while Instant::now() < deadline() {
                sleep_until(deadline()).await;
            }
        };
        // Timers can fire late in a process that was frozen, so the clock is read before each poll of the work.
        let mut work = std::pin::pin!(work);
        let guarded = std::future::poll_fn(|context| match Instant::now() < deadline() {
            true => work.as_mut().poll(context).map(Some),
            false => std::task::Poll::Ready(None),
        });
        let outcome = tokio::select! {
            biased;
            () = overdue => None,
            () = self.keep_renewing(term, &renewed) => None,
            outcome = guarded => outcome,
        };
        outcome.is_none().then(|| self.note_failure());
        outcome
    }

    /// Returns when the Lease turns out to be someone else's.
    async fn keep_renewing(&self, term: &mut Term, renewed: &Cell<Instant>) {
        let period = self.duration * 2 / 15;
        let mut errors = Backoff::default();
        let mut wait = period;
        loop {
            sleep(wait).await;
            let sent = Instant::now();
            wait = period / 4;
            match timeout(period * 2, self.write_as_holder(term, self.record(&term.clock))).await {
                Ok(Ok(true)) => {
                    renewed.set(sent);
                    wait = period;
                    continue;
                }
                Ok(Ok(false)) => return,
                Ok(Err(error)) if errors.is_new_error(&error.to_string()) => tracing::warn!("{error}"),
                _ => {}
            }
            self.note_failure();
        }
    }

    /// Returns whether the Lease was still ours.
    async fn write_as_holder(&self, term: &mut Term, patch: Value) -> Result<bool, ApiError> {
        let mut answer = self.cluster.patch_if_unchanged(&term.lease, patch.clone()).await;
        // A renewal whose answer was lost leaves us with an old version of our own Lease.
        if answer.as_ref().is_err_and(ApiError::is_conflict) {
            let current = self.cluster.get::<Lease>(&self.target).await?;
            let Some(ours) = current.filter(|lease| holder(lease) == Some(&self.identity)) else { return Ok(false) };
            answer = self.cluster.patch_if_unchanged(&ours, patch).await;
        }
        term.lease = answer?;
        Ok(true)
    }

    /// Lets a standby take over at once. The work must have stopped.
    pub async fn release(&self, mut term: Term) {
        let mut record = self.record(&term.clock);
        record["spec"]["holderIdentity"] = json!("");
        if !matches!(timeout(Duration::from_secs(2), self.write_as_holder(&mut term, record)).await, Ok(Ok(_))) {
            tracing::warn!("could not release the Lease; a standby takes over when it runs out");
        }
    }
}

/// For commands, which cannot wait to see the Lease change and so allow for a minute of clock skew instead.
pub async fn has_leader(cluster: &Cluster, namespace: &str, name: &str) -> Result<bool, ApiError> {
    let lease = cluster.get::<Lease>(&ResourceRef::all::<Lease>().within(namespace).named(name)).await?;
    let renewed = |lease: &Lease| {
        let age = Timestamp::now().duration_since(lease.spec.as_ref()?.renew_time.as_ref()?.0);
        Some(age.as_secs() < 60 + stated_duration(lease)?.as_secs() as i64)
    };
    Ok(lease.is_some_and(|lease| holder(&lease).is_some() && renewed(&lease) == Some(true)))
}

/// The name of the pod that holds the Lease.
pub async fn leading_pod(cluster: &Cluster, namespace: &str, name: &str) -> Result<Option<String>, ApiError> {
    let lease = cluster.get::<Lease>(&ResourceRef::all::<Lease>().within(namespace).named(name)).await?;
    Ok(lease.as_ref().and_then(holder).and_then(|holder| holder.rsplit_once('_')).map(|(pod, _)| pod.into()))
}
