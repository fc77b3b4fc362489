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
    agenda::{Agenda, Surroundings},
    census::{self, Census},
    contention::Contention,
    fleet::{Fleet, Ledger},
    gatekeeper::Gatekeeper,
    intake::Chore,
    jobs::Jobs,
    metrics::RebootMetrics,
    notices,
    notifier::Notifier,
    patches,
    queue::{Entry, Place, Survey},
    reasons,
    roster::Roster,
    turn::Step,
    watches::Watches,
    worker,
    writes::{self, Written},
};
use crate::{
    api::reboot_gates::Gate,
    cluster::{
        ApiError, Cluster, discovery::Directory, events::Recorder, http::Http, lease::ServiceClock,
        metrics::ControllerMetrics, random_id, ration::Ration, stored::Stored,
    },
};

pub const CALLS_AT_ONCE: usize = 32;
/// Few, so that the chores of a whole fleet leave the API server to the turns.
const CHORES_AT_ONCE: usize = 8;
/// Calendars follow the wall clock, which can be set while a timer runs. History ages too.
const FULL_SURVEY_EVERY: Duration = Duration::from_secs(60);
/// After a survey, changes gather for this many times as long as it took.
const RESTS: u32 = 3;
/// Turns that all began together would share the API server, so that each took as long as all of them, in every wave.
const STARTS_AT_ONCE: u32 = 10;
const START_EVERY: Duration = Duration::from_millis(200);
const LEDGER: &str = "ledger";

pub struct Context<'a> {
    pub cluster: &'a Cluster,
    pub directory: Directory,
    pub watches: &'a Watches,
    pub recorder: &'a Recorder,
    pub notifier: Notifier,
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
    /// This replica's writes to the ledger take turns, so they never conflict with each other.
    pub ledger_writes: tokio::sync::Mutex<()>,
    pub surroundings: RefCell<Surroundings>,
    pub missing_rights: watch::Receiver<Option<String>>,
}

impl Context<'_> {
    pub(super) async fn take(&self, step: &Step) -> Result<(), ApiError> {
        let _alone = if matches!(step, Step::Settle { .. } | Step::Revoke { .. }) {
            Some(self.ledger_writes.lock().await)
        } else {
            None
        };
        self.absorb(writes::step(self.cluster, step).await)?;
        if let Step::Report { request, status, .. } = step {
            self.reboot_metrics.count_outcome(request, status);
        }
        Ok(())
    }

    /// Returns whether the caches now show the write.
    fn absorb(&self, outcome: writes::Outcome) -> Result<bool, ApiError> {
        let (written, notices) = outcome?;
        let (policy, node) = match &written {
            Written::Request(it) => (it.status.as_ref().and_then(|it| it.policy.as_ref()), Some(&*it.spec.node_name)),
            Written::Policy(policy) => (policy.metadata.name.as_ref(), None),
            _ => (None, None),
        };
        for notice in notices {
            policy.and_then(|name| self.watches.policies.get(name)).inspect(|it| self.notifier.tell(it, node, &notice));
            self.recorder.record(notice);
        }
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
    roster: Roster,
    began: Instant,
    next_full_survey: Instant,
    starts: Ration,
    /// The latest survey's chores that have not begun.
    backlog: std::vec::IntoIter<Chore>,
    chores: Jobs<'a>,
    /// Censuses, and the giving of slots.
    errands: Jobs<'a>,
    workers: Jobs<'a>,
    gates: Gatekeeper<'a>,
    censuses: Censuses,
    contention: Rc<RefCell<Contention>>,
    was_busy: BTreeSet<String>,
    last_ledger: Ledger,
}

