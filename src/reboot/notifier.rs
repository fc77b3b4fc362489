//! Tells a policy's webhooks. Each has its own bounded queue, so a dead one delays neither a turn nor another.

use std::{cell::RefCell, collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::{ObjectReference, Secret};
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::{
    api::{
        RebootPolicy,
        notification::{Format, Occasion, SECRET},
        values::stored_time,
    },
    cluster::{
        Cluster, Target,
        backoff::Backoff,
        events::{Notice, Recorder, about},
        http::{Http, Limits, Origin},
        stored::Stored,
    },
    text::{clip, one_line},
};

const QUEUE: usize = 256;
const ATTEMPTS: usize = 3;
const LIMITS: Limits = Limits { time: Duration::from_secs(5), bytes: 4096 };
const IDLE: Duration = Duration::from_secs(60);

/// The body, and the policy that hears of a failure.
type Letter = (Value, Vec<ObjectReference>);

pub struct Notifier {
    post: Post,
    /// By the Secret's key.
    queues: RefCell<BTreeMap<String, mpsc::Sender<Letter>>>,
}

#[derive(Clone)]
struct Post {
    cluster: Cluster,
    recorder: Recorder,
    namespace: String,
}

fn occasion(notice: &Notice) -> Option<Occasion> {
    match notice.reason {
        "DrainStarted" => Some(Occasion::Started),
        "RebootSucceeded" | "Released" => Some(Occasion::Finished),
        "DrainAborted" => Some(Occasion::Aborted),
        "RebootFailed" => Some(Occasion::Failed),
        "Halted" => Some(Occasion::Halted),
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
        let post = Post { cluster: cluster.clone(), recorder: recorder.clone(), namespace: namespace.into() };
        Self { post, queues: RefCell::default() }
    }

    pub fn tell(&self, policy: &RebootPolicy, node: Option<&str>, notice: &Notice) {
        let Some(occasion) = occasion(notice) else { return };
        let mut queues = self.queues.borrow_mut();
        queues.retain(|_, queue| !queue.is_closed());
        for wish in policy.spec.notifications.iter().filter(|it| it.events.is_empty() || it.events.contains(&occasion))
        {
            let queue = queues.entry(wish.secret_key.clone()).or_insert_with_key(|key| {
                let (queue, letters) = mpsc::channel(QUEUE);
                tokio::spawn(self.post.clone().deliver(key.clone(), letters));
                queue
            });
            if queue
                .try_send((body(wish.format, occasion, policy.title(), node, &notice.message), about(policy)))
                .is_err()
            {
                tracing::warn!(key = wish.secret_key, "a notification was dropped, because {QUEUE} wait already");
            }
        }
    }
}

impl Post {
    async fn deliver(self, key: String, mut letters: mpsc::Receiver<Letter>) {
        let http = Http::with_system_roots();
        while let Ok(Some((body, policy))) = tokio::time::timeout(IDLE, letters.recv()).await {
            let (mut backoff, mut sent) = (Backoff::default(), self.send(&http, &key, &body).await);
            for _ in 1..ATTEMPTS {
                if sent.is_err() {
                    tokio::time::sleep(backoff.next_wait_between(Duration::from_secs(1), IDLE)).await;
                    sent = self.send(&http, &key, &body).await;
                }
            }
            if let Err(why) = sent {
                let place = format!("key {key} of Secret {}/{SECRET}", self.namespace);
                let message = format!("a notification was not delivered: {why}; check the URL in {place}");
                self.recorder.record(Notice::warning(policy, "NotificationFailed", message));
            }
        }
    }

    /// The URL is a secret, so no error quotes it, or the answer, which may.
    async fn send(&self, http: &Http, key: &str, body: &Value) -> Result<(), String> {
        let secret = self.cluster.get::<Secret>(&Target::all::<Secret>().within(&self.namespace).named(SECRET)).await;
        let url = secret
            .map_err(|error| error.to_string())?
            .ok_or("the Secret is absent")?
            .data
            .unwrap_or_default()
            .remove(key);
        let url = crate::manifest::text_of(&url.ok_or("the key is absent")?.0).unwrap_or_default();
        Origin::of(url.trim()).ok_or("it is not an http or https URL with no user name in it")?;
        let request = http::Request::post(url.trim()).header(http::header::CONTENT_TYPE, "application/json");
        let reply = http.send(request, body.to_string().into(), LIMITS).await?;
        if reply.is_success() { Ok(()) } else { Err(format!("the receiver answered HTTP {}", reply.status)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hosts_words_cannot_ping_a_slack_channel() {
        let body = body(Format::Slack, Occasion::Failed, "p", Some("n"), "<!channel> & more");
        assert_eq!(body["text"], "Failed: &lt;!channel&gt; &amp; more");
    }
}
