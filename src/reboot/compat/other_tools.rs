//! Finds the nodes on which another tool still reboots, by the pods of its DaemonSet or by its Jobs.

use std::{collections::BTreeMap, fmt, sync::Arc};

use k8s_openapi::{
    api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core},
    apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta},
};
use keelson_api::{marks, peers::Peer};
use kube::{Resource, core::Selector};
use serde::Deserialize;

use crate::{
    cluster::{ResourceRef, cache::Cached, meta::Meta},
    disruption::pod::PodSpec,
};

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct OtherTool {
    pub problem: String,
    pub fix: String,
    /// The tool is in charge of the node's reboots, and not only at work on it for a while.
    pub is_lasting: bool,
}

impl fmt::Display for OtherTool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.problem, self.fix)
    }
}

/// By node.
pub type OtherToolsByNode = BTreeMap<String, Arc<OtherTool>>;
/// Its pods, and what to say of a node that has one.
pub type ToolPods = (ResourceRef, Arc<OtherTool>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = apps::DaemonSet)]
#[serde(default)]
pub struct DaemonSet {
    metadata: ObjectMeta,
    spec: TemplateSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
struct TemplateSpec {
    selector: LabelSelector,
    template: ToolPod,
}

/// A pod, or a template of one.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = core::Pod)]
#[serde(default)]
pub struct ToolPod {
    metadata: ObjectMeta,
    pub spec: ToolPodSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(from = "PodSpec")]
pub struct ToolPodSpec {
    pub node_name: String,
    can_reboot_host: bool,
    pub peer: Option<Peer>,
}

impl From<PodSpec> for ToolPodSpec {
    fn from(PodSpec { node_name, can_reboot_host, peer, .. }: PodSpec) -> Self {
        Self { node_name, can_reboot_host, peer }
    }
}

/// A Job of system-upgrade-controller, which drains and reboots its node, and then lifts anybody's cordon.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Resource)]
#[resource(inherit = batch::Job)]
#[serde(default)]
pub struct UpgradeJob {
    metadata: ObjectMeta,
    spec: TemplateSpec,
    status: batch::JobStatus,
}

impl UpgradeJob {
    pub fn target() -> ResourceRef {
        ResourceRef::all::<Self>().labelled(marks::UPGRADE_JOB_NODE)
    }

    pub fn node(&self) -> &str {
        marks::label(&self.metadata, marks::UPGRADE_JOB_NODE).unwrap_or_default()
    }

    pub fn other_tool(&self) -> Option<Arc<OtherTool>> {
        let is_end =
            |it: &batch::JobCondition| ["Complete", "Failed"].contains(&it.type_.as_str()) && it.status == "True";
        // Anybody can write a privileged template. Only a pod made from it shows that it was allowed.
        let has_had_pod =
            [self.status.active, self.status.failed, self.status.succeeded].iter().any(|pods| *pods > Some(0));
        let is_live = has_had_pod && !self.status.conditions.iter().flatten().any(is_end);
        (is_live && self.spec.template.spec.can_reboot_host).then(|| {
            let problem =
                format!("Job {}/{} of system-upgrade-controller is upgrading it", self.namespace(), self.name());
            OtherTool { problem, fix: "its turn waits until that Job has ended".into(), is_lasting: false }.into()
        })
    }
}

impl Cached for UpgradeJob {
    fn slim(&mut self) {
        self.metadata.annotations = None;
    }
}

fn keep_identity(metadata: &mut ObjectMeta) {
    let ObjectMeta { name, namespace, uid, resource_version, .. } = std::mem::take(metadata);
    *metadata = ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() };
}

impl Cached for DaemonSet {
    fn slim(&mut self) {
        keep_identity(&mut self.metadata);
        self.spec.template.slim();
    }
}

impl Cached for ToolPod {
    /// Only pods that have a node are watched.
    fn index_key(&self) -> &str {
        &self.spec.node_name
    }

    fn slim(&mut self) {
        keep_identity(&mut self.metadata);
    }
}

impl DaemonSet {
    pub fn other_tool(&self) -> Option<ToolPods> {
        let (peer, selector) = (self.spec.template.spec.peer?, Selector::try_from(self.spec.selector.clone()).ok()?);
        let pods = ResourceRef::all::<ToolPod>().within(self.namespace()).labelled(&selector.to_string());
        let command = format!("kubectl delete daemonset {} -n {}", self.name(), self.namespace());
        let other_tool = OtherTool {
            problem: format!("{peer} still runs on it, so Keelson only observes"),
            fix: format!("to hand it over, delete {} with `{command}`", peer.parts()),
            is_lasting: true,
        };
        Some((ResourceRef { fields: Some("spec.nodeName!=".into()), ..pods }, other_tool.into()))
    }
}
