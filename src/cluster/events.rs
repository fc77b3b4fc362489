//! Events, posted in order from a bounded queue. Nothing waits for one, and nothing fails because one did.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta, Time},
};
use kube::Resource;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio::sync::{mpsc, oneshot};

use super::{
    backoff::Backoff, cache::lock, client::Cluster, error::ApiError, meta::Meta, rate_limit::RateLimit,
    resource_ref::ResourceRef,
};
use crate::text::{clip, digest, one_line};

const QUEUE: usize = 4096;
const MESSAGE_BYTES: usize = 1024;
const ATTEMPTS: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct PendingEvent {
    pub about: Vec<ObjectReference>,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// Those with the same object, reason and cause are one Event with a count, whichever process posts them.
    pub cause: Option<String>,
}

impl PendingEvent {
    pub fn normal(about: Vec<ObjectReference>, reason: impl Into<&'static str>, message: impl Into<String>) -> Self {
        Self { about, warning: false, reason: reason.into(), message: message.into(), cause: None }
    }

    pub fn warning(about: Vec<ObjectReference>, reason: impl Into<&'static str>, message: impl Into<String>) -> Self {
        Self { warning: true, ..Self::normal(about, reason, message) }
    }

    pub fn merged_by(self, cause: impl Into<String>) -> Self {
        Self { cause: Some(cause.into()), ..self }
    }

    pub fn merged(self) -> Self {
        Self { cause: Some(self.message.clone()), ..self }
    }
}

/// With `apiVersion` and `uid`, without which `kubectl describe` does not find the Event.
pub fn reference<K: Resource<DynamicType = ()>>(
    namespace: Option<&str>,
    name: &str,
    uid: Option<&str>,
) -> ObjectReference {
    ObjectReference {
        api_version: Some(K::api_version(&()).into()),
        kind: Some(K::kind(&()).into()),
        namespace: namespace.map(Into::into),
        name: Some(name.into()),
        uid: uid.map(Into::into),
        ..ObjectReference::default()
    }
}

pub fn about<K: Resource<DynamicType = ()>>(object: &K) -> Vec<ObjectReference> {
    vec![reference::<K>(object.meta().namespace.as_deref(), object.name(), Some(object.uid()))]
}

enum Queued {
    PendingEvent(PendingEvent, Timestamp),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Recorder {
    queue: mpsc::Sender<Queued>,
    began: Instant,
    /// For the same words about an object, and for the same reason.
    limits: Arc<Mutex<(RateLimit, RateLimit)>>,
}

impl Recorder {
    pub fn start(cluster: &Cluster, component: &str, instance: &str) -> Self {
        let (queue, mut queued) = mpsc::channel(QUEUE);
        let mut poster = Poster {
            cluster: cluster.clone(),
            component: component.into(),
            instance: clip(instance, 128),
            errors: Backoff::default(),
            throttled: BTreeSet::new(),
        };
        tokio::spawn(async move {
            while let Some(next) = queued.recv().await {
                match next {
                    Queued::PendingEvent(pending, at) => poster.post(&pending, at).await,
                    Queued::Flush(done) => drop(done.send(())),
                }
            }
        });
        let limits = (RateLimit::new(5, Duration::from_secs(120)), RateLimit::new(30, Duration::from_secs(30)));
        Self { queue, began: Instant::now(), limits: Arc::new(limits.into()) }
    }

    /// Events that can wait should.
    pub fn is_crowded(&self) -> bool {
        self.queue.capacity() < QUEUE * 3 / 4
    }

    /// Those that merge are one Event however many there are.
    fn is_flood(&self, pending: &PendingEvent) -> bool {
        let subject = pending.about.first().map(|about| (&about.kind, &about.namespace, &about.name, pending.reason));
        let (now, (by_words, by_reason)) = (self.began.elapsed(), &mut *lock(&self.limits));
        pending.cause.is_none()
            && !(by_words.allows((subject, &pending.message), now) && by_reason.allows(subject, now))
    }

