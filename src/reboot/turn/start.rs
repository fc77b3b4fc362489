//! From a slot to a turn: the last check before anything is touched.

use std::{sync::Arc, time::Duration};

use keelson_api::{
    NodeReboot, marks,
    node_reboot::{NodeRebootStatus, Turn, TurnUpgrade},
    values::{stored_deadline, stored_time},
};

use super::{
    step::Step,
    view::{NodeView, ViewError},
};
use crate::{
    cluster::meta::Meta,
    reboot::{
        drain::{deferral::Deferral, filter},
        model::reasons::Reason,
        schedule::canary::roll_of,
    },
};

/// For a request that has just been given a slot, or that waits for pods which cannot be evicted.
pub fn next(view: &NodeView, request: &Arc<NodeReboot>) -> Step {
    let Some(node) = view.objects.node.as_deref().filter(|node| request.is_for_node(node.uid())) else {
        return Step::Wait(None);
    };
    let (node_state, grant) = (view.node_state(node), view.objects.grant_for(request));
    let is_undrained = node_state.is_undrained(request);
    if let Some(turn) = grant {
        // The queue decided from caches, and perhaps a while ago.
        let is_for_another_kind = view.objects.ledger.slot_of(turn).is_some_and(|(_, slot)| {
            slot.upgrade != roll_of(request, &node_state) || slot.is_undrained != is_undrained
        });
        if is_for_another_kind
            || node_state.withdrawal(request).is_some()
            || node_state.blocker(request).or_else(|| node_state.blocker_at_start(request)).is_some()
        {
            return Step::RevokeSlot { node_uid: node.uid().into(), turn: turn.into() };
        }
    }

    let before = NodeRebootStatus {
        node_uid: Some(node.uid().into()),
        policy: view.policy().name().map(Into::into),
        ..request.status.clone().unwrap_or_default()
    };
    let report = |status: NodeRebootStatus| match request.status.as_ref() == Some(&status) {
        true => Step::Wait(None),
        false => Step::Report { request: request.clone(), status: Box::new(status), events: Vec::new() },
    };
    let workloads = match &view.workloads {
        Ok(workloads) => workloads,
        Err(ViewError::Loading) => return Step::Wait(None),
        Err(ViewError::Failed(error)) => {
            return report(NodeRebootStatus { reason: Reason::CannotObserve.into(), message: error.clone(), ..before });
        }
    };

    let filter = view.filter(workloads, None);
    let (at_risk, evicts) =
        (workloads.pods.iter().filter(|_| !is_undrained).map(Arc::as_ref), view.evicts_for(request));
    let deferral = Deferral::of(request, view.policy(), view.clock.now);
    let obstacle = |pod: &_| {
        (filter::blocker(pod, view.policy()).or_else(|| deferral.as_ref()?.blocker(pod)))
            .or_else(|| filter.obstacle(pod, &workloads.pdbs).filter(|_| evicts))
    };
    let blocked_pods = filter::blocked(at_risk, obstacle, &workloads.pdbs, &before.blocked_pods, view.clock.now);
    if let Some(obstacle) = filter::describe(&blocked_pods) {
        let message = format!("{} is not cordoned, because {obstacle}", node.name());
        let left = deferral.and_then(|deferral| workloads.pods.iter().filter_map(|pod| deferral.time_left(pod)).min());
        let deferred_since =
            before.deferred_since.clone().or(left.map(|_| stored_deadline(view.clock.now, Duration::ZERO)));
        return match report(NodeRebootStatus {
            reason: Reason::PodsBlock.into(),
            message,
            blocked_pods,
            deferred_since,
            ..before
        }) {
            Step::Wait(_) => Step::Wait(left),
            step => step,
        };
    }
    let Some(turn) = grant else {
        let message = "no pod is in the way any more".into();
        return report(NodeRebootStatus { reason: Reason::Queued.into(), message, blocked_pods, ..before });
    };

    if !marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER) {
        return Step::Finalizer { request: request.clone(), present: true };
    }
    let upgrade = node_state.upgrade_for(request);
    let turn = Turn {
        id: turn.into(),
        since: view.clock.served.clone(),
        is_undrained,
        upgrade: upgrade.map(|(upgrade, reboot)| TurnUpgrade {
            reboot,
            verify: upgrade.spec().verify.clone(),
            ..TurnUpgrade::default()
        }),
        ..Turn::default()
    };
    report(NodeRebootStatus {
        reason: Reason::Starting.into(),
        message: "its turn has started, and the node is about to be cordoned".into(),
        started_at: Some(stored_time(view.clock.now)),
        retry_at: None,
        upgrade: upgrade.map(|(upgrade, _)| upgrade.reference.clone().into()),
        failed_job: None,
        before: node.status.versions.clone(),
        after: None,
        turn: Some(turn.into()),
        ..before
    })
}
