//! Slim views of the built-in kinds: only the fields that a decision reads, so that caches stay small and a
//! kubelet's heartbeat changes nothing here.

use k8s_openapi::{
    api::{admissionregistration::v1 as admission, core::v1 as core, policy::v1 as policy, storage::v1 as storage},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use kube::{Resource, core::Selector};
use serde::{Deserialize, Deserializer};

pub use super::pod::Pod;
use crate::{
    api::{NodeReboot, RebootLedger, RebootPolicy, marks},
    cluster::{
        Target,
        cache::{Cached, Raw, Unreadable},
        client::MANAGER,
        stored::{Stored, selects, slim_metadata, slim_node_metadata},
    },
};

fn ready_condition<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Condition {
        r#type: String,
        status: String,
    }
    let conditions = Option::<Vec<Condition>>::deserialize(deserializer)?;
    Ok(conditions.iter().flatten().any(|condition| condition.r#type == "Ready" && condition.status == "True"))
}

fn count_csi_volumes<'de, D: Deserializer<'de>>(deserializer: D) -> Result<usize, D::Error> {
    let volumes = Option::<Vec<core::AttachedVolume>>::deserialize(deserializer)?;
    Ok(volumes.iter().flatten().filter(|volume| volume.name.starts_with("kubernetes.io/csi/")).count())
}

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
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    #[serde(rename = "conditions", deserialize_with = "ready_condition")]
    pub ready: bool,
    pub node_info: NodeInfo,
    /// How many of its volumes have a VolumeAttachment.
    #[serde(rename = "volumesAttached", deserialize_with = "count_csi_volumes")]
    pub csi_volumes: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    #[serde(rename = "bootID")]
    pub boot_id: String,
}

impl Node {
    pub fn boot_id(&self) -> &str {
        &self.status.node_info.boot_id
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

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = policy::PodDisruptionBudget)]
#[serde(default)]
pub struct Budget {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: BudgetSpec,
    pub status: BudgetStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct BudgetSpec {
    #[serde(rename = "unhealthyPodEvictionPolicy")]
    pub unhealthy_pods: String,
    #[serde(rename = "maxUnavailable", deserialize_with = "is_present")]
    pub has_max_unavailable: bool,
    /// `None` covers no pod; an empty one covers the namespace.
    #[serde(deserialize_with = "parsed_selector")]
    pub selector: Option<Selector>,
}

fn is_present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<bool, D::Error> {
    Ok(Option::<serde::de::IgnoredAny>::deserialize(deserializer)?.is_some())
}

fn parsed_selector<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Selector>, D::Error> {
    Ok(Option::<LabelSelector>::deserialize(deserializer)?.and_then(|selector| selector.try_into().ok()))
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BudgetStatus {
    pub observed_generation: i64,
    pub expected_pods: i64,
    pub current_healthy: i64,
    pub desired_healthy: i64,
    pub disruptions_allowed: i64,
}

impl Budget {
    /// Whether the pod's eviction needs a disruption from it. An unready pod's does while the budget is short.
    pub fn guards(&self, pod: &Pod) -> bool {
        let is_running = pod.status.phase == "Running" && !pod.is_terminating();
        self.covers(pod)
            && (pod.is_serving() || (is_running && self.is_short() && self.spec.unhealthy_pods != "AlwaysAllow"))
    }

    pub fn is_short(&self) -> bool {
        self.status.current_healthy < self.status.desired_healthy
    }

    pub fn covers(&self, pod: &Pod) -> bool {
        self.home() == pod.home() && self.spec.selector.as_ref().is_some_and(|it| selects(it, &pod.metadata))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = storage::VolumeAttachment)]
#[serde(default)]
pub struct Attachment {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: AttachmentSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSpec {
    pub node_name: String,
    pub source: AttachmentSource,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AttachmentSource {
    pub persistent_volume_name: Option<String>,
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
    pub fn target() -> Target {
        Target::all::<Self>().with_field("spec.type", "LoadBalancer")
    }

    /// Whether the balancer reaches this pod only through the pod's own node.
    pub fn routes_locally_to(&self, pod: &Pod) -> bool {
        let selector = &self.spec.selector;
        self.spec.external_traffic_policy == "Local"
            && self.home() == pod.home()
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
    webhooks: Vec<Webhook>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Webhook {
    client_config: WebhookClient,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
struct WebhookClient {
    service: Option<admission::ServiceReference>,
}

impl Webhooks {
    pub fn targets() -> [Target; 2] {
        [Target::all::<Self>(), Target::all::<admission::ValidatingWebhookConfiguration>()]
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
    }
}

impl Cached for Budget {}
impl Cached for RebootLedger {}
impl Cached for RebootPolicy {}

impl Cached for NodeReboot {
    fn shelf(&self) -> &str {
        &self.spec.node_name
    }

    /// Most are history, whose marks and reason say nothing any more.
    fn slim(&mut self) {
        let is_history = self.is_history();
        for marks in [&mut self.metadata.labels, &mut self.metadata.annotations] {
            marks.iter_mut().for_each(|marks| marks.retain(|key, _| key.starts_with(marks::PREFIX) && !is_history));
            marks.take_if(|marks| marks.is_empty());
        }
        if is_history {
            self.spec.reason = String::new();
        }
    }
}

impl Cached for Attachment {
    fn shelf(&self) -> &str {
        &self.spec.node_name
    }
}
