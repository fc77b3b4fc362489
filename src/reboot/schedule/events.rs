//! Events, derived purely from a status before and after. They are posted only if that write wins,
//! so each transition is announced once, however many operators saw it.

use std::sync::Arc;

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ObjectReference};
use keelson_api::{
    NodeReboot, RebootPolicy, marks,
    node_agent::Need,
    node_reboot::{Action, BlockedPod, NodeRebootStatus, Phase},
    reboot_policy::RebootPolicyStatus,
};
use kube::Resource;

use super::{
    blockers::{Blocker, NodeState},
    needs::Needs,
};
use crate::{
    cluster::{
        ApiError,
        events::{PendingEvent, about, reference},
        meta::Meta,
    },
    disruption::{
        pdb::{Pdb, covering},
        pod::Pod,
        surge::NameAndUid,
    },
    reboot::model::{event_reasons::RebootEventReason, objects::Node, policy::Policy, reasons::Reason},
};

/// The request, and its Node if there is one.
pub fn subjects(request: &NodeReboot, status: &NodeRebootStatus) -> Vec<ObjectReference> {
    let node = status.node_uid.as_deref().map(|uid| reference::<Node>(None, &request.spec.node_name, Some(uid)));
    node.into_iter().chain([request.object_ref(&())]).collect()
}

pub fn for_change(request: &NodeReboot, after: &NodeRebootStatus) -> Vec<PendingEvent> {
    let before = request.status.as_ref();
    let about = subjects(request, after);
    let mut events = Vec::new();
    if before.is_none() && after.node_uid.is_some() {
        events.push(arrival(request, &about));
    }

    let message = after.message.as_str();
    let keeps_cordon = request.turn().and_then(|turn| turn.ending.as_ref()).is_some_and(|ending| ending.keeps_cordon);
    let falls_back =
        request.turn().zip(after.turn.as_ref()).is_some_and(|(a, b)| a.power.is_none() && b.power.is_some());
    let phase = match (request.phase(), after.phase, request.spec.action) {
        (Phase::Failed, Phase::Failed, _) if after.turn.is_none() && keeps_cordon => {
            Some((true, RebootEventReason::RebootFailed))
        }
        (Phase::Rebooting, Phase::Rebooting, _) if falls_back => Some((true, RebootEventReason::RebootStarted)),
        (before, after, _) if before == after => None,
        (Phase::Rebooting, Phase::Draining | Phase::Upgrading, _) => Some((true, RebootEventReason::RebootBlocked)),
        (_, Phase::Draining, _) if after.turn.as_ref().is_some_and(|turn| turn.is_undrained) => None,
        (_, Phase::Draining, _) => Some((false, RebootEventReason::DrainStarted)),
        (_, Phase::Drained, _) => Some((false, RebootEventReason::Drained)),
        (_, Phase::Upgrading, _) => Some((false, RebootEventReason::UpgradeStarted)),
        (_, Phase::Rebooting, _) => Some((false, RebootEventReason::RebootStarted)),
        (_, Phase::Recovering, _) => None,
        (_, Phase::Succeeded, Action::Reboot | Action::PowerCycle) => Some((false, RebootEventReason::RebootSucceeded)),
        (_, Phase::Succeeded, Action::Drain) => Some((false, RebootEventReason::Released)),
        (_, Phase::Failed, _) => Some((true, RebootEventReason::RebootFailed)),
        (_, Phase::Pending, _) => Some((true, RebootEventReason::DrainAborted)),
    };
    events.extend(phase.map(|(warning, reason)| PendingEvent {
        about: about.clone(),
        cause: None,
        warning,
        reason: reason.into(),
        message: message.into(),
    }));

    let never_cordoned = request.phase() == Phase::Pending && after.phase == Phase::Pending;
    let new_reason = before.is_none_or(|before| before.reason != after.reason);
    let reason = Reason::of(&after.reason);
    let set_back = matches!(
        reason,
        Some(Reason::PodsBlock | Reason::DrainTimedOut | Reason::HookTimedOut | Reason::HookFailed | Reason::JobFailed)
    );
    let host_objects = request.turn().is_some()
        && request.phase() == after.phase
        && matches!(reason, Some(Reason::NoAgent | Reason::ShutdownInhibited | Reason::CannotReboot));
    if new_reason && ((never_cordoned && set_back) || host_objects) {
        events.push(PendingEvent::warning(about.clone(), RebootEventReason::RebootBlocked, message));
    }

    let known =
        |pod: &BlockedPod| before.is_some_and(|before| before.blocked_pods.iter().any(|old| old.uid == pod.uid));
    events
        .extend(after.blocked_pods.iter().filter(|pod| !known(pod)).map(|pod| eviction_blocked(request, pod, &about)));
    events
}

