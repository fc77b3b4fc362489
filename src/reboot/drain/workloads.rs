//! What runs on a node, and what is known of its owners and related pods.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::{filter::Arrivals, owners::WorkloadState};
use crate::{
    cluster::{ApiError, meta::Meta},
    disruption::{
        deployment::DeploymentPods,
        pdb::Pdb,
        pod::Pod,
        surge::{Detachment, NameAndUid},
        workload::Owner,
    },
};

/// What runs on the node, and on its behalf elsewhere.
#[derive(Clone, Debug, Default)]
pub struct NodeWorkloads {
    pub pods: Vec<Arc<Pod>>,
    /// The pods were listed for this view, after its node was read.
    pub are_pods_live: bool,
    /// By pod UID: a read that failed, without which the pod cannot safely leave.
    pub unread: BTreeMap<String, ApiError>,
    /// By the UID of each budget that has refused an eviction: the pods that it covers.
    pub covered: BTreeMap<String, Vec<Arc<Pod>>>,
    pub pdbs: Vec<Arc<Pdb>>,
    /// By the UID of the pods' controller.
    pub owners: BTreeMap<String, Owner>,
    pub arrivals: Arrivals,
    /// Attached volumes, by PersistentVolume.
    pub attached: Vec<String>,
    /// The PersistentVolume behind each claim of a pod that stays, by namespace and claim.
    pub volumes: BTreeMap<(String, String), String>,
    /// By workload UID.
    pub states: BTreeMap<String, WorkloadState>,
    /// By Deployment UID.
    pub deployments: BTreeMap<String, DeploymentPods>,
    /// By the UID of each pod that needs a surge: what in the cluster forbids one.
    pub vetoes: BTreeMap<String, String>,
    /// Those with a backend on the node.
    pub webhooks: Vec<WebhookBackends>,
    /// The namespaces in which `drain.force` applies.
    pub forcible: BTreeSet<String>,
}

impl NodeWorkloads {
    pub fn deployment(&self, pod: &Pod) -> Option<NameAndUid> {
        let of_owner = || self.owners.get(&pod.controller()?.uid)?.deployment.clone();
        let detachment = Detachment::of(pod).filter(|detachment| detachment.kind.is_deployment());
        detachment.map(|detachment| detachment.deployment).or_else(of_owner)
    }
}

/// The pods behind one admission webhook's Service.
#[derive(Clone, Debug)]
pub struct WebhookBackends {
    /// `namespace/name`.
    pub service: String,
    pub pods: Vec<Arc<Pod>>,
}
