//! Finds the nodes on which another tool still reboots, by the pods of its DaemonSet or by its Jobs.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
};

use k8s_openapi::{
    api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::{Resource, core::Selector};
use serde::Deserialize;

use super::{news::News, pod::PodSpec};
use crate::{
    api::{marks, peers::Peer},
    cluster::{
        ApiError, Cluster, Target,
        cache::{Cache, Cached, lock},
        stored::Stored,
    },
};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sighting {
    pub problem: String,
    pub fix: String,
    /// The tool is in charge of the node's reboots, and not only at work on it for a while.
    pub is_lasting: bool,
}

impl fmt::Display for Sighting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.fix)
    }
}

/// By node.
pub type Sightings = BTreeMap<String, Arc<Sighting>>;
/// Its pods, and what to say of a node that has one.
type Rival = (Target, Arc<Sighting>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = apps::DaemonSet)]
#[serde(default)]
pub struct DaemonSet {
    metadata: ObjectMeta,
    spec: Spec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct Spec {
    selector: LabelSelector,
    template: Tenant,
}

/// A pod, or a template of one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
#[serde(default)]
struct Tenant {
    metadata: ObjectMeta,
    spec: TenantSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "PodSpec")]
struct TenantSpec {
    node_name: String,
    can_reboot_host: bool,
    peer: Option<Peer>,
}

impl From<PodSpec> for TenantSpec {
    fn from(PodSpec { node_name, can_reboot_host, peer, .. }: PodSpec) -> Self {
        Self { node_name, can_reboot_host, peer }
    }
}

/// A Job of system-upgrade-controller, which drains and reboots its node, and then lifts anybody's cordon.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = batch::Job)]
#[serde(default)]
struct UpgradeJob {
    metadata: ObjectMeta,
    spec: Spec,
    status: batch::JobStatus,
}

impl UpgradeJob {
    fn target() -> Target {
        Target::all::<Self>().labelled(marks::UPGRADE_JOB_NODE)
    }

    fn node(&self) -> &str {
        marks::label(&self.metadata, marks::UPGRADE_JOB_NODE).unwrap_or_default()
    }

    fn sighting(&self) -> Option<Arc<Sighting>> {
        let is_end =
            |it: &batch::JobCondition| ["Complete", "Failed"].contains(&it.type_.as_str()) && it.status == "True";
        // Anybody can write a privileged template. Only a pod made from it shows that it was allowed.
        let has_had_pod =
            [self.status.active, self.status.failed, self.status.succeeded].iter().any(|pods| *pods > Some(0));
        let is_live = has_had_pod && !self.status.conditions.iter().flatten().any(is_end);
        (is_live && self.spec.template.spec.can_reboot_host).then(|| {
            let problem = format!("Job {}/{} of system-upgrade-controller is upgrading it", self.home(), self.title());
            Sighting { problem, fix: "its turn waits until that Job has ended".into(), is_lasting: false }.into()
        })
    }
}

impl Cached for UpgradeJob {
    fn slim(&mut self) {
        self.metadata.annotations = None;
    }
}

fn keep_identity(metadata: &mut ObjectMeta) {
    let ObjectMeta { name, namespace, uid, resource_version, .. } = std::mem::take(metadata);
    *metadata = ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() };
}

impl Cached for DaemonSet {
    fn slim(&mut self) {
        keep_identity(&mut self.metadata);
        self.spec.template.slim();
    }
}

impl Cached for Tenant {
    /// Only pods that have a node are watched.
    fn shelf(&self) -> &str {
        &self.spec.node_name
    }

    fn slim(&mut self) {
        keep_identity(&mut self.metadata);
    }
}

impl DaemonSet {
    fn rival(&self) -> Option<Rival> {
        let (peer, selector) = (self.spec.template.spec.peer?, Selector::try_from(self.spec.selector.clone()).ok()?);
        let pods = Target::all::<Tenant>().within(self.home()).labelled(&selector.to_string());
        let command = format!("kubectl delete daemonset {} -n {}", self.title(), self.home());
        let sighting = Sighting {
            problem: format!("{peer} still runs on it, so Keelson only observes"),
            fix: format!("to hand it over, delete {} with `{command}`", peer.parts()),
            is_lasting: true,
        };
        Some((Target { fields: Some("spec.nodeName!=".into()), ..pods }, sighting.into()))
    }
}

/// For commands.
pub async fn read(cluster: &Cluster) -> Result<Sightings, ApiError> {
    let jobs = cluster.list::<UpgradeJob>(&UpgradeJob::target()).await.unwrap_or_default();
    let mut sightings: Sightings = jobs.iter().filter_map(|job| Some((job.node().into(), job.sighting()?))).collect();
    for (pods, seen) in cluster.list(&Target::all::<DaemonSet>()).await?.iter().filter_map(DaemonSet::rival) {
        let pods = cluster.list_quickly::<Tenant>(&pods).await?.into_iter().filter(|pod| pod.spec.peer.is_some());
        sightings.extend(pods.map(|pod| (pod.spec.node_name, seen.clone())));
    }
    Ok(sightings)
}

pub struct Rivals {
    cluster: Cluster,
    news: News,
    daemon_sets: Cache<DaemonSet>,
    jobs: Cache<UpgradeJob>,
    pods: Mutex<BTreeMap<Rival, Cache<Tenant>>>,
}

impl Rivals {
    pub fn watch(cluster: &Cluster, news: &News) -> Self {
        let daemon_sets = Cache::watch_with(cluster, &Target::all::<DaemonSet>(), news.for_dispatcher());
        let jobs = Cache::watch_with(cluster, &UpgradeJob::target(), news.for_all_awake());
        Self { cluster: cluster.clone(), news: news.clone(), daemon_sets, jobs, pods: Mutex::default() }
    }

    /// Follows the DaemonSets. Returns whether every watch has listed or failed: a turn looks for itself too.
    pub fn keep_up(&self) -> bool {
        let (wanted, mut pods) =
            (Vec::from_iter(self.daemon_sets.all().iter().filter_map(|it| it.rival())), lock(&self.pods));
        if pods.extract_if(.., |rival, _| !wanted.contains(rival)).count() > 0 {
            self.news.of_nodes()(None);
        }
        for rival in wanted {
            pods.entry(rival)
                .or_insert_with_key(|(pods, _)| Cache::watch_with(&self.cluster, pods, self.news.of_nodes()));
        }
        pods.values().all(Cache::has_tried) && self.daemon_sets.has_tried() && self.jobs.has_tried()
    }

    /// By node.
    pub fn upgrades(&self) -> Sightings {
        self.jobs.all().iter().filter_map(|job| Some((job.node().into(), job.sighting()?))).collect()
    }

    pub fn on<'a>(&self, nodes: impl Iterator<Item = &'a String>) -> Sightings {
        let pods = lock(&self.pods);
        let sighting = |node: &String| {
            let is_here = |pods: &Cache<Tenant>| pods.shelf(node).iter().any(|pod| pod.spec.peer.is_some());
            pods.iter().find(|(_, pods)| is_here(pods)).map(|((_, seen), _)| (node.clone(), seen.clone()))
        };
        self.upgrades().into_iter().chain(nodes.filter_map(sighting)).collect()
    }
}
