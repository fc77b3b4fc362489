//! Finds the nodes on which another tool still reboots, by the pods of its DaemonSet.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
};

use k8s_openapi::{
    api::{apps::v1 as apps, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::{Resource, core::Selector};
use serde::Deserialize;

use super::{news::News, objects::peer_among};
use crate::{
    api::peers::Peer,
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
#[serde(default, rename_all = "camelCase")]
struct TenantSpec {
    node_name: String,
    #[serde(rename = "containers", deserialize_with = "peer_among")]
    peer: Option<Peer>,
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
        };
        Some((Target { fields: Some("spec.nodeName!=".into()), ..pods }, sighting.into()))
    }
}

/// For commands.
pub async fn read(cluster: &Cluster) -> Result<Sightings, ApiError> {
    let mut sightings = Sightings::new();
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
    pods: Mutex<BTreeMap<Rival, Cache<Tenant>>>,
}

impl Rivals {
    pub fn watch(cluster: &Cluster, news: &News) -> Self {
        let daemon_sets = Cache::watch_with(cluster, &Target::all::<DaemonSet>(), news.for_dispatcher());
        Self { cluster: cluster.clone(), news: news.clone(), daemon_sets, pods: Mutex::default() }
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
        let pods_are_in = pods.values().all(|pods| pods.has_listed() || pods.fault().is_some());
        pods_are_in && (self.daemon_sets.has_listed() || self.daemon_sets.fault().is_some())
    }

    pub fn on<'a>(&self, nodes: impl Iterator<Item = &'a String>) -> Sightings {
        let pods = lock(&self.pods);
        let sighting = |node: &String| {
            let is_here = |pods: &Cache<Tenant>| pods.shelf(node).iter().any(|pod| pod.spec.peer.is_some());
            pods.iter().find(|(_, pods)| is_here(pods)).map(|((_, seen), _)| (node.clone(), seen.clone()))
        };
        nodes.filter_map(sighting).collect()
    }
}
