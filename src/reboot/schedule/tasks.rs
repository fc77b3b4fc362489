//! The writes of the fleet's bookkeeping. Pure.

use std::sync::Arc;

use jiff::Timestamp;
use keelson_api::{
    NodeAgent, NodeReboot, NodeUpgrade, RebootPolicy, marks,
    node_agent::NodeAgentSpec,
    node_reboot::{NodeRebootSpec, NodeRebootStatus, Phase},
    node_upgrade::NodeUpgradeStatus,
    reboot_policy::RebootPolicyStatus,
    values::stored_time,
};
use kube::Resource;
use serde_json::json;

use crate::{
    cluster::{events::PendingEvent, meta::Meta, write::Write},
    reboot::model::{maintenance, node_marks, objects::Node, reasons::Reason, record},
};

/// One write, which is safe to lose or to make twice.
#[derive(Debug)]
pub enum Housekeeping {
    CreateAgent(Arc<Node>),
    DeleteAgent(Arc<NodeAgent>),
    SoftTaint {
        node: Arc<Node>,
        tainted: bool,
    },
    FlatcarKeys {
        node: Arc<Node>,
        patch: serde_json::Value,
    },
    /// Somebody has uncordoned a node that failed its checks, which releases it.
    Release {
        node: Arc<Node>,
        patch: serde_json::Value,
    },
    /// What a turn has left of its conditions on the Node.
    RemoveConditions(Arc<Node>),
    Announce {
        agent: Arc<NodeAgent>,
        report: String,
        event: PendingEvent,
    },
    LiftQuarantine(Arc<NodeAgent>),
    CreateRequest {
        name: String,
        spec: Box<NodeRebootSpec>,
        is_for_upgrade: bool,
    },
    /// Says that a fault gets no repair.
    AnnounceFault {
        agent: Arc<NodeAgent>,
        fault: String,
        event: PendingEvent,
    },
    /// Cordons a node that has used up its repairs.
    StopRepairs {
        node: Arc<Node>,
        patch: serde_json::Value,
        event: PendingEvent,
    },
    /// Tells the workloads on the request's node of its turn, and then notes that.
    GiveNotice {
        request: Arc<NodeReboot>,
        message: String,
    },
    DeleteRequest(Arc<NodeReboot>),
    Report {
        request: Arc<NodeReboot>,
        status: Box<NodeRebootStatus>,
        events: Vec<PendingEvent>,
    },
    FailForMissingNode(Arc<NodeReboot>),
    ReportPolicy {
        policy: Arc<RebootPolicy>,
        status: Box<RebootPolicyStatus>,
        event: Option<PendingEvent>,
    },
    ReportUpgrade {
        upgrade: Arc<NodeUpgrade>,
        status: Box<NodeUpgradeStatus>,
        event: Option<PendingEvent>,
    },
}

impl Housekeeping {
    /// A turn that started before this was done might be the wrong one, or send its pods to the wrong nodes.
    pub fn comes_before_turns(&self) -> bool {
        matches!(self, Self::CreateRequest { .. } | Self::SoftTaint { tainted: true, .. })
    }

    /// The node that it is about.
    pub fn node(&self) -> Option<&str> {
        match self {
            Self::CreateAgent(node)
            | Self::RemoveConditions(node)
            | Self::SoftTaint { node, .. }
            | Self::FlatcarKeys { node, .. }
            | Self::StopRepairs { node, .. }
            | Self::Release { node, .. } => Some(node.name()),
            Self::DeleteAgent(agent)
            | Self::Announce { agent, .. }
            | Self::AnnounceFault { agent, .. }
            | Self::LiftQuarantine(agent) => Some(agent.name()),
            Self::CreateRequest { spec, .. } => Some(&spec.node_name),
            Self::DeleteRequest(request)
            | Self::GiveNotice { request, .. }
            | Self::Report { request, .. }
            | Self::FailForMissingNode(request) => Some(&request.spec.node_name),
            Self::ReportPolicy { .. } | Self::ReportUpgrade { .. } => None,
        }
    }

    /// A cache of nodes may be behind, so this node is read live first.
    pub fn rests_on_absence_of(&self) -> Option<&str> {
        self.node().filter(|_| matches!(self, Self::DeleteAgent(_) | Self::FailForMissingNode(_)))
    }

    pub fn is_refuted_by(&self, live: &Node) -> bool {
        match self {
            Self::DeleteAgent(agent) => live.uid() == agent.spec.node_uid,
            Self::FailForMissingNode(request) => request.is_for_node(live.uid()),
            _ => false,
        }
    }

    /// For a write that a tool which manages the Node could undo: the node, what is written, and its content.
    pub fn contestable(&self) -> Option<(&Arc<Node>, &'static str, String)> {
        match self {
            Self::SoftTaint { node, tainted } => Some((node, "the steering taint", tainted.to_string())),
            Self::FlatcarKeys { node, patch } => {
                Some((node, "the update operator's labels and annotations", patch.to_string()))
            }
            _ => None,
        }
    }

