//! Events, derived purely from a status before and after. They are posted only if that write wins,
//! so each transition is announced once, however many operators saw it.

use std::sync::Arc;

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ObjectReference};
use kube::Resource;

use super::{
    holds::{Hold, Standing},
    objects::{Budget, Node, Pod},
    pods::covering,
    policy::Policy,
    reasons, summary,
    surge::Named,
};
use crate::{
    api::{
        NodeReboot, RebootPolicy,
        node_agent::{Need, NodeAgentStatus},
        node_reboot::{Action, BlockedPod, NodeRebootStatus, Phase},
        reboot_policy::RebootPolicyStatus,
    },
    cluster::{
        ApiError,
        events::{Notice, about, reference},
        stored::Stored,
    },
};

/// The request, and its Node if there is one.
pub fn subjects(request: &NodeReboot, status: &NodeRebootStatus) -> Vec<ObjectReference> {
    let node = status.node_uid.as_deref().map(|uid| reference::<Node>(None, &request.spec.node_name, Some(uid)));
    node.into_iter().chain([request.object_ref(&())]).collect()
}

pub fn for_change(request: &NodeReboot, after: &NodeRebootStatus) -> Vec<Notice> {
    let before = request.status.as_ref();
    let about = subjects(request, after);
    let mut notices = Vec::new();
    if before.is_none() && after.node_uid.is_some() {
        notices.push(arrival(request, &about));
    }

    let message = after.message.as_str();
    let keeps_cordon = request.turn().and_then(|turn| turn.ending.as_ref()).is_some_and(|ending| ending.keeps_cordon);
    let phase = match (request.phase(), after.phase, request.spec.action) {
        (Phase::Failed, Phase::Failed, _) if after.turn.is_none() && keeps_cordon => Some((true, "RebootFailed")),
        (before, after, _) if before == after => None,
        (Phase::Rebooting, Phase::Draining, _) => Some((true, "RebootBlocked")),
        (_, Phase::Draining, _) => Some((false, "DrainStarted")),
        (_, Phase::Drained, _) => Some((false, "Drained")),
        (_, Phase::Rebooting, _) => Some((false, "RebootStarted")),
        (_, Phase::Recovering, _) => None,
        (_, Phase::Succeeded, Action::Reboot) => Some((false, "RebootSucceeded")),
        (_, Phase::Succeeded, Action::Drain) => Some((false, "Released")),
        (_, Phase::Failed, _) => Some((true, "RebootFailed")),
        (_, Phase::Pending, _) => Some((true, "DrainAborted")),
    };
    notices.extend(phase.map(|(warning, reason)| Notice {
        about: about.clone(),
        cause: None,
        warning,
        reason,
        message: message.into(),
    }));

    let never_cordoned = request.phase() == Phase::Pending && after.phase == Phase::Pending;
    let new_reason = before.is_none_or(|before| before.reason != after.reason);
    let set_back = [reasons::PODS_BLOCK, reasons::DRAIN_TIMED_OUT, reasons::HOOK_TIMED_OUT, reasons::HOOK_FAILED]
        .contains(&after.reason.as_str());
    let host_objects = request.turn().is_some()
        && request.phase() == after.phase
        && [reasons::NO_AGENT, reasons::INHIBITED, reasons::CANNOT_REBOOT].contains(&after.reason.as_str());
    if new_reason && ((never_cordoned && set_back) || host_objects) {
        notices.push(Notice::warning(about.clone(), "RebootBlocked", message));
    }

    let known =
        |pod: &BlockedPod| before.is_some_and(|before| before.blocked_pods.iter().any(|old| old.uid == pod.uid));
    notices
        .extend(after.blocked_pods.iter().filter(|pod| !known(pod)).map(|pod| eviction_blocked(request, pod, &about)));
    notices
}

fn arrival(request: &NodeReboot, about: &[ObjectReference]) -> Notice {
    let (node, reason) = (&request.spec.node_name, &request.spec.reason);
    let why = if reason.is_empty() { String::new() } else { format!(": {reason}") };
    match request.spec.action {
        // The Node has heard of the need already, from the agent's report.
        Action::Reboot if request.is_automatic() => {
            Notice::normal(vec![request.object_ref(&())], "RebootRequired", format!("{node} needs a reboot{why}"))
        }
        Action::Reboot => {
            Notice::normal(about.into(), "RebootRequired", format!("a reboot of {node} was requested{why}"))
        }
        Action::Drain => {
            Notice::normal(about.into(), "DrainRequested", format!("a drain of {node} was requested{why}"))
        }
    }
}

fn eviction_blocked(request: &NodeReboot, pod: &BlockedPod, about: &[ObjectReference]) -> Notice {
    let namespace = Some(pod.namespace.as_str());
    let mut about = about.to_vec();
    about.push(reference::<Pod>(namespace, &pod.name, Some(&pod.uid)));
    about.extend(pod.budgets.iter().map(|budget| reference::<Budget>(namespace, &budget.name, Some(&budget.uid))));
    let message =
        format!("pod {}/{} cannot leave {}: {}", pod.namespace, pod.name, request.spec.node_name, pod.message);
    Notice::warning(about, "EvictionBlocked", message)
}

