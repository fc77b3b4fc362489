//! What the queue needs to know of a node's pods. It is taken only for nodes that are about to go, since pods are not
//! watched across the fleet.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use keelson_api::marks;

use crate::{
    cluster::meta::Meta,
    disruption::{pdb::Pdb, pod::Pod},
};

const GOOD_FOR: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct PdbUsage {
    /// `None` for one that does not age, in a command's single pass.
    pub taken: Option<Timestamp>,
    /// Each budget that guards pods on the node, and how many.
    pub shares: Vec<(Arc<Pdb>, i64)>,
    pub hosts_leader: bool,
}

/// As a cache holds them.
pub fn sort(pods: &mut [Arc<Pod>]) {
    pods.sort_by(|a, b| (a.namespace(), a.name()).cmp(&(b.namespace(), b.name())));
}

/// The budgets of the namespaces of these pods, which are sorted.
pub fn pdbs_in_namespaces_of(pods: &[Arc<Pod>], pdbs_in: impl Fn(&str) -> Vec<Arc<Pdb>>) -> Vec<Arc<Pdb>> {
    let mut namespaces: Vec<_> = pods.iter().map(|pod| pod.namespace()).collect();
    namespaces.dedup();
    namespaces.into_iter().flat_map(pdbs_in).collect()
}

impl PdbUsage {
    /// `leader` is the name of the leading operator's pod.
    pub fn of(pods: &[Arc<Pod>], pdbs: &[Arc<Pdb>], leader: Option<&str>) -> Self {
        let (key, value) = marks::REBOOT_CONTROLLER_POD;
        let is_operator = |pod: &Pod| marks::label(&pod.metadata, key) == Some(value);
        // The operator's own pods come back at once, and should not halve a small cluster's pace.
        let counted: Vec<_> = pods.iter().filter(|pod| pod.daemon_set().is_none() && !is_operator(pod)).collect();
        let share = |pdb: &Arc<Pdb>| (pdb.clone(), counted.iter().filter(|pod| pdb.guards(pod)).count() as i64);
        Self {
            taken: None,
            shares: pdbs.iter().map(share).filter(|(_, pods)| *pods > 0).collect(),
            hosts_leader: pods.iter().any(|pod| is_operator(pod) && Some(pod.name()) == leader),
        }
    }

    pub fn is_fresh(&self, now: Timestamp) -> bool {
        self.taken.is_none_or(|taken| now.duration_since(taken).abs() < GOOD_FOR)
    }

    /// Only likely: a database's operator opens its budget once it sees the cordon.
    pub fn may_block(&self) -> bool {
        self.shares.iter().any(|(pdb, _)| pdb.status.disruptions_allowed <= 0)
    }
}
