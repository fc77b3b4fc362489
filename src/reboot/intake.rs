//! The fleet's bookkeeping, decided purely: NodeAgents for nodes, requests for needs, reasons for those who wait,
//! and the trimming of history.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use super::{
    holds::Standing,
    marking, mirror, notices,
    objects::Node,
    queue::{Entry, NEWS_LASTS, Place, Survey},
    reasons,
};
use crate::{
    api::{
        NodeAgent, NodeReboot, RebootPolicy,
        node_agent::Need,
        node_reboot::{Action, NodeRebootStatus, Phase},
        reboot_policy::RebootPolicyStatus,
        values::stored_time,
    },
    cluster::{events::Notice, stored::Stored},
};

/// The others are left to later surveys, which each of these writes brings about.
const EXPLAINED_AT_ONCE: usize = 256;

/// One write, which is safe to lose or to make twice.
#[derive(Debug)]
pub enum Chore {
    CreateAgent(Arc<Node>),
    DeleteAgent(Arc<NodeAgent>),
    Steer {
        node: Arc<Node>,
        steers: bool,
    },
    Mirror {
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
        notice: Notice,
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
        notices: Vec<Notice>,
    },
    FailForMissingNode(Arc<NodeReboot>),
    ReportPolicy {
        policy: Arc<RebootPolicy>,
        status: Box<RebootPolicyStatus>,
        notice: Option<Notice>,
    },
}

impl Chore {
    /// A turn that started before this was done might be the wrong one, or send its pods to the wrong nodes.
    pub fn comes_before_turns(&self) -> bool {
        matches!(self, Self::CreateRequest { .. } | Self::Steer { steers: true, .. })
    }

    /// The node that it is about.
    pub fn node(&self) -> Option<&str> {
        match self {
            Self::CreateAgent(node)
            | Self::Steer { node, .. }
            | Self::Mirror { node, .. }
            | Self::Release { node, .. } => Some(node.title()),
            Self::DeleteAgent(agent) | Self::Announce { agent, .. } | Self::LiftQuarantine(agent) => {
                Some(agent.title())
            }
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
            Self::DeleteAgent(agent) => live.id() == agent.spec.node_uid,
            Self::FailForMissingNode(request) => request.means(live.id()),
            _ => false,
        }
    }

    /// For a write that a tool which manages the Node could undo: the node, what is written, and its content.
    pub fn contestable(&self) -> Option<(&Arc<Node>, &'static str, String)> {
        match self {
            Self::Steer { node, steers } => Some((node, "the steering taint", steers.to_string())),
            Self::Mirror { node, patch } => Some((node, "the update operator's keys", patch.to_string())),
            _ => None,
        }
    }

    /// Chores with the same key write the same object, and run one at a time.
    pub fn key(&self) -> String {
        match self {
            Self::CreateAgent(node) => format!("agent/{}", node.title()),
            Self::DeleteAgent(agent) | Self::Announce { agent, .. } | Self::LiftQuarantine(agent) => {
                format!("agent/{}", agent.title())
            }
            Self::Steer { node, .. } | Self::Mirror { node, .. } | Self::Release { node, .. } => {
                format!("node/{}", node.title())
            }
            Self::CreateRequest { node, .. } => format!("need/{node}"),
            Self::DeleteRequest(request) | Self::Report { request, .. } | Self::FailForMissingNode(request) => {
                format!("request/{}", request.title())
            }
            Self::ReportPolicy { policy, .. } => format!("policy/{}", policy.title()),
        }
    }
}

pub fn chores(survey: &Survey, queue: &[Entry]) -> Vec<Chore> {
    let fleet = survey.fleet;
    let mut by_node: BTreeMap<&str, Vec<&Arc<NodeReboot>>> = BTreeMap::new();
    for request in &fleet.requests {
        by_node.entry(&request.spec.node_name).or_default().push(request);
    }
    let mut chores = Vec::new();
    for (name, node) in &fleet.nodes {
        let standing = survey.standing(node);
        if node.failed_check().is_some() && !node.spec.unschedulable && !survey.busy.contains_key(name.as_str()) {
            chores.extend(marking::release(node).map(|patch| Chore::Release { node: node.clone(), patch }));
        }
        match fleet.agents.get(name) {
            None => chores.push(Chore::CreateAgent(node.clone())),
            Some(agent) if agent.metadata.deletion_timestamp.is_some() => {}
            Some(agent) if standing.agent.is_none() => chores.push(Chore::DeleteAgent(agent.clone())),
            Some(agent) => {
                // Flatcar's operator crashes on keys that it did not write.
                let patch = mirror::patch(node, standing.governor.policy, agent.report_for(node.boot_id()));
                let mirror =
                    patch.filter(|_| standing.rival.is_none()).map(|patch| Chore::Mirror { node: node.clone(), patch });
                let is_idle = !survey.busy.contains_key(name.as_str());
                let requests = by_node.get(name.as_str()).map_or(&[][..], Vec::as_slice);
                chores.extend(tend_agent(agent, &standing).filter(|_| is_idle));
                // A `reboot-needed` that was not noted before the reboot would read as a new wish after it.
                chores.extend(mirror.or_else(|| request_for_need(&standing, requests).filter(|_| is_idle)));
            }
        }
    }
    chores.extend(
        fleet.requests.iter().filter(|request| request.is_waiting()).filter_map(|request| drop_moot(survey, request)),
    );
    chores.extend(queue.iter().filter_map(explain_wait).take(EXPLAINED_AT_ONCE));
    chores.extend(by_node.iter().flat_map(|(node, requests)| trim_history(survey, node, requests)));
    chores
}

