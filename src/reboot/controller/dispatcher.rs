//! The leader's loop: make a pass over the fleet when it changes, give slots, do the housekeeping, and keep a worker on every busy node.
//!
//! Everything that writes runs inside this one future, so dropping it stops all writing at once.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use futures::StreamExt;
use jiff::Timestamp;
use keelson_api::reboot_gates::Gate;
use tokio::time::Instant;

use super::{
    contention::Contention, context::RebootContext, gate_watch::GateWatch, reads, silencer::Silencer, tasks::Tasks,
    worker, writes,
};
use crate::{
    cluster::{ApiError, meta::Meta, random_id, rate_limit::RateLimit},
    reboot::{
        model::{
            ledger::{self, Ledger},
            reasons::Reason,
        },
        schedule::{
            actions::{self, Actions, FleetContext},
            events,
            fleet::Fleet,
            gates::is_polled,
            idle_nodes::IdleNodes,
            pass::Pass,
            pdb_usage::{self, PdbUsage},
            queue::{QueueEntry, QueueState},
            silences,
            tasks::Housekeeping,
        },
    },
};

pub const CALLS_AT_ONCE: usize = 32;
/// Few, so that the housekeeping of a whole fleet leaves the API server to the turns.
const HOUSEKEEPING_AT_ONCE: usize = 8;
/// Calendars follow the wall clock, which can be set while a timer runs. History ages too.
const FULL_PASS_EVERY: Duration = Duration::from_secs(60);
/// After a pass, changes gather for this many times as long as it took.
const PAUSE_FACTOR: u32 = 3;
/// Turns that all began together would share the API server, so that each took as long as all of them, in every wave.
const STARTS_AT_ONCE: u32 = 10;
const START_EVERY: Duration = Duration::from_millis(200);
const LEDGER: &str = "ledger";

type PdbUsages = Rc<RefCell<BTreeMap<String, Arc<PdbUsage>>>>;

/// What one term as leader keeps between passes. Any of it can be lost.
struct Dispatcher<'a> {
    context: &'a RebootContext<'a>,
    idle_nodes: IdleNodes,
    began: Instant,
    next_full_pass: Instant,
    starts: RateLimit,
    /// The latest pass's tasks that have not begun.
    backlog: std::vec::IntoIter<Housekeeping>,
    housekeeping: Tasks<'a>,
    /// Counts of pods, and the giving of slots.
    queue_tasks: Tasks<'a>,
    workers: Tasks<'a>,
    gates: GateWatch<'a>,
    silencer: Silencer<'a>,
    pdb_usages: PdbUsages,
    contention: Rc<RefCell<Contention>>,
    was_busy: BTreeSet<String>,
    last_ledger: Ledger,
}

pub async fn run(context: &RebootContext<'_>) -> std::convert::Infallible {
    let (mut changes, mut rights) = (context.watches.wakeups.signal.subscribe(), context.missing_rights.clone());
    let mut dispatcher = Dispatcher::new(context);
    let (mut due, mut paused_until) = (Instant::now(), Instant::now());
    loop {
        let began = Instant::now();
        if due.max(paused_until) <= began {
            changes.mark_unchanged();
            due = dispatcher.pass(rights.borrow_and_update().clone());
            // A timer is no finer than a millisecond, and a small fleet's pass takes far less.
            paused_until = Some(began.elapsed())
                .filter(|took| took.as_millis() > 0)
                .map_or(began, |took| Instant::now() + took * PAUSE_FACTOR);
        }
        dispatcher.start_housekeeping();
        let Dispatcher { housekeeping, queue_tasks, workers, gates, silencer, .. } = &mut dispatcher;
        tokio::select! {
            _ = changes.changed() => {}
            Ok(()) = rights.changed() => {}
            Some((key, result)) = housekeeping.running.next() => housekeeping.finish(context, key, result),
            Some((key, result)) = queue_tasks.running.next() => queue_tasks.finish(context, key, result),
            Some((key, result)) = workers.running.next() => workers.finish(context, key, result),
            Some(()) = gates.tasks.next() => {}
            Some(()) = silencer.tasks.next() => {}
            () = tokio::time::sleep_until(due.max(paused_until)) => {}
        }
        due = due.min(Instant::now());
    }
}

