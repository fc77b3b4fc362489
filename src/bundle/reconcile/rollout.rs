//! Moves a Bundle from one wave or hook to the next, and back to an earlier revision if a new one fails.

use std::{collections::BTreeSet, time::Duration};

use keelson_api::{
    revision::{RevisionState, SetOperation},
    values::show_duration,
};
use tokio::time::Instant;

use super::session::{EarlyExit, Reconciler};
use crate::{
    bundle::{
        engine::{ApplyResult, AwaitedStep, Engine, Waiting},
        reason::BundleReason,
        set_id::SetId,
        status::{self, BundleState},
    },
    cluster::Cluster,
    readiness::FAILURE_LASTS,
    text::some_of,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// An object that the set never had is in none of its watches.
const LOOK_FOR_DELETION: Duration = Duration::from_secs(1);

impl Reconciler<'_> {
    pub(super) fn rollout_timeout(&self) -> Result<Duration, EarlyExit> {
        let timeout = self.bundle.spec.timeout.as_ref().map_or(Ok(DEFAULT_TIMEOUT), |timeout| timeout.parse_positive());
        timeout.map_err(|why| {
            EarlyExit::Report(BundleState::Stalled(BundleReason::InvalidSpec, format!("spec.timeout: {why}")))
        })
    }

    /// The revision that the Bundle holds in place of what its sources say.
    pub(super) fn restored(&self) -> Option<u32> {
        self.status.progress.as_ref().filter(|progress| progress.operation == SetOperation::Rollback)?;
        self.status.revisions.last()?.restores
    }

    /// Where the latest revision would go back to if it failed.
    fn rollback_target_on_failure(&self) -> Option<u32> {
        let history = self.history();
        history.revision().filter(|it| {
            self.bundle.spec.rollback_on_failure && it.restores.is_none() && it.state != RevisionState::Ready
        })?;
        Some(history.rollback_target(None).ok()?.number)
    }

    pub(super) fn rollback_target(&self) -> Option<u32> {
        self.rollback_target_on_failure()
            .filter(|_| self.status.revisions.last().is_some_and(|it| it.state == RevisionState::Failed))
    }

    /// Whether a run could take an unfinished operation further.
    pub(super) fn may_go_on(&self) -> bool {
        match &self.session.waiting {
            None => !self.history().is_finished(),
            Some(Waiting::Step(_)) => false,
            Some(Waiting::Gone(objects)) => objects.iter().all(|(key, _)| !self.is_in_watches(key)),
        }
    }

    /// The Bundle's state by the verdicts, which must be current. It completes the awaited step if that is done.
    pub(super) async fn follow_rollout(&mut self, cluster: &Cluster) -> BundleState {
        match self.session.waiting.clone() {
            None => status::by_verdicts(status::counted_entries(&self.status)),
            Some(Waiting::Step(step)) => self.follow_step(cluster, &step).await,
            Some(Waiting::Gone(objects)) => {
                self.requeue_after(LOOK_FOR_DELETION);
                status::awaiting_deletion(&objects)
            }
        }
    }

    async fn follow_step(&mut self, cluster: &Cluster, step: &AwaitedStep) -> BundleState {
        if let Some(progress) = self.status.progress.as_ref().filter(|progress| !progress.hook_failure.is_empty()) {
            return hook_failed(&progress.hook_failure);
        }
        let awaited = BTreeSet::from_iter(&step.objects);
        let entries = Vec::from_iter(self.status.inventory.iter().filter(|entry| awaited.contains(&entry.key())));
        match status::by_verdicts(entries.iter().copied()) {
            BundleState::Ready(_) => {
                self.amend_history(|history| history.complete_step(step.index));
                self.session.waiting = None;
                self.requeue_after(Duration::ZERO);
                status::applying()
            }
            BundleState::Stalled(_, failure) if step.wave.is_none() => {
                self.amend_history(|history| {
                    history.conclude(RevisionState::Failed, &failure);
                    history.progress.iter_mut().for_each(|progress| progress.hook_failure.clone_from(&failure));
                });
                // Unless the failure is stored first, a hook that has been deleted would look as if it had never run.
                if !step.delete_on_failure.is_empty() && self.report(&hook_failed(&failure)).await.is_ok() {
                    let (set, mut result) = (
                        SetId::of_bundle(&self.bundle),
                        ApplyResult { state: self.set_state(), ..ApplyResult::default() },
                    );
                    let engine = Engine {
                        cluster,
                        discovery_cache: &self.shared.discovery_cache,
                        set: &set,
                        dry_run: false,
                        guard: None,
                    };
                    engine.delete_hooks(&step.delete_on_failure, &mut result).await;
                    self.store_set_state(result.state);
                }
                hook_failed(&failure)
            }
            BundleState::Reconciling(reason, message) => {
                BundleState::Reconciling(reason, self.with_unpruned(step, message))
            }
            BundleState::Stalled(reason, message) => BundleState::Stalled(reason, self.with_unpruned(step, message)),
            BundleState::Suspended => BundleState::Suspended,
        }
    }

    fn with_unpruned(&self, step: &AwaitedStep, message: String) -> String {
        let obsolete =
            some_of(self.status.inventory.iter().filter(|entry| entry.obsolete).map(|entry| entry.key().to_string()));
        match obsolete.is_empty() || step.wave.is_none() {
            true => message,
            false => format!(
                "{message}. Not pruned until then: {obsolete}. If that holds something which is needed, set spec.pruneFirst"
            ),
        }
    }

    /// Records how the latest revision has ended, if it has, and returns the state to report.
    pub(super) fn conclude_rollout(&mut self, state: BundleState, timeout: Duration) -> BundleState {
        let own = || self.status.inventory.iter().filter(|entry| entry.counts_toward_ready());
        let is_current = self
            .status
            .progress
            .as_ref()
            .is_some_and(|progress| progress.requested_by == self.status.observed_revision);
        let is_applied = is_current && self.session.failed_run.is_none() && self.history().is_finished();
        let is_written = is_current && self.status.progress.as_ref().is_some_and(|progress| progress.written);
        // What the Bundle only observes is no part of a revision, and nor is what it has yet to prune.
        let own_state = if is_written { status::by_verdicts(own()) } else { state.clone() };
        match &own_state {
            BundleState::Ready(_) => self.amend_history(|history| history.conclude(RevisionState::Ready, "")),
            BundleState::Reconciling(_, why) | BundleState::Stalled(_, why)
                if is_current && self.rollback_target_on_failure().is_some() =>
            {
                let is_failing = matches!(own_state, BundleState::Stalled(BundleReason::ObjectFailed, _));
                if self.fail_when_due(is_failing, why, timeout) {
                    self.session.failed_run = None;
                    self.requeue_after(Duration::ZERO);
                }
            }
            _ => {}
        }
        match (
            self.restored().filter(|_| is_applied),
            self.status.revisions.iter().rfind(|it| it.state == RevisionState::Failed),
        ) {
            (Some(restored), Some(failed)) => BundleState::Stalled(
                BundleReason::RolledBack,
                format!(
                    "revision {} failed, and revision {restored} was restored: {}. Change the spec or a source to try again",
                    failed.number, failed.message
                ),
            ),
            _ => state,
        }
    }

    /// Returns whether the revision has failed and has to be rolled back.
    fn fail_when_due(&mut self, is_failing: bool, why: &str, timeout: Duration) -> bool {
        if self.rollback_target().is_some() {
            return self.session.failed_run.is_none();
        }
        self.session.failing_since = is_failing.then(|| self.session.failing_since.unwrap_or_else(Instant::now));
        let timed_out = self.session.rollout_since + timeout;
        let fails_at = self.session.failing_since.map_or(timed_out, |since| timed_out.min(since + FAILURE_LASTS));
        let left = fails_at.saturating_duration_since(Instant::now());
        if left.is_zero() {
            let why =
                if is_failing { why.into() } else { format!("not ready after {}: {why}", show_duration(timeout)) };
            self.amend_history(|history| history.conclude(RevisionState::Failed, &why));
        }
        self.requeue_after(left);
        left.is_zero()
    }
}

fn hook_failed(failure: &str) -> BundleState {
    BundleState::Stalled(
        BundleReason::HookFailed,
        format!("a hook failed, and runs again once the spec or a source changes: {failure}"),
    )
}
