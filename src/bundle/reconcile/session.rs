//! The state of one reconcile, and what is carried from one to the next.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use keelson_api::{Bundle, bundle::BundleStatus, inventory::Key};
use tokio::time::Instant;

use super::repair_backoff::RepairBackoff;
use crate::{
    bundle::{context::LeaderState, status::BundleState, watches::Subscription},
    cluster::{ApiError, Cluster, ResourceRef},
    readiness::rules::Rules,
};

/// What is remembered of a Bundle between reconciles. Losing it costs calls, and nothing else.
pub struct BundleSession {
    pub(super) uid: Option<String>,
    pub(super) account: String,
    /// A client that impersonates the account, once that is known to work.
    pub(super) cluster: Option<Cluster>,
    pub(super) subscriptions: BTreeMap<ResourceRef, Subscription>,
    /// The Bundle's own rules, and their generation.
    pub(super) rules: (Option<i64>, Rules),
    /// The version of each changed object that a run has already dealt with.
    pub(super) examined: BTreeMap<Key, Option<String>>,
    pub(super) repair_backoff: RepairBackoff,
    pub(super) failed_run: Option<FailedRun>,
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
    /// A watch is still listing, and triggers a reconcile when it is done.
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
            rules: (None, Rules::default()),
            examined: BTreeMap::new(),
            repair_backoff: RepairBackoff::default(),
            failed_run: None,
        }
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

    pub(super) fn namespace(&self) -> String {
        self.bundle.metadata.namespace.clone().unwrap_or_default()
    }
}
