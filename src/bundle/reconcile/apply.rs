//! Runs the engine for a Bundle, within the memory and the time that one Bundle may take.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    bundle::Drift,
    revision::{SetOperation, SetProgress},
};
use tokio::time::Instant;

use super::session::{EarlyExit, FailedRun, Reconciler};
use crate::{
    bundle::{
        concurrency::{offload, on_another_thread},
        engine::{ApplyResult, Engine, Intent, ObjectAction, RunLimits, RunOptions},
        problem::{ApplyProblem, ProblemCause},
        reason::BundleReason,
        revision_store::{self, RevisionError},
        set_id::SetId,
        set_state::REVISIONS_KEPT,
        sources,
        status::{self, BundleState},
        status_size,
        watches::WatchedObject,
    },
    cluster::{Cluster, events::PendingEvent},
    json::JsonText,
    manifest::{MOST_BYTES, Manifests},
};

pub const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);
/// A run that is cut short loses nothing, and the next goes on from there.
const LONGEST_RUN: Duration = Duration::from_secs(300);
/// What any run may hold, and what a large Bundle's may once the controller has given it a turn.
const SMALL_BYTES: usize = 2 << 20;
const LARGE_BYTES: usize = 80 << 20;

impl Reconciler<'_> {
    pub(super) async fn apply(
        &mut self,
        cluster: &Cluster,
        sources: &[Arc<WatchedObject>],
        revision: &str,
        intent: Intent,
    ) -> Result<(), EarlyExit> {
        let (bundle, shared) = (self.bundle.clone(), self.shared);
        self.session.large_revision.take_if(|large| large != revision);
        let history = self.history();
        let kept = match intent {
            Intent::Restore(number) => history.rollback_target(Some(number)).ok(),
            Intent::Continue => self.restored().and_then(|number| history.rollback_target(Some(number)).ok()),
            _ => None,
        };
        let manifests = match kept {
            Some(kept) => revision_store::load(cluster, &SetId::of_bundle(&bundle), kept)
                .await
                .map_err(|why| unreadable_revision(kept.number, &why)),
            None => Ok(self.read_sources(sources.iter().map(|source| source.text().clone()).collect()).await),
        };
        let seen = self.versions_in_watches();
        let ApplyResult { objects, problems, waiting, .. } = match manifests {
            Ok(manifests) => self.run_engine(cluster, manifests, revision, intent).await?,
            Err(problem) => ApplyResult { problems: vec![problem], ..ApplyResult::default() },
        };
        let attempt = |progress: Option<&SetProgress>| progress.map(|it| (it.id.clone(), it.requested_by.clone()));
        if attempt(self.status.progress.as_ref()) != attempt(history.progress.as_ref()) {
            (self.session.rollout_since, self.session.failing_since) = (Instant::now(), None);
        }
        (self.session.examined, self.session.waiting) = (seen, waiting);
        let last_wait = self.session.failed_run.take().map(|failed_run| failed_run.wait);
        if !problems.is_empty() {
            // The right to impersonate, or a kind, may be what has gone.
            self.session.cluster = None;
            let _ = shared.discovery_cache.fresh().await;
            self.session.failed_run = Some(failed_run(revision, &problems, last_wait));
        } else if self
            .status
            .progress
            .as_ref()
            .is_some_and(|progress| progress.written && progress.operation != SetOperation::Rollback)
        {
            self.status.applied_revision = revision.into();
        }

        self.subscribe(cluster).await?;
        for object in objects {
            if let ObjectAction::Repaired(drift) = &object.action {
                shared.context.bundle_metrics.repairs.inc();
                if let Some(wait) = self.session.repair_backoff.note_repair(&object.key) {
                    let message = format!(
                        "{}: {drift} again and again, undoing each repair; the next repair waits {}s. \
                         Remove the field from the manifest, or stop the other writer from setting it",
                        object.key,
                        wait.as_secs()
                    );
                    shared.context.recorder.record(PendingEvent::warning(
                        vec![kube::Resource::object_ref(&*bundle, &())],
                        BundleReason::Fighting.as_str(),
                        message,
                    ));
                }
            }
            self.note_examined(object).await;
        }
        Ok(())
    }

    pub(super) async fn read_sources(&self, sources: Vec<JsonText>) -> Manifests {
        let (bundle, limit) = (self.bundle.clone(), if self.session.is_large() { MOST_BYTES } else { SMALL_BYTES });
        let (has_sources, inline) =
            (!sources.is_empty(), Vec::from_iter(bundle.spec.resources.iter().map(|it| it.size())));
        let read = move || sources::manifests(&bundle, &sources, limit);
        // However short a source is, its aliases can make it long. It is read with no tree, so it needs no turn.
        if has_sources { on_another_thread(read).await } else { offload(inline, read).await }
    }

    /// The resulting state is in the status afterwards, and not in the result.
    pub(super) async fn run_engine(
        &mut self,
        cluster: &Cluster,
        manifests: Manifests,
        revision: &str,
        intent: Intent,
    ) -> Result<ApplyResult, EarlyExit> {
        let (bundle, shared, set) = (self.bundle.clone(), self.shared, SetId::of_bundle(&self.bundle));
        // The error may be that of the smaller limit.
        if !manifests.errors.is_empty() && !self.session.is_large() {
            return Err(self.run_again_as_large(revision));
        }
        let (backing_off, is_deletion) =
            (self.session.repair_backoff.backing_off(), bundle.metadata.deletion_timestamp.is_some());
        let options = RunOptions {
            intent,
            requested_by: revision,
            prune: bundle.spec.prune || is_deletion,
            prune_first: bundle.spec.prune_first,
            awaits_last_wave: true,
            may_be_empty: !bundle.spec.observe.is_empty(),
            revisions_kept: if bundle.spec.rollback_on_failure { REVISIONS_KEPT } else { 0 },
            limits: RunLimits {
                inventory_bytes: status_size::inventory_bytes(&bundle),
                object_bytes: if self.session.is_large() { LARGE_BYTES } else { SMALL_BYTES },
            },
            repairs: &|key| bundle.spec.drift == Drift::Repair && !backing_off.contains(key),
            ..RunOptions::default()
        };
        let engine =
            Engine { cluster, discovery_cache: &shared.discovery_cache, set: &set, dry_run: false, guard: None };
        let state = self.state_for_run();
        let Ok(mut result) = tokio::time::timeout(LONGEST_RUN, engine.run(manifests, state, &options, self)).await
        else {
            let problem = ApplyProblem::cluster(format_args!(
                "a run took longer than the limit of {} s; split the Bundle, or mend what slows the API server down",
                LONGEST_RUN.as_secs()
            ));
            return Ok(ApplyResult { problems: vec![problem], ..ApplyResult::default() });
        };
        if result.problems.iter().any(|problem| problem.cause == ProblemCause::TooLarge) && !self.session.is_large() {
            return Err(self.run_again_as_large(revision));
        }
        status::run_events(&bundle, &result.objects, &result.warnings)
            .into_iter()
            .for_each(|event| shared.context.recorder.record(event));
        self.store_set_state(std::mem::take(&mut result.state));
        Ok(result)
    }

    fn run_again_as_large(&mut self, revision: &str) -> EarlyExit {
        self.session.large_revision = Some(revision.into());
        self.requeue_after(Duration::ZERO);
        EarlyExit::Loading
    }
}

fn unreadable_revision(number: u32, why: &RevisionError) -> ApplyProblem {
    ApplyProblem::cluster(format_args!(
        "revision {number} cannot be restored: {why}; change the spec or a source to go on"
    ))
}

fn failed_run(revision: &str, problems: &[ApplyProblem], last_wait: Option<Duration>) -> FailedRun {
    let has = |cause| problems.iter().any(|problem| problem.cause == cause);
    let wait = last_wait.map_or(FIRST_RETRY, |wait| (wait * 2).min(LONGEST_RETRY));
    let (reason, retry_in) = match () {
        () if has(ProblemCause::Input) => (BundleReason::InvalidManifests, None),
        () if has(ProblemCause::TooLarge) => (BundleReason::TooLarge, Some(LONGEST_RUN)),
        () => (BundleReason::ApplyFailed, Some(wait)),
    };
    // No more would fit in a condition.
    let message = Vec::from_iter(problems.iter().take(100).map(|problem| problem.message.as_str())).join("\n");
    FailedRun {
        revision: revision.into(),
        state: BundleState::Stalled(reason, message),
        wait,
        retry_at: retry_in.map(|wait| Instant::now() + wait),
    }
}
