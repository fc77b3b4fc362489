//! Looks after one machine: checks its NodePower, and carries its cycles through.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PersistentVolumeClaim, Secret};
use keelson_api::{
    NodeAgent, NodePower, marks,
    node_power::{NodePowerSpec, NodePowerStatus, PowerOrder, PowerStage, SECRETS_NAMESPACE},
};
use kube::Resource;
use serde::de::DeserializeOwned;
use tokio::{
    sync::{Semaphore, watch},
    time::Instant,
};

use super::{
    caches::PowerCaches,
    cycle::{self, PowerStep},
    executor::{Machine, PowerError, PowerExecutor, PowerReason, Reset},
    node::{PowerNode, PowerNodeStatus},
    redfish::RedfishExecutor,
    status,
    view::PowerView,
};
use crate::{
    cluster::{
        ApiError, Cluster, ResourceRef, backoff::Backoff, events::Recorder, lease::Election, meta::Meta,
        metrics::ControllerMetrics, write::Write,
    },
    disruption::{attachment::Attachment, out_of_service, pod::Pod},
    text::clip,
};

/// A reset that was accepted can take over ten seconds to show, and one that is sent meanwhile may be lost.
const RESET_AGAIN_AFTER: Duration = Duration::from_secs(15);
const RETRY_REFUSED_RESET_AFTER: Duration = Duration::from_secs(3);
/// A process that was held up for longer than this since its last read reads again before it acts.
const READS_HOLD_FOR: Duration = Duration::from_secs(3);
const DELETIONS_AT_ONCE: usize = 16;

pub struct PowerContext<'a> {
    pub cluster: &'a Cluster,
    pub caches: &'a PowerCaches,
    pub election: &'a Election,
    pub recorder: &'a Recorder,
    pub metrics: &'a ControllerMetrics,
}

/// What a worker is woken for. Its own writes of the status are not among them.
#[derive(PartialEq)]
struct Inputs {
    power: Option<(Option<String>, Option<i64>)>,
    secret: Option<Arc<Secret>>,
    order: Option<PowerOrder>,
    node: Option<(PowerNodeStatus, bool)>,
}

struct LastReset {
    reset: Reset,
    turn: String,
    again_at: Instant,
    error: Option<PowerError>,
}

struct PowerWorker<'a> {
    context: &'a PowerContext<'a>,
    name: &'a str,
    /// With what it was made from.
    executor: Option<(NodePowerSpec, Option<Arc<Secret>>, RedfishExecutor)>,
    last_reset: Option<LastReset>,
    /// At first the worker's start, since the last leader may have sent one just before.
    last_reset_at: Instant,
    write_error: Option<String>,
    rechecks: Backoff,
}

fn secret_of(caches: &PowerCaches, power: &NodePower) -> Option<Arc<Secret>> {
    caches.secrets.get_in(SECRETS_NAMESPACE, &power.spec.redfish.credentials_secret)
}

impl Inputs {
    fn of(caches: &PowerCaches, name: &str) -> Self {
        let power = caches.powers.get(name);
        Self {
            secret: power.as_ref().and_then(|power| secret_of(caches, power)),
            power: power.map(|power| (power.metadata.uid.clone(), power.metadata.generation)),
            order: cycle::fenced_order(caches.agents.get(name).as_deref()).cloned(),
            node: caches.nodes.get(name).map(|node| (node.status.clone(), out_of_service::is_ours(&node.metadata))),
        }
    }
}

/// Returns when there is neither a NodePower nor a taint.
#[tracing::instrument(name = "power", level = "error", skip_all, fields(node = name))]
pub async fn run(context: &PowerContext<'_>, name: &str, mut changes: watch::Receiver<()>, checks: &Semaphore) {
    let (caches, mut backoff) = (context.caches, Backoff::default());
    let mut worker = PowerWorker {
        context,
        name,
        executor: None,
        last_reset: None,
        last_reset_at: Instant::now(),
        write_error: None,
        rechecks: Backoff::default(),
    };
    while caches.has_work(name) {
        let inputs = Inputs::of(caches, name);
        let mut change = std::pin::pin!(async {
            while Inputs::of(caches, name) == inputs {
                let _ = changes.changed().await;
            }
        });
        let is_busy = |power: &Arc<NodePower>| {
            cycle::open_cycle(power).is_some() || marks::has_finalizer(&power.metadata, marks::TURN_FINALIZER)
        };
        let is_in_use = inputs.order.is_some() || inputs.node.as_ref().is_some_and(|(_, is_tainted)| *is_tainted);
        let result = match caches.powers.get(name).filter(|power| !is_in_use && !is_busy(power)) {
            None => worker.take_step().await,
            // An order must not wait for a slow check.
            Some(power) => tokio::select! {
                result = worker.check(power, checks) => result,
                () = &mut change => continue,
            },
        };
        let wait = match result {
            Ok(wait) => {
                backoff.reset();
                wait
            }
            Err(error) => {
                if !error.is_conflict() {
                    context.metrics.count_error(&error);
                    backoff.is_new_error(&error.to_string()).then(|| tracing::warn!("{error}"));
                }
                backoff.next_wait()
            }
        };
        let _ = tokio::time::timeout(wait, change).await;
    }
}

