//! The fleet's bookkeeping, decided purely: NodeAgents for nodes, requests for needs, reasons for those who wait,
//! and the trimming of history.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;
use keelson_api::{
    NodeAgent, NodeReboot, RebootPolicy, marks,
    node_agent::{Need, NodeAgentSpec},
    node_reboot::{Action, NodeRebootSpec, NodeRebootStatus, Phase},
    reboot_policy::RebootPolicyStatus,
    values::stored_time,
};
use kube::Resource;
use serde_json::json;

use super::{
    blockers::NodeState,
    events,
    pass::{Pass, RESULT_KEPT_FOR},
    queue::{QueueEntry, QueueState},
};
use crate::{
    cluster::{events::PendingEvent, meta::Meta, write::Write},
    reboot::{
        compat::flatcar,
        model::{node_marks, objects::Node, reasons::Reason},
    },
    text::clip,
};

/// The others are left to later passes, which each of these writes brings about.
const EXPLAINED_AT_ONCE: usize = 256;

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
    Announce {
        agent: Arc<NodeAgent>,
        report: String,
        event: PendingEvent,
    },
    LiftQuarantine(Arc<NodeAgent>),
    CreateRequest {
        name: String,
        node: String,
        reason: String,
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
            | Self::SoftTaint { node, .. }
            | Self::FlatcarKeys { node, .. }
            | Self::Release { node, .. } => Some(node.name()),
            Self::DeleteAgent(agent) | Self::Announce { agent, .. } | Self::LiftQuarantine(agent) => Some(agent.name()),
            Self::CreateRequest { node, .. } => Some(node),
            Self::DeleteRequest(request) | Self::Report { request, .. } | Self::FailForMissingNode(request) => {
                Some(&request.spec.node_name)
            }
            Self::ReportPolicy { .. } => None,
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
            Self::DeleteAgent(agent) | Self::Announce { agent, .. } | Self::LiftQuarantine(agent) => {
                format!("agent/{}", agent.name())
            }
            Self::SoftTaint { node, .. } | Self::FlatcarKeys { node, .. } | Self::Release { node, .. } => {
                format!("node/{}", node.name())
            }
            Self::CreateRequest { node, .. } => format!("need/{node}"),
            Self::DeleteRequest(request) | Self::Report { request, .. } | Self::FailForMissingNode(request) => {
                format!("request/{}", request.name())
            }
            Self::ReportPolicy { policy, .. } => format!("policy/{}", policy.name()),
        }
    }
}

pub fn housekeeping(pass: &Pass, queue: &[QueueEntry]) -> Vec<Housekeeping> {
    let fleet = pass.fleet;
    let mut by_node: BTreeMap<&str, Vec<&Arc<NodeReboot>>> = BTreeMap::new();
    for request in &fleet.requests {
        by_node.entry(&request.spec.node_name).or_default().push(request);
    }
    let mut housekeeping = Vec::new();
    for (name, node) in &fleet.nodes {
        let node_state = pass.node_state(node);
        if node.failed_check().is_some() && !node.spec.unschedulable && !pass.busy.contains_key(name.as_str()) {
            housekeeping
                .extend(node_marks::release(node).map(|patch| Housekeeping::Release { node: node.clone(), patch }));
        }
        match fleet.agents.get(name) {
            None => housekeeping.push(Housekeeping::CreateAgent(node.clone())),
            Some(agent) if agent.metadata.deletion_timestamp.is_some() => {}
            Some(agent) if node_state.agent.is_none() => housekeeping.push(Housekeeping::DeleteAgent(agent.clone())),
            Some(agent) => {
                // Flatcar's operator crashes on keys that it did not write.
                let patch = flatcar::patch(node, node_state.policy_match.policy, agent.report_for(node.boot_id()));
                let flatcar_keys = patch
                    .filter(|_| node_state.other_tool.is_none())
                    .map(|patch| Housekeeping::FlatcarKeys { node: node.clone(), patch });
                let is_idle = !pass.busy.contains_key(name.as_str());
                let requests = by_node.get(name.as_str()).map_or(&[][..], Vec::as_slice);
                housekeeping.extend(update_agent(agent, &node_state).filter(|_| is_idle));
                // A `reboot-needed` that was not noted before the reboot would read as a new request after it.
                housekeeping
                    .extend(flatcar_keys.or_else(|| request_for_need(&node_state, requests).filter(|_| is_idle)));
            }
        }
    }
    housekeeping.extend(
        fleet.requests.iter().filter(|request| request.is_waiting()).filter_map(|request| drop_obsolete(pass, request)),
    );
    housekeeping.extend(queue.iter().filter_map(explain_wait).take(EXPLAINED_AT_ONCE));
    housekeeping.extend(by_node.iter().flat_map(|(node, requests)| trim_history(pass, node, requests)));
    housekeeping
}

