//! Keeps each Alertmanager's silences as the turns want them. No turn waits for this.

use std::{collections::BTreeMap, time::Duration};

use futures::{FutureExt, future::LocalBoxFuture, stream::FuturesUnordered};
use jiff::Timestamp;
use keelson_api::RebootPolicy;
use tokio::{sync::watch, time::Instant};

use super::{
    auth_secret::{CallError, SignedInClient},
    context::RebootContext,
};
use crate::{
    cluster::{
        backoff::Backoff,
        events::{PendingEvent, reference},
    },
    http::client::{Limits, Reply, escape},
    reboot::{
        model::event_reasons::RebootEventReason,
        schedule::silences::{self, LASTS_FOR, SilenceCall, SilenceTarget, WantedSilence},
    },
    text::{clip, one_line},
};

/// The list includes five days of everybody's expired silences.
const LIMITS: Limits = Limits { time: Duration::from_secs(10), bytes: 32 << 20 };
/// An Alertmanager that restarts can lose its newest silences.
const CHECKED_EVERY: Duration = Duration::from_secs(60);
const FIRST_RETRY: Duration = Duration::from_secs(1);

#[derive(Debug, thiserror::Error)]
enum SilenceError {
    #[error(transparent)]
    Call(#[from] CallError),
    #[error("it answered HTTP {0}; check authSecret")]
    Unauthorized(u16),
    #[error("it refused the silence: {0}")]
    Refused(String),
    #[error("its answer (HTTP {0}) is not that of Alertmanager's API; check the url")]
    NotAlertmanager(u16),
    #[error("its list of silences is longer than the limit of 32 MiB")]
    TooLong,
}

#[derive(Default)]
pub struct Silencer<'a> {
    wanted: BTreeMap<SilenceTarget, watch::Sender<Vec<WantedSilence>>>,
    /// They must be polled.
    pub tasks: FuturesUnordered<LocalBoxFuture<'a, ()>>,
}

impl<'a> Silencer<'a> {
    /// An Alertmanager that is no longer named has its silences lifted first.
    pub fn keep(&mut self, context: &'a RebootContext<'a>, wanted: BTreeMap<SilenceTarget, Vec<WantedSilence>>) {
        self.wanted
            .extract_if(.., |target, _| !wanted.contains_key(target))
            .for_each(|(_, it)| drop(it.send(Vec::new())));
        for (target, silences) in wanted {
            let sender = self.wanted.entry(target).or_insert_with_key(|target| {
                let (sender, receiver) = watch::channel(silences.clone());
                self.tasks.push(follow(context, target.clone(), receiver).boxed_local());
                sender
            });
            sender.send_if_modified(|held| std::mem::replace(held, silences) != *held);
        }
    }
}

async fn follow(context: &RebootContext<'_>, target: SilenceTarget, mut wanted: watch::Receiver<Vec<WantedSilence>>) {
    let mut client = SignedInClient::new(context.cluster, context.namespace, target.auth_secret.as_deref());
    let (mut backoff, mut last_wanted) = (Backoff::default(), Instant::now());
    loop {
        let silences = wanted.borrow_and_update().clone();
        if !silences.is_empty() {
            last_wanted = Instant::now();
        }
        let again = match sync(&mut client, &target, &silences).await {
            Ok(()) => {
                backoff.reset();
                (!silences.is_empty()).then_some(CHECKED_EVERY)
            }
            Err(error) => {
                if backoff.is_new_error(&error.to_string()) {
                    let about = vec![reference::<RebootPolicy>(None, &target.policy_name, Some(&target.policy_uid))];
                    let message = format!(
                        "the silences in Alertmanager at {} are not kept, and turns go on without them: {error}",
                        target.url
                    );
                    context.recorder.record(PendingEvent::warning(about, RebootEventReason::SilenceFailed, message));
                }
                // Later than that, whatever is left has expired.
                (last_wanted.elapsed() < LASTS_FOR).then(|| backoff.next_wait_between(FIRST_RETRY, CHECKED_EVERY / 4))
            }
        };
        match (tokio::time::timeout(again.unwrap_or(Duration::MAX), wanted.changed()).await, again) {
            (Ok(Err(_)), Some(wait)) => tokio::time::sleep(wait).await,
            (Ok(Err(_)), None) => return,
            _ => {}
        }
    }
}

fn accepted(reply: Reply) -> Result<Reply, SilenceError> {
    match reply.status {
        _ if reply.is_cut => Err(SilenceError::TooLong),
        200..300 => Ok(reply),
        401 | 403 => Err(SilenceError::Unauthorized(reply.status)),
        400 | 422 => Err(SilenceError::Refused(clip(&one_line(&reply.json().to_string()), 300))),
        status => Err(SilenceError::NotAlertmanager(status)),
    }
}

async fn sync(
    client: &mut SignedInClient<'_>,
    target: &SilenceTarget,
    wanted: &[WantedSilence],
) -> Result<(), SilenceError> {
    let api = format!("{}/api/v2", target.url);
    let list = accepted(client.send(http::Request::get(format!("{api}/silences")), Vec::new(), LIMITS).await?)?;
    let stored = serde_json::from_slice(&list.body).map_err(|_| SilenceError::NotAlertmanager(list.status))?;
    for call in silences::calls(target, wanted, stored, Timestamp::now()) {
        let (request, body) = match call {
            SilenceCall::Expire(id) => (http::Request::delete(format!("{api}/silence/{}", escape(&id))), Vec::new()),
            SilenceCall::Post(silence) => {
                let request = http::Request::post(format!("{api}/silences"));
                (request.header(http::header::CONTENT_TYPE, "application/json"), silence.to_string().into())
            }
        };
        accepted(client.send(request, body, LIMITS).await?)?;
    }
    Ok(())
}
