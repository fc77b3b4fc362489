//! When a node's workloads are told of its turn, and how long the turn then waits. Pure.
//!
//! Every waiting node is announced as soon as its turn could come within the policy's `notice`, so that the waits of
//! a roll's nodes overlap, and one before a window ends as the window opens.

use std::time::Duration;

use jiff::Timestamp;
use keelson_api::{NodeReboot, node_reboot::Action, roll::RollWait, values::show_duration};

use super::{blockers::Blocker, canary::wait_ends};
use crate::reboot::model::{policy::Policy, reasons::Reason};

/// A turn that has not come by this long after the time that was announced is announced again.
const GOOD_FOR: Duration = Duration::from_secs(24 * 3600);

fn period(request: &NodeReboot, policy: &Policy) -> Option<Duration> {
    policy.notice.filter(|_| request.heeds(RollWait::Notice))
}

/// When the wait after its last announcement ends, unless that is too old to count.
fn announced_for(request: &NodeReboot, notice: Duration, now: Timestamp) -> Option<Timestamp> {
    let announced = request.status.as_ref()?.announced_at.as_ref()?;
    Some(wait_ends(announced.0, notice)).filter(|end| now < *end + GOOD_FOR)
}

pub fn blocker(request: &NodeReboot, policy: &Policy, now: Timestamp) -> Option<Blocker> {
    let notice = period(request, policy)?;
    announced_for(request, notice, now).is_none_or(|end| end > now).then(|| {
        let (label, command) = (policy.label(), request.spec.action.command());
        let message = format!(
            "{label} gives a node's workloads {} of notice; `keelson {command} NODE --ignore notice` does not wait",
            show_duration(notice)
        );
        Blocker::fleet(policy, Reason::GivingNotice, message)
    })
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoticeState {
    /// The earliest start that it will name.
    Due(Timestamp),
    /// When the wait ends, or when the announcement will be due.
    NothingUntil(Timestamp),
}

/// `earliest` is when the turn could start but for the notice.
pub fn state(
    request: &NodeReboot,
    policy: &Policy,
    earliest: impl FnOnce() -> Option<Timestamp>,
    now: Timestamp,
) -> Option<NoticeState> {
    let notice = period(request, policy)?;
    if let Some(end) = announced_for(request, notice, now) {
        return Some(NoticeState::NothingUntil(end));
    }
    let earliest = earliest()?;
    let due = earliest.checked_sub(notice + Duration::from_secs(2)).ok()?;
    Some(if due <= now { NoticeState::Due(earliest.max(now + notice)) } else { NoticeState::NothingUntil(due) })
}

pub fn message(request: &NodeReboot, policy: &str, not_before: Timestamp) -> String {
    let (node, reason) = (&request.spec.node_name, &request.spec.reason);
    let what = if request.spec.action == Action::Drain { "drained" } else { "drained for a reboot or an upgrade" };
    let why = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    format!(
        "node {node} will be {what} under policy {policy}, not before {not_before:.0}, and its pods will be evicted{why}"
    )
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{reboot::fixtures::policy, testing::NOW};

    #[test]
    fn notice_is_given_in_time_for_the_earliest_start_and_again_when_it_is_old() {
        let (policy, hours) =
            (Policy::parse(policy("p", json!({"notice": "1h"}))), |it: u64| Duration::from_secs(it * 3600));
        let judged = |announced: Option<Timestamp>, earliest| {
            let request = json!({"metadata": {}, "spec": {"nodeName": "a"}, "status": {"announcedAt": announced}});
            let request = serde_json::from_value(request).unwrap();
            let is_due = matches!(state(&request, &policy, || earliest, NOW), Some(NoticeState::Due(_)));
            (is_due, blocker(&request, &policy, NOW).is_some())
        };
        assert_eq!(judged(None, Some(NOW + hours(1))), (true, true));
        assert_eq!([judged(None, Some(NOW + hours(2))), judged(None, None)], [(false, true); 2]);
        assert_eq!(judged(Some(NOW - hours(1)), Some(NOW)), (false, true));
        assert_eq!(judged(Some(NOW - hours(2)), Some(NOW)), (false, false));
        assert_eq!(judged(Some(NOW - hours(26)), Some(NOW)), (true, true));
    }
}
