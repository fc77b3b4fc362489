//! Waits at a stage until other controllers have answered on the node. Their time counts against no other timeout.

use std::sync::Arc;

use keelson_api::{
    marks,
    node_reboot::{HookWait, Outcome},
    reboot_gates::HookStage,
    values::show_duration,
};

use super::{active::ActiveTurn, step::Step};
use crate::{
    reboot::model::{objects::Node, reasons::Reason},
    text::some_of,
};

impl ActiveTurn<'_> {
    /// `None` once the stage is passed.
    pub fn await_hooks(&self, stage: HookStage, node: &Arc<Node>) -> Option<Step> {
        let applies = self.changes_node() || stage == HookStage::BeforeDrain;
        let hooks = || self.policy.hooks_at(stage).filter(|_| applies);
        let name = self.name();
        let waiting =
            |answers: String| format!("waiting for the {stage:?} hook to annotate {name} with \"true\" in {answers}");
        let Some(wait) = self.turn.hook.as_ref().filter(|wait| wait.stage == stage) else {
            let is_due = hooks().next().is_some() && !self.turn.hooks_passed.contains(&stage);
            return is_due.then(|| {
                self.report(self.amended(|status, turn| {
                    turn.hook = Some(HookWait { stage, since: self.view.clock.served.clone() });
                    (status.reason, status.message) =
                        (Reason::WaitingForHook.into(), waiting(some_of(hooks().map(|hook| &hook.annotation))));
                }))
            });
        };
        if let Some(step) = self.mark(node) {
            return Some(step);
        }
        let fail = |reason, message| match stage {
            HookStage::AfterReboot => self.fail_node(reason, message),
            _ => self.end(Outcome::TimedOut, reason, message),
        };
        let refusal = hooks().find_map(|hook| {
            let answer =
                hook.fail_on.as_deref().filter(|it| marks::annotation(&node.metadata, &hook.annotation) == Some(it))?;
            Some(format!("the {stage:?} hook {} answered {answer:?} on {name}", hook.annotation))
        });
        if let Some(message) = refusal {
            return Some(fail(Reason::HookFailed, message));
        }
        let silent = || hooks().filter(|hook| marks::annotation(&node.metadata, &hook.annotation) != Some("true"));
        let Some(soonest) = silent().min_by_key(|hook| hook.timeout) else {
            return Some(self.report(self.amended(|status, turn| {
                (turn.hook, turn.since) = (None, self.view.clock.served.clone());
                turn.hooks_passed.push(stage);
                status.message = format!("the {stage:?} hooks have answered");
            })));
        };
        Some(match soonest.timeout.checked_sub(self.view.clock.since(&wait.since)).filter(|left| !left.is_zero()) {
            Some(left) => {
                self.wait(Reason::WaitingForHook, waiting(some_of(silent().map(|hook| &hook.annotation))), Some(left))
            }
            None => fail(
                Reason::HookTimedOut,
                format!(
                    "the {stage:?} hook {} did not answer on {name} in {}",
                    soonest.annotation,
                    show_duration(soonest.timeout)
                ),
            ),
        })
    }
}