impl PowerWorker<'_> {
    async fn get<K: Resource<DynamicType = ()> + DeserializeOwned>(&self) -> Result<Option<Arc<K>>, ApiError> {
        self.context.cluster.get(&ResourceRef::all::<K>().named(self.name)).await
    }

    /// With the machine still to be read.
    fn view(&self, power: Arc<NodePower>, agent: Option<Arc<NodeAgent>>, node: Option<Arc<PowerNode>>) -> PowerView {
        let uuid = node.as_ref().and_then(|node| node.status.uuid);
        let others = self.context.caches.nodes.all().into_iter().filter(|other| other.name() != self.name);
        let same = others.filter(|other| uuid.is_some() && other.status.uuid == uuid);
        let is_of_stage = |last: &&LastReset| {
            let cycle = power.cycle().filter(|cycle| cycle.turn == last.turn);
            cycle.is_some_and(|cycle| (cycle.stage == PowerStage::PoweringOff) == (last.reset == Reset::ForceOff))
        };
        let last_reset = self.last_reset.as_ref().filter(is_of_stage);
        PowerView {
            nodes_with_same_uuid: same.map(|other| other.name().into()).collect(),
            pods: Vec::new(),
            volumes: Vec::new(),
            machine: Err(PowerReason::Unreachable.because("the machine has not been read")),
            may_reset: last_reset.is_none_or(|last| last.again_at <= Instant::now()),
            since_last_reset: self.last_reset_at.elapsed(),
            reset_error: last_reset.and_then(|last| last.error.clone()),
            write_error: self.write_error.clone(),
            now: Timestamp::now(),
            power,
            agent,
            node,
        }
    }

    fn executor(&mut self, power: &NodePower) -> Result<&mut impl PowerExecutor, PowerError> {
        let secret = secret_of(self.context.caches, power);
        let made = match self.executor.take().filter(|(spec, used, _)| (spec, used) == (&power.spec, &secret)) {
            Some(made) => made,
            None => (power.spec.clone(), secret.clone(), RedfishExecutor::new(&power.spec.redfish, secret.as_deref())?),
        };
        Ok(&mut self.executor.insert(made).2)
    }

    async fn read_machine(&mut self, view: &PowerView) -> Result<Machine, PowerError> {
        self.executor(&view.power)?.read(view.uuid()?).await
    }

    /// From the caches, so that a fleet at rest costs the API server nothing. Returns how long to wait.
    async fn check(&mut self, power: Arc<NodePower>, checks: &Semaphore) -> Result<Duration, ApiError> {
        let _permit = checks.acquire().await;
        let mut view = self.view(power, None, self.context.caches.nodes.get(self.name));
        view.machine = self.read_machine(&view).await;
        if let PowerStep::Record(status) = cycle::next(&view) {
            view.power = self.record(&view, &status).await?;
        }
        Ok(self.wait_after(&view, cycle::next(&view)))
    }

    fn wait_after(&mut self, view: &PowerView, step: PowerStep) -> Duration {
        let PowerStep::Wait(longest) = step else { return Duration::ZERO };
        if view.state().is_ok() && !view.power.is_left_off() {
            self.rechecks.reset();
            return longest;
        }
        longest.min(self.rechecks.next_wait_between(Duration::from_secs(1), Duration::from_secs(60)))
    }

    /// The NodePower comes first. A claim that it shows was then written before the fence is read, and a turn that
    /// withdraws its order reads the two the other way round, so one of them always sees the other.
    async fn read_objects(&self) -> Result<Result<PowerView, Option<Arc<PowerNode>>>, ApiError> {
        let power = self.get::<NodePower>().await?;
        let (agent, node) = futures::try_join!(self.get(), self.get())?;
        Ok(power.map(|power| self.view(power, agent, node.clone())).ok_or(node))
    }

    /// From live reads. Returns how long to wait.
    async fn take_step(&mut self) -> Result<Duration, ApiError> {
        let cluster = self.context.cluster;
        let mut view = match self.read_objects().await? {
            Ok(view) => view,
            Err(node) => {
                if let Some(write) = node.as_deref().and_then(cycle::untaint) {
                    self.write_node(write).await?;
                }
                return Ok(RETRY_REFUSED_RESET_AFTER);
            }
        };
        match view.power.cycle().map(|cycle| cycle.stage) {
            Some(PowerStage::Off) => view.pods = self.pods().await?,
            Some(PowerStage::Detaching) => view.volumes = self.volumes().await?,
            _ => {}
        }
        view.machine = self.read_machine(&view).await;
        view.now = Timestamp::now();
        match cycle::next(&view) {
            PowerStep::Record(status) => drop(self.record(&view, &status).await?),
            PowerStep::Finalizer(write) => {
                let power: NodePower = cluster.write(write).await?;
                (!power.is_terminating()).then(|| self.context.caches.powers.remember(power));
            }
            PowerStep::Taint(write) => {
                let written = self.write_node(write).await;
                self.note_write(written)?;
            }
            PowerStep::Untaint(write) => self.write_node(write).await?,
            PowerStep::DeletePods(pods, status) => {
                let deletions = stream::iter(&pods).map(|pod| cluster.write::<()>(Write::delete_at_once(&**pod)));
                let results: Vec<_> = deletions.buffered(DELETIONS_AT_ONCE).collect().await;
                let refusal = results.into_iter().filter_map(Result::err).find(|error| !error.is_conflict());
                self.note_write(refusal.map_or(Ok(()), Err))?;
                self.record(&view, &status).await?;
            }
            PowerStep::Reset(reset) => self.reset(reset, view).await?,
            wait @ PowerStep::Wait(_) => return Ok(self.wait_after(&view, wait)),
        }
        Ok(Duration::ZERO)
    }

    /// The machine's controller may have taken seconds to answer, so all else is read again, and the Lease too.
    async fn reset(&mut self, reset: Reset, before: PowerView) -> Result<(), ApiError> {
        let began = Instant::now();
        let (view, is_leader) = futures::try_join!(self.read_objects(), self.context.election.is_held())?;
        let Some(view) = view.ok().filter(|view| view.power.spec == before.power.spec) else { return Ok(()) };
        let view = PowerView { machine: before.machine, ..view };
        let is_due = matches!(cycle::next(&view), PowerStep::Reset(again) if again == reset);
        let Some((cycle, (.., executor))) = view.power.cycle().zip(self.executor.as_mut()) else { return Ok(()) };
        if !is_leader || !is_due || began.elapsed() > READS_HOLD_FOR {
            tokio::time::sleep(Duration::from_millis(200)).await;
            return Ok(());
        }
        tracing::info!(?reset, turn = cycle.turn, "resetting the machine");
        let error = executor.reset(reset).await.err();
        self.last_reset_at = Instant::now();
        let again_at = self.last_reset_at + if error.is_some() { RETRY_REFUSED_RESET_AFTER } else { RESET_AGAIN_AFTER };
        self.last_reset = Some(LastReset { reset, turn: cycle.turn.clone(), again_at, error });
        Ok(())
    }

    fn note_write(&mut self, result: Result<(), ApiError>) -> Result<(), ApiError> {
        self.write_error =
            result.as_ref().err().filter(|error| !error.is_conflict()).map(|it| clip(&it.to_string(), 512));
        result
    }

    async fn write_node(&self, write: Write) -> Result<(), ApiError> {
        self.context.cluster.write(write).await.map(|node| self.context.caches.nodes.remember(node))
    }

    async fn record(&self, view: &PowerView, status: &NodePowerStatus) -> Result<Arc<NodePower>, ApiError> {
        let PowerContext { cluster, caches, recorder, .. } = self.context;
        let written: NodePower = cluster.write(Write::status_of(&*view.power, status)).await?;
        let events = status::events(&view.power, &written, view.node.as_deref().map(Meta::uid));
        events.into_iter().for_each(|event| recorder.record(event));
        caches.powers.remember(written.clone());
        Ok(written.into())
    }

    async fn pods(&self) -> Result<Vec<Arc<Pod>>, ApiError> {
        self.context.cluster.list(&ResourceRef::all::<Pod>().with_field("spec.nodeName", self.name)).await
    }

    /// They cannot be listed by node, so all are listed only to confirm that none is left.
    async fn volumes(&self) -> Result<Vec<String>, ApiError> {
        let PowerContext { cluster, caches, .. } = self.context;
        let mut staying = Vec::new();
        for pod in self.pods().await?.iter().filter(|pod| pod.is_active()) {
            for claim in pod.claims() {
                let target = ResourceRef::all::<PersistentVolumeClaim>().within(pod.namespace()).named(&claim);
                staying
                    .extend(cluster.get::<PersistentVolumeClaim>(&target).await?.and_then(|it| it.spec?.volume_name));
            }
        }
        let leaving = |attachments: Vec<Arc<Attachment>>| {
            let here = attachments.iter().filter(|attachment| attachment.spec.node_name == self.name);
            let volumes =
                here.map(|it| it.spec.source.persistent_volume_name.as_deref().unwrap_or(it.name()).to_owned());
            Vec::from_iter(volumes.filter(|volume| !staying.contains(volume)))
        };
        match leaving(caches.attachments.by_index(self.name)) {
            cached if !cached.is_empty() && caches.attachments.is_current() => Ok(cached),
            _ => cluster.list(&ResourceRef::all::<Attachment>()).await.map(leaving),
        }
    }
}