pub async fn run(context: &Context<'_>) -> std::convert::Infallible {
    let (mut changes, mut rights) = (context.watches.news.bell.subscribe(), context.missing_rights.clone());
    let mut dispatcher = Dispatcher::new(context);
    let (mut due, mut rested) = (Instant::now(), Instant::now());
    loop {
        let began = Instant::now();
        if due.max(rested) <= began {
            changes.mark_unchanged();
            due = dispatcher.survey(rights.borrow_and_update().clone());
            // A timer is no finer than a millisecond, and a small fleet's survey takes far less.
            rested = Some(began.elapsed())
                .filter(|took| took.as_millis() > 0)
                .map_or(began, |took| Instant::now() + took * RESTS);
        }
        dispatcher.start_chores();
        let Dispatcher { chores, errands, workers, gates, .. } = &mut dispatcher;
        tokio::select! {
            _ = changes.changed() => {}
            Ok(()) = rights.changed() => {}
            Some((key, result)) = chores.running.next() => chores.finish(context, key, result),
            Some((key, result)) = errands.running.next() => errands.finish(context, key, result),
            Some((key, result)) = workers.running.next() => workers.finish(context, key, result),
            Some(()) = gates.tasks.next() => {}
            () = tokio::time::sleep_until(due.max(rested)) => {}
        }
        due = due.min(Instant::now());
    }
}

impl<'a> Dispatcher<'a> {
    fn new(context: &'a Context<'a>) -> Self {
        let (roster, backlog, chores, errands, workers, gates, censuses, was_busy, last_ledger) = Default::default();
        let (began, starts) = (Instant::now(), Ration::new(STARTS_AT_ONCE, START_EVERY));
        Self {
            context,
            roster,
            began,
            next_full_survey: began,
            starts,
            backlog,
            chores,
            errands,
            workers,
            gates,
            censuses,
            contention: Rc::default(),
            was_busy,
            last_ledger,
        }
    }

    /// Returns when the next is due, if nothing changes before.
    fn survey(&mut self, missing_rights: Option<String>) -> Instant {
        let (watches, began) = (self.context.watches, Instant::now());
        self.backlog = Default::default();
        if !watches.fleet_is_current() || !watches.static_pods.has_tried() || !watches.rivals.keep_up() {
            return began + FULL_SURVEY_EVERY;
        }
        match watches.news.collect().filter(|_| began < self.next_full_survey) {
            Some(changed) => changed.iter().for_each(|node| self.roster.wake(node)),
            None => {
                (self.roster, self.next_full_survey) = (Roster::default(), began + FULL_SURVEY_EVERY);
                self.contention.borrow_mut().forget_old(self.began.elapsed());
            }
        }
        let fleet = self.roster.fleet(watches, watches.policies(), watches.ledger());
        let rivals = watches.rivals.on(fleet.nodes.keys());
        let (surged, static_pods) = (watches.surged.all(), watches.static_pods.all());
        let fleet = self.complete(Fleet { missing_rights, rivals, surged, static_pods, ..fleet });
        self.brief_workers(&fleet);

        let retries = [self.chores.next_retry(), self.errands.next_retry()];
        let survey = Survey::new(&fleet, Timestamp::now());
        let is_put_off = self.dispatch(&survey);
        let change = survey.next_change().map(|change| change.duration_since(survey.now).unsigned_abs());
        let waits = change.into_iter().chain(is_put_off.then_some(START_EVERY));
        let timers = waits.map(|wait| Instant::now() + wait.min(FULL_SURVEY_EVERY));
        timers.chain(retries.into_iter().flatten()).fold(self.next_full_survey, Instant::min)
    }

    /// Adds what no cache holds: gates and censuses.
    fn complete(&mut self, mut fleet: Fleet) -> Fleet {
        let busy: BTreeSet<String> = fleet.busy_nodes().into_keys().map(Into::into).collect();
        for node in self.was_busy.difference(&busy) {
            let node = self.context.watches.nodes.get(node);
            self.gates.turn_ended(fleet.policies.governing(node.as_deref()).policy.uid());
        }
        census::forget_old(&mut self.censuses.borrow_mut(), &fleet, &busy, &self.was_busy);
        self.was_busy = busy;
        self.gates.keep_only(gates_of(&fleet));
        (fleet.gates, fleet.censuses) = (self.gates.readings(), self.censuses.borrow().clone());
        fleet
    }

