//! What a turn checks at each stage, in order. The first check that returns a step decides.
//!
//! A new wait is one more entry in a list. It must store its progress in a field of its own, as hooks do, because an
//! operator of an earlier release cannot read a new `Stage`.

use std::sync::Arc;

use keelson_api::{node_reboot::Stage, reboot_gates::HookStage};

use super::{active::ActiveTurn, drain_state::DrainState, step::Step};
use crate::reboot::model::objects::Node;

type StageCheck = fn(&ActiveTurn, &Arc<Node>) -> Option<Step>;

/// Before every step of a drain, from the cordon to the order.
const WHILE_DRAINING: &[StageCheck] = &[
    |turn, node| turn.step_back_if_blocked(node),
    |turn, node| turn.await_hooks(turn.turn.hook.as_ref()?.stage, node),
    |turn, node| turn.time_out_drain(node),
    |turn, node| turn.fence(node),
    |turn, node| turn.await_started_job(node),
];
/// Then, until the node is cordoned.
const BEFORE_CORDON: &[StageCheck] = &[
    |turn, node| turn.step_back_if_host_blocks(node),
    |turn, _| turn.await_prepare(),
    |turn, node| turn.await_hooks(HookStage::BeforeDrain, node),
    |turn, _| turn.await_hook_jobs(HookStage::BeforeDrain),
];
/// Between an empty node and the order to reboot, or to upgrade.
const BEFORE_ORDER: &[StageCheck] = &[
    |turn, node| turn.await_hooks(HookStage::BeforeReboot, node),
    |turn, _| turn.await_hook_jobs(HookStage::BeforeReboot),
    |turn, node| turn.start_upgrade(node),
    |turn, _| turn.ask_host(),
    |turn, node| turn.await_executor(node),
];
/// From the start of an upgrade's Job until the node is checked again for its reboot. No such turn steps back.
const WHILE_UPGRADING: &[StageCheck] = &[
    |turn, node| turn.await_upgrade(node),
    |turn, node| turn.skip_reboot(node),
    |turn, node| turn.fence(node),
    |turn, node| turn.await_quorum(node),
    |turn, node| turn.await_executor(node),
    |turn, _| turn.restart_drain_timeout(),
    |turn, node| turn.await_hooks(turn.turn.hook.as_ref()?.stage, node),
    |turn, node| turn.time_out_drain(node),
];
/// Between the new boot and the uncordon.
const BEFORE_UNCORDON: &[StageCheck] = &[
    |turn, node| turn.view.only_node.then(|| turn.mark(node))?,
    |turn, node| (turn.turn.hook.is_none() && !turn.is_waiting_for_job()).then(|| turn.await_node(node))?,
    |turn, _| (turn.turn.hook.is_none() && !turn.is_waiting_for_job()).then(|| turn.await_verify())?,
    |turn, node| (turn.turn.hook.is_none() && !turn.is_waiting_for_job()).then(|| turn.await_cleared_fault(node))?,
    |turn, node| turn.await_hooks(HookStage::AfterReboot, node),
    |turn, _| turn.await_hook_jobs(HookStage::AfterReboot),
    |turn, node| turn.await_triggers(node),
];
/// The uncordon comes first, since some of the workloads can run nowhere else.
const BEFORE_SUCCESS: &[StageCheck] = &[
    |turn, node| turn.forget_failed_repair(node),
    |turn, node| turn.mark(node),
    |turn, node| turn.await_workloads(node),
    |turn, node| turn.await_return_to_balancers(node),
    |turn, _| turn.fail_if_still_needed(),
    |turn, _| turn.soak(),
];

impl ActiveTurn<'_> {
    pub fn next_in_stage(&self, node: &Arc<Node>) -> Step {
        match self.turn.stage {
            Stage::Starting | Stage::Evicting if self.turn.is_undrained => self.order_undrained(node),
            Stage::Starting | Stage::Evicting => self.drain(node),
            Stage::Drained => self.stay_drained(node),
            Stage::Ordered => self.await_boot(node),
            Stage::Booted => self.check(BEFORE_UNCORDON, node).unwrap_or_else(|| self.start_returning(node)),
            Stage::Returning | Stage::Soaking => self.check(BEFORE_SUCCESS, node).unwrap_or_else(|| self.succeed(node)),
        }
    }

    fn check(&self, checks: &[StageCheck], node: &Arc<Node>) -> Option<Step> {
        checks.iter().find_map(|check| check(self, node))
    }

    fn drain(&self, node: &Arc<Node>) -> Step {
        let before_cordon = if self.turn.stage == Stage::Starting { BEFORE_CORDON } else { &[] };
        let each_step = if self.turn.has_started_upgrade() { WHILE_UPGRADING } else { WHILE_DRAINING };
        if let Some(step) = self.check(each_step, node).or_else(|| self.check(before_cordon, node)) {
            return step;
        }
        let workloads = match &self.view.workloads {
            Ok(workloads) => workloads,
            Err(error) => return self.wait_for_view(error, self.drain_time_left()),
        };
        match self.empty_node(node, workloads) {
            DrainState::Act(step) => step,
            DrainState::Waiting(wait) => self.report_drain_wait(wait, self.drain_time_left()),
            DrainState::Empty if self.changes_node() => {
                self.check(BEFORE_ORDER, node).unwrap_or_else(|| self.give_order(node))
            }
            DrainState::Empty => self.report_drained(),
        }
    }
}
