//! Builds the view of one node, from caches or live. It watches that node's pods, and the workloads that it waits for.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use tokio::time::Instant;

use super::{
    census,
    controller::Context,
    eviction::Attempts,
    fleet::{oldest_first, read_policies},
    kin::{self, Kin},
    news::Interest,
    objects::{Attachment, Node, Pod},
    owners::Reading,
    pods::{Arrivals, Fate},
    quorum, records,
    turn::{Blindness, Clock, Records, Tenants, View, balancers::Balancers, recovery},
    workload_reader::{Since, WorkloadReader},
};
use crate::{
    api::node_reboot::{Stage, Stamp, Turn, Workload},
    cluster::{
        ApiError, Target,
        cache::{Bell, Cache, Cached},
        stored::Stored,
    },
};

/// They cannot be listed by node. Past this many, the live Node vouches for the cache instead.
const ATTACHMENTS_LISTED: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Caches,
    Live,
}

pub struct Observer<'a> {
    context: &'a Context<'a>,
    name: String,
    pub bell: Bell,
    pods: Option<Cache<Pod>>,
    has_backends: bool,
    memory: Memory,
    kin: Kin<'a>,
    workloads: WorkloadReader<'a>,
    /// When the step began for which the workloads' watches were last taken in.
    followed_for: Option<Instant>,
}

