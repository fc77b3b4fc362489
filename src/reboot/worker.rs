//! Carries one node through its turn: observe, decide, act, and again.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    contention::Contention,
    controller::Context,
    eviction::{self, Answer, Attempts},
    notices,
    observer::{Observer, Source},
    turn::{self, Blindness, Step},
    writes,
};
use crate::cluster::{ApiError, backoff::Backoff, events::Notice, stored::Stored};

/// After live reads disagreed with the caches, or failed. The caches normally ring long before.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

struct Worker<'a> {
    context: &'a Context<'a>,
    name: &'a str,
    observer: Observer<'a>,
    attempts: Attempts,
    began: Instant,
    contention: Contention,
    /// Paces the marks that must be put back although another writer keeps removing them.
    remarking: Backoff,
}

/// Returns when the node has no turn and no trace of one.
pub async fn run(context: &Context<'_>, name: &str) {
    let (observer, (attempts, contention, remarking, mut backoff)) =
        (Observer::new(context, name), <(_, _, _, Backoff)>::default());
    let mut bells = [&context.watches.rule_bell, &observer.bell].map(|bell| bell.subscribe());
    let mut worker = Worker { context, name, observer, attempts, began: Instant::now(), contention, remarking };
    loop {
        bells.iter_mut().for_each(|bell| bell.mark_unchanged());
        let longest = match worker.take_step().await {
            Ok(Step::Idle) => return,
            Ok(Step::Wait(longest)) => longest,
            Ok(_) => {
                backoff.reset();
                continue;
            }
            Err(error) if error.is_race() => Some(backoff.next_wait()),
            Err(error) => {
                context.metrics.count_error(&error);
                if backoff.is_news(&error.to_string()) {
                    complain(context, name, &error);
                }
                // Not woken by changes, or a busy cluster would turn one fault into a stream of calls.
                tokio::time::sleep(backoff.next_wait()).await;
                continue;
            }
        };
        let change = futures::future::select_all(bells.iter_mut().map(|bell| Box::pin(bell.changed())));
        let _ = tokio::time::timeout(longest.unwrap_or(Duration::MAX), change).await;
    }
}

impl Worker<'_> {
    async fn take_step(&mut self) -> Result<Step, ApiError> {
        if !self.context.watches.fleet_is_current() {
            return Ok(Step::Wait(Some(LOOK_AGAIN)));
        }
        let (began, mut source, mut alone) = (Instant::now(), Source::Caches, None);
        let (view, step) = loop {
            let view = self.observer.view(source, began, &self.attempts).await?;
            let step = turn::next(&view);
            if matches!(step, Step::Detach { .. }) && alone.is_none() {
                alone = Some(self.context.surging.lock().await);
            } else if self.observer.list_pods_of(&step.counts_on(&view), began).await {
                continue;
            } else if step.needs_live_view() && source == Source::Caches {
                source = Source::Live;
            } else {
                break (view, step);
            }
        };
        let has_failed_read = match &view.tenants {
            Ok(tenants) => !tenants.unread.is_empty(),
            Err(blindness) => matches!(blindness, Blindness::Failed(_)),
        };
        let unsettled = source == Source::Live || has_failed_read;
        match step {
            Step::Idle if unsettled => Ok(Step::Wait(Some(LOOK_AGAIN))),
            Step::Wait(longest) => {
                let calendar = view
                    .policies
                    .next_change(view.clock.now)
                    .map(|change| change.duration_since(view.clock.now).unsigned_abs());
                let retry = self.attempts.next_write_retry(view.clock.served.millis);
                Ok(Step::Wait([longest, calendar, retry, unsettled.then_some(LOOK_AGAIN)].into_iter().flatten().min()))
            }
            step => self.act(&step).await.map(|()| step),
        }
    }

    async fn act(&mut self, step: &Step) -> Result<(), ApiError> {
        let context = self.context;
        match step {
            Step::Evict(pods) => {
                let results =
                    futures::future::join_all(pods.iter().map(|(pod, _)| writes::evict(context.cluster, pod))).await;
                for ((pod, circumstances), result) in pods.iter().zip(results) {
                    let answer = eviction::interpret(&result);
                    if let (Err(error), Answer::Later(_) | Answer::Refused(_)) = (&result, &answer) {
                        context.metrics.count_error(error);
                    }
                    self.attempts.gone.extend(result.is_err_and(|error| error.is_absent()).then(|| pod.id().into()));
                    self.attempts.note(pod, circumstances.clone(), answer, context.clock.millis());
                }
            }
            Step::Detach { pod, .. } | Step::Unsurge(pod) | Step::Force { pod, .. } => match context.take(step).await {
                // A policy that refuses the patch must not keep the pod from being evicted as usual.
                Err(error) if matches!(step, Step::Detach { .. }) && matches!(error.code(), 400 | 403 | 422) => {
                    tracing::warn!("{error}");
                    self.attempts.undetachable.insert(pod.id().into());
                }
                Err(error) if !error.is_race() => {
                    context.metrics.count_error(&error);
                    let is_first = self.attempts.note_failed_write(pod, &error, context.clock.millis());
                    if is_first && matches!(step, Step::Unsurge(_)) {
                        context.recorder.record(notices::undo_refused(pod, &error));
                    }
                }
                taken => taken?,
            },
            Step::Mark { node, patch } => {
                context.take(step).await?;
                if self.contention.note(self.name, patch.to_string(), self.began.elapsed()) {
                    self.attempts.marks_are_contested = true;
                    context.recorder.record(notices::marks_undone(
                        node,
                        "the marks of its turn",
                        "puts back only what the drain needs, and slowly",
                    ));
                } else if self.contention.is_contested(self.name, &patch.to_string(), self.began.elapsed()) {
                    tokio::time::sleep(self.remarking.next_wait()).await;
                }
            }
            Step::Unmark { failed_check, .. } => {
                context.take(step).await?;
                self.attempts.marked_failure = failed_check.clone();
            }
            write => context.take(write).await?,
        }
        Ok(())
    }
}

fn complain(context: &Context, name: &str, error: &ApiError) {
    let requests = context.watches.requests.shelf(name);
    let current = requests
        .iter()
        .find_map(|request| Some((request, request.status.as_ref().filter(|status| status.turn.is_some())?)));
    match current.filter(|_| error.status().is_some()) {
        Some((request, status)) => {
            let message = format!("the turn of {name} cannot go on: {error}");
            context.recorder.record(Notice::warning(notices::subjects(request, status), "RebootBlocked", message));
        }
        None => tracing::warn!(node = name, "{error}"),
    }
}
