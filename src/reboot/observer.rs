//! Builds the view of one node, from caches or live. It watches that node's pods, and at most one workload.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::DynamicObject;

use super::{
    controller::Context,
    eviction::Attempts,
    fleet::{Ledger, oldest_first, read_policies},
    objects::{Attachment, Node, Pod, Stored},
    owners::{self, Owner, Reading},
    pods::{Arrivals, Fate},
    turn::{Blindness, Clock, Records, Tenants, View, recovery},
};
use crate::{
    api::{
        NodeAgent, NodeReboot,
        node_reboot::{Stage, Stamp, Turn, Workload},
    },
    cluster::{
        ApiError, Cluster, Target,
        cache::{Bell, Cache, Cached},
    },
};

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Caches,
    Live,
}

/// Reads the traces before their owners: a turn that is seen on the NodeAgent was on its request before that.
/// And the NodeAgent first of all: an order is then refused if the turn was cleared during any later read.
pub async fn read_records(cluster: &Cluster, name: &str) -> Result<Records, ApiError> {
    let agent = cluster.get(&Target::all::<NodeAgent>().named(name)).await?;
    let node = Target::all::<Node>().named(name);
    let (node, ledger) = futures::try_join!(cluster.get(&node), Ledger::read(cluster))?;
    let requests = cluster.list(&Target::all::<NodeReboot>().with_field("spec.nodeName", name)).await?;
    Ok(Records { name: name.into(), node, agent, ledger, requests: oldest_first(requests) })
}

/// The watch on a workload that is not back yet. The others are read again when this one is.
enum Laggard {
    Object(Cache<DynamicObject>),
    Pods(Cache<Pod>),
}

pub struct Observer<'a> {
    context: &'a Context<'a>,
    name: String,
    pub bell: Bell,
    pods: Option<Cache<Pod>>,
    memory: Memory,
}

/// What was learnt during the current turn.
#[derive(Default)]
struct Memory {
    turn: Option<String>,
    stage: Option<(Stage, i64)>,
    owners: BTreeMap<String, Owner>,
    arrivals: Arrivals,
    volumes: BTreeMap<(String, String), String>,
    readings: BTreeMap<String, Reading>,
    laggard: Option<(String, Laggard)>,
}

impl From<ApiError> for Blindness {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.to_string())
    }
}

fn usable<K: Cached>(cache: &Cache<K>) -> Result<&Cache<K>, Blindness> {
    match (cache.fault(), cache.is_current()) {
        (Some(fault), _) if fault.code() != 410 => Err(fault.into()),
        (_, false) => Err(Blindness::Loading),
        _ => Ok(cache),
    }
}

impl<'a> Observer<'a> {
    pub fn new(context: &'a Context<'a>, name: &str) -> Self {
        Self { context, name: name.into(), bell: Bell::default(), pods: None, memory: Memory::default() }
    }

