//! Each NodeUpgrade's status, decided purely.

use std::{collections::BTreeMap, sync::Arc};

use keelson_api::{
    NodeReboot,
    node_reboot::Phase,
    node_upgrade::{NodeUpgradeStatus, UpgradeFailure},
};
use kube::Resource;

use super::{
    blockers::NodeState,
    fleet::UpgradeCounts,
    pass::Pass,
    queue::{QueueEntry, QueueState},
    tasks::Housekeeping,
};
use crate::{
    cluster::{conditions::Conditions, events::PendingEvent, meta::Meta},
    reboot::model::{
        event_reasons::RebootEventReason,
        reasons::Reason,
        upgrade::{Upgrade, UpgradeNeed},
    },
    text::{clip, counted},
};

const FAILURES_SHOWN: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, strum::EnumString, strum::IntoStaticStr)]
enum UpgradeState {
    Done,
    Rolling,
    Waiting,
    Failed,
    Suspended,
    Stalled,
}

/// Where an upgrade stands on one node.
#[derive(Debug, PartialEq)]
pub enum NodeProgress<'a> {
    Done,
    InTurn,
    Waiting,
    Failed(UpgradeFailure),
    /// `verify` cannot be evaluated on it.
    Error(&'a str),
}

/// `requests` are the node's, oldest first. `None` if the upgrade does not select it.
pub fn progress<'a>(
    upgrade: &Upgrade,
    node_state: &NodeState<'a>,
    requests: &[&Arc<NodeReboot>],
) -> Option<NodeProgress<'a>> {
    let is_its = |request: &&&Arc<NodeReboot>| {
        request.upgrade().is_some_and(|it| it.digest == upgrade.reference.digest)
            && request.is_for_node(node_state.node.uid())
    };
    let latest = requests.iter().filter(is_its).filter_map(|it| it.status.as_ref()).max_by_key(|it| &it.started_at);
    let need = node_state.upgrade_need(upgrade)?;
    // A node may run the new version and yet have failed its checks.
    let is_settled = matches!(need, UpgradeNeed::Done(_)) && node_state.node.failed_check().is_none();
    Some(match (need, latest) {
        (_, Some(status)) if status.turn.is_some() && status.phase != Phase::Failed => NodeProgress::InTurn,
        (UpgradeNeed::Error(error), _) => NodeProgress::Error(error),
        (_, Some(status)) if !is_settled && (status.phase == Phase::Failed || status.failed_job.is_some()) => {
            NodeProgress::Failed(UpgradeFailure {
                node_name: node_state.node.name().into(),
                reason: if status.phase == Phase::Failed { status.reason.clone() } else { Reason::JobFailed.into() },
                message: clip(&status.message, 1024),
                job: status.failed_job.as_deref().cloned(),
            })
        }
        (UpgradeNeed::Done(_), _) => NodeProgress::Done,
        _ => NodeProgress::Waiting,
    })
}

pub fn statuses<'a>(pass: &Pass<'a>, queue: &[QueueEntry]) -> Vec<(&'a Upgrade, NodeUpgradeStatus)> {
    let upgrades = &pass.fleet.upgrades.declared;
    let by_node = if upgrades.is_empty() { BTreeMap::new() } else { pass.fleet.requests_by_node() };
    upgrades.iter().enumerate().map(|(index, upgrade)| (upgrade, status(pass, queue, &by_node, index))).collect()
}

