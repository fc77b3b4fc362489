//! The state of one reconcile, and what is carried from one to the next.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use keelson_api::{Bundle, bundle::BundleStatus, inventory::Key};
use tokio::time::Instant;

use super::repair_backoff::RepairBackoff;
use crate::{
    bundle::{context::LeaderState, engine::Waiting, set_state::SetState, status::BundleState, watches::Subscription},
    cluster::{ApiError, Cluster, ResourceRef},
    readiness::{Verdict, rules::Rules},
};

/// What is remembered of a Bundle between reconciles. Losing it costs calls, and nothing else.
pub struct BundleSession {
    pub(super) uid: Option<String>,
    pub(super) account: String,
    /// A client that impersonates the account, once that is known to work.
    pub(super) cluster: Option<Cluster>,
    pub(super) subscriptions: BTreeMap<ResourceRef, Subscription>,
    /// The Bundle's own rules, and their generation.
    pub(super) own_rules: (Option<i64>, Rules),
    /// Those and the cluster's, as `remembered_verdicts` is for them.
    pub(super) rules: Rules,
    /// The version of each changed object that a run has already dealt with.
    pub(super) examined: BTreeMap<Key, Option<String>>,
    pub(super) repair_backoff: RepairBackoff,
    pub(super) failed_run: Option<FailedRun>,
    /// What the last run left to wait for.
    pub(super) waiting: Option<Waiting>,
    /// Since when the latest request has been rolling out, and since when one of its objects has been failing.
    pub(super) rollout_since: Instant,
    pub(super) failing_since: Option<Instant>,
    /// The revision that needs more memory than any run may take unasked.
    pub(super) large_revision: Option<String>,
    /// The verdicts that are slow to give, by UID, each with the resource version that it is for.
    pub(super) remembered_verdicts: BTreeMap<String, (Option<String>, Verdict)>,
}

/// A run that failed.
pub(super) struct FailedRun {
    pub(super) revision: String,
    pub(super) state: BundleState,
    pub(super) wait: Duration,
    /// `None` if only a new revision can help.
    pub(super) retry_at: Option<Instant>,
}

/// Why a reconcile ends before it has checked readiness.
pub(super) enum EarlyExit {
    /// The status should say this.
    Report(BundleState),
    /// Nothing can be said yet. A watch that is still listing, or a requeue, brings the next reconcile.
    Loading,
    Api(ApiError),
}

impl From<ApiError> for EarlyExit {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

/// One reconcile in progress.
pub(super) struct Reconciler<'a> {
    pub(super) shared: &'a LeaderState<'a>,
    pub(super) session: &'a mut BundleSession,
    /// As last read or written.
    pub(super) bundle: Arc<Bundle>,
    pub(super) status: BundleStatus,
    /// When to reconcile again, if nothing changes before.
    pub(super) requeue: Option<Duration>,
}

impl BundleSession {
    pub fn new(bundle: &Bundle) -> Self {
        Self {
            uid: bundle.metadata.uid.clone(),
            account: bundle.spec.service_account_name.clone(),
            cluster: None,
            subscriptions: BTreeMap::new(),
            own_rules: (None, Rules::default()),
            rules: Rules::default(),
            examined: BTreeMap::new(),
            repair_backoff: RepairBackoff::default(),
            failed_run: None,
            waiting: None,
            rollout_since: Instant::now(),
            failing_since: None,
            large_revision: None,
            remembered_verdicts: BTreeMap::new(),
        }
    }

    pub fn is_large(&self) -> bool {
        self.large_revision.is_some()
    }

    /// Nothing that one account has seen is carried over to another.
    pub fn is_for(&self, bundle: &Bundle) -> bool {
        self.uid == bundle.metadata.uid && self.account == bundle.spec.service_account_name
    }
}

impl Reconciler<'_> {
    pub(super) fn requeue_after(&mut self, wait: Duration) {
        self.requeue = Some(self.requeue.map_or(wait, |earlier| earlier.min(wait)));
    }

    /// A copy of that part of the status.
    pub(super) fn set_state(&self) -> SetState {
        SetState::of_bundle(&self.status)
    }

    /// The same without the inventory, which can be long.
    pub(super) fn history(&self) -> SetState {
        SetState {
            inventory: Vec::new(),
            progress: self.status.progress.clone(),
            revisions: self.status.revisions.clone(),
        }
    }

    pub(super) fn amend_history(&mut self, amend: impl FnOnce(&mut SetState)) {
        let mut history = self.history();
        amend(&mut history);
        (self.status.progress, self.status.revisions) = (history.progress, history.revisions);
    }

    pub(super) fn store_set_state(&mut self, SetState { inventory, progress, revisions }: SetState) {
        (self.status.inventory, self.status.progress, self.status.revisions) = (inventory, progress, revisions);
    }

    pub(super) fn namespace(&self) -> String {
        self.bundle.metadata.namespace.clone().unwrap_or_default()
    }
}
