//! Slim views of the built-in kinds: only the fields that a decision reads, so that caches stay small and a
//! kubelet's heartbeat changes nothing here.

use jiff::Timestamp;
use k8s_openapi::{
    api::{admissionregistration::v1 as admission, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use keelson_api::{
    NodeReboot, RebootLedger, RebootPolicy, marks,
    repair::{ConditionStatus, Fault},
    turn_record::{NodeVersions, Phase},
};
use kube::Resource;
use serde::Deserialize;

use crate::{
    cluster::{
        ResourceRef,
        cache::{Cached, Raw, Unreadable},
        meta::{Meta, slim_metadata, slim_node_metadata},
        request::MANAGER,
    },
    disruption::pod::Pod,
};

/// The types that Kubernetes has set aside for whoever maintains a node.
pub const MAINTENANCE_CONDITIONS: [&str; 4] =
    ["MaintenancePlanned", "MaintenanceInProgress", "DrainInProgress", "Drained"];
pub const MAINTENANCE_REASON: &str = "KeelsonTurn";

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct Node {
    #[serde(deserialize_with = "slim_node_metadata")]
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
    #[serde(skip)]
    pub unrecorded: UnrecordedMarks,
}

/// What the API server's managed fields say that Keelson set, although the annotations that record it are gone.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UnrecordedMarks {
    pub cordon: bool,
    /// For each of [`marks::BORROWED_LABELS`].
    pub labels: [bool; 2],
}

impl UnrecordedMarks {
    /// Managed fields are slow to read, so they are left alone wherever the annotations account for everything.
    fn of(node: &Node, raw: &Raw) -> Self {
        let has = |key| marks::annotation(&node.metadata, key).is_some();
        let cordon = node.spec.unschedulable && !has(marks::CORDONED);
        let labels =
            marks::BORROWED_LABELS.map(|key| marks::label(&node.metadata, key) == Some("true") && !has(marks::RESTORE));
        if (Self { cordon, labels }) == Self::default() {
            return Self::default();
        }
        let entries = raw.managed_fields();
        let is_only_ours = |pointer: &str| {
            let mut managers =
                entries.iter().filter(|it| it.fields_v1.as_ref().is_some_and(|it| it.0.pointer(pointer).is_some()));
            managers.next().is_some_and(|it| it.manager.as_deref() == Some(MANAGER)) && managers.next().is_none()
        };
        let is_our_label = |index: usize| {
            labels[index]
                && is_only_ours(&format!("/f:metadata/f:labels/f:{}", marks::BORROWED_LABELS[index].replace('/', "~1")))
        };
        Self { cordon: cordon && is_only_ours("/f:spec/f:unschedulable"), labels: std::array::from_fn(is_our_label) }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    pub unschedulable: bool,
    pub taints: Vec<core::Taint>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "StoredNodeStatus")]
pub struct NodeStatus {
    pub ready: bool,
    /// For each of [`MAINTENANCE_CONDITIONS`].
    pub maintenance: [MaintenanceCondition; 4],
    /// Those that a policy could take for a fault.
    pub conditions: Box<[NodeCondition]>,
    pub boot_id: String,
    /// Caches drop them. The steps that record them are taken from live reads.
    pub versions: Option<Box<NodeVersions>>,
    /// How many of its volumes have a VolumeAttachment.
    pub csi_volumes: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeCondition {
    kind: Box<str>,
    status: ConditionStatus,
    pub since: Option<Timestamp>,
}

/// What Kubernetes itself says of a node that is well.
pub fn is_healthy(kind: &str, status: ConditionStatus) -> bool {
    match kind {
        "Ready" => status == ConditionStatus::True,
        "MemoryPressure" | "DiskPressure" | "PIDPressure" | "NetworkUnavailable" => status == ConditionStatus::False,
        _ => false,
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum MaintenanceCondition {
    #[default]
    Absent,
    Ours(bool),
    /// Somebody else has set it to true.
    Foreign,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredNodeStatus {
    conditions: Option<Vec<StoredCondition>>,
    node_info: StoredNodeInfo,
    volumes_attached: Option<Vec<core::AttachedVolume>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredCondition {
    r#type: String,
    status: String,
    reason: String,
    last_transition_time: Option<Timestamp>,
}

impl StoredCondition {
    fn as_possible_fault(&self) -> Option<NodeCondition> {
        let status = serde_json::from_value(self.status.as_str().into()).ok()?;
        (!is_healthy(&self.r#type, status) && self.reason != MAINTENANCE_REASON).then(|| NodeCondition {
            kind: self.r#type.as_str().into(),
            status,
            since: self.last_transition_time,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct StoredNodeInfo {
    #[serde(rename = "bootID")]
    boot_id: String,
    #[serde(flatten)]
    versions: NodeVersions,
}

impl From<StoredNodeStatus> for NodeStatus {
    fn from(StoredNodeStatus { conditions, node_info, volumes_attached }: StoredNodeStatus) -> Self {
        let condition = |kind: &str| conditions.iter().flatten().find(|condition| condition.r#type == kind);
        let maintenance = |kind| match condition(kind) {
            Some(it) if it.reason == MAINTENANCE_REASON => MaintenanceCondition::Ours(it.status == "True"),
            Some(it) if it.status == "True" => MaintenanceCondition::Foreign,
            _ => MaintenanceCondition::Absent,
        };
        Self {
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            maintenance: MAINTENANCE_CONDITIONS.map(maintenance),
            conditions: conditions.iter().flatten().filter_map(StoredCondition::as_possible_fault).collect(),
            boot_id: node_info.boot_id,
            versions: Some(node_info.versions.into()),
            csi_volumes: volumes_attached
                .iter()
                .flatten()
                .filter(|it| it.name.starts_with("kubernetes.io/csi/"))
                .count(),
        }
    }
}

impl Node {
    pub fn boot_id(&self) -> &str {
        &self.status.boot_id
    }

    pub fn condition(&self, fault: &Fault) -> Option<&NodeCondition> {
        self.status.conditions.iter().find(|it| *it.kind == fault.r#type && it.status == fault.status)
    }

    pub fn is_available(&self) -> bool {
        self.status.ready && !self.spec.unschedulable
    }

    pub fn is_control_plane(&self) -> bool {
        self.runs_api_server() || self.has_etcd_role()
    }

    pub fn runs_api_server(&self) -> bool {
        marks::CONTROL_PLANE_ROLES.iter().any(|role| marks::label(&self.metadata, role).is_some())
    }

    pub fn has_etcd_role(&self) -> bool {
        marks::is_on(marks::label(&self.metadata, marks::ETCD_ROLE))
    }

    pub fn can_have_agent(&self) -> bool {
        marks::label(&self.metadata, "kubernetes.io/os").is_none_or(|os| os == "linux")
            && marks::VIRTUAL_NODES.iter().all(|(key, value)| marks::label(&self.metadata, key) != Some(value))
    }

    pub fn is_held(&self) -> bool {
        marks::is_on(marks::label(&self.metadata, marks::HOLD))
            || marks::is_on(marks::annotation(&self.metadata, marks::HOLD))
    }

    pub fn marked_by(&self) -> Option<&str> {
        marks::annotation(&self.metadata, marks::TURN)
    }

    pub fn has_our_cordon(&self) -> bool {
        marks::annotation(&self.metadata, marks::CORDONED).is_some() || self.unrecorded.cordon
    }

    /// The check that it failed after a reboot, for which it stays cordoned.
    pub fn failed_check(&self) -> Option<&str> {
        marks::annotation(&self.metadata, marks::FAILED)
    }
}

/// A Service of type LoadBalancer.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Service)]
#[serde(default)]
pub struct BalancedService {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: BalancedServiceSpec,
    pub status: core::ServiceStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BalancedServiceSpec {
    pub load_balancer_class: String,
    pub external_traffic_policy: String,
    pub selector: std::collections::BTreeMap<String, String>,
}

impl BalancedService {
    pub fn target() -> ResourceRef {
        ResourceRef::all::<Self>().with_field("spec.type", "LoadBalancer")
    }

    /// Whether the balancer reaches this pod only through the pod's own node.
    pub fn routes_locally_to(&self, pod: &Pod) -> bool {
        let selector = &self.spec.selector;
        self.spec.external_traffic_policy == "Local"
            && self.namespace() == pod.namespace()
            && !selector.is_empty()
            && selector.iter().all(|(key, value)| marks::label(&pod.metadata, key) == Some(value))
    }

    pub fn has_address(&self) -> bool {
        self.status.load_balancer.iter().flat_map(|balancer| &balancer.ingress).any(|entries| !entries.is_empty())
    }
}

/// A mutating or a validating webhook configuration.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = admission::MutatingWebhookConfiguration)]
#[serde(default)]
pub struct Webhooks {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    webhooks: Vec<WebhookRef>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WebhookRef {
    client_config: WebhookClient,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct WebhookClient {
    service: Option<admission::ServiceReference>,
}

impl Webhooks {
    pub fn targets() -> [ResourceRef; 2] {
        [ResourceRef::all::<Self>(), ResourceRef::all::<admission::ValidatingWebhookConfiguration>()]
    }

    /// Namespace and name.
    pub fn services(&self) -> impl Iterator<Item = (String, String)> {
        let services = self.webhooks.iter().filter_map(|webhook| webhook.client_config.service.clone());
        services.map(|service| (service.namespace, service.name))
    }
}

impl Cached for BalancedService {}
impl Cached for Webhooks {}
impl Cached for Node {
    fn from_raw(raw: &Raw) -> Result<Self, Unreadable> {
        raw.parse().map(|node| Self { unrecorded: UnrecordedMarks::of(&node, raw), ..node })
    }

    fn slim(&mut self) {
        self.spec.taints.shrink_to_fit();
        self.status.versions = None;
    }
}

impl Cached for RebootLedger {}
impl Cached for RebootPolicy {}

impl Cached for NodeReboot {
    fn index_key(&self) -> &str {
        &self.spec.node_name
    }

    /// Most are history, whose marks, reason and record no decision reads. Thousands more may be waiting.
    fn slim(&mut self) {
        let (is_history, is_waiting) = (self.is_history(), self.is_waiting());
        for marks in [&mut self.metadata.labels, &mut self.metadata.annotations] {
            marks.iter_mut().for_each(|marks| marks.retain(|key, _| key.starts_with(marks::PREFIX) && !is_history));
            marks.take_if(|marks| marks.is_empty());
        }
        if is_history {
            (self.spec.reason, self.spec.requested_by) = Default::default();
        }
        let Some(status) = &mut self.status else { return };
        if is_history {
            (status.before, status.after, status.phases, status.conditions) = Default::default();
            // A NodeUpgrade's status quotes a failure.
            if status.phase == Phase::Succeeded && status.failed_job.is_none() {
                status.message = String::new();
            }
        } else if is_waiting {
            // Every write makes the conditions anew, and takes only their times from the old ones.
            status.conditions.iter_mut().for_each(|it| (it.reason, it.message) = Default::default());
            status.conditions.shrink_to_fit();
            status.phases.shrink_to_fit();
        }
    }
}

#[cfg(test)]
mod tests {
    use keelson_api::node_reboot::NodeRebootStatus;

    use super::*;

    #[test]
    fn cached_history_keeps_only_the_message_of_a_failure() {
        let cached_message = |phase| {
            let mut request = NodeReboot::new("a-1", Default::default());
            request.status = Some(NodeRebootStatus { phase, message: "why".into(), ..Default::default() });
            request.slim();
            request.status.unwrap().message
        };
        assert_eq!([Phase::Failed, Phase::Succeeded].map(cached_message), ["why", ""]);
    }
}