    pub fn record(&self, mut pending: PendingEvent) {
        pending.message = clip(&one_line(&pending.message), MESSAGE_BYTES);
        let object = pending.about.first().and_then(|about| about.name.as_deref());
        tracing::info!(reason = pending.reason, object, "{}", pending.message);
        if self.is_flood(&pending) || self.queue.try_send(Queued::PendingEvent(pending, Timestamp::now())).is_err() {
            tracing::debug!("an Event was dropped, as one of too many");
        }
    }

    /// Gives queued Events a moment to go out before the process ends.
    pub async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.queue.try_send(Queued::Flush(done)).is_ok() {
            let _ = tokio::time::timeout(Duration::from_secs(2), flushed).await;
        }
    }
}

struct Poster {
    cluster: Cluster,
    component: String,
    instance: String,
    errors: Backoff,
    /// Namespaces whose last Event got only 429s. The next gets one attempt, so that it holds up no other.
    throttled: BTreeSet<String>,
}

impl Poster {
    async fn post(&mut self, pending: &PendingEvent, at: Timestamp) {
        for about in &pending.about {
            // kubectl looks for the Events of cluster-scoped objects in `default`.
            let namespace = about.namespace.as_deref().unwrap_or("default");
            let (target, was_throttled) =
                (ResourceRef::all::<Event>().within(namespace), self.throttled.remove(namespace));
            let event = self.event(pending, about, at);
            let mut backoff = Backoff::default();
            for attempt in 1..=ATTEMPTS {
                let Err(error) = self.create_or_count(&target, &event, pending.cause.is_some()).await else { break };
                if !error.is_conflict() && self.errors.is_new_error(error.class()) {
                    tracing::warn!("{error}");
                }
                if error.code() == 429 && (was_throttled || attempt == ATTEMPTS) {
                    self.throttled.insert(namespace.into());
                    break;
                }
                if matches!(error.code(), 400..=428) {
                    break;
                }
                tokio::time::sleep(backoff.next_wait()).await;
            }
        }
    }

    async fn create_or_count(&self, events: &ResourceRef, event: &Event, merges: bool) -> Result<(), ApiError> {
        match self.cluster.create::<IgnoredAny>(events, event).await {
            Err(error) if merges && error.code() == 409 => {}
            created => return created.map(drop),
        }
        let target = events.clone().named(event.name());
        let count = self.cluster.get::<Event>(&target).await?.and_then(|earlier| earlier.count).unwrap_or(0);
        let patch =
            json!({"count": count.saturating_add(1), "lastTimestamp": event.last_timestamp, "message": event.message});
        self.cluster.merge::<IgnoredAny>(&target, patch).await.map(drop)
    }

    fn event(&self, pending: &PendingEvent, about: &ObjectReference, at: Timestamp) -> Event {
        let stem: String = about.name.iter().flat_map(|name| name.chars()).take(200).collect();
        let stem = stem.trim_end_matches(['-', '.']);
        let name = match &pending.cause {
            Some(cause) => format!("{stem}.{}", digest(&format!("{:?} {} {cause}", about.uid, pending.reason), 16)),
            None => format!("{stem}.{:x}{:04x}", at.as_nanosecond(), fastrand::u16(..)),
        };
        Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: about.clone(),
            type_: Some(if pending.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(pending.reason.into()),
            action: Some(pending.reason.into()),
            message: Some(pending.message.clone()),
            count: Some(1),
            event_time: Some(MicroTime(at)),
            first_timestamp: Some(Time(at)),
            last_timestamp: Some(Time(at)),
            source: Some(EventSource { component: Some(self.component.clone()), host: None }),
            reporting_component: Some(self.component.clone()),
            reporting_instance: Some(self.instance.clone()),
            ..Event::default()
        }
    }
}