pub fn surge_started(request: &NodeReboot, status: &NodeRebootStatus, pod: &Pod) -> Notice {
    let message = format!("starting the replacement of pod {} before it leaves {}", pod.path(), request.spec.node_name);
    Notice::normal([subjects(request, status), about(pod)].concat(), "SurgeStarted", message)
}

/// The Deployment hears of it too, since its pods' Events go when they do.
pub fn surge_aborted(
    request: &NodeReboot,
    status: &NodeRebootStatus,
    pod: &Pod,
    deployment: &Named,
    message: &str,
) -> Notice {
    let deployment = reference::<Deployment>(Some(pod.home()), &deployment.name, Some(&deployment.uid));
    Notice::warning([subjects(request, status), about(pod), vec![deployment]].concat(), "SurgeAborted", message)
}

pub fn undo_refused(pod: &Pod, error: &ApiError) -> Notice {
    let message = format!(
        "pod {} cannot be given back to its ReplicaSet: {error}. It keeps serving, and Keelson tries again; \
         it evicts the pod once a replacement is available",
        pod.path()
    );
    let node = reference::<Node>(None, &pod.spec.node_name, None);
    Notice::warning([about(pod), vec![node]].concat(), "SurgeAborted", message)
}

pub fn marks_undone(node: &Node, what: &str, consequence: &str) -> Notice {
    let message = format!(
        "something keeps removing {what} from {}, so Keelson {consequence}. If a GitOps tool manages this Node, have it ignore them",
        node.title()
    );
    Notice::warning(about(node), "MarksUndone", message)
}

pub fn forced(
    request: &NodeReboot,
    status: &NodeRebootStatus,
    pod: &Pod,
    budgets: &[Arc<Budget>],
    policy: &Policy,
) -> Notice {
    let budget = covering(pod, budgets).next();
    let message = format!(
        "deleted pod {} from {} past PodDisruptionBudget {}, as drain.force of {} allows",
        pod.path(),
        request.spec.node_name,
        budget.map_or("", Budget::title),
        policy.label(),
    );
    Notice::warning(
        [subjects(request, status), about(pod), budget.map(about).unwrap_or_default()].concat(),
        "EvictionForced",
        message,
    )
}

pub fn for_hold(request: &NodeReboot, after: &NodeRebootStatus, hold: &Hold) -> Option<Notice> {
    let new_reason = request.status.as_ref().is_none_or(|before| before.reason != after.reason);
    (new_reason && !hold.fleet_wide && hold.reason != reasons::QUEUED)
        .then(|| Notice::warning(subjects(request, after), "RebootBlocked", &hold.message))
}

pub fn for_report(standing: &Standing, report: &NodeAgentStatus) -> Option<Notice> {
    let about = vec![standing.node.object_ref(&())];
    let (node, seen) = (standing.node.metadata.name.as_deref()?, &report.message);
    match report.need {
        Need::NotRequired => None,
        Need::Required => {
            let next = standing.restraint().map_or_else(
                || format!("It joins the queue of {}", standing.governor.policy.label()),
                |restraint| format!("Nothing will happen: {restraint}"),
            );
            Some(Notice::normal(about, "RebootRequired", format!("{node} needs a reboot: {seen}. {next}")))
        }
        Need::Unknown => {
            let message = format!("the agent cannot tell whether {node} needs a reboot: {seen}");
            Some(Notice::warning(about, "RebootCheckFailed", message))
        }
    }
}

pub fn for_policy(policy: &RebootPolicy, after: &RebootPolicyStatus) -> Option<Notice> {
    let before = policy.status.as_ref();
    let was = before.map_or("", |before| &before.state);
    let first_closed = |status: &RebootPolicyStatus| {
        status.gates.iter().find(|gate| gate.open == Some(false)).map(|gate| gate.name.clone())
    };
    let other_fault = before.is_some_and(|before| match after.state.as_str() {
        reasons::STALLED => before.message != after.message,
        reasons::GATE_CLOSED => first_closed(before) != first_closed(after),
        _ => false,
    });
    if was == after.state && !other_fault {
        return None;
    }
    let (about, message) = (vec![policy.object_ref(&())], after.message.as_str());
    match after.state.as_str() {
        reasons::HALTED => Some(Notice::warning(about, "Halted", message)),
        reasons::STALLED => Some(Notice::warning(about, "Stalled", message)),
        reasons::TOO_MANY_UNAVAILABLE | reasons::MISSING_RIGHTS => {
            Some(Notice::warning(about, "RebootBlocked", message))
        }
        reasons::PAUSED
        | reasons::FROZEN
        | reasons::OUTSIDE_WINDOW
        | reasons::WINDOW_TOO_SHORT
        | reasons::GATE_CLOSED => Some(Notice::normal(about, "RebootBlocked", message)),
        summary::IDLE | summary::ROLLING | summary::WAITING if [reasons::HALTED, reasons::PAUSED].contains(&was) => {
            Some(Notice::normal(about, "Resumed", "turns may start again"))
        }
        _ => None,
    }
}
