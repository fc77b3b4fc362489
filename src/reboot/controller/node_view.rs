//! Builds the view of one node, from caches or live. It watches that node's pods, and the workloads that it waits for.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use keelson_api::{
    node_reboot::{Stage, Turn},
    values::Stamp,
    workload::Workload,
};
use tokio::time::Instant;

use super::{
    context::RebootContext,
    job_watch::JobWatch,
    live_read,
    reads::{self, read_policies, read_upgrades},
    related_pods::{self, RelatedPods},
    wakeups::Interest,
};
use crate::{
    cluster::{
        ApiError, ResourceRef,
        cache::{Cache, Cached, ChangeSignal},
        meta::Meta,
    },
    disruption::{
        attachment::Attachment,
        eviction::Attempts,
        pod::Pod,
        workload_reader::{Since, WorkloadReader},
    },
    reboot::{
        drain::{
            filter::{Arrivals, PodAction},
            owners::WorkloadState,
        },
        model::{balancers::Balancers, objects::Node, quorum},
        schedule::{fleet::oldest_first, pdb_usage},
        turn::{Clock, NodeObjects, NodeView, NodeWorkloads, ViewError, recovery},
    },
};

/// They cannot be listed by node. Past this many, the live Node vouches for the cache instead.
const ATTACHMENTS_LISTED: usize = 100;

#[derive(Clone, Copy, PartialEq)]
pub enum ReadFrom {
    Caches,
    Live,
}

pub struct NodeViewReader<'a> {
    context: &'a RebootContext<'a>,
    name: String,
    pub signal: ChangeSignal,
    pods: Option<Cache<Pod>>,
    jobs: JobWatch,
    has_backends: bool,
    memory: TurnMemory,
    related_pods: RelatedPods<'a>,
    reader: WorkloadReader<'a>,
    /// When the step began for which the workloads' watches were last taken in.
    followed_for: Option<Instant>,
}

/// What was learnt during the current turn.
#[derive(Default)]
struct TurnMemory {
    turn: Option<String>,
    /// With when it was first seen, on the Lease's clock and on this process's.
    stage: Option<(Stage, i64, Instant)>,
    arrivals: Arrivals,
    volumes: BTreeMap<(String, String), String>,
}

impl From<ApiError> for ViewError {
    fn from(error: ApiError) -> Self {
        Self::Failed(error.to_string())
    }
}

fn usable<K: Cached>(cache: &Cache<K>) -> Result<&Cache<K>, ViewError> {
    match (cache.error(), cache.is_current()) {
        (Some(error), _) if error.code() != 410 => Err(error.into()),
        (_, false) => Err(ViewError::Loading),
        _ => Ok(cache),
    }
}

impl Drop for NodeViewReader<'_> {
    fn drop(&mut self) {
        self.context.watches.wakeups.unfollow(&self.name);
    }
}

impl<'a> NodeViewReader<'a> {
    pub fn new(context: &'a RebootContext<'a>, name: &str) -> Self {
        let signal = ChangeSignal::default();
        context.watches.wakeups.follow(name, &signal, Interest::default());
        Self {
            context,
            name: name.into(),
            related_pods: RelatedPods::new(context.cluster, Some(&signal)),
            reader: WorkloadReader::new(context.cluster, &context.discovery_cache),
            followed_for: None,
            signal,
            pods: None,
            jobs: JobWatch::default(),
            has_backends: false,
            memory: TurnMemory::default(),
        }
    }

