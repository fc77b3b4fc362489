//! The fleet's bookkeeping, decided purely: NodeAgents for nodes, requests for needs, reasons for those who wait,
//! and the trimming of history.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use keelson_api::{
    NodeAgent, NodeReboot,
    node_agent::Need,
    node_reboot::{Action, NodeRebootSpec, NodeRebootStatus},
};

use super::{
    blockers::NodeState,
    events,
    notice::{self, NoticeState},
    pass::{Pass, RESULT_KEPT_FOR},
    queue::{QueueEntry, QueueState},
    repair_requests,
    tasks::Housekeeping,
};
use crate::{
    cluster::meta::Meta,
    reboot::{
        compat::flatcar,
        model::{maintenance, node_marks, objects::Node, reasons::Reason, record},
    },
    text::clip,
};

/// The others are left to later passes, which each of these writes brings about.
const EXPLAINED_AT_ONCE: usize = 256;
/// So that a gate which closes after each turn does not rewrite a long queue. `keelson status` names it for all.
const TOLD_OF_A_GATE: usize = 20;

pub fn housekeeping(pass: &Pass, queue: &[QueueEntry]) -> Vec<Housekeeping> {
    let fleet = pass.fleet;
    let by_node = fleet.requests_by_node();
    let mut housekeeping = Vec::new();
    for (name, node) in &fleet.nodes {
        let node_state = pass.node_state(node);
        if node.failed_check().is_some() && !node.spec.unschedulable && !pass.busy.contains_key(name.as_str()) {
            housekeeping
                .extend(node_marks::release(node).map(|patch| Housekeeping::Release { node: node.clone(), patch }));
        }
        if maintenance::has_conditions(node) && !pass.busy.contains_key(name.as_str()) {
            housekeeping.push(Housekeeping::RemoveConditions(node.clone()));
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
                let repair = || {
                    repair_requests::housekeeping(&node_state, (node, agent), requests, || free_name(node, requests))
                };
                // Alone, since another request that is made in this pass would take the same name.
                if let Some(task) = is_idle.then(repair).flatten() {
                    housekeeping.push(task);
                    continue;
                }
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
    let for_entry =
        |(place, entry): (usize, &QueueEntry)| explain_wait(entry, place, pass.now).or_else(|| give_notice(entry));
    housekeeping.extend(queue.iter().enumerate().filter_map(for_entry).take(EXPLAINED_AT_ONCE));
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
    let asked = requests.iter().any(|request| request.spec.action == Action::Reboot && !request.phase().is_finished());
    let cause = (!asked).then(|| node_state.cause_for_turn())??;
    let (node, is_for_upgrade) = (node_state.node, node_state.due_upgrades().next().is_some());
    let spec = NodeRebootSpec { node_name: node.name().into(), reason: clip(&cause, 512), ..NodeRebootSpec::default() };
    Some(Housekeeping::CreateRequest { name: free_name(node, requests), spec: spec.into(), is_for_upgrade })
}

/// Two operators that see the same need choose the same name, so only one of them creates it.
fn free_name(node: &Node, requests: &[&Arc<NodeReboot>]) -> String {
    let taken: BTreeSet<_> = requests.iter().map(|request| request.name()).collect();
    (0..).map(|nth| request_name(node, nth)).find(|name| !taken.contains(name.as_str())).unwrap_or_default()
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

fn give_notice(QueueEntry { request, node_state, notice, .. }: &QueueEntry) -> Option<Housekeeping> {
    let NoticeState::Due(not_before) = (*notice)? else { return None };
    let message = notice::message(request, node_state.policy_match.policy.name()?, not_before);
    Some(Housekeeping::GiveNotice { request: Arc::clone(request), message })
}

fn explain_wait(
    QueueEntry { request, node_state, state, .. }: &QueueEntry,
    place: usize,
    now: Timestamp,
) -> Option<Housekeeping> {
    let QueueState::Held(blocker) = state else { return None };
    let says_queued = request.status.as_ref().is_some_and(|status| Reason::of(&status.reason) == Some(Reason::Queued));
    if blocker.reason == Reason::GateClosed && place >= TOLD_OF_A_GATE && says_queued {
        return None;
    }
    let mut status = NodeRebootStatus {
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
    record::complete(request, &mut status, now);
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
