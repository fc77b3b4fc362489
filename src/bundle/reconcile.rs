//! One reconcile of one Bundle: apply if its spec, a source or an object has changed, check readiness, write the status.
//!
//! A reconcile never waits for readiness, so a new spec is never held up by an old one.

mod apply;
mod deletion;
mod health;
mod impersonation;
mod repair_backoff;
mod rollout;
mod session;
mod status_writer;
mod subscriptions;

use std::{sync::Arc, time::Duration};

use keelson_api::Bundle;
use tokio::time::Instant;

pub(super) use self::session::BundleSession;
use self::{
    apply::FIRST_RETRY,
    session::{EarlyExit, Reconciler},
};
use super::{
    context::LeaderState,
    engine::Intent,
    sources,
    status::{self, BundleState},
};
use crate::cluster::Cluster;

/// Returns when to reconcile again, if nothing changes before.
pub(super) async fn run(
    shared: &LeaderState<'_>,
    session: &mut BundleSession,
    bundle: Arc<Bundle>,
) -> Option<Duration> {
    let status = bundle.status.clone().unwrap_or_default();
    let mut reconciler = Reconciler { shared, session, bundle, status, requeue: None };
    let written = match reconciler.sync().await {
        Ok(None) | Err(EarlyExit::Loading) => Ok(()),
        Ok(Some(state)) | Err(EarlyExit::Report(state)) => reconciler.report(&state).await,
        Err(EarlyExit::Api(error)) => Err(error),
    };
    if let Err(error) = written {
        // What was awaited may be missing from the stored inventory, so a run has to find it again.
        reconciler.session.waiting = None;
        if !error.is_conflict() {
            shared.context.metrics.count_error(&error);
            tracing::warn!("{error}");
        }
        reconciler.requeue_after(if error.is_conflict() { FIRST_RETRY } else { Duration::from_secs(5) });
    }
    reconciler.requeue
}

impl Reconciler<'_> {
    /// `None` if the Bundle is gone.
    async fn sync(&mut self) -> Result<Option<BundleState>, EarlyExit> {
        if self.bundle.metadata.deletion_timestamp.is_some() {
            return self.finalize().await;
        }
        self.sync_finalizer().await?;
        // Until the sources have been read, what is said is not about them.
        self.status.observed_revision.clear();
        if self.bundle.spec.suspend {
            self.session.subscriptions.clear();
            return Ok(Some(BundleState::Suspended));
        }
        let timeout = self.rollout_timeout()?;
        let cluster = self.impersonate().await?;
        self.subscribe(&cluster).await?;
        let sources = self.sources()?;
        let versions = sources.iter().map(|source| source.metadata.resource_version.as_deref().unwrap_or_default());
        let revision = sources::revision(self.bundle.metadata.generation, versions);
        self.status.observed_revision.clone_from(&revision);

        let is_new = revision
            != *self.status.progress.as_ref().map_or(&self.status.applied_revision, |progress| &progress.requested_by);
        if is_new && let Some(waiting) = self.waiting_for_dependencies(&cluster).await {
            return Ok(Some(waiting));
        }
        let intent =
            if is_new { Intent::Apply } else { self.rollback_target().map_or(Intent::Continue, Intent::Restore) };
        self.session.failed_run.take_if(|failed_run| failed_run.revision != revision);
        let due = match &self.session.failed_run {
            Some(failed_run) => failed_run.retry_at.is_some_and(|at| at <= Instant::now()),
            None => intent != Intent::Continue || self.may_go_on() || self.has_changed_object(),
        };
        if due {
            // Deleting an account must stop its Bundles, although its bindings would still let them through.
            self.require_account().await?;
            self.apply(&cluster, &sources, &revision, intent).await?;
        }
        let retry_at = self.session.failed_run.as_ref().and_then(|failed_run| failed_run.retry_at);
        for at in [retry_at, self.session.repair_backoff.next_allowed()].into_iter().flatten() {
            self.requeue_after(at.saturating_duration_since(Instant::now()));
        }
        let checked = self.check_readiness(&cluster).await;
        let state = match (self.session.failed_run.as_ref().map(|failed_run| failed_run.state.clone()), checked) {
            (Some(state), _) => state,
            // What the run did must be written down, even if its verdicts have to wait for a new watch.
            (None, Err(EarlyExit::Loading)) if due => return Ok(Some(status::applying())),
            (None, Err(exit)) => return Err(exit),
            (None, Ok(())) => self.follow_rollout(&cluster).await,
        };
        Ok(Some(self.conclude_rollout(state, timeout)))
    }

    async fn waiting_for_dependencies(&mut self, cluster: &Cluster) -> Option<BundleState> {
        let (bundle, bundles, namespace) = (self.bundle.clone(), &self.shared.context.caches.bundles, self.namespace());
        let find = |name: &str| bundles.get_in(&namespace, name);
        if let Some(waiting) = status::waiting_for_dependencies(&bundle, &find) {
            return Some(waiting);
        }
        for name in &bundle.spec.depends_on {
            if sources::are_newer_than_status(cluster, &*find(name)?).await {
                return Some(status::dependency_not_ready(name, "has yet to apply a change to its sources"));
            }
        }
        None
    }
}