    /// What has been read since `began` counts as live.
    pub async fn view<'v>(
        &mut self,
        source: ReadFrom,
        began: Instant,
        attempts: &'v Attempts,
    ) -> Result<NodeView<'v>, ApiError>
    where
        'a: 'v,
    {
        let RebootContext { cluster, watches, namespace, .. } = self.context;
        self.state_interest();
        let (mut objects, mut policies) = (self.cached_objects(), watches.policies());
        let mut upgrades = self.context.fleet_context.borrow().upgrades.clone();
        objects.jobs = self.jobs.jobs_of(cluster, &objects.turns_with_jobs(), &self.signal).await?;
        if source == ReadFrom::Live {
            let verifier = watches.upgrades.verifier();
            objects = live_read::confirm(cluster, objects, &verifier).await?;
            // Or a cache that missed a lifted cordon would have the turn record its pods again and again.
            objects.node.iter().for_each(|node| watches.nodes.remember(Node::clone(node)));
            if objects.current().is_some_and(|request| request.turn().is_none_or(|turn| turn.ending.is_none())) {
                policies = read_policies(cluster).await?.checked_against(&upgrades.templates);
            }
            let is_about_to_upgrade = |turn: &Turn| turn.upgrade.is_some() && !turn.has_started_upgrade();
            if objects.current().and_then(|request| request.turn()).is_some_and(is_about_to_upgrade) {
                (upgrades, _) = read_upgrades(cluster, upgrades.templates, &verifier).await?;
            }
        }
        let clock = self.clock(objects.current().and_then(|request| request.turn()));
        let may_order = objects
            .current()
            .is_some_and(|it| it.turn().is_none_or(|turn| turn.ending.is_none() && turn.is_draining()));
        let (nodes, static_pods) = self.control_plane(source, objects.node.as_deref().filter(|_| may_order)).await?;
        let mut view = NodeView::new(objects, policies, &nodes, &static_pods, namespace, attempts, clock);
        view.upgrades = upgrades;
        view.health = self.context.fleet_context.borrow().health.clone();
        view.health.contact = self.context.contact();
        view.other_tool = watches.other_tools.upgrades().remove(&self.name);
        view.balancers = Balancers::of(&watches.balanced.all());
        let current = view.objects.current().cloned();
        match current.filter(|request| request.turn().is_none_or(|turn| turn.ending.is_none())) {
            // Each watch takes a connection, and no pod matters until the node is back.
            Some(request) if request.turn().is_some_and(|turn| turn.stage == Stage::Ordered) => {
                self.pods = None;
                self.reader.watch_only(|_| false, &self.signal);
            }
            Some(request) => view.workloads = self.workloads(source, began, &view, request.turn()).await,
            None => {}
        }
        self.has_backends = view.workloads.as_ref().is_ok_and(|workloads| !workloads.webhooks.is_empty());
        self.state_interest();
        Ok(view)
    }

    fn state_interest(&self) {
        let watches = self.context.watches;
        let pods = self.pods.iter().flat_map(Cache::all).chain(watches.surged.all());
        let namespaces = pods.filter(|pod| pod.spec.node_name == self.name).map(|pod| pod.namespace().into()).collect();
        watches.wakeups.follow(
            &self.name,
            &self.signal,
            Interest { namespaces, follows_other_turns: self.has_backends },
        );
    }

    fn cached_objects(&self) -> NodeObjects {
        let watches = self.context.watches;
        NodeObjects {
            name: self.name.clone(),
            node: watches.nodes.get(&self.name),
            agent: watches.agents.get(&self.name),
            power: watches.powers.get(&self.name),
            ledger: watches.ledger(),
            requests: oldest_first(watches.requests.by_index(&self.name)),
            surged: watches.surged.all().into_iter().filter(|pod| pod.spec.node_name == self.name).collect(),
            jobs: Default::default(),
            verify_results: watches.upgrades.verify_results(&self.name),
        }
    }

    fn clock(&mut self, turn: Option<&Turn>) -> Clock {
        let served = Stamp { lease: self.context.clock.lease_uid.clone(), millis: self.context.clock.millis() };
        if self.memory.turn.as_ref() != turn.map(|turn| &turn.id) {
            self.memory = TurnMemory { turn: turn.map(|turn| turn.id.clone()), ..TurnMemory::default() };
            self.related_pods = RelatedPods::new(self.context.cluster, Some(&self.signal));
            self.forget_workloads();
        }
        let stage = turn.map(|turn| turn.stage).unwrap_or_default();
        self.memory.stage.take_if(|(seen, ..)| *seen != stage);
        let (_, stage_seen, _) = *self.memory.stage.get_or_insert((stage, served.millis, Instant::now()));
        Clock { now: jiff::Timestamp::now(), served, stage_seen }
    }

    /// Returns whether that may have changed the view.
    pub async fn list_pods_of(&mut self, deployments: &[Workload], began: Instant) -> bool {
        self.reader.read(deployments, Since::Pods(began)).await
    }

    async fn workloads(
        &mut self,
        source: ReadFrom,
        began: Instant,
        view: &NodeView<'_>,
        turn: Option<&Turn>,
    ) -> Result<NodeWorkloads, ViewError> {
        let (watches, node) = (self.context.watches, view.objects.node.as_deref());
        let are_pods_live = source == ReadFrom::Live || view.needs_live_pods();
        let mut workloads =
            NodeWorkloads { pods: self.pods(are_pods_live).await?, are_pods_live, ..NodeWorkloads::default() };
        workloads.pods.retain(|pod| are_pods_live || !view.attempts.gone.contains(pod.uid()));
        let pdbs = usable(&watches.pdbs)?;
        workloads.pdbs = pdb_usage::pdbs_in_namespaces_of(&workloads.pods, |namespace| pdbs.by_index(namespace));
        usable(&watches.balanced)?;
        // A watch is never ahead of a list that this step has made.
        if self.followed_for.replace(began) != Some(began) {
            self.reader.follow_watches().await;
        }

        match turn.zip(node) {
            // What owners have ready is read after the hooks, which may take minutes.
            Some((turn, _))
                if turn.stage == Stage::Starting
                    && (turn.hook.is_some() || turn.jobs.iter().any(|job| !job.has_succeeded)) =>
            {
                self.forget_workloads()
            }
            Some((turn, _)) if turn.is_draining() => {
                self.load_owners(view, turn, &mut workloads).await?;
                if turn.stage != Stage::Starting
                    && view.objects.current().is_some_and(|request| view.evicts_for(request))
                {
                    self.load_related_pods(source, view, turn, &mut workloads).await?;
                }
                if !turn.is_undrained {
                    workloads.attached = self.attached(source, node).await?;
                }
                if !workloads.attached.is_empty() {
                    let filter = view.filter(&workloads, Some(turn));
                    self.load_volumes(workloads.pods.iter().filter(|pod| filter.action(pod) == PodAction::Stays))
                        .await?;
                    workloads.volumes = self.memory.volumes.clone();
                }
            }
            Some((turn, node)) => {
                workloads.states =
                    self.states(source, began, node, &recovery::awaited(turn, node, &workloads.pods)).await?;
            }
            None => {}
        }
        Ok(workloads)
    }

    fn forget_workloads(&mut self) {
        self.reader = WorkloadReader::new(self.context.cluster, &self.context.discovery_cache);
    }

    async fn load_owners(
        &mut self,
        view: &NodeView<'_>,
        turn: &Turn,
        workloads: &mut NodeWorkloads,
    ) -> Result<(), ApiError> {
        let rules = self.context.watches.rules.compiled();
        self.reader.resolve_new(&workloads.pods, &view.policy().recovery_namespaces, &rules).await;
        for pod in &workloads.pods {
            let unknown = pod.controller().filter(|owner| !self.reader.owners.contains_key(&owner.uid));
            let Some(error) = unknown.and_then(|owner| self.reader.failure(&owner.uid)) else { continue };
            // The node's DaemonSets are recorded once, at the start.
            if pod.daemon_set().is_some() && turn.stage == Stage::Starting {
                return Err(error.clone());
            }
            workloads.unread.insert(pod.uid().into(), error.clone());
        }
        match turn.pods_listed {
            true => self.memory.arrivals.note(&workloads.pods, &turn.pods_at_cordon),
            false => self.memory.arrivals = Arrivals::default(),
        }
        (workloads.owners, workloads.arrivals) = (self.reader.owners.clone(), self.memory.arrivals.clone());
        Ok(())
    }

    async fn load_related_pods(
        &mut self,
        source: ReadFrom,
        view: &NodeView<'_>,
        turn: &Turn,
        workloads: &mut NodeWorkloads,
    ) -> Result<(), ViewError> {
        let watches = self.context.watches;
        let [mutating, validating] = &watches.webhooks;
        let webhooks = [usable(mutating)?.all(), usable(validating)?.all()].concat();
        if source == ReadFrom::Live {
            self.related_pods.invalidate();
        }
        let cached = related_pods::CachedObjects {
            webhooks: &webhooks,
            nodes: &|| watches.nodes.all(),
            surged: &watches.surged.all(),
        };
        let is_refused = |pod: &Pod, workloads: &NodeWorkloads| view.attempts.is_refused_by_pdb(pod, &workloads.pdbs);
        Ok(self.related_pods.load(view, Some(turn), workloads, &mut self.reader, &cached, is_refused).await?)
    }

    async fn pods(&mut self, is_live: bool) -> Result<Vec<Arc<Pod>>, ViewError> {
        let (cluster, target) =
            (self.context.cluster, ResourceRef::all::<Pod>().with_field("spec.nodeName", &self.name));
        let cache = self.pods.get_or_insert_with(|| Cache::watch(cluster, &target, &self.signal));
        if is_live {
            return Ok(reads::pods_on(cluster, &self.name).await?);
        }
        if let Some(pod) = usable(cache)?.unreadable().first() {
            return Err(ViewError::Failed(format!("pod {} cannot be read: {}", pod.object.name(), pod.error)));
        }
        let mut pods = cache.all();
        related_pods::update(&mut pods, &self.context.watches.surged.all());
        Ok(pods)
    }

    /// The other members may have gone down since the caches last heard.
    async fn control_plane(
        &self,
        source: ReadFrom,
        node: Option<&Node>,
    ) -> Result<(Vec<Arc<Node>>, Vec<Arc<Pod>>), ApiError> {
        let RebootContext { cluster, watches, .. } = self.context;
        let nodes = self.context.fleet_context.borrow().nodes.clone();
        if source == ReadFrom::Caches || !node.is_some_and(Node::is_control_plane) {
            return Ok((nodes, watches.static_pods.all()));
        }
        let (members, others): (Vec<_>, Vec<_>) = nodes.into_iter().partition(|node| node.is_control_plane());
        let members =
            futures::future::try_join_all(members.iter().map(|member| live_read::node(cluster, member.name()))).await?;
        Ok((members.into_iter().flatten().chain(others).collect(), cluster.list(&quorum::static_pods()).await?))
    }

    async fn attached(&self, source: ReadFrom, node: Option<&Node>) -> Result<Vec<String>, ViewError> {
        let cache = &self.context.watches.attachments;
        let attachments: Vec<Arc<Attachment>> = match source {
            ReadFrom::Live if cache.len() <= ATTACHMENTS_LISTED => {
                self.context.cluster.list(&ResourceRef::all::<Attachment>()).await?
            }
            _ => usable(cache)?.by_index(&self.name),
        };
        let is_behind = node.is_some_and(|node| node.status.csi_volumes > attachments.len());
        if source == ReadFrom::Live && cache.len() > ATTACHMENTS_LISTED && is_behind {
            let why = "lists more volumes than it has VolumeAttachments; see `kubectl get volumeattachments`";
            return Err(ViewError::Failed(format!("{} {why}", self.name)));
        }
        let here = attachments.iter().filter(|attachment| attachment.spec.node_name == self.name);
        Ok(here.filter_map(|attachment| attachment.spec.source.persistent_volume_name.clone()).collect())
    }

    async fn load_volumes(&mut self, pods: impl Iterator<Item = &Arc<Pod>>) -> Result<(), ApiError> {
        for key in pods.flat_map(|pod| pod.claims().map(|claim| (pod.namespace().to_owned(), claim))) {
            if !self.memory.volumes.contains_key(&key) {
                let target = ResourceRef::all::<PersistentVolumeClaim>().within(&key.0).named(&key.1);
                let claim = self.context.cluster.get::<PersistentVolumeClaim>(&target).await?;
                self.memory.volumes.insert(key, claim.and_then(|claim| claim.spec?.volume_name).unwrap_or_default());
            }
        }
        Ok(())
    }

    /// One workload that is not back is watched. The others are read again, one by one, when it is.
    async fn states(
        &mut self,
        source: ReadFrom,
        began: Instant,
        node: &Node,
        awaited: &[&Workload],
    ) -> Result<BTreeMap<String, WorkloadState>, ViewError> {
        let (rules, reader) = (self.context.watches.rules.compiled(), &mut self.reader);
        let stage_began = self.memory.stage.map_or(began, |(_, _, seen)| seen);
        reader
            .read(awaited.iter().copied(), Since::All(if source == ReadFrom::Live { began } else { stage_began }))
            .await;
        loop {
            let mut states = BTreeMap::new();
            for workload in awaited {
                let state = reader
                    .result(&workload.uid)?
                    .map(|state| WorkloadState::of(workload, state, node, &rules, jiff::Timestamp::now()));
                states.extend(state.map(|state| (workload.uid.clone(), state)));
            }
            let lagging =
                awaited.iter().filter(|it| states.get(&it.uid).is_none_or(|state| state.shortfall(it).is_some()));
            let first_lagging = lagging.min_by_key(|workload| !reader.is_watched(&workload.uid));
            let unwatched = first_lagging.copied().filter(|workload| !reader.is_watched(&workload.uid));
            if !reader.read(unwatched, Since::All(began)).await {
                reader.watch_only(|uid| first_lagging.is_some_and(|workload| workload.uid == uid), &self.signal);
                return Ok(states);
            }
        }
    }
}
