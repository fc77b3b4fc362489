//! Carries one node through its turn: observe, decide, act, and again.

use std::time::Duration;

use super::{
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

/// Returns when the node has no turn and no trace of one.
pub async fn run(context: &Context<'_>, name: &str) {
    let mut observer = Observer::new(context, name);
    let mut bells = [&context.watches.rule_bell, &observer.bell].map(|bell| bell.subscribe());
    let (mut attempts, mut backoff) = (Attempts::default(), Backoff::default());
    loop {
        bells.iter_mut().for_each(|bell| bell.mark_unchanged());
        let longest = match take_step(context, &mut observer, &mut attempts).await {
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

async fn take_step(
    context: &Context<'_>,
    observer: &mut Observer<'_>,
    attempts: &mut Attempts,
) -> Result<Step, ApiError> {
    if !context.watches.fleet_is_current() {
        return Ok(Step::Wait(Some(LOOK_AGAIN)));
    }
    let mut view = observer.view(Source::Caches, attempts).await?;
    let mut step = turn::next(&view);
    let _alone = if matches!(step, Step::Detach { .. }) { Some(context.surging.lock().await) } else { None };
    let checked_live = step.needs_live_view();
    if checked_live {
        view = observer.view(Source::Live, attempts).await?;
        step = turn::next(&view);
    }
    let unsettled = checked_live || matches!(view.tenants, Err(Blindness::Failed(_)));
    let calendar =
        view.policies.next_change(view.clock.now).map(|change| change.duration_since(view.clock.now).unsigned_abs());
    match &step {
        Step::Idle if unsettled => return Ok(Step::Wait(Some(LOOK_AGAIN))),
        Step::Wait(longest) => {
            return Ok(Step::Wait([*longest, calendar, unsettled.then_some(LOOK_AGAIN)].into_iter().flatten().min()));
        }
        Step::Evict(pods) => {
            let results =
                futures::future::join_all(pods.iter().map(|(pod, _)| writes::evict(context.cluster, pod))).await;
            for ((pod, circumstances), result) in pods.iter().zip(results) {
                let answer = eviction::interpret(&result);
                if let (Err(error), Answer::Later(_) | Answer::Refused(_)) = (&result, &answer) {
                    context.metrics.count_error(error);
                }
                attempts.note(pod, circumstances.clone(), answer, context.clock.millis());
            }
        }
        // A policy that refuses the patch must not keep the pod from being evicted as usual.
        Step::Detach { pod, .. } => match context.take(&step).await {
            Err(error) if matches!(error.code(), 400 | 403 | 422 | 500) => {
                tracing::warn!("{error}");
                attempts.undetachable.insert(pod.id().into());
            }
            detached => detached?,
        },
        write => context.take(write).await?,
    }
    Ok(step)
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
