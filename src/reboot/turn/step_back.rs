//! What makes a turn step back at any moment before its order is claimed.

use keelson_api::node_reboot::Outcome;

use super::{active::ActiveTurn, step::Step};
use crate::reboot::{
    drain::{deferral::Deferral, filter},
    model::{objects::Node, reasons::Reason},
};

impl ActiveTurn<'_> {
    pub fn step_back_if_blocked(&self, node: &Node) -> Option<Step> {
        if self.turn.has_started_upgrade() {
            return None;
        }
        let node_state = self.view.node_state(node);
        if let Some(why) = self.upgrade_withdrawal(node).or_else(|| node_state.withdrawal(self.request)) {
            return Some(self.end(Outcome::Held, Reason::Withdrawn, why));
        }
        if self.view.objects.ledger.slot_of(&self.turn.id).is_none_or(|(_, slot)| slot.request_uid.is_empty()) {
            return Some(self.end(
                Outcome::Held,
                Reason::Interrupted,
                "the RebootLedger no longer lists this turn, so the node goes back to the queue",
            ));
        }
        if let Some(step) = self.step_back_if_readiness_changed(node) {
            return Some(step);
        }
        if let Some(peer) =
            self.view.workloads.iter().flat_map(|workloads| &workloads.pods).find_map(|pod| filter::other_tool(pod))
        {
            return Some(self.end(Outcome::Held, Reason::RivalTool, format!("{peer} has started on {}", self.name())));
        }
        let deferral = Deferral::of(self.request, self.policy, self.view.clock.now)
            .filter(|_| self.turn.is_draining() && !self.turn.is_undrained);
        let pods = self.view.workloads.iter().flat_map(|workloads| &workloads.pods);
        if let Some((pod, why)) =
            deferral.and_then(|deferral| { pods }.find_map(|pod| Some((pod, deferral.blocker(pod)?))))
        {
            return Some(self.end(Outcome::Held, Reason::PodsBlock, format!("pod {} cannot leave: {why}", pod.path())));
        }
        node_state.blocker(self.request).map(|blocker| self.end(Outcome::Held, blocker.reason, blocker.message))
    }

    pub fn step_back_if_host_blocks(&self, node: &Node) -> Option<Step> {
        let blocker = self.view.executor_blocker(node).filter(|_| self.needs_agent())?;
        Some(self.end(Outcome::Held, blocker.reason, blocker.message))
    }
}
