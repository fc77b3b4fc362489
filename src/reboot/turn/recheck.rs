//! What a worker reads to confirm a step, and when it decides again. The controller and the simulator both follow this.

use std::time::Duration;

use super::{
    step::Step,
    traces,
    view::{NodeObjects, NodeView, ViewError},
};

/// After live reads disagreed with the caches, or failed. A watch normally wakes the worker long before.
pub const RECHECK_AFTER: Duration = Duration::from_secs(2);

/// What a live view still lacks, after the node, its NodeAgent, the ledger and its open NodeReboots were read by name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MissingRead {
    SurgedPods,
    /// Some turn has left a trace that none of those NodeReboots owns.
    AllRequests,
}

pub fn missing_read(objects: &NodeObjects, are_surged_pods_live: bool) -> Option<MissingRead> {
    if !are_surged_pods_live && traces::undoes_a_drain(objects) {
        return Some(MissingRead::SurgedPods);
    }
    (!traces::strays(objects).is_empty()).then_some(MissingRead::AllRequests)
}

/// Shortens a wait to the next moment at which the step may differ although no watch reports a change.
pub fn with_timers(step: Step, view: &NodeView, is_live: bool) -> Step {
    let has_failed_read = match &view.workloads {
        Ok(workloads) => !workloads.unread.is_empty(),
        Err(error) => matches!(error, ViewError::Failed(_)),
    };
    let recheck = (is_live || has_failed_read).then_some(RECHECK_AFTER);
    match step {
        Step::Idle if recheck.is_some() => Step::Wait(recheck),
        Step::Wait(longest) => {
            let now = view.clock.now;
            let calendar = view.policies.next_change(now).map(|change| change.duration_since(now).unsigned_abs());
            let retry = view.attempts.next_write_retry(view.clock.served.millis);
            Step::Wait([longest, calendar, retry, recheck].into_iter().flatten().min())
        }
        step => step,
    }
}
