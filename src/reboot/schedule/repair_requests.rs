//! What the fleet's bookkeeping does about a node whose fault has lasted long enough. Pure.

use std::sync::Arc;

use keelson_api::{NodeAgent, NodeReboot};

use super::{
    blockers::{self, NodeState},
    repair::NoRepair,
    tasks::Housekeeping,
};
use crate::{
    cluster::{
        events::{PendingEvent, about},
        meta::Meta,
    },
    reboot::model::{event_reasons::RebootEventReason, ledger::Ledger, node_marks, objects::Node, repair::strength},
};

/// For a node that is in no turn. `name` is one that none of its requests has.
pub fn housekeeping(
    node_state: &NodeState,
    (node, agent): (&Arc<Node>, &Arc<NodeAgent>),
    requests: &[&Arc<NodeReboot>],
    name: impl FnOnce() -> String,
) -> Option<Housekeeping> {
    let rule = node_state.due_fault()?;
    let covers_it = |request: &&Arc<NodeReboot>| {
        let is_enough = request.is_repair() || strength(request.spec.action) >= strength(rule.action);
        request.spec.fault.is_some() && !request.phase().is_finished() && is_enough
    };
    if requests.iter().any(covers_it) {
        return None;
    }
    let spec = node_state.repair_spec(rule);
    match node_state.why_no_repair(rule.action) {
        None => Some(Housekeeping::CreateRequest { name: name(), spec: spec.into(), is_for_upgrade: false }),
        Some(NoRepair::TooManyUnhealthy) => None,
        Some(NoRepair::Exhausted) => {
            let (policy, request) = (node_state.policy_match.policy, NodeReboot::new("", spec));
            let on_policy = blockers::on_policy(policy, &Ledger::default(), Some(&request), node_state.now);
            if node_state.conflict().or(on_policy).is_some() || node.is_held() {
                return None;
            }
            let check = node_state.exhausted_message(rule);
            let message =
                format!("{check}. It stays cordoned; once it is fixed, run `keelson release {}`", node.name());
            let event = PendingEvent::warning(about(&**node), RebootEventReason::RepairsExhausted, message);
            let patch = node_marks::after_failed_check(node, &check)?;
            Some(Housekeeping::StopRepairs { node: node.clone(), patch, event })
        }
        Some(NoRepair::Other(_)) => {
            let since = node.condition(&rule.fault)?.since.unwrap_or_default();
            let fault = format!("{} {:?} {since}", rule.fault, rule.action);
            let event =
                PendingEvent::warning(about(&**node), RebootEventReason::RepairRequired, node_state.fault_message()?);
            let announced = agent.spec.repair.as_ref().and_then(|record| record.announced.as_ref());
            (announced != Some(&fault)).then(|| Housekeeping::AnnounceFault { agent: agent.clone(), fault, event })
        }
    }
}
