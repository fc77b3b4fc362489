//! Finds the nodes on which another reboot tool runs, by a list or by watches.

use std::{collections::BTreeMap, sync::Mutex};

use super::wakeups::Wakeups;
use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef,
        cache::{Cache, lock},
    },
    reboot::compat::other_tools::{DaemonSet, OtherToolsByNode, ToolPod, ToolPods, UpgradeJob},
};

/// For commands.
pub async fn read(cluster: &Cluster) -> Result<OtherToolsByNode, ApiError> {
    let jobs = cluster.list::<UpgradeJob>(&UpgradeJob::target()).await.unwrap_or_default();
    let mut other_tools: OtherToolsByNode =
        jobs.iter().filter_map(|job| Some((job.node().into(), job.other_tool()?))).collect();
    for (pods, seen) in cluster.list(&ResourceRef::all::<DaemonSet>()).await?.iter().filter_map(DaemonSet::other_tool) {
        let pods = cluster.list_quickly::<ToolPod>(&pods).await?.into_iter().filter(|pod| pod.spec.peer.is_some());
        other_tools.extend(pods.map(|pod| (pod.spec.node_name, seen.clone())));
    }
    Ok(other_tools)
}

pub struct OtherToolWatch {
    cluster: Cluster,
    wakeups: Wakeups,
    daemon_sets: Cache<DaemonSet>,
    jobs: Cache<UpgradeJob>,
    pods: Mutex<BTreeMap<ToolPods, Cache<ToolPod>>>,
}

impl OtherToolWatch {
    pub fn watch(cluster: &Cluster, wakeups: &Wakeups) -> Self {
        let daemon_sets = Cache::watch_with(cluster, &ResourceRef::all::<DaemonSet>(), wakeups.for_dispatcher());
        let jobs = Cache::watch_with(cluster, &UpgradeJob::target(), wakeups.for_all_active());
        Self { cluster: cluster.clone(), wakeups: wakeups.clone(), daemon_sets, jobs, pods: Mutex::default() }
    }

    /// Follows the DaemonSets. Returns whether every watch has listed or failed: a turn looks for itself too.
    pub fn keep_up(&self) -> bool {
        let (wanted, mut pods) =
            (Vec::from_iter(self.daemon_sets.all().iter().filter_map(|it| it.other_tool())), lock(&self.pods));
        if pods.extract_if(.., |other_tool, _| !wanted.contains(other_tool)).count() > 0 {
            self.wakeups.of_nodes()(None);
        }
        for other_tool in wanted {
            pods.entry(other_tool)
                .or_insert_with_key(|(pods, _)| Cache::watch_with(&self.cluster, pods, self.wakeups.of_nodes()));
        }
        pods.values().all(Cache::has_tried) && self.daemon_sets.has_tried() && self.jobs.has_tried()
    }

    /// By node.
    pub fn upgrades(&self) -> OtherToolsByNode {
        self.jobs.all().iter().filter_map(|job| Some((job.node().into(), job.other_tool()?))).collect()
    }

    pub fn on<'a>(&self, nodes: impl Iterator<Item = &'a String>) -> OtherToolsByNode {
        let pods = lock(&self.pods);
        let other_tool = |node: &String| {
            let is_here = |pods: &Cache<ToolPod>| pods.by_index(node).iter().any(|pod| pod.spec.peer.is_some());
            pods.iter().find(|(_, pods)| is_here(pods)).map(|((_, seen), _)| (node.clone(), seen.clone()))
        };
        self.upgrades().into_iter().chain(nodes.filter_map(other_tool)).collect()
    }
}
