//! Writes the turn to the NodeAgent and waits for the agent's answer, so that no node is drained for a dead agent.

use std::time::Duration;

use keelson_api::node_reboot::{Outcome, Stage};

use super::{active::ActiveTurn, step::Step};
use crate::reboot::model::{objects::Node, reasons::Reason};

/// An agent answers within milliseconds, or after its longest reconnection wait.
const AGENT_ANSWERS_WITHIN: Duration = Duration::from_secs(15);

impl ActiveTurn<'_> {
    pub fn fence(&self, node: &Node) -> Option<Step> {
        let starting = self.turn.stage == Stage::Starting;
        let agent = self.view.objects.agent.as_ref().filter(|_| self.view.node_state(node).agent.is_some());
        match (agent, self.fenced_agent()) {
            (_, Some(_)) if !starting || !self.needs_agent() => None,
            (_, Some(_)) => {
                let absence = self.view.executor_absence(node)?;
                Some(match self.time_left(AGENT_ANSWERS_WITHIN.min(self.policy.drain_timeout / 2)) {
                    Some(left) => Step::Wait(Some(left)),
                    None => self.end(Outcome::Held, Reason::NoAgent, absence),
                })
            }
            (Some(agent), None)
                if starting && agent.spec.turn.is_none() && agent.metadata.deletion_timestamp.is_none() =>
            {
                Some(Step::Fence { agent: agent.clone(), turn: self.turn.id.clone() })
            }
            _ if starting => {
                let message = format!(
                    "waiting for NodeAgent {} to be created, or freed of an earlier turn; see `kubectl get nodeagents`",
                    self.name()
                );
                Some(self.wait(Reason::WaitingForAgent, message, self.drain_time_left()))
            }
            _ => Some(self.end(Outcome::Held, Reason::Interrupted, "its NodeAgent was replaced during the drain")),
        }
    }
}
