//! One reconcile of one Bundle: apply if its spec, a source or an object has changed, check readiness, write the status.
//!
//! A reconcile never waits for readiness, so a new spec is never held up by an old one.

mod deletion;
mod health;
mod impersonation;
mod repair_backoff;
mod session;

use std::{sync::Arc, time::Duration};

use keelson_api::{
    Bundle,
    bundle::{BundleStatus, Drift},
    inventory::Entry,
};
use serde_json::Value;
use tokio::time::Instant;

pub(super) use self::session::BundleSession;
use self::session::{EarlyExit, FailedRun, Reconciler};
use super::{
    context::LeaderState,
    engine::{ApplyResult, Engine, INVENTORY_BYTES, InventoryStore, ObjectAction, RunOptions},
    reason::BundleReason,
    set_id::{SetId, digest},
    sources,
    status::{self, BundleState},
    watches::WatchedObject,
};
use crate::cluster::{ApiError, Cluster, ResourceRef, events::PendingEvent};

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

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
        if self.bundle.spec.suspend {
            self.session.subscriptions.clear();
            return Ok(Some(BundleState::Suspended));
        }
        let cluster = self.impersonate().await?;
        self.subscribe(&cluster).await?;
        let sources = self.sources()?;
        let versions: String = sources
            .iter()
            .map(|source| format!("/{}", source.metadata.resource_version.as_deref().unwrap_or_default()))
            .collect();
        let revision = format!("{}-{}", self.bundle.metadata.generation.unwrap_or_default(), digest(&versions));

        let is_new = revision != self.status.applied_revision;
        let find = |name: &str| self.shared.context.caches.bundles.get_in(&self.namespace(), name);
        if let Some(waiting) = status::waiting_for_dependencies(&self.bundle, &find).filter(|_| is_new) {
            return Ok(Some(waiting));
        }
        self.session.failed_run.take_if(|failed_run| failed_run.revision != revision);
        let due = match &self.session.failed_run {
            Some(failed_run) => failed_run.retry_at.is_some_and(|at| at <= Instant::now()),
            None => is_new || self.has_changed_object(),
        };
        if due {
            // Deleting an account must stop its Bundles, although its bindings would still let them through.
            self.require_account().await?;
            self.apply(&cluster, &sources, revision).await?;
        }
        for at in [
            self.session.failed_run.as_ref().and_then(|failed_run| failed_run.retry_at),
            self.session.repair_backoff.next_allowed(),
        ]
        .into_iter()
        .flatten()
        {
            self.requeue_after(at.saturating_duration_since(Instant::now()));
        }
        let checked = self.check_readiness(&cluster).await;
        match &self.session.failed_run {
            Some(failed_run) => Ok(Some(failed_run.state.clone())),
            // What the run did must be written down, even if its verdicts have to wait for a new watch.
            None if due && matches!(checked, Err(EarlyExit::Loading)) => Ok(Some(applying())),
            None => checked.map(|()| Some(status::by_verdicts(&self.status))),
        }
    }

    async fn apply(
        &mut self,
        cluster: &Cluster,
        sources: &[Arc<WatchedObject>],
        revision: String,
    ) -> Result<(), EarlyExit> {
        let (bundle, shared, set) = (self.bundle.clone(), self.shared, SetId::of_bundle(&self.bundle));
        let sources: Vec<Value> = sources.iter().map(|source| source.object()).collect();
        let backing_off = self.session.repair_backoff.backing_off();
        let options = RunOptions {
            prune: bundle.spec.prune,
            take_over: false,
            keep_going: false,
            may_be_empty: !bundle.spec.observe.is_empty(),
            // etcd takes 1.5 MiB, of which the spec has its share.
            inventory_bytes: INVENTORY_BYTES
                .min(1_300_000usize.saturating_sub(serde_json::json!(bundle.spec).to_string().len())),
            repairs: &|key| bundle.spec.drift == Drift::Repair && !backing_off.contains(key),
        };
        let engine = Engine { cluster, discovery_cache: &shared.discovery_cache, set: &set, dry_run: false };
        let inventory = self.inventory_for_run();
        let ApplyResult { inventory, objects, problems } =
            engine.run(sources::manifests(&bundle, &sources), &inventory, &options, self).await;

        status::run_events(&bundle, &objects).into_iter().for_each(|event| shared.context.recorder.record(event));
        self.status.inventory = inventory;
        self.session.examined.clear();
        let last_wait = self.session.failed_run.take().map(|failed_run| failed_run.wait);
        if problems.is_empty() {
            self.status.applied_revision = revision;
        } else {
            // The right to impersonate, or a kind, may be what has gone.
            self.session.cluster = None;
            let _ = shared.discovery_cache.fresh().await;
            let is_permanent = problems.iter().any(|problem| problem.is_permanent);
            let wait = last_wait.map_or(FIRST_RETRY, |wait| (wait * 2).min(LONGEST_RETRY));
            let message = problems.iter().map(|problem| problem.message.as_str()).collect::<Vec<_>>().join("\n");
            let state = BundleState::Stalled(
                if is_permanent { BundleReason::InvalidManifests } else { BundleReason::ApplyFailed },
                message,
            );
            self.session.failed_run =
                Some(FailedRun { revision, state, wait, retry_at: (!is_permanent).then(|| Instant::now() + wait) });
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
            self.note_examined(object);
        }
        Ok(())
    }

    async fn report(&mut self, state: &BundleState) -> Result<(), ApiError> {
        let status = status::with_conditions(&self.bundle, self.status.clone(), state, jiff::Timestamp::now());
        if self.bundle.status.as_ref() == Some(&status) {
            return Ok(());
        }
        let mut event = status::state_event(&self.bundle, state);
        // Whatever else has changed, this controller is the only writer of the inventory, and it must not be lost.
        let mut written = self.write_status(&self.bundle, &status).await;
        if written.as_ref().is_err_and(|error| error.code() == 409) {
            let current = self.shared.context.cluster.get::<Bundle>(&ResourceRef::of(&*self.bundle)).await?;
            if let Some(current) = current.filter(|current| {
                current.metadata.uid == self.bundle.metadata.uid && current.status == self.bundle.status
            }) {
                written = self.write_status(&current, &status).await;
            }
        }
        let written = written?;
        // An inventory is only ever applied from the spec that this reconcile began with.
        if written.metadata.generation == self.bundle.metadata.generation {
            self.bundle = Arc::new(written.clone());
        }
        self.shared.context.caches.bundles.remember(written);
        if let (Some(event), BundleState::Stalled(BundleReason::ObjectFailed, _)) = (&mut event, state) {
            event.message += &self.root_cause().await.unwrap_or_default();
        }
        event.into_iter().for_each(|event| self.shared.context.recorder.record(event));
        Ok(())
    }

    async fn write_status(&self, seen: &Bundle, status: &BundleStatus) -> Result<Bundle, ApiError> {
        self.shared
            .context
            .cluster
            .replace_status_if_unchanged(&ResourceRef::of(seen), seen.metadata.resource_version.as_deref(), status)
            .await
    }
}

fn applying() -> BundleState {
    BundleState::Reconciling(BundleReason::Applying, "applying its objects".into())
}

impl InventoryStore for Reconciler<'_> {
    async fn save(&mut self, inventory: &[Entry]) -> Result<(), ApiError> {
        let before = std::mem::replace(&mut self.status.inventory, inventory.into());
        let written = self.report(&applying()).await;
        if written.is_err() {
            self.status.inventory = before;
        }
        written
    }
}
