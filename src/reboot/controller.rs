//! The leader's loop: survey the fleet when it changes, give slots, do chores, and keep a worker on every busy node.
//!
//! Everything that writes runs inside this one future, so dropping it stops all writing at once.

use std::{
    cell::{OnceCell, RefCell},
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use jiff::Timestamp;
use tokio::{sync::watch, time::Instant};

use super::{
    census::{self, Census},
    fleet::Fleet,
    gatekeeper::Gatekeeper,
    intake,
    jobs::Jobs,
    metrics::RebootMetrics,
    queue::{Entry, Place, Survey},
    reasons, steering, summary,
    turn::Step,
    watches::Watches,
    worker,
    writes::{self, Written},
};
use crate::{
    api::{marks, reboot_gates::Gate, reboot_ledger::Slot},
    cluster::{
        ApiError, Cluster, discovery::Directory, events::Recorder, http::Http, lease::ServiceClock,
        metrics::ControllerMetrics, random_id, stored::Stored,
    },
};

const CHORES_AT_ONCE: usize = 16;
/// Calendars follow the wall clock, which can be set while a timer runs.
const LONGEST_NAP: Duration = Duration::from_secs(60);
const LEDGER: &str = "ledger";

pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub directory: Directory,
    pub watches: &'a Watches,
    pub recorder: &'a Recorder,
    pub metrics: &'a ControllerMetrics,
    pub reboot_metrics: &'a RebootMetrics,
    pub namespace: &'a str,
    pub clock: ServiceClock,
    /// The name of this replica's pod.
    pub pod: Option<String>,
    /// Made when a gate first needs it.
    pub http: OnceCell<Http>,
    /// Held from the live look at a Deployment until its pod is detached, so that two nodes do not both surge it.
    pub surging: tokio::sync::Mutex<()>,
    pub missing_rights: watch::Receiver<Option<String>>,
}

impl Context<'_> {
    pub(super) async fn take(&self, step: &Step) -> Result<(), ApiError> {
        self.absorb(writes::step(self.cluster, step).await)?;
        if let Step::Report { request, status } = step {
            self.reboot_metrics.count_outcome(request, status);
        }
        Ok(())
    }

    /// Returns whether the caches now show the write.
    fn absorb(&self, outcome: writes::Outcome) -> Result<bool, ApiError> {
        let (written, notices) = outcome?;
        notices.into_iter().for_each(|notice| self.recorder.record(notice));
        match written {
            Written::Nothing => return Ok(false),
            Written::Node(node) => self.watches.nodes.remember(*node),
            Written::Surged(pod) => self.watches.surged.remember(*pod),
            Written::Agent(agent) => self.watches.agents.remember(*agent),
            Written::Request(request) => self.watches.requests.remember(*request),
            Written::Policy(policy) => self.watches.policies.remember(*policy),
            Written::Ledger(ledger) => self.watches.ledger.remember(*ledger),
        }
        Ok(true)
    }
}

type Censuses = Rc<RefCell<BTreeMap<String, Arc<Census>>>>;

/// What one spell of leadership keeps between surveys. Any of it can be lost.
struct Dispatcher<'a> {
    context: &'a Context<'a>,
    chores: Jobs<'a>,
    workers: Jobs<'a>,
    gates: Gatekeeper<'a>,
    censuses: Censuses,
    was_busy: BTreeSet<String>,
}

pub async fn run(context: &Context<'_>) -> std::convert::Infallible {
    let (mut changes, mut rights) = (context.watches.fleet_bell.subscribe(), context.missing_rights.clone());
    let (chores, workers, gates, censuses, was_busy) = Default::default();
    let mut dispatcher = Dispatcher { context, chores, workers, gates, censuses, was_busy };
    loop {
        changes.mark_unchanged();
        let mut wake = Instant::now() + LONGEST_NAP;
        let retry = dispatcher.chores.next_retry();
        if context.watches.fleet_is_current() {
            let fleet = dispatcher.complete(context.watches.fleet(rights.borrow_and_update().clone()));
            let survey = Survey::new(&fleet, Timestamp::now());
            dispatcher.dispatch(&survey);
            if let Some(change) = survey.next_change() {
                wake = wake.min(Instant::now() + change.duration_since(survey.now).unsigned_abs().min(LONGEST_NAP));
            }
        }
        let Dispatcher { chores, workers, gates, .. } = &mut dispatcher;
        tokio::select! {
            _ = changes.changed() => {}
            Ok(()) = rights.changed() => {}
            Some((key, result)) = chores.running.next() => chores.finish(context, key, result),
            Some((key, result)) = workers.running.next() => workers.finish(context, key, result),
            Some(()) = gates.tasks.next() => {}
            () = tokio::time::sleep_until(retry.map_or(wake, |retry| retry.min(wake))) => {}
        }
    }
}

