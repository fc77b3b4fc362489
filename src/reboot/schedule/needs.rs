//! Whether a node needs a reboot, and who says so. Pure. A new source of that answer joins here.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    NodeAgent,
    node_agent::{Need, NodeAgentStatus},
};

use crate::reboot::{
    compat::flatcar,
    model::{objects::Node, policy::Policy},
};

/// The answers for the node's present boot.
#[derive(Clone, Copy)]
pub struct Needs<'a> {
    report: &'a NodeAgentStatus,
    /// A person has set an update operator's `reboot-needed`.
    is_annotated: bool,
    /// When the node passes its policy's `maxUptime`.
    pub overdue_at: Option<Timestamp>,
    is_overdue: bool,
}

impl<'a> Needs<'a> {
    /// `None` until the agent has reported in this boot.
    pub fn of(node: &Node, agent: Option<&'a NodeAgent>, policy: &Policy, now: Timestamp) -> Option<Self> {
        let report = agent?.report_for(node.boot_id())?;
        let overdue_at = policy.max_uptime.and_then(|limit| report.booted_at.as_ref()?.0.checked_add(limit).ok());
        let is_overdue = overdue_at.is_some_and(|at| at <= now);
        Some(Self { report, is_annotated: flatcar::is_asked_for(node, policy), overdue_at, is_overdue })
    }

    pub fn overall(&self) -> Need {
        if self.is_annotated || self.is_overdue { Need::Required } else { self.report.need }
    }

    /// The answer of the agent's triggers alone.
    pub fn by_agent(&self) -> Need {
        self.report.need
    }

    /// What the agent's triggers saw.
    pub fn agent_message(&self) -> &'a str {
        &self.report.message
    }

    /// Why a reboot is required, for the NodeReboot's `spec.reason`.
    pub fn cause(&self) -> &'a str {
        match self.report.need {
            Need::Required => &self.report.message,
            _ if self.is_annotated => "it is annotated reboot-needed",
            _ => "it has been up for longer than its policy's maxUptime",
        }
    }

    /// Whether the host's clock dates this boot before the time that is given, by more than `maxUptime` allows.
    pub fn was_overdue_at(&self, time: Timestamp) -> bool {
        self.overdue_at.is_some_and(|at| at <= time)
    }

    /// Since when the agent has given its present answer.
    pub fn since(&self) -> Option<&'a Time> {
        self.report.need_since.as_ref()
    }

    /// The names of the triggers that ask for a reboot.
    pub fn asking(&self) -> Vec<String> {
        let asking = self.report.triggers.iter().filter(|trigger| trigger.need == Need::Required);
        asking.map(|trigger| trigger.name.clone()).collect()
    }

    /// The answer of these triggers. One that is no longer configured asks for nothing.
    pub fn by_triggers(&self, names: &[String]) -> Need {
        Need::of_all(self.report.triggers.iter().filter(|trigger| names.contains(&trigger.name)))
    }
}
