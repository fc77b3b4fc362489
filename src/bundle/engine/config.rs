//! What a run is given: the cluster, the set and the caller's options.

use keelson_api::inventory::Key;

use super::guard::WriteGuard;
use crate::{
    bundle::{set_id::SetId, set_state::REVISIONS_KEPT},
    cluster::{ApiError, Cluster, ResourceRef, discovery::DiscoveryCache},
};

#[derive(Clone, Copy)]
pub struct Engine<'a> {
    pub cluster: &'a Cluster,
    pub discovery_cache: &'a DiscoveryCache,
    pub set: &'a SetId,
    pub dry_run: bool,
    /// A Bundle needs none: only the leader writes it, one reconcile at a time.
    pub guard: Option<&'a WriteGuard<'a>>,
}

impl Engine<'_> {
    pub(super) fn is_stopped(&self) -> bool {
        self.guard.is_some_and(WriteGuard::is_stopped)
    }

    /// Every call that changes an object goes through this.
    pub(super) async fn guarded<T>(
        &self,
        target: &ResourceRef,
        call: impl Future<Output = Result<T, ApiError>>,
    ) -> Result<T, ApiError> {
        match self.guard {
            Some(guard) => guard.write(target, call).await,
            None => call.await,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intent {
    /// Goes on with the stored operation, and repairs drift.
    Continue,
    /// Begins a revision if the manifests are new. Otherwise it continues, and tries a failed hook again.
    Apply,
    /// The manifests are those of this revision.
    Restore(u32),
    /// The manifests are read only for their hooks.
    Delete,
}

/// Given the last operation's `requested_by`, says why pruning these objects looks like a mistake.
type ObjectionToPruning<'a> = dyn Fn(&str, &[Key]) -> Option<String> + 'a;

#[derive(Clone, Copy)]
pub struct RunLimits {
    pub inventory_bytes: usize,
    /// Of the manifests, and again of the objects in the cluster.
    pub object_bytes: usize,
}

#[derive(Clone, Copy)]
pub struct RunOptions<'a> {
    pub intent: Intent,
    /// Stored with the operation that this run begins or takes up.
    pub requested_by: &'a str,
    pub prune: bool,
    /// Prune before the first wave is awaited.
    pub prune_first: bool,
    pub awaits_last_wave: bool,
    /// Take any object from the set that owns it.
    pub take_over: bool,
    /// Apply the valid objects although others have problems.
    pub keep_going: bool,
    /// An empty set is no mistake, as in a Bundle that only observes.
    pub may_be_empty: bool,
    /// The set's namespace does not exist, and is to be made.
    pub creates_namespace: bool,
    /// With 0, the latest revision is still recorded, and its manifests are kept only if deleting the set needs them.
    pub revisions_kept: usize,
    /// The last writer died with the lock, and a call of its may still land.
    pub follows_dead_writer: bool,
    pub limits: RunLimits,
    /// Whether an object's drift is repaired, or only reported.
    pub repairs: &'a dyn Fn(&Key) -> bool,
    pub objection_to_pruning: &'a ObjectionToPruning<'a>,
}

impl Default for RunOptions<'_> {
    fn default() -> Self {
        Self {
            intent: Intent::Apply,
            requested_by: "",
            prune: true,
            prune_first: false,
            awaits_last_wave: false,
            take_over: false,
            keep_going: false,
            may_be_empty: false,
            creates_namespace: false,
            revisions_kept: REVISIONS_KEPT,
            follows_dead_writer: false,
            // A ConfigMap holds 1 MiB, of which the history has its share.
            limits: RunLimits { inventory_bytes: 1_000_000, object_bytes: usize::MAX },
            repairs: &|_| true,
            objection_to_pruning: &|_, _| None,
        }
    }
}