impl<'a> Dispatcher<'a> {
    /// Adds what no cache holds: gates and censuses.
    fn complete(&mut self, mut fleet: Fleet) -> Fleet {
        let busy: BTreeSet<String> = fleet.busy_nodes().into_keys().map(Into::into).collect();
        for node in self.was_busy.difference(&busy) {
            self.gates.turn_ended(fleet.policies.governing(fleet.nodes.get(node).map(Arc::as_ref)).policy.uid());
        }
        let waiting: BTreeSet<_> = fleet
            .requests
            .iter()
            .filter(|request| request.is_waiting())
            .map(|request| &request.spec.node_name)
            .collect();
        self.censuses
            .borrow_mut()
            .retain(|node, _| busy.contains(node) || (waiting.contains(node) && !self.was_busy.contains(node)));
        self.was_busy = busy;
        self.gates.keep_only(gates_of(&fleet));
        (fleet.gates, fleet.censuses) = (self.gates.readings(), self.censuses.borrow().clone());
        fleet
    }

    fn dispatch(&mut self, survey: &Survey) {
        let (context, queue) = (self.context, survey.queue());
        self.start_workers(survey);
        self.keep_gates(survey, &queue);
        for node in survey.to_count(&queue) {
            self.chores.start(format!("census/{node}"), take_census(context, node.into(), self.censuses.clone()));
        }

        let mut chores =
            [summary::chores(survey, &queue), steering::chores(survey, &queue), intake::chores(survey, &queue)]
                .into_iter()
                .flatten()
                .collect::<Vec<_>>();
        chores.sort_by_key(|chore| !chore.comes_before_turns());
        let is_early = chores.iter().any(|chore| chore.comes_before_turns() && !self.chores.is_failing(&chore.key()));
        let starting = queue.iter().filter(|entry| matches!(entry.place, Place::Starts) && !is_early);
        let (slots, forgotten): (BTreeMap<_, _>, _) = (starting.map(slot).collect(), survey.moot_failures());
        if !slots.is_empty() || !forgotten.is_empty() {
            let seen = survey.fleet.ledger.clone();
            self.chores.start(LEDGER.into(), async move {
                context.absorb(writes::amend_ledger(context.cluster, &seen, slots, &forgotten).await)
            });
        }
        for chore in chores {
            if self.chores.keys.len() >= CHORES_AT_ONCE {
                break;
            }
            self.chores.start(chore.key(), async move { context.absorb(writes::chore(context.cluster, chore).await) });
        }
    }

    fn start_workers(&mut self, survey: &Survey) {
        let (context, fleet) = (self.context, survey.fleet);
        let unfinished = fleet.requests.iter().filter(|request| {
            request.is_obstructed() || marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER)
        });
        let others = unfinished.map(|request| request.spec.node_name.as_str()).chain(fleet.nodes_with_surges());
        for name in survey.busy.keys().copied().chain(others).map(String::from) {
            self.workers.start(name.clone(), async move {
                worker::run(context, &name).await;
                Ok(true)
            });
        }
    }

    fn keep_gates(&mut self, survey: &Survey, queue: &[Entry]) {
        let is_at_a_gate = |entry: &&Entry| {
            entry.place.is_at_the_front()
                || matches!(&entry.place, Place::Held(hold) if hold.reason == reasons::GATE_CLOSED)
        };
        let awaited: BTreeSet<_> =
            queue.iter().filter(is_at_a_gate).map(|entry| entry.standing.governor.policy.uid()).collect();
        let wanted =
            gates_of(survey.fleet).filter(|(policy, gate)| gate.prometheus.is_none() || awaited.contains(policy));
        self.gates.keep_only(wanted.clone());
        wanted.for_each(|(policy, gate)| self.gates.keep(self.context, policy, gate));
    }
}

fn gates_of(fleet: &Fleet) -> impl Iterator<Item = (&str, &Gate)> + Clone {
    fleet.policies.declared.iter().flat_map(|policy| policy.gates.iter().map(|(gate, _)| (policy.uid(), gate)))
}

/// Pods that cannot be listed count as none here. The turn then says what it cannot observe.
async fn take_census(context: &Context<'_>, node: String, censuses: Censuses) -> Result<bool, ApiError> {
    let pods = census::pods_on(context.cluster, &node).await.unwrap_or_default();
    let budgets = census::budgets_beside(&pods, |namespace| context.watches.budgets.shelf(namespace));
    let census = Census { taken: Some(Timestamp::now()), ..Census::of(&pods, &budgets, context.pod.as_deref()) };
    censuses.borrow_mut().insert(node, Arc::new(census));
    Ok(true)
}

fn slot(Entry { request, standing, .. }: &Entry) -> (String, Slot) {
    let slot = Slot {
        turn: random_id(),
        node_name: standing.node.title().into(),
        request_uid: request.id().into(),
        policy_uid: standing.governor.policy.uid().into(),
        failed: false,
    };
    (standing.node.id().into(), slot)
}
