//! The turn of a node that is not Ready: the one exception to the rule that a node is drained before its order.

use std::sync::Arc;

use keelson_api::node_reboot::Outcome;

use super::{active::ActiveTurn, step::Step};
use crate::reboot::model::{objects::Node, reasons::Reason};

impl ActiveTurn<'_> {
    /// A slot is given for one kind of turn or for the other, so the request goes back to the queue for a new one.
    pub fn step_back_if_readiness_changed(&self, node: &Node) -> Option<Step> {
        let message = match (self.turn.is_undrained, node.status.ready) {
            (true, true) => "is Ready again",
            (false, false) if self.is_power_cycle() || self.request.is_repair() => {
                "is no longer Ready, so it cannot be drained"
            }
            _ => return None,
        };
        Some(self.end(Outcome::Held, Reason::Interrupted, format!("{} {message}", self.name())))
    }

    pub fn order_undrained(&self, node: &Arc<Node>) -> Step {
        let checks =
            || self.step_back_if_blocked(node).or_else(|| self.time_out_drain(node)).or_else(|| self.fence(node));
        if let Some(step) = checks().or_else(|| self.step_back_if_host_blocks(node)).or_else(|| self.mark(node)) {
            return step;
        }
        let recording = match &self.view.workloads {
            Ok(workloads) => self.record_workloads(node, workloads),
            Err(error) => Some(self.wait_for_view(error, self.drain_time_left())),
        };
        let awaiting_agent = || self.await_executor(node).filter(|_| self.needs_agent());
        recording.or_else(awaiting_agent).unwrap_or_else(|| self.give_order(node))
    }
}