    pub async fn view<'v>(&mut self, source: Source, attempts: &'v Attempts) -> Result<View<'v>, ApiError>
    where
        'a: 'v,
    {
        let Context { cluster, watches, namespace, .. } = self.context;
        let (records, policies) = match source {
            Source::Live => (read_records(cluster, &self.name).await?, read_policies(cluster).await?),
            Source::Caches => (self.cached_records(), watches.policies()),
        };
        let nodes = watches.nodes.all();
        let mut view = View {
            clock: self.clock(records.current().and_then(|request| request.turn())),
            control_plane: nodes.iter().filter(|node| node.is_control_plane()).cloned().collect(),
            only_node: nodes.len() == 1,
            other_node_available: nodes.iter().any(|node| node.title() != self.name && node.is_available()),
            operator_namespace: namespace,
            tenants: Err(Blindness::Loading),
            attempts,
            records,
            policies,
        };
        let current = view.records.current().cloned();
        if let Some(request) = current.filter(|request| request.turn().is_none_or(|turn| turn.ending.is_none())) {
            view.tenants = self.tenants(source, &view, request.turn()).await;
        }
        Ok(view)
    }

    fn cached_records(&self) -> Records {
        let watches = self.context.watches;
        Records {
            name: self.name.clone(),
            node: watches.nodes.get(&self.name),
            agent: watches.agents.get(&self.name),
            ledger: watches.ledger(),
            requests: oldest_first(watches.requests.shelf(&self.name)),
        }
    }

    fn clock(&mut self, turn: Option<&Turn>) -> Clock {
        let served = Stamp { lease: self.context.clock.lease_uid.clone(), millis: self.context.clock.millis() };
        if self.memory.turn.as_ref() != turn.map(|turn| &turn.id) {
            self.memory = Memory { turn: turn.map(|turn| turn.id.clone()), ..Memory::default() };
        }
        let stage = turn.map(|turn| turn.stage).unwrap_or_default();
        self.memory.stage.take_if(|(seen, _)| *seen != stage);
        let (_, stage_seen) = *self.memory.stage.get_or_insert((stage, served.millis));
        Clock { now: jiff::Timestamp::now(), served, stage_seen }
    }

    async fn tenants(&mut self, source: Source, view: &View<'_>, turn: Option<&Turn>) -> Result<Tenants, Blindness> {
        let Context { cluster, watches, .. } = self.context;
        let mut tenants = Tenants { pods: self.pods(source).await?, ..Tenants::default() };
        let mut namespaces: Vec<_> = tenants.pods.iter().map(|pod| pod.home()).collect();
        namespaces.dedup();
        let budgets = usable(&watches.budgets)?;
        tenants.budgets = namespaces.into_iter().flat_map(|namespace| budgets.shelf(namespace)).collect();

        match turn {
            Some(turn) if matches!(turn.stage, Stage::Starting | Stage::Evicting | Stage::Drained) => {
                let counted = &view.policies.governing(view.records.node.as_deref()).policy.recovery_namespaces;
                owners::resolve_new(cluster, tenants.pods.iter().map(Arc::as_ref), counted, &mut self.memory.owners)
                    .await?;
                self.memory.arrivals.note(&tenants.pods);
                (tenants.owners, tenants.arrivals) = (self.memory.owners.clone(), self.memory.arrivals.clone());
                tenants.attached = self.attached(source).await?;
                if !tenants.attached.is_empty() {
                    let sorter = view.sorter(&tenants, Some(turn));
                    self.learn_volumes(tenants.pods.iter().filter(|pod| sorter.fate(pod) == Fate::Stays)).await?;
                    tenants.volumes = self.memory.volumes.clone();
                }
            }
            Some(turn) => tenants.readings = self.readings(source, &recovery::awaited(turn, &tenants.pods)).await?,
            None => {}
        }
        Ok(tenants)
    }

    async fn pods(&mut self, source: Source) -> Result<Vec<Arc<Pod>>, Blindness> {
        let (cluster, target) = (self.context.cluster, Target::all::<Pod>().with_field("spec.nodeName", &self.name));
        let cache = self.pods.get_or_insert_with(|| Cache::watch(cluster, &target, &self.bell));
        if source == Source::Live {
            let mut pods: Vec<Arc<Pod>> = cluster.list(&target).await?;
            pods.sort_by(|a, b| (a.home(), a.title()).cmp(&(b.home(), b.title())));
            return Ok(pods);
        }
        match usable(cache)?.unreadable().first() {
            Some(pod) => Err(Blindness::Failed(format!("pod {} cannot be read: {}", pod.object.title(), pod.error))),
            None => Ok(cache.all()),
        }
    }

    async fn attached(&self, source: Source) -> Result<Vec<String>, Blindness> {
        let attachments: Vec<Arc<Attachment>> = match source {
            Source::Caches => usable(&self.context.watches.attachments)?.shelf(&self.name),
            Source::Live => self.context.cluster.list(&Target::all::<Attachment>()).await?,
        };
        let here = attachments.iter().filter(|attachment| attachment.spec.node_name == self.name);
        Ok(here.filter_map(|attachment| attachment.spec.source.persistent_volume_name.clone()).collect())
    }

    async fn learn_volumes(&mut self, pods: impl Iterator<Item = &Arc<Pod>>) -> Result<(), ApiError> {
        for key in pods.flat_map(|pod| pod.claims().map(|claim| (pod.home().to_owned(), claim))) {
            if !self.memory.volumes.contains_key(&key) {
                let target = Target::all::<PersistentVolumeClaim>().within(&key.0).named(&key.1);
                let claim = self.context.cluster.get::<serde_json::Value>(&target).await?.unwrap_or_default();
                self.memory.volumes.insert(key, claim["spec"]["volumeName"].as_str().unwrap_or_default().into());
            }
        }
        Ok(())
    }

    async fn readings(
        &mut self,
        source: Source,
        awaited: &[&Workload],
    ) -> Result<BTreeMap<String, Reading>, Blindness> {
        let (cluster, memory) = (self.context.cluster, &mut self.memory);
        let watched =
            memory.laggard.as_ref().and_then(|(uid, laggard)| Some((awaited.iter().find(|w| w.uid == *uid)?, laggard)));
        if let (Source::Caches, Some((workload, laggard))) = (source, watched) {
            let reading = match laggard {
                Laggard::Object(cache) => Reading::of_object(workload, usable(cache)?.all().first().map(Arc::as_ref)),
                Laggard::Pods(cache) => Reading::of_pods(&workload.uid, usable(cache)?.all().iter().map(Arc::as_ref)),
            };
            if reading.shortfall(workload).is_some() {
                memory.readings.insert(workload.uid.clone(), reading);
                return Ok(memory.readings.clone());
            }
        }

        let lags = |readings: &BTreeMap<_, Reading>, workload: &Workload| {
            readings.get(&workload.uid).is_none_or(|reading| reading.shortfall(workload).is_some())
        };
        let unsettled: Vec<_> =
            awaited.iter().filter(|workload| source == Source::Live || lags(&memory.readings, workload)).collect();
        for batch in unsettled.chunks(8) {
            let readings =
                futures::future::try_join_all(batch.iter().map(|workload| owners::read(cluster, workload))).await?;
            memory.readings.extend(batch.iter().map(|workload| workload.uid.clone()).zip(readings));
        }
        memory.laggard = awaited.iter().find(|workload| lags(&memory.readings, workload)).map(|workload| {
            let by_pods = matches!(memory.readings.get(&workload.uid), Some(Reading::Pods(_)));
            let laggard = match owners::target(workload).filter(|_| !by_pods) {
                Some(target) => Laggard::Object(Cache::watch(cluster, &target, &self.bell)),
                None => Laggard::Pods(Cache::watch(cluster, &owners::pods_beside(workload), &self.bell)),
            };
            (workload.uid.clone(), laggard)
        });
        Ok(memory.readings.clone())
    }
}
