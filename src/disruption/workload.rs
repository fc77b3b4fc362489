//! The workload that owns a pod, as it was last read. Pure.

use std::sync::Arc;

use keelson_api::workload::Workload;
use serde_json::Value;

use super::{pod::Pod, surge::NameAndUid};
use crate::readiness::workloads::replicas;

/// What is known of a pod's controller.
#[derive(Clone, Debug, Default)]
pub struct Owner {
    /// What must come back after the reboot. Jobs, deleted owners and excused namespaces have none.
    pub workload: Option<Workload>,
    pub deployment: Option<NameAndUid>,
    pub gone: bool,
    /// Its template names the node, so its pods bypass the scheduler and the cordon.
    pub pinned: bool,
    /// The workload's kind and name, if it had no ready pod on any other node.
    pub only_here: Option<String>,
}

/// What can be seen of a workload's object.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnerLookup {
    Object(Value),
    Gone,
    /// The kind is not served, or may not be read.
    Unreadable,
}

impl OwnerLookup {
    /// A later object of the same name is another workload.
    pub fn of(uid: &str, object: Option<Value>) -> Self {
        let is_same = |it: &Value| it["metadata"]["uid"] == uid && it["metadata"]["deletionTimestamp"].is_null();
        object.filter(is_same).map_or(Self::Gone, Self::Object)
    }

    pub fn object(&self) -> Option<&Value> {
        if let Self::Object(object) = self { Some(object) } else { None }
    }
}

/// A workload as it was last read.
#[derive(Clone, Debug)]
pub struct WorkloadSnapshot {
    pub found: OwnerLookup,
    /// Those that it owns, directly or through a ReplicaSet. A DaemonSet's are not read.
    pub pods: Vec<Arc<Pod>>,
}

impl WorkloadSnapshot {
    pub fn min_ready_seconds(&self) -> Option<u32> {
        self.found.object()?["spec"]["minReadySeconds"].as_u64()?.try_into().ok()
    }
}

/// Whether it is one of Kubernetes' own kinds, whose spec is known.
pub fn is_built_in(workload: &Workload) -> bool {
    workload.api_version == "apps/v1" && replicas(&workload.kind, &Value::Null).is_some()
}

pub fn is_daemon_set(workload: &Workload) -> bool {
    is_built_in(workload) && workload.kind == "DaemonSet"
}
