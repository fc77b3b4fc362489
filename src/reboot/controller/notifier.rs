//! Posts a policy's notifications to their webhooks. Each webhook has its own bounded queue, so a dead one delays neither a turn nor another.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use keelson_api::{
    RebootPolicy,
    notification::{Format, Occasion, SECRET},
    values::stored_time,
};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        backoff::Backoff,
        events::{PendingEvent, Recorder, about},
        meta::Meta,
    },
    http::{
        client::{Http, HttpError, Limits, Origin},
        retry_after::retry_after,
    },
    reboot::model::event_reasons::RebootEventReason,
    text::{clip, one_line},
};

const QUEUE: usize = 256;
const ATTEMPTS: usize = 3;
/// For a receiver that says when to come back, as Slack does past one message a second.
const THROTTLED_ATTEMPTS: usize = 10;
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const LIMITS: Limits = Limits { time: Duration::from_secs(5), bytes: 4096 };
const IDLE: Duration = Duration::from_secs(60);

/// The body, and the policy that hears of a failure.
type QueuedNotification = (Value, Vec<ObjectReference>);

pub struct Notifier {
    sender: Sender,
    /// By the Secret's key.
    queues: RefCell<BTreeMap<String, mpsc::Sender<QueuedNotification>>>,
}

#[derive(Clone)]
struct Sender {
    cluster: Cluster,
    recorder: Recorder,
    namespace: String,
}

/// The URL is a secret, so no error quotes it, or the answer, which may.
#[derive(Debug, thiserror::Error)]
enum DeliveryError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error("the Secret is absent")]
    NoSecret,
    #[error("the key is absent")]
    NoKey,
    #[error("it is not an http or https URL, in UTF-8, with no user name in it")]
    InvalidUrl,
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("the receiver answered HTTP {0}")]
    Status(u16),
    #[error("the receiver answered HTTP 429")]
    Throttled(Duration),
}

/// The failed attempts at one notification.
#[derive(Default)]
struct Attempts {
    failed: usize,
    throttled: usize,
    backoff: Backoff,
}

impl Attempts {
    /// `None` when it is time to give up.
    fn wait_after(&mut self, error: &DeliveryError) -> Option<Duration> {
        if let DeliveryError::Throttled(asked) = error {
            self.throttled += 1;
            return (self.throttled < THROTTLED_ATTEMPTS).then_some(LONGEST_WAIT.min(*asked));
        }
        self.failed += 1;
        (self.failed < ATTEMPTS).then(|| self.backoff.next_wait_between(Duration::from_secs(1), LONGEST_WAIT))
    }
}

fn occasion(event: &PendingEvent) -> Option<Occasion> {
    match event.reason.parse().ok()? {
        RebootEventReason::DrainStarted => Some(Occasion::Started),
        RebootEventReason::RebootSucceeded | RebootEventReason::Released => Some(Occasion::Finished),
        RebootEventReason::DrainAborted => Some(Occasion::Aborted),
        RebootEventReason::RebootFailed => Some(Occasion::Failed),
        RebootEventReason::Halted => Some(Occasion::Halted),
        _ => None,
    }
}

fn body(format: Format, occasion: Occasion, policy: &str, node: Option<&str>, message: &str) -> Value {
    let message = clip(&one_line(message), 1024);
    match format {
        Format::Json => {
            let time = stored_time(jiff::Timestamp::now());
            json!({"event": occasion, "policy": policy, "node": node, "message": message, "time": time})
        }
        Format::Slack => {
            let text =
                format!("{occasion:?}: {message}").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
            json!({"text": text, "mrkdwn": false})
        }
    }
}

impl Notifier {
    pub fn new(cluster: &Cluster, recorder: &Recorder, namespace: &str) -> Self {
        let sender = Sender { cluster: cluster.clone(), recorder: recorder.clone(), namespace: namespace.into() };
        Self { sender, queues: RefCell::default() }
    }

    pub fn notify(&self, policy: &RebootPolicy, node: Option<&str>, event: &PendingEvent) {
        let Some(occasion) = occasion(event) else { return };
        let mut queues = self.queues.borrow_mut();
        queues.retain(|_, queue| !queue.is_closed());
        for notification in
            policy.spec.notifications.iter().filter(|it| it.events.is_empty() || it.events.contains(&occasion))
        {
            let queue = queues.entry(notification.secret_key.clone()).or_insert_with_key(|key| {
                let (queue, queued) = mpsc::channel(QUEUE);
                tokio::spawn(self.sender.clone().deliver(key.clone(), queued));
                queue
            });
            if queue
                .try_send((body(notification.format, occasion, policy.name(), node, &event.message), about(policy)))
                .is_err()
            {
                tracing::warn!(
                    key = notification.secret_key,
                    "a notification was dropped, because {QUEUE} wait already"
                );
            }
        }
    }
}

impl Sender {
    async fn deliver(self, key: String, mut queued: mpsc::Receiver<QueuedNotification>) {
        let http = Http::with_system_roots();
        while let Ok(Some((body, policy))) = tokio::time::timeout(IDLE, queued.recv()).await {
            let (mut attempts, mut sent) = (Attempts::default(), self.send(&http, &key, &body).await);
            while let Some(wait) = sent.as_ref().err().and_then(|error| attempts.wait_after(error)) {
                tokio::time::sleep(wait).await;
                sent = self.send(&http, &key, &body).await;
            }
            if let Err(why) = sent {
                let place = format!("key {key} of Secret {}/{SECRET}", self.namespace);
                let message = format!("a notification was not delivered: {why}; check the URL in {place}");
                self.recorder.record(PendingEvent::warning(policy, RebootEventReason::NotificationFailed, message));
            }
        }
    }

    async fn send(&self, http: &Http, key: &str, body: &Value) -> Result<(), DeliveryError> {
        let secret =
            self.cluster.get::<Secret>(&ResourceRef::all::<Secret>().within(&self.namespace).named(SECRET)).await?;
        let url =
            secret.ok_or(DeliveryError::NoSecret)?.data.unwrap_or_default().remove(key).ok_or(DeliveryError::NoKey)?;
        let url = String::from_utf8(url.0).map_err(|_| DeliveryError::InvalidUrl)?;
        let url = url.trim_start_matches('\u{feff}').trim();
        Origin::of(url).ok_or(DeliveryError::InvalidUrl)?;
        let request = http::Request::post(url).header(http::header::CONTENT_TYPE, "application/json");
        let reply = http.send(request, body.to_string().into(), LIMITS).await?;
        match (reply.status, retry_after(&reply.headers, jiff::Timestamp::now())) {
            _ if reply.is_success() => Ok(()),
            (429, Some(wait)) => Err(DeliveryError::Throttled(wait)),
            (status, _) => Err(DeliveryError::Status(status)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_receiver_that_throttles_is_waited_for_as_told_up_to_a_limit() {
        let waits = |error: DeliveryError| {
            let mut attempts = Attempts::default();
            Vec::from_iter(std::iter::from_fn(|| attempts.wait_after(&error)))
        };
        assert_eq!(waits(DeliveryError::Throttled(Duration::from_secs(30))), [Duration::from_secs(30); 9]);
        assert_eq!(waits(DeliveryError::Throttled(Duration::MAX)), [LONGEST_WAIT; 9]);
        assert_eq!(waits(DeliveryError::Status(500)).len(), 2);
    }

    #[test]
    fn a_hosts_words_cannot_ping_a_slack_channel() {
        let body = body(Format::Slack, Occasion::Failed, "p", Some("n"), "<!channel> & more");
        assert_eq!(body["text"], "Failed: &lt;!channel&gt; &amp; more");
    }
}