fn update_agent(agent: &Arc<NodeAgent>, node_state: &NodeState) -> Option<Housekeeping> {
    let (needs, boot_id) = (node_state.needs()?, node_state.node.boot_id());
    let quarantined = agent.spec.quarantined_boot_id.as_ref();
    if quarantined.is_some_and(|boot| boot != boot_id || needs.by_agent() == Need::NotRequired) {
        return Some(Housekeeping::LiftQuarantine(agent.clone()));
    }
    let digest = format!("{boot_id}/{:?}", needs.by_agent());
    if agent.spec.announced.as_ref() == Some(&digest) {
        return None;
    }
    Some(Housekeeping::Announce {
        agent: agent.clone(),
        report: digest,
        event: events::for_report(node_state, &needs)?,
    })
}

fn request_for_need(node_state: &NodeState, requests: &[&Arc<NodeReboot>]) -> Option<Housekeeping> {
    let needs = node_state.needs().filter(|needs| needs.overall() == Need::Required)?;
    let asked = requests.iter().any(|request| request.spec.action == Action::Reboot && !request.phase().is_finished());
    if asked || node_state.why_not_automatic().is_some() {
        return None;
    }
    // Two operators that see the same need choose the same name, so only one of them creates it.
    let taken: BTreeSet<_> = requests.iter().map(|request| request.name()).collect();
    let node = node_state.node;
    let name = (0..).map(|nth| request_name(node, nth)).find(|name| !taken.contains(name.as_str()))?;
    Some(Housekeeping::CreateRequest { name, node: node.name().into(), reason: clip(needs.cause(), 512) })
}

fn request_name(node: &Node, nth: u32) -> String {
    // FNV-1a, because the name must not depend on the build.
    let seed = format!("{}/{}/{nth}", node.uid(), node.boot_id());
    let hash = seed.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("{}{hash:08x}", name_prefix(node.name()))
}

/// How the names of a node's requests begin.
pub fn name_prefix(node: &str) -> String {
    let stem: String = node.chars().take(54).collect();
    format!("{}-", stem.trim_end_matches(['-', '.']))
}

fn drop_obsolete(pass: &Pass, request: &Arc<NodeReboot>) -> Option<Housekeeping> {
    let Some(node) = pass.fleet.node_of(request) else {
        return Some(Housekeeping::FailForMissingNode(request.clone()));
    };
    pass.node_state(node).withdrawal(request).map(|_| Housekeeping::DeleteRequest(request.clone()))
}

/// The end of a request whose node is not there.
pub fn failed_for_missing_node(request: &NodeReboot, now: Timestamp) -> NodeRebootStatus {
    let (before, node) = (request.status.clone().unwrap_or_default(), &request.spec.node_name);
    let (reason, message) = match before.node_uid {
        Some(_) => (Reason::NodeDeleted, format!("node {node} was deleted before its turn came")),
        None => (Reason::NodeNotFound, format!("node {node} was not found; check the name with `kubectl get nodes`")),
    };
    let finished_at = Some(stored_time(now));
    NodeRebootStatus {
        phase: Phase::Failed,
        reason: reason.into(),
        message,
        finished_at,
        blocked_pods: Vec::new(),
        ..before
    }
}