    /// Tasks with the same key write the same object, and run one at a time.
    pub fn key(&self) -> String {
        match self {
            Self::CreateAgent(node) => format!("agent/{}", node.name()),
            Self::DeleteAgent(agent)
            | Self::Announce { agent, .. }
            | Self::AnnounceFault { agent, .. }
            | Self::LiftQuarantine(agent) => {
                format!("agent/{}", agent.name())
            }
            Self::SoftTaint { node, .. }
            | Self::FlatcarKeys { node, .. }
            | Self::StopRepairs { node, .. }
            | Self::Release { node, .. }
            | Self::RemoveConditions(node) => {
                format!("node/{}", node.name())
            }
            Self::CreateRequest { spec, .. } => format!("need/{}", spec.node_name),
            Self::DeleteRequest(request)
            | Self::GiveNotice { request, .. }
            | Self::Report { request, .. }
            | Self::FailForMissingNode(request) => {
                format!("request/{}", request.name())
            }
            Self::ReportPolicy { policy, .. } => format!("policy/{}", policy.name()),
            Self::ReportUpgrade { upgrade, .. } => format!("upgrade/{}", upgrade.name()),
        }
    }

    /// It is there for its Events, which a full queue would drop.
    pub fn is_for_events(&self) -> bool {
        matches!(self, Self::Announce { .. } | Self::AnnounceFault { .. } | Self::GiveNotice { .. })
    }
}

/// The end of a request whose node is not there.
pub fn failed_for_missing_node(request: &NodeReboot, now: Timestamp) -> NodeRebootStatus {
    let (before, node) = (request.status.clone().unwrap_or_default(), &request.spec.node_name);
    let (reason, message) = match before.node_uid {
        Some(_) => (Reason::NodeDeleted, format!("node {node} was deleted before its turn came")),
        None => (Reason::NodeNotFound, format!("node {node} was not found; check the name with `kubectl get nodes`")),
    };
    let finished_at = Some(stored_time(now));
    let mut status = NodeRebootStatus {
        phase: Phase::Failed,
        reason: reason.into(),
        message,
        finished_at,
        blocked_pods: Vec::new(),
        ..before
    };
    record::complete(request, &mut status, now);
    status
}

/// `user` is the operator's own name.
pub fn write_of(task: &Housekeeping, user: &str, now: Timestamp) -> Write {
    match task {
        Housekeeping::CreateAgent(node) => {
            let mut agent =
                NodeAgent::new(node.name(), NodeAgentSpec { node_uid: node.uid().into(), ..NodeAgentSpec::default() });
            agent.metadata.owner_references = Some(node.owner_ref(&()).into_iter().collect());
            Write::create(&agent)
        }
        Housekeeping::SoftTaint { node, tainted } => {
            Write::patch_if_unchanged(&**node, json!({"spec": {"taints": node_marks::taints(node, *tainted)}}))
        }
        Housekeeping::FlatcarKeys { node, patch }
        | Housekeeping::Release { node, patch }
        | Housekeeping::StopRepairs { node, patch, .. } => Write::patch_if_unchanged(&**node, patch.clone()),
        Housekeeping::RemoveConditions(node) => maintenance::removal(node),
        Housekeeping::DeleteAgent(agent) => Write::delete(&**agent),
        Housekeeping::Announce { agent, report, .. } => {
            Write::patch_if_unchanged(&**agent, json!({"spec": {"announced": report}}))
        }
        Housekeeping::AnnounceFault { agent, fault, .. } => {
            Write::patch_if_unchanged(&**agent, json!({"spec": {"repair": {"announced": fault}}}))
        }
        Housekeeping::LiftQuarantine(agent) => {
            Write::patch_if_unchanged(&**agent, json!({"spec": {"quarantinedBootID": null}}))
        }
        Housekeeping::CreateRequest { name, spec, is_for_upgrade } => {
            let spec = NodeRebootSpec { requested_by: user.into(), ..NodeRebootSpec::clone(spec) };
            let mut request = NodeReboot::new(name, spec);
            let labels = [marks::AUTOMATIC].into_iter().chain(is_for_upgrade.then_some(marks::FOR_UPGRADE));
            request.metadata.labels = Some(labels.map(|key| (key.into(), "true".into())).collect());
            Write::create(&request)
        }
        Housekeeping::DeleteRequest(request) => Write::delete_if_unchanged(&**request),
        Housekeeping::Report { request, status, .. } => Write::status_of(&**request, status),
        Housekeeping::FailForMissingNode(request) => {
            Write::status_of(&**request, &failed_for_missing_node(request, now))
        }
        Housekeeping::GiveNotice { request, .. } => {
            let mut status = request.status.clone().unwrap_or_default();
            status.announced_at = Some(stored_time(now));
            record::complete(request, &mut status, now);
            Write::status_of(&**request, &status)
        }
        Housekeeping::ReportPolicy { policy, status, .. } => Write::status_of(&**policy, status),
        Housekeeping::ReportUpgrade { upgrade, status, .. } => Write::status_of(&**upgrade, status),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::cache::Cached;

    #[test]
    fn a_status_that_is_written_from_the_cache_lacks_nothing() {
        let mut stored = NodeReboot::new("a-1", Default::default());
        let mut status = NodeRebootStatus { reason: "Queued".into(), message: "it waits".into(), ..Default::default() };
        record::complete(&stored, &mut status, Timestamp::UNIX_EPOCH);
        stored.status = Some(status);
        let mut cached = stored.clone();
        cached.slim();
        assert_ne!(cached, stored);

        let now = Timestamp::from_second(60).unwrap();
        let writes = |request: NodeReboot| {
            let request = Arc::new(request);
            let notice = Housekeeping::GiveNotice { request: request.clone(), message: String::new() };
            [notice, Housekeeping::FailForMissingNode(request)].map(|task| write_of(&task, "operator", now).body)
        };
        assert_eq!(writes(cached), writes(stored));
    }
}
