//! What a run is given: the cluster, the set and the caller's options.

use keelson_api::inventory::Key;

use crate::{
    bundle::set_id::SetId,
    cluster::{Cluster, discovery::DiscoveryCache},
};

pub struct Engine<'a> {
    pub cluster: &'a Cluster,
    pub discovery_cache: &'a DiscoveryCache,
    pub set: &'a SetId,
    pub dry_run: bool,
}

pub struct RunOptions<'a> {
    pub prune: bool,
    /// Take any object from the set that owns it.
    pub take_over: bool,
    /// Apply the valid objects although others have problems.
    pub keep_going: bool,
    /// An empty set is no mistake, as in a Bundle that only observes.
    pub may_be_empty: bool,
    pub inventory_bytes: usize,
    /// Whether an object's drift is repaired, or only reported.
    pub repairs: &'a dyn Fn(&Key) -> bool,
}
