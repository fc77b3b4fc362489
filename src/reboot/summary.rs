//! Each policy's status, decided purely. What holds a whole fleet is said here, once.

use super::{
    holds::{self, Hold},
    intake::Chore,
    notices,
    policy::Policy,
    queue::{Entry, Place, Pool, Survey},
    reasons,
    roster::Headcount,
};
use crate::{
    api::{reboot_policy::RebootPolicyStatus, values::stored_time},
    cluster::conditions::Conditions,
    text::counted,
};

pub const IDLE: &str = "Idle";
pub const ROLLING: &str = "Rolling";
pub const WAITING: &str = "Waiting";

pub fn statuses<'a>(survey: &Survey<'a>, queue: &[Entry]) -> Vec<(&'a Policy, RebootPolicyStatus)> {
    let mut pools = survey.pools();
    let summarize = |policy: &'a Policy| {
        let entries: Vec<_> =
            queue.iter().filter(|entry| entry.standing.governor.policy.uid() == policy.uid()).collect();
        (policy, status(survey, policy, &pools.remove(policy.uid()).unwrap_or_default(), &entries))
    };
    survey.fleet.policies.declared.iter().map(summarize).collect()
}

pub fn chores(survey: &Survey, queue: &[Entry]) -> Vec<Chore> {
    let changed =
        statuses(survey, queue).into_iter().filter(|(policy, status)| policy.source.status.as_ref() != Some(status));
    let report = |(policy, status): (&Policy, _)| Chore::ReportPolicy {
        notice: notices::for_policy(&policy.source, &status),
        policy: policy.source.clone(),
        status: Box::new(status),
    };
    changed.map(report).collect()
}

fn status(survey: &Survey, policy: &Policy, pool: &Pool, entries: &[&Entry]) -> RebootPolicyStatus {
    let (ledger, now) = (&survey.fleet.ledger, survey.now);
    let Headcount { nodes, need_reboot } = pool.headcount;
    let (state, message) = match fleet_hold(survey, policy, entries) {
        Some(hold) => (hold.reason, hold.message),
        None if !pool.in_turn.is_empty() || entries.iter().any(|entry| entry.place.is_at_the_front()) => {
            (ROLLING, "turns are under way".into())
        }
        None if need_reboot > 0 || !entries.is_empty() => {
            (WAITING, "each node that waits has a reason of its own".into())
        }
        None => (IDLE, format!("governs {}; no reboot is due", counted(nodes, "node"))),
    };

    let generation = policy.source.metadata.generation;
    let before = policy.source.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = Conditions { before, generation, now };
    let (stalled, halt) = (!policy.faults.is_empty(), holds::halt(policy, ledger, None));
    let conditions = vec![
        conditions.make("Ready", !stalled && halt.is_none(), state, &message),
        conditions.make("Stalled", stalled, if stalled { "InvalidSpec" } else { "Valid" }, &policy.faults.join("; ")),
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
        in_turn: pool.in_turn.len() as i32,
        failures: ledger.failures_under(policy.uid()).count() as i32,
        next_window: policy.calendar.next_open(now).filter(|opens| *opens > now && !stalled).map(stored_time),
        gates: survey.gates(policy),
        conditions,
    }
}

/// A closed calendar or a spent budget is worth a word only while somebody waits for it.
fn fleet_hold(survey: &Survey, policy: &Policy, entries: &[&Entry]) -> Option<Hold> {
    let lasting = holds::on_policy(policy, &survey.fleet.ledger, None, survey.now)
        .filter(|hold| ![reasons::FROZEN, reasons::OUTSIDE_WINDOW].contains(&hold.reason));
    lasting.or_else(|| {
        entries.iter().find_map(|entry| match &entry.place {
            Place::Held(hold) if hold.fleet_wide => Some(hold.clone()),
            _ => None,
        })
    })
}
