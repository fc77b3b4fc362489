//! Each policy's status, decided purely. What blocks a whole fleet is said here, once.

use keelson_api::{NodeReboot, node_reboot::Phase, reboot_policy::RebootPolicyStatus, values::stored_time};

use super::{
    blockers::{self, Blocker},
    events,
    fleet::NodeCounts,
    pass::{Pass, Pool},
    queue::{QueueEntry, QueueState},
    roll_order::RollOrder,
    tasks::Housekeeping,
};
use crate::{
    cluster::conditions::Conditions,
    reboot::model::{policy::Policy, reasons::Reason},
    text::counted,
};

pub fn statuses<'a>(pass: &Pass<'a>, queue: &[QueueEntry]) -> Vec<(&'a Policy, RebootPolicyStatus)> {
    let (mut pools, order) = (pass.pools(), RollOrder::new(pass));
    let summarize = |policy: &'a Policy| {
        let entries: Vec<_> =
            queue.iter().filter(|entry| entry.node_state.policy_match.policy.uid() == policy.uid()).collect();
        (policy, status(pass, policy, &pools.remove(policy.uid()).unwrap_or_default(), &entries, &order))
    };
    pass.fleet.policies.declared.iter().map(summarize).collect()
}

pub fn housekeeping(pass: &Pass, queue: &[QueueEntry]) -> Vec<Housekeeping> {
    let changed =
        statuses(pass, queue).into_iter().filter(|(policy, status)| policy.source.status.as_ref() != Some(status));
    let report = |(policy, status): (&Policy, _)| Housekeeping::ReportPolicy {
        event: events::for_policy(&policy.source, &status),
        policy: policy.source.clone(),
        status: Box::new(status),
    };
    changed.map(report).collect()
}

fn status(pass: &Pass, policy: &Policy, pool: &Pool, entries: &[&QueueEntry], order: &RollOrder) -> RebootPolicyStatus {
    let (ledger, now) = (&pass.fleet.ledger, pass.now);
    let NodeCounts { nodes, need_reboot, need_upgrade } = pool.counts;
    let is_starting = entries.iter().any(|entry| entry.state.is_at_the_front());
    let stuck = stuck_turns(pass, pool).filter(|_| !is_starting);
    let is_awaited = |other: &Policy| other.after.iter().any(|(name, _)| Some(name.as_str()) == policy.name());
    let (state, message) = match fleet_blocker(pass, policy, entries).or(stuck) {
        Some(blocker) => (blocker.reason, blocker.message),
        None if !pool.in_turn.is_empty() || pool.undrained > 0 || is_starting => {
            (Reason::Rolling, "nodes are being drained or rebooted".into())
        }
        None if need_reboot + need_upgrade > 0 || !entries.is_empty() => {
            (Reason::Waiting, "nodes are waiting, each for a reason of its own; `keelson status` lists them".into())
        }
        None => (Reason::Idle, format!("governs {}; no reboot is due", counted(nodes, "node"))),
    };

    let generation = policy.source.metadata.generation;
    let before = policy.source.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = Conditions { before, generation, now };
    let (stalled, halt) = (!policy.errors.is_empty(), blockers::halt(policy, ledger, None));
    let conditions = vec![
        conditions.make("Ready", !stalled && halt.is_none(), state.into(), &message),
        conditions.make("Stalled", stalled, if stalled { "InvalidSpec" } else { "Valid" }, &policy.errors.join("; ")),
        match halt {
            Some(halt) => conditions.make("Halted", true, "TooManyFailures", &halt.message),
            None => conditions.make("Halted", false, "BelowMaxFailures", ""),
        },
    ];
    RebootPolicyStatus {
        observed_generation: generation,
        state: state.into(),
        message,
        nodes: nodes as i32,
        need_reboot: need_reboot as i32,
        in_turn: (pool.in_turn.len() + pool.undrained) as i32,
        unhealthy: policy.repair.as_ref().map(|_| pass.health.unhealthy(policy).nodes as i32),
        failures: ledger.failures_under(policy.uid()).count() as i32,
        next_window: policy.calendar.next_open(now).filter(|opens| *opens > now && !stalled).map(stored_time),
        gates: pass.gates(policy),
        last_turn_ended_at: pass
            .fleet
            .policies
            .declared
            .iter()
            .any(is_awaited)
            .then(|| pass.last_change(policy))
            .flatten()
            .map(stored_time),
        canaries: order.rolls(policy).into(),
        conditions,
    }
}

/// A closed calendar or a reached limit is worth a word only while somebody waits for it.
fn fleet_blocker(pass: &Pass, policy: &Policy, entries: &[&QueueEntry]) -> Option<Blocker> {
    let lasting = blockers::on_policy(policy, &pass.fleet.ledger, None, pass.now)
        .filter(|blocker| ![Reason::Frozen, Reason::OutsideWindow].contains(&blocker.reason));
    let too_many = pass.health.too_many_unhealthy(policy);
    // An observer is to learn what would hold its repairs back.
    let lasting = lasting.filter(|it| too_many.is_none() || it.reason != Reason::Observing);
    lasting.or(too_many).or_else(|| {
        entries.iter().find_map(|entry| match &entry.state {
            QueueState::Held(blocker) if blocker.fleet_wide => Some(blocker.clone()),
            _ => None,
        })
    })
}

/// Whether the turn waits for a person, or for something that may never come.
pub fn is_stuck(request: &NodeReboot) -> bool {
    use Reason::*;
    let reason = request.status.as_ref().and_then(|status| Reason::of(&status.reason));
    let lasting = [
        EvictionBlocked,
        SurgeTimedOut,
        CannotObserve,
        ShutdownInhibited,
        CannotReboot,
        NodeNotReady,
        ControlPlaneQuorum,
    ];
    matches!(request.phase(), Phase::Drained | Phase::Failed) || reason.is_some_and(|reason| lasting.contains(&reason))
}

/// `None` unless the policy has turns, and none of them moves.
fn stuck_turns(pass: &Pass, pool: &Pool) -> Option<Blocker> {
    let is_its = |request: &&NodeReboot| request.turn().is_some() && pool.in_turn.contains(&*request.spec.node_name);
    let stuck = Vec::from_iter(pass.fleet.requests.iter().map(AsRef::as_ref).filter(is_its).filter(|it| is_stuck(it)));
    let first = stuck.first().filter(|_| stuck.len() == pool.in_turn.len())?;
    let (node, reason) = (&first.spec.node_name, &first.status.as_ref()?.reason);
    let message = format!("no turn moves: that of {node} is at {reason}; `keelson why node/{node}` says what to do");
    Some(Blocker::node(Reason::Blocked, message))
}