fn arrival(request: &NodeReboot, about: &[ObjectReference]) -> PendingEvent {
    let (node, reason) = (&request.spec.node_name, &request.spec.reason);
    let why = if reason.is_empty() { String::new() } else { format!(": {reason}") };
    match request.spec.action {
        action if request.spec.fault.is_some() => PendingEvent::warning(
            about.into(),
            RebootEventReason::RepairRequired,
            format!("{node} needs a {action:?}{why}"),
        ),
        Action::PowerCycle => PendingEvent::normal(
            about.into(),
            RebootEventReason::RebootRequired,
            format!("a power cycle of {node} was requested{why}"),
        ),
        // The Node has heard of the need already, from the agent's report.
        Action::Reboot if request.is_automatic() => PendingEvent::normal(
            vec![request.object_ref(&())],
            RebootEventReason::RebootRequired,
            format!(
                "{node} needs {}{why}",
                if marks::label(&request.metadata, marks::FOR_UPGRADE).is_some() { "an upgrade" } else { "a reboot" }
            ),
        ),
        Action::Reboot => PendingEvent::normal(
            about.into(),
            RebootEventReason::RebootRequired,
            format!("a reboot of {node} was requested{why}"),
        ),
        Action::Drain => PendingEvent::normal(
            about.into(),
            RebootEventReason::DrainRequested,
            format!("a drain of {node} was requested{why}"),
        ),
    }
}

fn eviction_blocked(request: &NodeReboot, pod: &BlockedPod, about: &[ObjectReference]) -> PendingEvent {
    let namespace = Some(pod.namespace.as_str());
    let mut about = about.to_vec();
    about.push(reference::<Pod>(namespace, &pod.name, Some(&pod.uid)));
    about.extend(pod.budgets.iter().map(|pdb| reference::<Pdb>(namespace, &pdb.name, Some(&pdb.uid))));
    let message =
        format!("pod {}/{} cannot leave {}: {}", pod.namespace, pod.name, request.spec.node_name, pod.message);
    PendingEvent::warning(about, RebootEventReason::EvictionBlocked, message)
}

pub fn surge_started(request: &NodeReboot, status: &NodeRebootStatus, pod: &Pod) -> PendingEvent {
    let message = format!("starting the replacement of pod {} before it leaves {}", pod.path(), request.spec.node_name);
    PendingEvent::normal([subjects(request, status), about(pod)].concat(), RebootEventReason::SurgeStarted, message)
}

/// The Deployment hears of it too, since its pods' Events go when they do.
pub fn surge_aborted(
    request: &NodeReboot,
    status: &NodeRebootStatus,
    pod: &Pod,
    deployment: &NameAndUid,
    message: &str,
) -> PendingEvent {
    let deployment = reference::<Deployment>(Some(pod.namespace()), &deployment.name, Some(&deployment.uid));
    PendingEvent::warning(
        [subjects(request, status), about(pod), vec![deployment]].concat(),
        RebootEventReason::SurgeAborted,
        message,
    )
}

pub fn undo_refused(pod: &Pod, error: &ApiError) -> PendingEvent {
    let message = format!(
        "pod {} cannot be given back to its ReplicaSet: {error}. It keeps serving, and Keelson tries again; \
         it evicts the pod once a replacement is available",
        pod.path()
    );
    let node = reference::<Node>(None, &pod.spec.node_name, None);
    PendingEvent::warning([about(pod), vec![node]].concat(), RebootEventReason::SurgeAborted, message)
}

