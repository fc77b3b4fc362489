//! What a turn does next, and what must be read live before it is done.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use keelson_api::{
    NodeAgent, NodeReboot,
    node_agent::Order,
    node_power::PowerOrder,
    node_reboot::{NodeRebootStatus, Phase, Stage, Turn},
    node_upgrade::CompletedUpgrade,
    reboot_ledger::Failure,
    repair::RepairRecord,
    workload::Workload,
};

use super::view::NodeView;
use crate::{
    cluster::{events::PendingEvent, meta::Meta},
    disruption::{eviction::PdbState, owner_kind::OwnerKind, pod::Pod, surge::Detachment},
    reboot::model::{job::Job, objects::Node},
};

#[derive(Clone, Debug)]
pub enum Step {
    Finalizer {
        request: Arc<NodeReboot>,
        present: bool,
    },
    Report {
        request: Arc<NodeReboot>,
        status: Box<NodeRebootStatus>,
        /// Besides those that the change of status implies.
        events: Vec<PendingEvent>,
    },
    Fence {
        agent: Arc<NodeAgent>,
        turn: String,
    },
    Mark {
        node: Arc<Node>,
        patch: serde_json::Value,
    },
    Detach {
        pod: Arc<Pod>,
        detachment: Box<Detachment>,
        event: PendingEvent,
    },
    /// Evicts a detached pod that is no longer needed, or else gives it back to its ReplicaSet.
    EndSurge(Arc<Pod>),
    Force {
        pod: Arc<Pod>,
        event: PendingEvent,
    },
    Evict(Vec<(Arc<Pod>, PdbState)>),
    /// Suspended.
    CreateJob(serde_json::Value),
    StartJob(Arc<Job>),
    DeleteJob(Arc<Job>),
    /// Has the agent check its triggers again.
    Ping {
        agent: Arc<NodeAgent>,
        ping: String,
    },
    Order {
        agent: Arc<NodeAgent>,
        order: Order,
    },
    /// Takes back an order that the agent has not claimed, and keeps the fence.
    WithdrawOrder(Arc<NodeAgent>),
    OrderPowerCycle {
        agent: Arc<NodeAgent>,
        order: PowerOrder,
    },
    /// The fence stays until a later read has shown that the order was not claimed meanwhile.
    WithdrawPowerOrder(Arc<NodeAgent>),
    Unfence {
        agent: Arc<NodeAgent>,
        quarantine: Option<String>,
        snooze: Option<Time>,
        /// In place of those on record.
        upgrades: Option<Vec<CompletedUpgrade>>,
        repair: Option<RepairRecord>,
    },
    Unmark {
        node: Arc<Node>,
        /// With this, the node stays cordoned.
        failed_check: Option<String>,
    },
    /// Takes a slot from a request that has not used it. It is freed only if a later read finds it still unused,
    /// since another operator may be starting the turn.
    RevokeSlot {
        node_uid: String,
        turn: String,
    },
    /// Records the failure, if any, and frees the slot unless told to keep it. One write.
    FreeSlot {
        node_uid: String,
        turn: String,
        failure: Option<Failure>,
        keep_slot: bool,
    },
    /// Until something changes, or for this long.
    Wait(Option<Duration>),
    Idle,
}

impl Step {
    /// A cache may be behind, and these steps rest on more than the one object that they write.
    /// They are taken only if live reads lead to them too.
    pub fn needs_live_view(&self) -> bool {
        match self {
            Self::Order { .. } | Self::Unfence { .. } | Self::Unmark { .. } | Self::FreeSlot { .. } => true,
            Self::WithdrawOrder(_) | Self::EndSurge(_) | Self::Force { .. } | Self::RevokeSlot { .. } => true,
            Self::OrderPowerCycle { .. } | Self::WithdrawPowerOrder(_) => true,
            Self::CreateJob(_) | Self::StartJob(_) | Self::DeleteJob(_) => true,
            Self::Report { request, status, .. } => {
                let ending = |turn: Option<&Turn>| turn.map(|turn| turn.ending.is_some());
                let drained = status.phase == Phase::Drained && request.phase() != Phase::Drained;
                // A cache that is behind shows another boot id too: an older one.
                let stage = |turn: Option<&Turn>| turn.map(|turn| turn.stage);
                let (from, to) = (stage(request.turn()), stage(status.turn.as_deref()));
                let trusts_boot =
                    (matches!(from, Some(Stage::Ordered | Stage::Booted)) || to == Some(Stage::Booted)) && from != to;
                let upgrade = |turn: Option<&Turn>| turn.and_then(|turn| turn.upgrade.clone());
                drained
                    || trusts_boot
                    || upgrade(request.turn()) != upgrade(status.turn.as_deref())
                    || gives_up_a_surge(request, status)
                    || ending(request.turn()) != ending(status.turn.as_deref())
            }
            _ => false,
        }
    }

    /// The Deployments whose pods this step counts on. It is taken only if a live list of them leads to it too.
    pub fn counts_on(&self, view: &NodeView) -> Vec<Workload> {
        let Ok(workloads) = &view.workloads else { return Vec::new() };
        let picker = view.picker(workloads, view.objects.current().and_then(|request| request.turn()));
        let is_detached = |pod: &Pod| Detachment::of(pod).is_some() && pod.is_active();
        let pods: Vec<&Arc<Pod>> = match self {
            Self::Evict(pods) => {
                let could_be_surged = |pod: &Pod| pod.is_serving() && picker.own_veto(pod).is_none();
                pods.iter().map(|(pod, _)| pod).filter(|pod| is_detached(pod) || could_be_surged(pod)).collect()
            }
            // The surge controller may have detached a sibling since the list.
            Self::Detach { pod, .. } => vec![pod],
            Self::Report { .. } if self.needs_live_view() => {
                workloads.pods.iter().filter(|pod| is_detached(pod)).collect()
            }
            _ => Vec::new(),
        };
        pods.into_iter()
            .filter_map(|pod| Some(workloads.deployment(pod)?.as_workload(OwnerKind::Deployment, pod.namespace())))
            .collect()
    }
}

fn gives_up_a_surge(request: &NodeReboot, after: &NodeRebootStatus) -> bool {
    request
        .turn()
        .zip(after.turn.as_deref())
        .is_some_and(|(before, after)| before.surges_given_up != after.surges_given_up)
}