    fn brief_workers(&mut self, fleet: &Fleet) {
        let (news, surroundings) = (&self.context.watches.news, Surroundings::of(fleet));
        let concerns_all = surroundings.matters_beside(&self.context.surroundings.borrow());
        self.context.surroundings.replace(surroundings);
        let earlier = std::mem::replace(&mut self.last_ledger, fleet.ledger.clone());
        let moved = fleet.ledger.nodes_changed_since(&earlier);
        moved.iter().for_each(|node| news.tell_worker(node));
        news.tell_workers(|interest| concerns_all || (interest.follows_other_turns && !moved.is_empty()));
    }

    /// Returns whether something was left for later.
    fn dispatch(&mut self, survey: &Survey) -> bool {
        let (context, queue) = (self.context, survey.queue());
        let is_contested = |chore: &Chore| {
            chore.contestable().is_some_and(|(node, what, content)| {
                self.contention.borrow().is_contested(&format!("{what} {}", node.id()), &content, self.began.elapsed())
            })
        };
        let is_failing = |chore: &Chore| self.chores.is_failing(&chore.key()) || is_contested(chore);
        let mut is_paced = false;
        let new_turn = || {
            is_paced = self.errands.keys.contains(LEDGER) || !self.starts.allows((), self.began.elapsed());
            (!is_paced).then(random_id)
        };
        let Agenda { workers, mut chores, slots, forgotten } = Agenda::of(survey, &queue, is_failing, new_turn);
        chores.retain(|chore| !is_contested(chore));
        // Thousands that keep failing must not keep the others from their turn.
        chores.sort_by_cached_key(is_failing);
        self.roster.dismiss(survey, chores.iter());
        for name in workers {
            self.workers.start(name.clone(), async move {
                worker::run(context, &name).await;
                Ok(true)
            });
        }
        self.keep_gates(survey, &queue);
        for node in survey.to_count(&queue) {
            self.errands.start(format!("census/{node}"), take_census(context, node.into(), self.censuses.clone()));
        }
        if !slots.is_empty() || !forgotten.is_empty() {
            let seen = survey.fleet.ledger.clone();
            self.errands.start(LEDGER.into(), async move {
                let _alone = context.ledger_writes.lock().await;
                let write = patches::amend_ledger(&seen, &context.watches.ledger(), slots, &forgotten);
                context.absorb(Ok((writes::send(context.cluster, write).await?, Vec::new())))
            });
        }

        // An announcement is only for its Event, which a full queue would drop.
        let (all, is_crowded) = (chores.len(), context.recorder.is_crowded());
        chores.retain(|chore| !(is_crowded && matches!(chore, Chore::Announce { .. })));
        let is_put_off = chores.len() < all || is_paced;
        chores.retain(|chore| !self.chores.keys.contains(&chore.key()));
        self.backlog = chores.into_iter();
        is_put_off
    }

    fn start_chores(&mut self) {
        let context = self.context;
        while self.chores.keys.len() < CHORES_AT_ONCE
            && let Some(chore) = self.backlog.next()
        {
            let (contention, began) = (self.contention.clone(), self.began);
            self.chores.start(chore.key(), async move {
                let contestable = chore.contestable().map(|(node, what, content)| (node.clone(), what, content));
                let is_shown = context.absorb(writes::chore(context.cluster, chore).await)?;
                if let Some((node, what, content)) = contestable
                    && contention.borrow_mut().note(&format!("{what} {}", node.id()), content, began.elapsed())
                {
                    context.recorder.record(notices::marks_undone(&node, what, "does without for an hour"));
                }
                Ok(is_shown)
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
