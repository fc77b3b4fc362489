//! Builds the view of one node, from caches or live. It watches that node's pods, and at most one workload.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::DynamicObject;

use super::{
    census,
    controller::Context,
    eviction::Attempts,
    fleet::{oldest_first, read_policies},
    kin::Kin,
    news::Interest,
    objects::{Attachment, Node, Pod},
    owners::{self, Owner, Owners, Reading, Sight},
    pods::{Arrivals, Fate},
    records,
    turn::{Blindness, Clock, Records, Tenants, View, balancers::Balancers, recovery},
};
use crate::{
    api::node_reboot::{Stage, Stamp, Turn, Workload},
    cluster::{
        ApiError, Target,
        cache::{Bell, Cache, Cached},
        stored::Stored,
    },
    readiness::rules::Rules,
};

/// They cannot be listed by node. Past this many, the live Node vouches for the cache instead.
const ATTACHMENTS_LISTED: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Caches,
    Live,
}

/// The watch on a workload that is not back yet. The others are read again when this one is.
struct Laggard {
    object: Option<Cache<DynamicObject>>,
    pods: Option<Cache<Pod>>,
}

impl Laggard {
    fn reading(&self, workload: &Workload, rules: &Rules) -> Result<Reading, Blindness> {
        let pods = self.pods.as_ref().map(usable).transpose()?.map(Cache::all).unwrap_or_default();
        let object = self
            .object
            .as_ref()
            .map(usable)
            .transpose()?
            .map(|cache| cache.all().pop().map(|object| serde_json::json!(object)));
        let sight = object.as_ref().map_or(Sight::Closed, |object| Sight::Object(object.as_ref()));
        Ok(Reading::of(workload, &sight, pods.iter().map(Arc::as_ref), rules))
    }
}

pub struct Observer<'a> {
    context: &'a Context<'a>,
    name: String,
    pub bell: Bell,
    pods: Option<Cache<Pod>>,
    has_backends: bool,
    memory: Memory,
    kin: Kin<'a>,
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

impl Drop for Observer<'_> {
    fn drop(&mut self) {
        self.context.watches.news.unfollow(&self.name);
    }
}

impl<'a> Observer<'a> {
    pub fn new(context: &'a Context<'a>, name: &str) -> Self {
        let bell = Bell::default();
        context.watches.news.follow(name, &bell, Interest::default());
        Self {
            context,
            name: name.into(),
            kin: Kin::new(context.cluster, Some(&bell)),
            bell,
            pods: None,
            has_backends: false,
            memory: Memory::default(),
        }
    }