fn explain_wait(QueueEntry { request, node_state, state }: &QueueEntry) -> Option<Housekeeping> {
    let QueueState::Held(blocker) = state else { return None };
    let status = NodeRebootStatus {
        reason: blocker.reason.into(),
        message: blocker.message.clone(),
        node_uid: Some(node_state.node.uid().into()),
        policy: node_state.policy_match.policy.name().map(Into::into),
        retry_at: None,
        ..request.status.clone().unwrap_or_default()
    };
    if request.status.as_ref() == Some(&status) {
        return None;
    }
    let mut events = events::for_change(request, &status);
    events.extend(events::for_blocker(request, &status, blocker));
    Some(Housekeeping::Report { request: Arc::clone(request), status: Box::new(status), events })
}

fn trim_history(pass: &Pass, node: &str, requests: &[&Arc<NodeReboot>]) -> Vec<Housekeeping> {
    /// Nodes come and go under an autoscaler, so their history must not stay for ever.
    const AFTER_NODE: jiff::SignedDuration = jiff::SignedDuration::from_hours(24);

    let finished_at = |request: &NodeReboot| Some(request.status.as_ref()?.finished_at.as_ref()?.0);
    let mut history: Vec<_> = requests.iter().filter(|it| it.is_history() && !it.is_cancelled()).collect();
    // Times are whole seconds; within one, the later write has the higher version.
    let version = |request: &NodeReboot| request.metadata.resource_version.as_ref().and_then(|v| v.parse::<u64>().ok());
    history.sort_by_key(|request| std::cmp::Reverse((finished_at(request), version(request))));

    let node = pass.fleet.nodes.get(node);
    let limit = pass.fleet.policies.governing(node.map(Arc::as_ref)).policy.spec().history_limit.max(0) as usize;
    let outlived_node =
        |request| node.is_none() && finished_at(request).is_none_or(|at| pass.now.duration_since(at) > AFTER_NODE);
    let is_recent = |request| finished_at(request).is_some_and(|at| pass.now.duration_since(at) < RESULT_KEPT_FOR);
    let is_surplus = |rank, request| rank >= limit && (rank > 0 || !is_recent(request));
    let expired =
        history.into_iter().enumerate().filter(|(rank, request)| is_surplus(*rank, request) || outlived_node(request));
    expired.map(|(_, request)| Housekeeping::DeleteRequest(Arc::clone(request))).collect()
}

pub fn write_of(task: &Housekeeping, now: jiff::Timestamp) -> Write {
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
        Housekeeping::FlatcarKeys { node, patch } | Housekeeping::Release { node, patch } => {
            Write::patch_if_unchanged(&**node, patch.clone())
        }
        Housekeeping::DeleteAgent(agent) => Write::delete(&**agent),
        Housekeeping::Announce { agent, report, .. } => {
            Write::patch_if_unchanged(&**agent, json!({"spec": {"announced": report}}))
        }
        Housekeeping::LiftQuarantine(agent) => {
            Write::patch_if_unchanged(&**agent, json!({"spec": {"quarantinedBootID": null}}))
        }
        Housekeeping::CreateRequest { name, node, reason } => {
            let spec = NodeRebootSpec { node_name: node.clone(), reason: reason.clone(), ..NodeRebootSpec::default() };
            let mut request = NodeReboot::new(name, spec);
            request.metadata.labels = Some([(marks::AUTOMATIC.into(), "true".into())].into());
            Write::create(&request)
        }
        Housekeeping::DeleteRequest(request) => {
            let mut write = Write::delete(&**request);
            write.body["resourceVersion"] = json!(request.metadata.resource_version);
            write
        }
        Housekeeping::Report { request, status, .. } => Write::status_of(&**request, status),
        Housekeeping::FailForMissingNode(request) => {
            Write::status_of(&**request, &failed_for_missing_node(request, now))
        }
        Housekeeping::ReportPolicy { policy, status, .. } => Write::status_of(&**policy, status),
    }
}
