//! Slim views of the built-in kinds: only the fields that a decision reads, so that caches stay small and a
//! kubelet's heartbeat changes nothing here.

use k8s_openapi::{
    api::{admissionregistration::v1 as admission, core::v1 as core, policy::v1 as policy, storage::v1 as storage},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference, Time},
};
use kube::{Resource, core::Selector};
use serde::{Deserialize, Deserializer};

use crate::{
    api::{
        NodeReboot, RebootLedger, RebootPolicy, marks,
        peers::{Peer, Program},
    },
    cluster::{
        Target,
        cache::Cached,
        stored::{Stored, selects, slim_metadata},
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

pub fn peer_among<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Peer>, D::Error> {
    Ok(Option::<Vec<Program>>::deserialize(deserializer)?.iter().flatten().find_map(Program::peer))
}

fn running_since<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Time>, D::Error> {
    let containers = Option::<Vec<serde_json::Value>>::deserialize(deserializer)?;
    // Virtual kubelets have no runtime ids, and no containers that a reboot would restart.
    let of_a_runtime =
        containers.iter().flatten().filter(|status| status["containerID"].as_str().is_some_and(|id| id.len() >= 64));
    Ok(of_a_runtime.filter_map(|status| status["state"]["running"]["startedAt"].as_str()?.parse().ok()).min().map(Time))
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Node)]
#[serde(default)]
pub struct Node {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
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
        marks::CONTROL_PLANE_ROLES.iter().any(|role| marks::label(&self.metadata, role).is_some())
    }

    pub fn can_have_agent(&self) -> bool {
        marks::label(&self.metadata, "kubernetes.io/os").is_none_or(|os| os == "linux")
    }

    pub fn is_held(&self) -> bool {
        marks::is_on(marks::label(&self.metadata, marks::HOLD))
            || marks::is_on(marks::annotation(&self.metadata, marks::HOLD))
    }

    pub fn marked_by(&self) -> Option<&str> {
        marks::annotation(&self.metadata, marks::TURN)
    }

    pub fn has_our_cordon(&self) -> bool {
        marks::annotation(&self.metadata, marks::CORDONED).is_some()
    }
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "slim_metadata")]
    pub metadata: ObjectMeta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub priority: i64,
    pub restart_policy: String,
    pub tolerations: Vec<core::Toleration>,
    pub volumes: Vec<Volume>,
    #[serde(rename = "containers", deserialize_with = "peer_among")]
    pub peer: Option<Peer>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Volume {
    pub name: String,
    pub persistent_volume_claim: Option<core::PersistentVolumeClaimVolumeSource>,
    pub ephemeral: Option<Present>,
    pub empty_dir: Option<Present>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Present {}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    /// When the oldest of its running containers started.
    #[serde(rename = "containerStatuses", deserialize_with = "running_since")]
    pub running_since: Option<Time>,
    #[serde(rename = "conditions", deserialize_with = "ready_condition")]
    pub ready: bool,
}

impl Pod {
    /// Those that a surge has detached.
    pub fn surged() -> Target {
        Target::all::<Self>().labelled(marks::SURGED)
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.home(), self.title())
    }

    pub fn daemon_set(&self) -> Option<&OwnerReference> {
        self.controller().filter(|owner| owner.kind == "DaemonSet" && owner.api_version == "apps/v1")
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn is_serving(&self) -> bool {
        self.status.ready && !self.is_terminating() && !self.is_finished()
    }

    /// The names of the PersistentVolumeClaims that it mounts.
    pub fn claims(&self) -> impl Iterator<Item = String> {
        self.spec.volumes.iter().filter_map(|volume| match (&volume.persistent_volume_claim, &volume.ephemeral) {
            (Some(claim), _) => Some(claim.claim_name.clone()),
            (_, Some(_)) => Some(format!("{}-{}", self.title(), volume.name)),
            _ => None,
        })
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
    /// `None` covers no pod; an empty one covers the namespace.
    #[serde(deserialize_with = "parsed_selector")]
    pub selector: Option<Selector>,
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
}

impl BalancedService {
    pub fn target() -> Target {
        Target::all::<Self>().with_field("spec.type", "LoadBalancer")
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
    fn slim(&mut self) {
        self.spec.taints.shrink_to_fit();
    }
}

impl Cached for Budget {}
impl Cached for RebootLedger {}
impl Cached for RebootPolicy {}

impl Cached for Pod {}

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
