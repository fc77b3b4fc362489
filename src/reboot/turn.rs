//! One node's turn. Pure: a view of the node in, its next write out.
//!
//! Nothing is remembered between steps, so any operator can take the next one. Every step carries the objects as they
//! were seen, and is written only if they are still so.
//!
//! ```text
//! slot > Starting > Evicting > Ordered > Booted > Returning > Soaking > ending: teardown, then the last status
//!                           `> Drained ---^
//! ```
//!
//! An upgrade's Job runs at the end of Evicting. If no reboot follows, the turn goes straight on to Booted.
//! A node that is not Ready passes through Evicting with no eviction.
//!
//! Start at [`next`], and then read `stages`, which lists the checks of each stage in order.

mod active;
mod balancers;
mod drain;
mod drain_state;
mod ending;
mod evict;
mod executor;
mod fence;
mod hooks;
mod jobs;
mod local_traffic;
mod marking;
mod order;
pub mod patches;
mod power;
pub mod recheck;
pub mod recovery;
mod stages;
mod start;
mod step;
mod step_back;
mod surges;
pub mod teardown;
#[cfg(test)]
mod tests;
pub mod traces;
mod undrained;
mod upgrade;
mod view;

use keelson_api::{NodeReboot, marks, node_reboot::Outcome};

use self::active::ActiveTurn;
pub use self::{
    drain::dead_kubelet_advice,
    step::Step,
    view::{MarkHistory, NodeObjects, NodeView, ViewError},
};
pub use super::{drain::workloads::NodeWorkloads, model::clock::Clock};
use crate::{
    cluster::meta::Meta,
    reboot::model::{reasons::Reason, record},
};

pub fn next(view: &NodeView) -> Step {
    let mut step = decide(view);
    if let Step::Report { request, status, .. } = &mut step {
        record::complete(request, status, view.clock.now);
    }
    step
}

fn decide(view: &NodeView) -> Step {
    let objects = &view.objects;
    let strays = traces::strays(objects);
    let postponed = teardown::postponed(view);
    if let Some(step) = strays.iter().find_map(|turn| teardown::sweep(objects, turn, &postponed)) {
        return step;
    }
    let is_done = |request: &NodeReboot| request.turn().is_none() && objects.grant_for(request).is_none();
    let guarded = |request: &NodeReboot| marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER);
    if let Some(request) = objects.requests.iter().find(|request| is_done(request) && guarded(request)) {
        return Step::Finalizer { request: request.clone(), present: false };
    }
    match objects.current() {
        Some(request) => match request.status.as_ref().and_then(|status| Some((status, status.turn.as_deref()?))) {
            Some((status, turn)) => ActiveTurn { view, request, status, turn, policy: view.policy() }.next(),
            None => start::next(view, request),
        },
        None if strays.is_empty() => Step::Idle,
        None => Step::Wait(None),
    }
}

impl ActiveTurn<'_> {
    fn next(self) -> Step {
        let objects = &self.view.objects;
        if let Some(step) = self
            .catch_up_with_upgrade()
            .or_else(|| self.catch_up_with_order())
            .or_else(|| self.catch_up_with_power_order())
        {
            return step;
        }
        if let Some(ending) = &self.turn.ending {
            return self.check_late_return(ending).unwrap_or_else(|| self.finish(ending));
        }
        let Some(node) = objects.node.as_ref().filter(|node| self.request.is_for_node(node.uid())) else {
            return self.end(
                Outcome::Lost,
                Reason::NodeDeleted,
                format!("node {} was deleted during its turn", objects.name),
            );
        };
        if traces::is_abandoned(objects, &self.turn.id) {
            let message = format!("a person gave up on {} with `keelson release --abandon`", objects.name);
            return self.end(Outcome::Lost, Reason::Abandoned, message);
        }
        if self.request.is_cancelled() && !self.may_still_reboot() && !self.owes_checks(node) {
            return self.end(Outcome::Cancelled, Reason::Cancelled, "the NodeReboot was deleted");
        }
        self.next_in_stage(node)
    }
}