    pub async fn view<'v>(&mut self, source: Source, attempts: &'v Attempts) -> Result<View<'v>, ApiError>
    where
        'a: 'v,
    {
        let Context { cluster, watches, namespace, .. } = self.context;
        self.state_interest();
        let (mut records, mut policies) = (self.cached_records(), watches.policies());
        if source == Source::Live {
            records = records::confirm(cluster, records).await?;
            if records.current().is_some_and(|request| request.turn().is_none_or(|turn| turn.ending.is_none())) {
                policies = read_policies(cluster).await?;
            }
        }
        let clock = self.clock(records.current().and_then(|request| request.turn()));
        let nodes = self.context.surroundings.borrow().nodes.clone();
        let mut view = View::new(records, policies, &nodes, namespace, attempts, clock);
        view.balancers = Balancers::of(&watches.balanced.all());
        let current = view.records.current().cloned();
        match current.filter(|request| request.turn().is_none_or(|turn| turn.ending.is_none())) {
            // Each watch takes a connection, and no pod matters until the node is back.
            Some(request) if request.turn().is_some_and(|turn| turn.stage == Stage::Ordered) => self.pods = None,
            Some(request) => view.tenants = self.tenants(source, &view, request.turn()).await,
            None => {}
        }
        self.has_backends = view.tenants.as_ref().is_ok_and(|tenants| !tenants.webhooks.is_empty());
        self.state_interest();
        Ok(view)
    }

    fn state_interest(&self) {
        let watches = self.context.watches;
        let pods = self.pods.iter().flat_map(Cache::all).chain(watches.surged.all());
        let namespaces = pods.filter(|pod| pod.spec.node_name == self.name).map(|pod| pod.home().into()).collect();
        watches.news.follow(&self.name, &self.bell, Interest { namespaces, follows_other_turns: self.has_backends });
    }

    fn owners(&self) -> Owners<'a> {
        let Context { cluster, directory, watches, .. } = self.context;
        Owners { cluster, directory, rules: watches.rules.compiled() }
    }

    fn cached_records(&self) -> Records {
        let watches = self.context.watches;
        Records {
            name: self.name.clone(),
            node: watches.nodes.get(&self.name),
            agent: watches.agents.get(&self.name),
            ledger: watches.ledger(),
            requests: oldest_first(watches.requests.shelf(&self.name)),
            surged: watches.surged.all().into_iter().filter(|pod| pod.spec.node_name == self.name).collect(),
        }
    }

    fn clock(&mut self, turn: Option<&Turn>) -> Clock {
        let served = Stamp { lease: self.context.clock.lease_uid.clone(), millis: self.context.clock.millis() };
        if self.memory.turn.as_ref() != turn.map(|turn| &turn.id) {
            self.memory = Memory { turn: turn.map(|turn| turn.id.clone()), ..Memory::default() };
            self.kin = Kin::new(self.context.cluster, Some(&self.bell));
        }
        let stage = turn.map(|turn| turn.stage).unwrap_or_default();
        self.memory.stage.take_if(|(seen, _)| *seen != stage);
        let (_, stage_seen) = *self.memory.stage.get_or_insert((stage, served.millis));
        Clock { now: jiff::Timestamp::now(), served, stage_seen }
    }

    async fn tenants(&mut self, source: Source, view: &View<'_>, turn: Option<&Turn>) -> Result<Tenants, Blindness> {
        let watches = self.context.watches;
        let mut tenants = Tenants { pods: self.pods(source).await?, ..Tenants::default() };
        let budgets = usable(&watches.budgets)?;
        tenants.budgets = census::budgets_beside(&tenants.pods, |namespace| budgets.shelf(namespace));
        usable(&watches.balanced)?;

        match turn {
            // What owners have ready is read after the hooks, which may take minutes.
            Some(turn) if turn.stage == Stage::Starting && turn.hook.is_some() => self.memory.owners.clear(),
            Some(turn) if matches!(turn.stage, Stage::Starting | Stage::Evicting | Stage::Drained) => {
                let counted = &view.policies.governing(view.records.node.as_deref()).policy.recovery_namespaces;
                self.owners().resolve_new(&tenants.pods, counted, &mut self.memory.owners).await?;
                self.memory.arrivals.note(&tenants.pods);
                (tenants.owners, tenants.arrivals) = (self.memory.owners.clone(), self.memory.arrivals.clone());
                if turn.stage != Stage::Starting
                    && view.records.current().is_some_and(|request| view.evicts_for(request))
                {
                    self.learn_kin(source, view, turn, &mut tenants).await?;
                }
                tenants.attached = self.attached(source, view.records.node.as_deref()).await?;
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

    async fn learn_kin(
        &mut self,
        source: Source,
        view: &View<'_>,
        turn: &Turn,
        tenants: &mut Tenants,
    ) -> Result<(), Blindness> {
        let [mutating, validating] = &self.context.watches.webhooks;
        let webhooks = [usable(mutating)?.all(), usable(validating)?.all()].concat();
        if source == Source::Live {
            self.kin.doubt();
        }
        let is_refused = |pod: &Pod, tenants: &Tenants| view.attempts.is_refused_by_budget(pod, &tenants.budgets);
        Ok(self.kin.learn(view, Some(turn), tenants, &webhooks, is_refused).await?)
    }

    async fn pods(&mut self, source: Source) -> Result<Vec<Arc<Pod>>, Blindness> {
        let (cluster, target) = (self.context.cluster, Target::all::<Pod>().with_field("spec.nodeName", &self.name));
        let cache = self.pods.get_or_insert_with(|| Cache::watch(cluster, &target, &self.bell));
        if source == Source::Live {
            return Ok(census::pods_on(cluster, &self.name).await?);
        }
        match usable(cache)?.unreadable().first() {
            Some(pod) => Err(Blindness::Failed(format!("pod {} cannot be read: {}", pod.object.title(), pod.error))),
            None => Ok(cache.all()),
        }
    }

    async fn attached(&self, source: Source, node: Option<&Node>) -> Result<Vec<String>, Blindness> {
        let cache = &self.context.watches.attachments;
        let attachments: Vec<Arc<Attachment>> = match source {
            Source::Live if cache.len() <= ATTACHMENTS_LISTED => {
                self.context.cluster.list(&Target::all::<Attachment>()).await?
            }
            _ => usable(cache)?.shelf(&self.name),
        };
        let is_behind = node.is_some_and(|node| node.status.csi_volumes > attachments.len());
        if source == Source::Live && cache.len() > ATTACHMENTS_LISTED && is_behind {
            let why = "lists more volumes than it has VolumeAttachments; see `kubectl get volumeattachments`";
            return Err(Blindness::Failed(format!("{} {why}", self.name)));
        }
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
        let (owners, cluster, memory) = (self.owners(), self.context.cluster, &mut self.memory);
        let watched =
            memory.laggard.as_ref().and_then(|(uid, laggard)| Some((awaited.iter().find(|w| w.uid == *uid)?, laggard)));
        if let (Source::Caches, Some((workload, laggard))) = (source, watched) {
            let reading = laggard.reading(workload, &owners.rules)?;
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
            let readings = futures::future::try_join_all(batch.iter().map(|workload| owners.read(workload))).await?;
            memory.readings.extend(batch.iter().map(|workload| workload.uid.clone()).zip(readings));
        }
        memory.laggard = None;
        if let Some(workload) = awaited.iter().find(|workload| lags(&memory.readings, workload)) {
            let reading = memory.readings.get(&workload.uid);
            let target = owners
                .target(workload)
                .await?
                .filter(|_| !matches!(reading, Some(Reading::Judged { verdict: None, .. })));
            let pods = matches!(reading, Some(Reading::Judged { .. })).then(|| owners::pods_beside(workload));
            let laggard = Laggard {
                object: target.map(|target| Cache::watch(cluster, &target, &self.bell)),
                pods: pods.map(|pods| Cache::watch(cluster, &pods, &self.bell)),
            };
            memory.laggard = Some((workload.uid.clone(), laggard));
        }
        Ok(memory.readings.clone())
    }
}