fn tend_agent(agent: &Arc<NodeAgent>, standing: &Standing) -> Option<Chore> {
    let report = agent.report_for(standing.node.boot_id())?;
    let quarantined = agent.spec.quarantined_boot_id.as_ref();
    if quarantined.is_some_and(|boot| *boot != report.boot_id || report.need == Need::NotRequired) {
        return Some(Chore::LiftQuarantine(agent.clone()));
    }
    let digest = format!("{}/{:?}", report.boot_id, report.need);
    if agent.spec.announced.as_ref() == Some(&digest) {
        return None;
    }
    Some(Chore::Announce { agent: agent.clone(), report: digest, notice: notices::for_report(standing, report)? })
}

fn request_for_need(standing: &Standing, requests: &[&Arc<NodeReboot>]) -> Option<Chore> {
    let report =
        standing.agent?.report_for(standing.node.boot_id()).filter(|_| standing.need() == Some(Need::Required))?;
    let asked = requests.iter().any(|request| request.spec.action == Action::Reboot && !request.phase().is_finished());
    if asked || standing.restraint().is_some() {
        return None;
    }
    // Two operators that see the same need choose the same name, so only one of them creates it.
    let taken: BTreeSet<_> = requests.iter().map(|request| request.title()).collect();
    let node = standing.node;
    let name = (0..).map(|nth| request_name(node, nth)).find(|name| !taken.contains(name.as_str()))?;
    let reason = if report.need == Need::Required { &report.message } else { "it is annotated reboot-needed" };
    Some(Chore::CreateRequest { name, node: node.title().into(), reason: crate::text::clip(reason, 512) })
}

fn request_name(node: &Node, nth: u32) -> String {
    // FNV-1a, because the name must not depend on the build.
    let seed = format!("{}/{}/{nth}", node.id(), node.boot_id());
    let hash = seed.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("{}{hash:08x}", name_prefix(node.title()))
}

/// How the names of a node's requests begin.
pub fn name_prefix(node: &str) -> String {
    let stem: String = node.chars().take(54).collect();
    format!("{}-", stem.trim_end_matches(['-', '.']))
}

fn drop_moot(survey: &Survey, request: &Arc<NodeReboot>) -> Option<Chore> {
    let Some(node) = survey.fleet.node_of(request) else { return Some(Chore::FailForMissingNode(request.clone())) };
    survey.standing(node).withdrawal(request).map(|_| Chore::DeleteRequest(request.clone()))
}

/// The end of a request whose node is not there.
pub fn failed_for_missing_node(request: &NodeReboot, now: Timestamp) -> NodeRebootStatus {
    let (before, node) = (request.status.clone().unwrap_or_default(), &request.spec.node_name);
    let (reason, message) = match before.node_uid {
        Some(_) => (reasons::NODE_DELETED, format!("node {node} was deleted before its turn came")),
        None => {
            (reasons::NODE_NOT_FOUND, format!("node {node} was not found; check the name with `kubectl get nodes`"))
        }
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

fn explain_wait(Entry { request, standing, place }: &Entry) -> Option<Chore> {
    let Place::Held(hold) = place else { return None };
    let status = NodeRebootStatus {
        reason: hold.reason.into(),
        message: hold.message.clone(),
        node_uid: Some(standing.node.id().into()),
        policy: standing.governor.policy.name().map(Into::into),
        retry_at: None,
        ..request.status.clone().unwrap_or_default()
    };
    if request.status.as_ref() == Some(&status) {
        return None;
    }
    let mut notices = notices::for_change(request, &status);
    notices.extend(notices::for_hold(request, &status, hold));
    Some(Chore::Report { request: Arc::clone(request), status: Box::new(status), notices })
}

fn trim_history(survey: &Survey, node: &str, requests: &[&Arc<NodeReboot>]) -> Vec<Chore> {
    /// Nodes come and go under an autoscaler, so their history must not stay for ever.
    const AFTER_NODE: jiff::SignedDuration = jiff::SignedDuration::from_hours(24);

    let finished_at = |request: &NodeReboot| Some(request.status.as_ref()?.finished_at.as_ref()?.0);
    let mut history: Vec<_> = requests.iter().filter(|it| it.is_history() && !it.is_cancelled()).collect();
    // Times are whole seconds; within one, the later write has the higher version.
    let version = |request: &NodeReboot| request.metadata.resource_version.as_ref().and_then(|v| v.parse::<u64>().ok());
    history.sort_by_key(|request| std::cmp::Reverse((finished_at(request), version(request))));

    let node = survey.fleet.nodes.get(node);
    let limit = survey.fleet.policies.governing(node.map(Arc::as_ref)).policy.spec().history_limit.max(0) as usize;
    let outlived_node =
        |request| node.is_none() && finished_at(request).is_none_or(|at| survey.now.duration_since(at) > AFTER_NODE);
    let is_news = |request| finished_at(request).is_some_and(|at| survey.now.duration_since(at) < NEWS_LASTS);
    let is_surplus = |rank, request| rank >= limit && (rank > 0 || !is_news(request));
    let expired =
        history.into_iter().enumerate().filter(|(rank, request)| is_surplus(*rank, request) || outlived_node(request));
    expired.map(|(_, request)| Chore::DeleteRequest(Arc::clone(request))).collect()
}
