//! A policy's `repair`, parsed, and the Node conditions that it reads.

use std::time::Duration;

use jiff::Timestamp;
use keelson_api::{
    node_reboot::Action,
    repair::{ConditionStatus, Fault, Repair, RepairRule},
    values::Amount,
};

use super::{
    field_error::FieldError,
    objects::{MAINTENANCE_CONDITIONS, Node, NodeCondition, is_healthy},
    spec_errors::SpecErrors,
};

#[derive(Clone, Debug, PartialEq)]
pub struct ParsedRepair {
    /// The strongest action first.
    pub rules: Vec<ParsedRule>,
    pub max_unhealthy: Amount,
    pub max_attempts: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ParsedRule {
    pub fault: Fault,
    pub wait: Duration,
    pub action: Action,
}

/// Higher where it does more to the node.
pub fn strength(action: Action) -> u8 {
    match action {
        Action::Drain => 0,
        Action::Reboot => 1,
        Action::PowerCycle => 2,
    }
}

impl ParsedRule {
    fn parse(RepairRule { r#type, status, wait, action }: &RepairRule) -> Result<Self, FieldError> {
        let is_of_a_turn = MAINTENANCE_CONDITIONS.contains(&r#type.as_str()) && *status != ConditionStatus::True;
        if is_healthy(r#type, *status) || is_of_a_turn {
            return Err(FieldError::HealthyCondition);
        }
        let wait = wait.parse().map_err(|why| FieldError::Value("for", why))?;
        Ok(Self { fault: Fault { r#type: r#type.clone(), status: *status }, wait, action: *action })
    }
}

impl ParsedRepair {
    pub fn parse(spec: &Repair, errors: &mut SpecErrors) -> Self {
        let mut rules = errors.each("repair.conditions", &spec.conditions, ParsedRule::parse);
        rules.sort_by_key(|rule| std::cmp::Reverse(strength(rule.action)));
        let max_unhealthy = errors.amount("repair.maxUnhealthy", &spec.max_unhealthy);
        Self { rules, max_unhealthy, max_attempts: spec.max_attempts.max(1) as usize }
    }

    /// The rules whose conditions the node has, however briefly.
    pub fn matching<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = (&'a ParsedRule, &'a NodeCondition)> {
        self.rules.iter().filter_map(|rule| Some((rule, node.condition(&rule.fault)?)))
    }

    pub fn is_unhealthy(&self, node: &Node) -> bool {
        !node.status.ready || self.matching(node).next().is_some()
    }

    pub fn power_cycles(&self) -> bool {
        self.rules.iter().any(|rule| rule.action == Action::PowerCycle)
    }
}

/// Kubelets report every 10 s, and back off for up to 7 s after an error.
pub const HEARTBEATS_ARRIVE_WITHIN: Duration = Duration::from_secs(40);

/// Whether this operator has been hearing from the API server. A command takes that for granted.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ApiContact {
    pub started_at: Option<Timestamp>,
    pub last_lost_at: Option<Timestamp>,
}

impl ApiContact {
    /// If the operator could not reach the API server, neither may the kubelets have, and their conditions are stale.
    pub fn believes_from(&self) -> Option<Timestamp> {
        self.last_lost_at.map(|lost| lost + HEARTBEATS_ARRIVE_WITHIN)
    }

    /// A new process cannot know what was down just before it started, so it watches a condition for a while itself.
    pub fn has_watched_from(&self, wait: Duration) -> Option<Timestamp> {
        self.started_at.map(|started| started + wait.min(HEARTBEATS_ARRIVE_WITHIN))
    }
}
