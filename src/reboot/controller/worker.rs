//! Carries one node through its turn: observe, decide, act, and again.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    contention::Contention,
    context::RebootContext,
    node_view::{NodeViewReader, ReadFrom},
    writes,
};
use crate::{
    cluster::{ApiError, backoff::Backoff, events::PendingEvent, meta::Meta},
    disruption::{
        eviction::{self, Attempts, EvictionResult},
        writes::evict,
    },
    reboot::{
        model::{event_reasons::RebootEventReason, maintenance},
        schedule::events,
        turn::{
            self, MarkHistory, NodeObjects, Step,
            recheck::{self, RECHECK_AFTER},
        },
    },
};

struct TurnWorker<'a> {
    context: &'a RebootContext<'a>,
    name: &'a str,
    view_reader: NodeViewReader<'a>,
    attempts: Attempts,
    mark_history: MarkHistory,
    began: Instant,
    contention: Contention,
    /// Paces the marks that must be put back although another writer keeps removing them.
    remarking: Backoff,
    /// The API server has refused the Node's conditions, so this turn goes without.
    are_conditions_refused: bool,
}

/// Returns when the node has no turn and no trace of one.
#[tracing::instrument(name = "turn", level = "error", skip_all, fields(node = name))]
pub async fn run(context: &RebootContext<'_>, name: &str) {
    let mut worker = TurnWorker {
        context,
        name,
        view_reader: NodeViewReader::new(context, name),
        attempts: Attempts::default(),
        mark_history: MarkHistory::default(),
        began: Instant::now(),
        contention: Contention::default(),
        remarking: Backoff::default(),
        are_conditions_refused: false,
    };
    let mut signals = [&context.watches.rule_signal, &worker.view_reader.signal].map(|signal| signal.subscribe());
    let mut backoff = Backoff::default();
    loop {
        signals.iter_mut().for_each(|signal| signal.mark_unchanged());
        let longest = match worker.take_step().await {
            Ok(Step::Idle) => return,
            Ok(Step::Wait(longest)) => longest,
            Ok(_) => {
                backoff.reset();
                continue;
            }
            Err(error) if error.is_conflict() => Some(backoff.next_wait()),
            Err(error) => {
                context.metrics.count_error(&error);
                if backoff.is_new_error(&error.to_string()) {
                    report_error(context, name, &error);
                }
                // Not woken by changes, or a busy cluster would turn one error into a stream of calls.
                tokio::time::sleep(backoff.next_wait()).await;
                continue;
            }
        };
        let change = futures::future::select_all(signals.iter_mut().map(|signal| Box::pin(signal.changed())));
        let _ = tokio::time::timeout(longest.unwrap_or(Duration::MAX), change).await;
    }
}

