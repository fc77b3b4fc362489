//! The agent, which carries out the order to reboot: whether it is alive, and what it has done with the order.

use keelson_api::{NodeAgent, node_reboot::Action};

use super::view::NodeView;
use crate::reboot::{model::objects::Node, schedule::blockers::Blocker};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OrderState<'a> {
    /// There is no order, or it can still be taken back.
    Unclaimed,
    /// The node may go down at any moment.
    Claimed,
    Refused(&'a str),
}

impl<'a> OrderState<'a> {
    pub fn of(agent: &'a NodeAgent) -> Self {
        agent.claim().map_or(Self::Unclaimed, |claim| claim.refusal.as_deref().map_or(Self::Claimed, Self::Refused))
    }
}

/// The ping that is written with an order. It stays when the order is withdrawn.
pub fn order_ping(turn: &str) -> String {
    format!("{turn}-order")
}

/// False for a NodeAgent that was created after the order, and that a stalled operator has fenced again.
pub fn has_had_order(agent: &NodeAgent, turn: &str) -> bool {
    agent.spec.order.is_some() || agent.spec.ping.as_deref() == Some(&order_ping(turn))
}

impl NodeView<'_> {
    /// Why nothing would take an order now.
    pub fn executor_absence(&self, node: &Node) -> Option<String> {
        self.node_state(node).agent_absence()
    }

    /// Why an executor that is alive must not or cannot reboot the node now.
    pub fn executor_blocker(&self, node: &Node) -> Option<Blocker> {
        match self.objects.current().map(|request| request.spec.action) {
            // That logind cannot reboot the host is a reason for a power cycle.
            Some(Action::PowerCycle) => self.node_state(node).inhibitor(),
            _ => self.node_state(node).host_blocker(),
        }
    }
}
