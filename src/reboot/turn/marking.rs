//! Which cordon, labels and annotations the node should have at each stage of its turn.

use std::sync::Arc;

use keelson_api::{marks, node_reboot::Stage};

use super::step::Step;
use crate::reboot::{
    model::{node_marks, node_marks::Marks, objects::Node},
    schedule::repair::REPAIR_FAILED,
    turn::ActiveTurn,
};

impl ActiveTurn<'_> {
    /// The node has now passed the checks that it failed after an earlier repair.
    pub fn forget_failed_repair(&self, node: &Arc<Node>) -> Option<Step> {
        node.failed_check().filter(|check| self.changes_node() && check.starts_with(REPAIR_FAILED))?;
        let patch = node_marks::amend(node, |_, annotations| drop(annotations.remove(marks::FAILED)))?;
        Some(Step::Mark { node: node.clone(), patch })
    }

    /// Puts on the node the marks of the present stage, unless it has them.
    pub fn mark(&self, node: &Arc<Node>) -> Option<Step> {
        // The cache of requests is behind that of nodes. Taking the marks over would get the other's cordon lifted.
        if node.marked_by().is_some_and(|turn| turn != self.turn.id) {
            return Some(Step::Wait(None));
        }
        let hook = self.turn.hook.as_ref().map(|wait| wait.stage);
        let is_cordoned = match self.turn.stage {
            Stage::Starting => hook.is_none(),
            Stage::Evicting | Stage::Drained | Stage::Ordered => true,
            // A graceful shutdown ends pods for good, and the only node's DaemonSets may need their replacements.
            Stage::Booted => !(self.view.only_node && node.status.ready),
            Stage::Returning | Stage::Soaking => false,
        };
        // Somebody lifted the cordon, so the record of the pods that were there at it is out of date.
        if self.turn.is_draining() && self.turn.pods_listed && !node.spec.unschedulable {
            return Some(self.report(self.amended(|_, turn| turn.pods_listed = false)));
        }
        let answers =
            |stage| self.policy.hooks_at(stage).map(|hook| (hook.annotation.as_str(), hook.fail_on.as_deref()));
        let hooks = hook.map(|stage| (stage, answers(stage).collect()));
        // Excluding the only node would empty every pool.
        let marks = Marks {
            turn: &self.turn.id,
            is_cordoned,
            is_out_of_balancers: is_cordoned
                && !self.view.only_node
                && (self.turn.is_undrained || self.may_leave_balancers(node)),
            hooks,
            interfaces: &self.policy.spec().interfaces,
        };
        let patch = node_marks::patch(node, Some(&marks))?;
        (!self.view.mark_history.is_contested || node_marks::is_essential(&patch))
            .then(|| Step::Mark { node: node.clone(), patch })
    }
}