impl TurnWorker<'_> {
    async fn take_step(&mut self) -> Result<Step, ApiError> {
        if !self.context.watches.fleet_is_current() {
            return Ok(Step::Wait(Some(RECHECK_AFTER)));
        }
        let (began, mut source, mut surge_lock) = (Instant::now(), ReadFrom::Caches, None);
        let (view, step) = loop {
            let mut view = self.view_reader.view(source, began, &self.attempts).await?;
            view.mark_history = self.mark_history.clone();
            let step = turn::next(&view);
            if matches!(step, Step::Detach { .. }) && surge_lock.is_none() {
                surge_lock = Some(self.context.surging.lock().await);
            } else if self.view_reader.list_pods_of(&step.counts_on(&view), began).await {
                continue;
            } else if step.needs_live_view() && source == ReadFrom::Caches {
                source = ReadFrom::Live;
            } else {
                break (view, step);
            }
        };
        let (step, objects) = (recheck::with_timers(step, &view, source == ReadFrom::Live), view.objects);
        // Only at a pause and at the end, so that they slow no step down.
        if matches!(step, Step::Idle | Step::Wait(_) | Step::FreeSlot { .. }) {
            self.update_conditions(&objects).await;
        }
        match step {
            step @ (Step::Idle | Step::Wait(_)) => Ok(step),
            step => self.act(&step).await.map(|()| step),
        }
    }

    /// They only inform, so no failure holds the turn up.
    async fn update_conditions(&mut self, objects: &NodeObjects) {
        let (context, request) = (self.context, objects.current().map(AsRef::as_ref));
        let node = objects.node.as_ref().filter(|_| !self.are_conditions_refused);
        let Some(write) = node.and_then(|node| maintenance::write(node, request, jiff::Timestamp::now())) else {
            return;
        };
        match context.absorb(writes::send(context.cluster, write).await.map(|written| (written, Vec::new()))) {
            Err(error) if !error.is_conflict() => {
                tracing::warn!("{error}");
                self.are_conditions_refused = matches!(error.code(), 400..429);
            }
            _ => {}
        }
    }

    async fn act(&mut self, step: &Step) -> Result<(), ApiError> {
        let context = self.context;
        match step {
            Step::Evict(pods) => {
                let results = futures::future::join_all(pods.iter().map(|(pod, _)| evict(context.cluster, pod))).await;
                for ((pod, pdb_state), result) in pods.iter().zip(results) {
                    let answer = eviction::interpret(&result);
                    if let (Err(error), EvictionResult::Later { .. } | EvictionResult::Refused(_)) = (&result, &answer)
                    {
                        context.metrics.count_error(error);
                    }
                    self.attempts.gone.extend(result.is_err_and(|error| error.is_absent()).then(|| pod.uid().into()));
                    self.attempts.note(pod, pdb_state.clone(), answer, context.clock.millis());
                }
            }
            Step::Detach { pod, .. } | Step::EndSurge(pod) | Step::Force { pod, .. } => {
                match context.execute(step).await {
                    // A policy that refuses the patch must not keep the pod from being evicted as usual.
                    Err(error) if matches!(step, Step::Detach { .. }) && matches!(error.code(), 400 | 403 | 422) => {
                        tracing::warn!("{error}");
                        self.attempts.undetachable.insert(pod.uid().into());
                    }
                    Err(error) if !error.is_conflict() => {
                        context.metrics.count_error(&error);
                        let is_first = self.attempts.note_failed_write(pod, &error, context.clock.millis());
                        if is_first && matches!(step, Step::EndSurge(_)) {
                            context.recorder.record(events::undo_refused(pod, &error));
                        }
                    }
                    taken => taken?,
                }
            }
            Step::Mark { node, patch } => {
                context.execute(step).await?;
                if self.contention.note(self.name, patch.to_string(), self.began.elapsed()) {
                    self.mark_history.is_contested = true;
                    context.recorder.record(events::marks_undone(
                        node,
                        "the labels and annotations of its turn",
                        "puts back only what the drain needs, and slowly",
                    ));
                } else if self.contention.is_contested(self.name, &patch.to_string(), self.began.elapsed()) {
                    tokio::time::sleep(self.remarking.next_wait()).await;
                }
            }
            Step::Unmark { failed_check, .. } => {
                context.execute(step).await?;
                self.mark_history.failed_check = failed_check.clone();
            }
            write => context.execute(write).await?,
        }
        Ok(())
    }
}

fn report_error(context: &RebootContext, name: &str, error: &ApiError) {
    let requests = context.watches.requests.by_index(name);
    let current = requests
        .iter()
        .find_map(|request| Some((request, request.status.as_ref().filter(|status| status.turn.is_some())?)));
    match current.filter(|_| error.status().is_some()) {
        Some((request, status)) => {
            let message = format!("the turn of {name} cannot go on: {error}");
            context.recorder.record(PendingEvent::warning(
                events::subjects(request, status),
                RebootEventReason::RebootBlocked,
                message,
            ));
        }
        None => tracing::warn!("{error}"),
    }
}
