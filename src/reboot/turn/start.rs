//! From a slot to a turn: the last look before anything is touched.

use std::sync::Arc;

use super::{Blindness, Step, View};
use crate::{
    api::{
        NodeReboot, marks,
        node_reboot::{NodeRebootStatus, Turn},
        values::stored_time,
    },
    cluster::stored::Stored,
    reboot::{pods, reasons},
};

/// For a request that has just been given a slot, or that waits for pods which cannot be evicted.
pub(super) fn next(view: &View, request: &Arc<NodeReboot>) -> Step {
    let Some(node) = view.records.node.as_deref().filter(|node| request.means(node.id())) else {
        return Step::Wait(None);
    };
    let (standing, grant) = (view.standing(node), view.records.grant_for(request));
    if let Some(turn) = grant {
        // The queue decided from caches, and perhaps a while ago.
        if standing.withdrawal(request).is_some()
            || standing.hold(request).or_else(|| standing.hold_at_start(request)).is_some()
        {
            return Step::Revoke { node_uid: node.id().into(), turn: turn.into() };
        }
    }

    let before = NodeRebootStatus {
        node_uid: Some(node.id().into()),
        policy: view.policy().name().map(Into::into),
        ..request.status.clone().unwrap_or_default()
    };
    let report = |status: NodeRebootStatus| match request.status.as_ref() == Some(&status) {
        true => Step::Wait(None),
        false => Step::Report { request: request.clone(), status: Box::new(status), notices: Vec::new() },
    };
    let tenants = match &view.tenants {
        Ok(tenants) => tenants,
        Err(Blindness::Loading) => return Step::Wait(None),
        Err(Blindness::Failed(error)) => {
            return report(NodeRebootStatus {
                reason: reasons::CANNOT_OBSERVE.into(),
                message: error.clone(),
                ..before
            });
        }
    };

    let sorter = view.sorter(tenants, None);
    let (at_risk, evicts) = (tenants.pods.iter().map(Arc::as_ref), view.evicts_for(request));
    let obstacle = |pod: &_| {
        pods::objection(pod, view.policy()).or_else(|| sorter.obstacle(pod, &tenants.budgets).filter(|_| evicts))
    };
    let blocked_pods = pods::blocked(at_risk, obstacle, &tenants.budgets, &before.blocked_pods, view.clock.now);
    if let Some(obstacle) = pods::describe(&blocked_pods) {
        let message = format!("{} is not cordoned, because {obstacle}", node.title());
        return report(NodeRebootStatus { reason: reasons::PODS_BLOCK.into(), message, blocked_pods, ..before });
    }
    let Some(turn) = grant else {
        let message = "no pod is in the way any more".into();
        return report(NodeRebootStatus { reason: reasons::QUEUED.into(), message, blocked_pods, ..before });
    };

    if !marks::has_finalizer(&request.metadata, marks::TURN_FINALIZER) {
        return Step::Finalizer { request: request.clone(), present: true };
    }
    report(NodeRebootStatus {
        reason: reasons::STARTING.into(),
        message: "it has a slot, and is about to be cordoned".into(),
        started_at: Some(stored_time(view.clock.now)),
        retry_at: None,
        turn: Some(Turn { id: turn.into(), since: view.clock.served.clone(), ..Turn::default() }.into()),
        ..before
    })
}