impl<'a> Dispatcher<'a> {
    fn new(context: &'a RebootContext<'a>) -> Self {
        let (idle_nodes, backlog, housekeeping, queue_tasks, workers, gates, pdb_usages, was_busy, last_ledger) =
            Default::default();
        let (began, starts) = (Instant::now(), RateLimit::new(STARTS_AT_ONCE, START_EVERY));
        Self {
            context,
            idle_nodes,
            began,
            next_full_pass: began,
            starts,
            backlog,
            housekeeping,
            queue_tasks,
            workers,
            gates,
            silencer: Silencer::default(),
            pdb_usages,
            contention: Rc::default(),
            was_busy,
            last_ledger,
        }
    }

    /// Returns when the next is due, if nothing changes before.
    fn pass(&mut self, missing_rights: Option<String>) -> Instant {
        let (watches, began) = (self.context.watches, Instant::now());
        self.backlog = Default::default();
        if !watches.fleet_is_current()
            || !watches.static_pods.has_tried()
            || !watches.other_tools.keep_up()
            || !watches.keep_up_with_upgrades()
        {
            return began + FULL_PASS_EVERY;
        }
        match watches.wakeups.collect().filter(|_| began < self.next_full_pass) {
            Some(changed) => changed.iter().for_each(|node| self.idle_nodes.wake(node)),
            None => {
                (self.idle_nodes, self.next_full_pass) = (IdleNodes::default(), began + FULL_PASS_EVERY);
                self.contention.borrow_mut().forget_old(self.began.elapsed());
            }
        }
        let fleet = self.idle_nodes.fleet(watches, watches.policies(), watches.upgrades.parsed(), watches.ledger());
        let other_tools = watches.other_tools.on(fleet.nodes.keys());
        let (surged, static_pods) = (watches.surged.all(), watches.static_pods.all());
        let fleet = self.complete(Fleet {
            contact: self.context.contact(),
            missing_rights,
            other_tools,
            surged,
            static_pods,
            ..fleet
        });
        self.update_workers(&fleet);
        self.silencer.keep(self.context, silences::wanted(&fleet));

        let retries = [self.housekeeping.next_retry(), self.queue_tasks.next_retry()];
        let pass = Pass::new(&fleet, Timestamp::now());
        let queue = pass.queue();
        let has_postponed = self.dispatch(&pass, &queue);
        let change = pass.next_change_of(&queue).map(|change| change.duration_since(pass.now).unsigned_abs());
        let waits = change.into_iter().chain(has_postponed.then_some(START_EVERY));
        let timers = waits.map(|wait| Instant::now() + wait.min(FULL_PASS_EVERY));
        timers.chain(retries.into_iter().flatten()).fold(self.next_full_pass, Instant::min)
    }

    /// Adds what no cache holds: gates and counts of pods.
    fn complete(&mut self, mut fleet: Fleet) -> Fleet {
        let busy: BTreeSet<String> = fleet.busy_nodes().into_keys().map(Into::into).collect();
        for node in self.was_busy.difference(&busy) {
            let node = self.context.watches.nodes.get(node);
            self.gates.turn_ended(fleet.policies.governing(node.as_deref()).policy.uid());
        }
        actions::forget_old(&mut self.pdb_usages.borrow_mut(), &fleet, &busy, &self.was_busy);
        self.was_busy = busy;
        self.gates.keep_only(gates_of(&fleet));
        (fleet.gates, fleet.pdb_usages) = (self.gates.states(), self.pdb_usages.borrow().clone());
        fleet
    }

    fn update_workers(&mut self, fleet: &Fleet) {
        let (wakeups, fleet_context) = (&self.context.watches.wakeups, FleetContext::of(fleet));
        let concerns_all = fleet_context.differs_for_turns(&self.context.fleet_context.borrow());
        self.context.fleet_context.replace(fleet_context);
        let earlier = std::mem::replace(&mut self.last_ledger, fleet.ledger.clone());
        let moved = fleet.ledger.nodes_changed_since(&earlier);
        moved.iter().for_each(|node| wakeups.wake_worker(node));
        wakeups.wake_workers(|interest| concerns_all || (interest.follows_other_turns && !moved.is_empty()));
    }