pub fn marks_undone(node: &Node, what: &str, consequence: &str) -> PendingEvent {
    let message = format!(
        "something keeps removing {what} from {}, so Keelson {consequence}. If a GitOps tool manages this Node, have it ignore them",
        node.name()
    );
    PendingEvent::warning(about(node), RebootEventReason::MarksUndone, message)
}

pub fn forced(
    request: &NodeReboot,
    status: &NodeRebootStatus,
    pod: &Pod,
    pdbs: &[Arc<Pdb>],
    policy: &Policy,
) -> PendingEvent {
    let pdb = covering(pod, pdbs).next();
    let message = format!(
        "deleted pod {} from {} past PodDisruptionBudget {}, as drain.force of {} allows",
        pod.path(),
        request.spec.node_name,
        pdb.map_or("", Pdb::name),
        policy.label(),
    );
    PendingEvent::warning(
        [subjects(request, status), about(pod), pdb.map(about).unwrap_or_default()].concat(),
        RebootEventReason::EvictionForced,
        message,
    )
}

pub fn for_blocker(request: &NodeReboot, after: &NodeRebootStatus, blocker: &Blocker) -> Option<PendingEvent> {
    let new_reason = request.status.as_ref().is_none_or(|before| before.reason != after.reason);
    (new_reason && !blocker.fleet_wide && blocker.reason != Reason::Queued)
        .then(|| PendingEvent::warning(subjects(request, after), RebootEventReason::RebootBlocked, &blocker.message))
}

pub fn for_report(node_state: &NodeState, needs: &Needs) -> Option<PendingEvent> {
    let about = vec![node_state.node.object_ref(&())];
    let (node, seen) = (node_state.node.metadata.name.as_deref()?, needs.agent_message());
    match needs.by_agent() {
        Need::NotRequired => None,
        Need::Required => {
            let next = node_state.why_not_automatic().map_or_else(
                || format!("It joins the queue of {}", node_state.policy_match.policy.label()),
                |why_not_automatic| format!("Nothing will happen: {why_not_automatic}"),
            );
            Some(PendingEvent::normal(
                about,
                RebootEventReason::RebootRequired,
                format!("{node} needs a reboot: {seen}. {next}"),
            ))
        }
        Need::Unknown => {
            let message = format!("the agent cannot tell whether {node} needs a reboot: {seen}");
            Some(PendingEvent::warning(about, RebootEventReason::RebootCheckFailed, message))
        }
    }
}

pub fn for_policy(policy: &RebootPolicy, after: &RebootPolicyStatus) -> Option<PendingEvent> {
    let before = policy.status.as_ref();
    let (was, state) = (before.and_then(|before| Reason::of(&before.state)), Reason::of(&after.state)?);
    let first_closed = |status: &RebootPolicyStatus| {
        status.gates.iter().find(|gate| gate.open == Some(false)).map(|gate| gate.name.clone())
    };
    let has_new_cause = before.is_some_and(|before| match state {
        Reason::Stalled => before.message != after.message,
        Reason::GateClosed => first_closed(before) != first_closed(after),
        _ => false,
    });
    if was == Some(state) && !has_new_cause {
        return None;
    }
    let (about, message) = (vec![policy.object_ref(&())], after.message.as_str());
    match state {
        Reason::Halted => Some(PendingEvent::warning(about, RebootEventReason::Halted, message)),
        Reason::Stalled => Some(PendingEvent::warning(about, RebootEventReason::Stalled, message)),
        Reason::TooManyUnavailable | Reason::TooManyUnhealthy | Reason::MissingRights => {
            Some(PendingEvent::warning(about, RebootEventReason::RebootBlocked, message))
        }
        Reason::Paused
        | Reason::Frozen
        | Reason::OutsideWindow
        | Reason::WindowTooShort
        | Reason::GateClosed
        | Reason::WaitingForPolicy
        | Reason::WaitingForCanary => Some(PendingEvent::normal(about, RebootEventReason::RebootBlocked, message)),
        Reason::Idle | Reason::Rolling | Reason::Waiting | Reason::Blocked
            if matches!(was, Some(Reason::Halted | Reason::Paused)) =>
        {
            Some(PendingEvent::normal(about, RebootEventReason::Resumed, "nodes may be drained and rebooted again"))
        }
        _ => None,
    }
}
