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

use super::{ApiError, Cluster, Target, backoff::Backoff, cache::lock, ration::Ration, stored::Stored};
use crate::text::{clip, digest, one_line};

const QUEUE: usize = 4096;
const MESSAGE_BYTES: usize = 1024;
const ATTEMPTS: usize = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Notice {
    pub about: Vec<ObjectReference>,
    pub warning: bool,
    pub reason: &'static str,
    pub message: String,
    /// Notices with the same object, reason and cause are one Event with a count, whichever process posts them.
    pub cause: Option<String>,
}

impl Notice {
    pub fn normal(about: Vec<ObjectReference>, reason: &'static str, message: impl Into<String>) -> Self {
        Self { about, warning: false, reason, message: message.into(), cause: None }
    }

    pub fn warning(about: Vec<ObjectReference>, reason: &'static str, message: impl Into<String>) -> Self {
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
    vec![reference::<K>(object.meta().namespace.as_deref(), object.title(), Some(object.id()))]
}

enum Queued {
    Notice(Notice, Timestamp),
    Flush(oneshot::Sender<()>),
}

#[derive(Clone)]
pub struct Recorder {
    queue: mpsc::Sender<Queued>,
    began: Instant,
    /// For the same words about an object, and for the same reason.
    rations: Arc<Mutex<(Ration, Ration)>>,
}

impl Recorder {
    pub fn start(cluster: &Cluster, component: &str, instance: &str) -> Self {
        let (queue, mut queued) = mpsc::channel(QUEUE);
        let mut poster = Poster {
            cluster: cluster.clone(),
            component: component.into(),
            instance: clip(instance, 128),
            faults: Backoff::default(),
            throttled: BTreeSet::new(),
        };
        tokio::spawn(async move {
            while let Some(next) = queued.recv().await {
                match next {
                    Queued::Notice(notice, at) => poster.post(&notice, at).await,
                    Queued::Flush(done) => drop(done.send(())),
                }
            }
        });
        let rations = (Ration::new(5, Duration::from_secs(120)), Ration::new(30, Duration::from_secs(30)));
        Self { queue, began: Instant::now(), rations: Arc::new(rations.into()) }
    }

    /// Events that can wait should.
    pub fn is_crowded(&self) -> bool {
        self.queue.capacity() < QUEUE * 3 / 4
    }

    /// Notices that merge are one Event however many there are.
    fn is_flood(&self, notice: &Notice) -> bool {
        let subject = notice.about.first().map(|about| (&about.kind, &about.namespace, &about.name, notice.reason));
        let (now, (by_words, by_reason)) = (self.began.elapsed(), &mut *lock(&self.rations));
        notice.cause.is_none() && !(by_words.allows((subject, &notice.message), now) && by_reason.allows(subject, now))
    }

    pub fn record(&self, mut notice: Notice) {
        notice.message = clip(&one_line(&notice.message), MESSAGE_BYTES);
        let object = notice.about.first().and_then(|about| about.name.as_deref());
        tracing::info!(reason = notice.reason, object, "{}", notice.message);
        if self.is_flood(&notice) || self.queue.try_send(Queued::Notice(notice, Timestamp::now())).is_err() {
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
    faults: Backoff,
    /// Namespaces whose last Event got only 429s. The next gets one attempt, so that it holds up no other.
    throttled: BTreeSet<String>,
}

impl Poster {
    async fn post(&mut self, notice: &Notice, at: Timestamp) {
        for about in &notice.about {
            // kubectl looks for the Events of cluster-scoped objects in `default`.
            let namespace = about.namespace.as_deref().unwrap_or("default");
            let (target, was_throttled) = (Target::all::<Event>().within(namespace), self.throttled.remove(namespace));
            let event = self.event(notice, about, at);
            let mut backoff = Backoff::default();
            for attempt in 1..=ATTEMPTS {
                let Err(error) = self.create_or_count(&target, &event, notice.cause.is_some()).await else { break };
                if !error.is_race() && self.faults.is_news(error.class()) {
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

    async fn create_or_count(&self, events: &Target, event: &Event, merges: bool) -> Result<(), ApiError> {
        match self.cluster.create::<IgnoredAny>(events, event).await {
            Err(error) if merges && error.code() == 409 => {}
            created => return created.map(drop),
        }
        let target = events.clone().named(event.title());
        let count = self.cluster.get::<Event>(&target).await?.and_then(|earlier| earlier.count).unwrap_or(0);
        let patch =
            json!({"count": count.saturating_add(1), "lastTimestamp": event.last_timestamp, "message": event.message});
        self.cluster.merge::<IgnoredAny>(&target, patch).await.map(drop)
    }

    fn event(&self, notice: &Notice, about: &ObjectReference, at: Timestamp) -> Event {
        let stem: String = about.name.iter().flat_map(|name| name.chars()).take(200).collect();
        let stem = stem.trim_end_matches(['-', '.']);
        let name = match &notice.cause {
            Some(cause) => format!("{stem}.{}", digest(&format!("{:?} {} {cause}", about.uid, notice.reason), 16)),
            None => format!("{stem}.{:x}{:04x}", at.as_nanosecond(), fastrand::u16(..)),
        };
        Event {
            metadata: ObjectMeta { name: Some(name), ..ObjectMeta::default() },
            involved_object: about.clone(),
            type_: Some(if notice.warning { "Warning" } else { "Normal" }.into()),
            reason: Some(notice.reason.into()),
            action: Some(notice.reason.into()),
            message: Some(notice.message.clone()),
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