    /// Returns whether something was left for later.
    fn dispatch(&mut self, pass: &Pass, queue: &[QueueEntry]) -> bool {
        let context = self.context;
        let is_contested = |task: &Housekeeping| {
            task.contestable().is_some_and(|(node, what, content)| {
                self.contention.borrow().is_contested(&format!("{what} {}", node.uid()), &content, self.began.elapsed())
            })
        };
        let is_failing = |task: &Housekeeping| self.housekeeping.is_failing(&task.key()) || is_contested(task);
        let mut is_paced = false;
        let new_turn = || {
            is_paced = self.queue_tasks.keys.contains(LEDGER) || !self.starts.allows((), self.began.elapsed());
            (!is_paced).then(random_id)
        };
        let Actions { workers, mut housekeeping, slots, forgotten } = Actions::of(pass, queue, is_failing, new_turn);
        housekeeping.retain(|task| !is_contested(task));
        // Thousands that keep failing must not keep the others from their turn.
        housekeeping.sort_by_cached_key(is_failing);
        self.idle_nodes.set_aside(pass, housekeeping.iter());
        for name in workers {
            self.workers.start(name.clone(), async move {
                worker::run(context, &name).await;
                Ok(true)
            });
        }
        self.keep_gates(pass, queue);
        for node in pass.to_count(queue) {
            self.queue_tasks
                .start(format!("pdb-usage/{node}"), count_pdb_usage(context, node.into(), self.pdb_usages.clone()));
        }
        if !slots.is_empty() || !forgotten.is_empty() {
            let seen = pass.fleet.ledger.clone();
            self.queue_tasks.start(LEDGER.into(), async move {
                let _lock = context.ledger_writes.lock().await;
                let write = ledger::amend_ledger(&seen, &context.watches.ledger(), slots, &forgotten);
                context.absorb(Ok((writes::send(context.cluster, write).await?, Vec::new())))
            });
        }

        let (all, is_crowded) = (housekeeping.len(), context.recorder.is_crowded());
        housekeeping.retain(|task| !(is_crowded && task.is_for_events()));
        let has_postponed = housekeeping.len() < all || is_paced;
        housekeeping.retain(|task| !self.housekeeping.keys.contains(&task.key()));
        self.backlog = housekeeping.into_iter();
        has_postponed
    }

    fn start_housekeeping(&mut self) {
        let context = self.context;
        while self.housekeeping.keys.len() < HOUSEKEEPING_AT_ONCE
            && let Some(task) = self.backlog.next()
        {
            let (contention, began) = (self.contention.clone(), self.began);
            self.housekeeping.start(task.key(), async move {
                let contestable = task.contestable().map(|(node, what, content)| (node.clone(), what, content));
                let is_shown = context.do_housekeeping(task).await?;
                if let Some((node, what, content)) = contestable
                    && contention.borrow_mut().note(&format!("{what} {}", node.uid()), content, began.elapsed())
                {
                    context.recorder.record(events::marks_undone(&node, what, "stops putting that back for an hour"));
                }
                Ok(is_shown)
            });
        }
    }

    fn keep_gates(&mut self, pass: &Pass, queue: &[QueueEntry]) {
        let is_at_a_gate = |entry: &&QueueEntry| {
            entry.state.is_at_the_front()
                || matches!(&entry.state, QueueState::Held(blocker) if blocker.reason == Reason::GateClosed)
        };
        let awaited: BTreeSet<_> =
            queue.iter().filter(is_at_a_gate).map(|entry| entry.node_state.policy_match.policy.uid()).collect();
        let wanted = gates_of(pass.fleet).filter(|(policy, gate)| !is_polled(gate) || awaited.contains(policy));
        self.gates.keep_only(wanted.clone());
        wanted.for_each(|(policy, gate)| self.gates.keep(self.context, policy, gate));
    }
}

fn gates_of(fleet: &Fleet) -> impl Iterator<Item = (&str, &Gate)> + Clone {
    fleet.policies.declared.iter().flat_map(|policy| policy.gates.iter().map(|(gate, _)| (policy.uid(), gate)))
}

/// Pods that cannot be listed count as none here. The turn then says what it cannot observe.
async fn count_pdb_usage(context: &RebootContext<'_>, node: String, pdb_usages: PdbUsages) -> Result<bool, ApiError> {
    let pods = reads::pods_on(context.cluster, &node).await.unwrap_or_default();
    let pdbs = pdb_usage::pdbs_in_namespaces_of(&pods, |namespace| context.watches.pdbs.by_index(namespace));
    let usage = PdbUsage { taken: Some(Timestamp::now()), ..PdbUsage::of(&pods, &pdbs, context.pod.as_deref()) };
    pdb_usages.borrow_mut().insert(node, Arc::new(usage));
    Ok(true)
}