/// What was learnt during the current turn.
#[derive(Default)]
struct Memory {
    turn: Option<String>,
    /// With when it was first seen, on the Lease's clock and on this process's.
    stage: Option<(Stage, i64, Instant)>,
    arrivals: Arrivals,
    volumes: BTreeMap<(String, String), String>,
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
            workloads: WorkloadReader::new(context.cluster, &context.directory),
            followed_for: None,
            bell,
            pods: None,
            has_backends: false,
            memory: Memory::default(),
        }
    }

    /// What has been read since `began` counts as live.
    pub async fn view<'v>(
        &mut self,
        source: Source,
        began: Instant,
        attempts: &'v Attempts,
    ) -> Result<View<'v>, ApiError>
    where
        'a: 'v,
    {
        let Context { cluster, watches, namespace, .. } = self.context;
        self.state_interest();
        let (mut records, mut policies) = (self.cached_records(), watches.policies());
        if source == Source::Live {
            records = records::confirm(cluster, records).await?;
            // Or a cache that missed a lifted cordon would have the turn record its pods again and again.
            records.node.iter().for_each(|node| watches.nodes.remember(Node::clone(node)));
            if records.current().is_some_and(|request| request.turn().is_none_or(|turn| turn.ending.is_none())) {
                policies = read_policies(cluster).await?;
            }
        }
        let clock = self.clock(records.current().and_then(|request| request.turn()));
        let may_order = records
            .current()
            .is_some_and(|it| it.turn().is_none_or(|turn| turn.ending.is_none() && turn.is_draining()));
        let (nodes, static_pods) = self.control_plane(source, records.node.as_deref().filter(|_| may_order)).await?;
        let mut view = View::new(records, policies, &nodes, &static_pods, namespace, attempts, clock);
        view.upgrade = watches.rivals.upgrades().remove(&self.name);
        view.balancers = Balancers::of(&watches.balanced.all());
        let current = view.records.current().cloned();
        match current.filter(|request| request.turn().is_none_or(|turn| turn.ending.is_none())) {
            // Each watch takes a connection, and no pod matters until the node is back.
            Some(request) if request.turn().is_some_and(|turn| turn.stage == Stage::Ordered) => {
                self.pods = None;
                self.workloads.watch_only(|_| false, &self.bell);
            }
            Some(request) => view.tenants = self.tenants(source, began, &view, request.turn()).await,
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
            self.forget_workloads();
        }
        let stage = turn.map(|turn| turn.stage).unwrap_or_default();
        self.memory.stage.take_if(|(seen, ..)| *seen != stage);
        let (_, stage_seen, _) = *self.memory.stage.get_or_insert((stage, served.millis, Instant::now()));
        Clock { now: jiff::Timestamp::now(), served, stage_seen }
    }

    /// Returns whether that may have changed the view.
    pub async fn list_pods_of(&mut self, deployments: &[Workload], began: Instant) -> bool {
        self.workloads.read(deployments, Since::Pods(began)).await
    }

    async fn tenants(
        &mut self,
        source: Source,
        began: Instant,
        view: &View<'_>,
        turn: Option<&Turn>,
    ) -> Result<Tenants, Blindness> {
        let (watches, node) = (self.context.watches, view.records.node.as_deref());
        let are_pods_live = source == Source::Live || view.needs_live_pods();
        let mut tenants = Tenants { pods: self.pods(are_pods_live).await?, are_pods_live, ..Tenants::default() };
        tenants.pods.retain(|pod| are_pods_live || !view.attempts.gone.contains(pod.id()));
        let budgets = usable(&watches.budgets)?;
        tenants.budgets = census::budgets_beside(&tenants.pods, |namespace| budgets.shelf(namespace));
        usable(&watches.balanced)?;
        // A watch is never ahead of a list that this step has made.
        if self.followed_for.replace(began) != Some(began) {
            self.workloads.follow_watches().await;
        }

        match turn.zip(node) {
            // What owners have ready is read after the hooks, which may take minutes.
            Some((turn, _)) if turn.stage == Stage::Starting && turn.hook.is_some() => self.forget_workloads(),
            Some((turn, _)) if turn.is_draining() => {
                self.learn_owners(view, turn, &mut tenants).await?;
                if turn.stage != Stage::Starting
                    && view.records.current().is_some_and(|request| view.evicts_for(request))
                {
                    self.learn_kin(source, view, turn, &mut tenants).await?;
                }
                tenants.attached = self.attached(source, node).await?;
                if !tenants.attached.is_empty() {
                    let sorter = view.sorter(&tenants, Some(turn));
                    self.learn_volumes(tenants.pods.iter().filter(|pod| sorter.fate(pod) == Fate::Stays)).await?;
                    tenants.volumes = self.memory.volumes.clone();
                }
            }
            Some((turn, node)) => {
                tenants.readings =
                    self.readings(source, began, node, &recovery::awaited(turn, node, &tenants.pods)).await?;
            }
            None => {}
        }
        Ok(tenants)
    }

    fn forget_workloads(&mut self) {
        self.workloads = WorkloadReader::new(self.context.cluster, &self.context.directory);
    }

    async fn learn_owners(&mut self, view: &View<'_>, turn: &Turn, tenants: &mut Tenants) -> Result<(), ApiError> {
        let rules = self.context.watches.rules.compiled();
        self.workloads.resolve_new(&tenants.pods, &view.policy().recovery_namespaces, &rules).await;
        for pod in &tenants.pods {
            let unknown = pod.controller().filter(|owner| !self.workloads.owners.contains_key(&owner.uid));
            let Some(error) = unknown.and_then(|owner| self.workloads.failure(&owner.uid)) else { continue };
            // The node's DaemonSets are recorded once, at the start.
            if pod.daemon_set().is_some() && turn.stage == Stage::Starting {
                return Err(error.clone());
            }
            tenants.unread.insert(pod.id().into(), error.clone());
        }
        match turn.pods_listed {
            true => self.memory.arrivals.note(&tenants.pods, &turn.evict_once),
            false => self.memory.arrivals = Arrivals::default(),
        }
        (tenants.owners, tenants.arrivals) = (self.workloads.owners.clone(), self.memory.arrivals.clone());
        Ok(())
    }

    async fn learn_kin(
        &mut self,
        source: Source,
        view: &View<'_>,
        turn: &Turn,
        tenants: &mut Tenants,
    ) -> Result<(), Blindness> {
        let watches = self.context.watches;
        let [mutating, validating] = &watches.webhooks;
        let webhooks = [usable(mutating)?.all(), usable(validating)?.all()].concat();
        if source == Source::Live {
            self.kin.doubt();
        }
        let cached = kin::Cached { webhooks: &webhooks, nodes: &|| watches.nodes.all(), surged: &watches.surged.all() };
        let is_refused = |pod: &Pod, tenants: &Tenants| view.attempts.is_refused_by_budget(pod, &tenants.budgets);
        Ok(self.kin.learn(view, Some(turn), tenants, &mut self.workloads, &cached, is_refused).await?)
    }

    async fn pods(&mut self, is_live: bool) -> Result<Vec<Arc<Pod>>, Blindness> {
        let (cluster, target) = (self.context.cluster, Target::all::<Pod>().with_field("spec.nodeName", &self.name));
        let cache = self.pods.get_or_insert_with(|| Cache::watch(cluster, &target, &self.bell));
        if is_live {
            return Ok(census::pods_on(cluster, &self.name).await?);
        }
        if let Some(pod) = usable(cache)?.unreadable().first() {
            return Err(Blindness::Failed(format!("pod {} cannot be read: {}", pod.object.title(), pod.error)));
        }
        let mut pods = cache.all();
        kin::update(&mut pods, &self.context.watches.surged.all());
        Ok(pods)
    }

    /// The other members may have gone down since the caches last heard.
    async fn control_plane(
        &self,
        source: Source,
        node: Option<&Node>,
    ) -> Result<(Vec<Arc<Node>>, Vec<Arc<Pod>>), ApiError> {
        let Context { cluster, watches, .. } = self.context;
        let nodes = self.context.surroundings.borrow().nodes.clone();
        if source == Source::Caches || !node.is_some_and(Node::is_control_plane) {
            return Ok((nodes, watches.static_pods.all()));
        }
        let (members, others): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| node.is_control_plane());
        let members =
            futures::future::try_join_all(members.iter().map(|member| records::node(cluster, member.title()))).await?;
        Ok((members.into_iter().flatten().chain(others).collect(), cluster.list(&quorum::static_pods()).await?))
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

    /// One workload that is not back is watched. The others are read again, one by one, when it is.
    async fn readings(
        &mut self,
        source: Source,
        began: Instant,
        node: &Node,
        awaited: &[&Workload],
    ) -> Result<BTreeMap<String, Reading>, Blindness> {
        let (rules, workloads) = (self.context.watches.rules.compiled(), &mut self.workloads);
        let stage_began = self.memory.stage.map_or(began, |(_, _, seen)| seen);
        workloads
            .read(awaited.iter().copied(), Since::All(if source == Source::Live { began } else { stage_began }))
            .await;
        loop {
            let mut readings = BTreeMap::new();
            for workload in awaited {
                let reading = workloads
                    .result(&workload.uid)?
                    .map(|state| Reading::of(workload, state, node, &rules, jiff::Timestamp::now()));
                readings.extend(reading.map(|reading| (workload.uid.clone(), reading)));
            }
            let lagging =
                awaited.iter().filter(|it| readings.get(&it.uid).is_none_or(|reading| reading.shortfall(it).is_some()));
            let laggard = lagging.min_by_key(|workload| !workloads.is_watched(&workload.uid));
            let unwatched = laggard.copied().filter(|workload| !workloads.is_watched(&workload.uid));
            if !workloads.read(unwatched, Since::All(began)).await {
                workloads.watch_only(|uid| laggard.is_some_and(|workload| workload.uid == uid), &self.bell);
                return Ok(readings);
            }
        }
    }
}