fn status(
    pass: &Pass,
    queue: &[QueueEntry],
    by_node: &BTreeMap<&str, Vec<&Arc<NodeReboot>>>,
    index: usize,
) -> NodeUpgradeStatus {
    let upgrade = &pass.fleet.upgrades.declared[index];
    let UpgradeCounts { mut done, mut waiting } =
        pass.fleet.idle_summary.upgrades.get(index).copied().unwrap_or_default();
    let (mut in_turn, mut failures, mut errors) = (0, Vec::new(), upgrade.errors.clone());
    for (name, node) in &pass.fleet.nodes {
        match progress(upgrade, &pass.node_state(node), by_node.get(name.as_str()).map_or(&[], Vec::as_slice)) {
            Some(NodeProgress::Done) => done += 1,
            Some(NodeProgress::InTurn) => in_turn += 1,
            Some(NodeProgress::Waiting) => waiting += 1,
            Some(NodeProgress::Failed(failure)) => failures.push(failure),
            Some(NodeProgress::Error(error)) => {
                waiting += 1;
                errors.extend(errors.is_empty().then(|| format!("spec.verify: on node {name}, {error}")));
            }
            None => {}
        }
    }
    let (nodes, failed) = (done + waiting + in_turn + failures.len(), failures.len());
    let entries = queue.iter().filter(|it| it.node_state.upgrade_need(upgrade) == Some(UpgradeNeed::Due));
    let is_rolling = in_turn > 0 || entries.clone().any(|entry| entry.state.is_at_the_front());
    let (state, message) = match failures.first() {
        _ if !errors.is_empty() => {
            (UpgradeState::Stalled, format!("it starts no Job until you correct it: {}", errors.join("; ")))
        }
        Some(UpgradeFailure { node_name, message, .. }) => {
            (UpgradeState::Failed, format!("it failed on {node_name}: {message}"))
        }
        None if nodes == 0 => {
            (UpgradeState::Done, "it selects no node, or a newer NodeUpgrade verifies the same versions on each".into())
        }
        None if done == nodes => (UpgradeState::Done, format!("it is done on {}", counted(nodes, "node"))),
        None if upgrade.spec().suspend => {
            (UpgradeState::Suspended, "it starts no Job while spec.suspend is true".into())
        }
        None if is_rolling => (UpgradeState::Rolling, "nodes are being upgraded".into()),
        None => (UpgradeState::Waiting, why_waiting(entries)),
    };

    let generation = upgrade.source.metadata.generation;
    let before = upgrade.source.status.as_ref().map_or(&[][..], |status| &status.conditions);
    let conditions = Conditions { before, generation, now: pass.now };
    let make =
        |kind, holds| conditions.make(kind, holds, state.into(), if holds || kind == "Ready" { &message } else { "" });
    let conditions = vec![
        make("Ready", state == UpgradeState::Done),
        make("Reconciling", matches!(state, UpgradeState::Rolling | UpgradeState::Waiting)),
        make("Stalled", matches!(state, UpgradeState::Stalled | UpgradeState::Failed)),
    ];
    failures.truncate(FAILURES_SHOWN);
    let [nodes, done, in_turn, waiting, failed] = [nodes, done, in_turn, waiting, failed].map(|count| count as i32);
    let state = <&str>::from(state).into();
    NodeUpgradeStatus {
        observed_generation: generation,
        state,
        message,
        nodes,
        done,
        in_turn,
        waiting,
        failed,
        failures,
        conditions,
    }
}

fn why_waiting<'a>(mut entries: impl Iterator<Item = &'a QueueEntry<'a>>) -> String {
    match entries.next().map(|entry| &entry.state) {
        Some(QueueState::Held(blocker)) if blocker.reason != Reason::Queued => blocker.message.clone(),
        Some(_) => "nodes wait for their turns; see `keelson status`".into(),
        None => "no node is queued. Each needs a RebootPolicy in mode Reboot; see `keelson status`".into(),
    }
}

fn event(upgrade: &Upgrade, after: &NodeUpgradeStatus) -> Option<PendingEvent> {
    let (before, about) = (upgrade.source.status.clone().unwrap_or_default(), vec![upgrade.source.object_ref(&())]);
    let new_failure = after.failures.iter().find(|it| before.failures.iter().all(|old| old.node_name != it.node_name));
    match (after.state.parse().ok()?, new_failure) {
        (UpgradeState::Stalled, _) if before.message != after.message => {
            Some(PendingEvent::warning(about, RebootEventReason::Stalled, &after.message))
        }
        (_, Some(UpgradeFailure { node_name, message, .. })) => Some(PendingEvent::warning(
            about,
            RebootEventReason::UpgradeFailed,
            format!("it failed on {node_name}: {message}"),
        )),
        (UpgradeState::Done, _) if before.in_turn > 0 => {
            Some(PendingEvent::normal(about, RebootEventReason::UpgradeDone, &after.message))
        }
        _ => None,
    }
}

pub fn housekeeping(pass: &Pass, queue: &[QueueEntry]) -> Vec<Housekeeping> {
    let changed = statuses(pass, queue).into_iter().filter(|(it, status)| it.source.status.as_ref() != Some(status));
    let report = |(upgrade, status): (&Upgrade, _)| Housekeeping::ReportUpgrade {
        event: event(upgrade, &status),
        upgrade: upgrade.source.clone(),
        status: Box::new(status),
    };
    changed.map(report).collect()
}
