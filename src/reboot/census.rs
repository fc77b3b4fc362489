//! What the queue needs to know of a node's pods. It is taken only for nodes that are about to go, since pods are not
//! watched across the fleet.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::{SignedDuration, Timestamp};

use super::{
    fleet::Fleet,
    objects::{Budget, Pod},
};
use crate::{
    api::marks,
    cluster::{ApiError, Cluster, Target, stored::Stored},
};

const GOOD_FOR: SignedDuration = SignedDuration::from_secs(2);

#[derive(Clone, Debug, Default)]
pub struct Census {
    /// `None` for one that does not age, in a command's single look.
    pub taken: Option<Timestamp>,
    /// Each budget that guards pods on the node, and how many.
    pub shares: Vec<(Arc<Budget>, i64)>,
    pub hosts_leader: bool,
}

pub async fn pods_on(cluster: &Cluster, node: &str) -> Result<Vec<Arc<Pod>>, ApiError> {
    let mut pods: Vec<Arc<Pod>> = cluster.list(&Target::all::<Pod>().with_field("spec.nodeName", node)).await?;
    sort(&mut pods);
    Ok(pods)
}

/// A census lasts while its node waits, and through its turn.
pub fn forget_old(
    censuses: &mut BTreeMap<String, Arc<Census>>,
    fleet: &Fleet,
    busy: &BTreeSet<String>,
    was_busy: &BTreeSet<String>,
) {
    let waiting = fleet.requests.iter().filter(|request| request.is_waiting());
    let waiting: BTreeSet<_> = waiting.map(|it| &it.spec.node_name).filter(|it| censuses.contains_key(*it)).collect();
    censuses.retain(|node, _| busy.contains(node) || (waiting.contains(node) && !was_busy.contains(node)));
}

/// As a cache holds them.
pub fn sort(pods: &mut [Arc<Pod>]) {
    pods.sort_by(|a, b| (a.home(), a.title()).cmp(&(b.home(), b.title())));
}

/// The budgets of the namespaces of these pods, which are sorted.
pub fn budgets_beside(pods: &[Arc<Pod>], budgets_in: impl Fn(&str) -> Vec<Arc<Budget>>) -> Vec<Arc<Budget>> {
    let mut namespaces: Vec<_> = pods.iter().map(|pod| pod.home()).collect();
    namespaces.dedup();
    namespaces.into_iter().flat_map(budgets_in).collect()
}

impl Census {
    /// `leader` is the name of the leading operator's pod.
    pub fn of(pods: &[Arc<Pod>], budgets: &[Arc<Budget>], leader: Option<&str>) -> Self {
        let (key, value) = marks::REBOOT_CONTROLLER_POD;
        let is_operator = |pod: &Pod| marks::label(&pod.metadata, key) == Some(value);
        // The operator's own pods come back at once, and should not halve a small cluster's pace.
        let counted: Vec<_> = pods.iter().filter(|pod| pod.daemon_set().is_none() && !is_operator(pod)).collect();
        let share =
            |budget: &Arc<Budget>| (budget.clone(), counted.iter().filter(|pod| budget.guards(pod)).count() as i64);
        Self {
            taken: None,
            shares: budgets.iter().map(share).filter(|(_, pods)| *pods > 0).collect(),
            hosts_leader: pods.iter().any(|pod| is_operator(pod) && Some(pod.title()) == leader),
        }
    }

    pub fn is_fresh(&self, now: Timestamp) -> bool {
        self.taken.is_none_or(|taken| now.duration_since(taken).abs() < GOOD_FOR)
    }

    /// Only likely: a database's operator opens its budget once it sees the cordon.
    pub fn may_block(&self) -> bool {
        self.shares.iter().any(|(budget, _)| budget.status.disruptions_allowed <= 0)
    }
}
