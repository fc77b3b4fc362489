//! AdmissionStep: a webhook or an initializer, and its place in the order.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::values::DurationText;

/// What to run, on what, and where in the order.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "AdmissionStep")]
#[kube(status = "AdmissionStepStatus", shortname = "ads", category = "keelson", derive = "PartialEq")]
#[kube(
    doc = "A webhook or an initializer, run in a declared order. Whoever can create one can read and change all that it matches."
)]
#[kube(printcolumn(name = "Position", type_ = "integer", json_path = ".status.position"))]
#[kube(printcolumn(name = "Policy", type_ = "string", json_path = ".spec.failurePolicy"))]
#[kube(printcolumn(name = "Active", type_ = "string", json_path = ".status.conditions[?(@.type==\"Active\")].status"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Active\")].message"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.webhook) != has(self.initializer)", "message": "set one of webhook and initializer"}]))]
pub struct AdmissionStepSpec {
    /// The requests that it is for, as in a webhook configuration. Only operations may have a wildcard.
    #[schemars(length(min = 1, max = 32))]
    pub rules: Vec<AdmissionRule>,
    /// By the labels of the object's namespace. Absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace_selector: Option<LabelSelector>,
    /// By the object's labels, as earlier steps have left them. Absent: all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub object_selector: Option<LabelSelector>,
    /// CEL on object, oldObject and request. The step runs only if all are true.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub match_conditions: Vec<MatchCondition>,
    /// IfNeeded calls a webhook once more if a later step changes the object. Absent: Never.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reinvocation_policy: Option<ReinvocationPolicy>,
    /// Steps that run before this one, if they exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 253)))]
    pub after: Vec<String>,
    /// Steps that run after this one, if they exist.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64), inner(length(max = 253)))]
    pub before: Vec<String>,
    /// When the step cannot be run: Ignore passes over it, and Fail refuses the request or deletes the held object.
    pub failure_policy: FailurePolicy,
    /// Absent: 5s for a webhook, which may have at most 29s, and 30s for an initializer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<DurationText>,
    /// A server that speaks AdmissionReview v1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub webhook: Option<Webhook>,
    /// Holds new Pods or Jobs until a controller of this name has done its work.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub initializer: Option<Initializer>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{
    "rule": "!self.apiGroups.exists(x, x.contains('*')) && !self.apiVersions.exists(x, x.contains('*')) && !self.resources.exists(x, x.contains('*'))",
    "message": "wildcards are refused, since a step that hangs would stall everything that it matches; list what it is for",
}]))]
pub struct AdmissionRule {
    /// "" is the core group.
    #[schemars(length(min = 1, max = 16), inner(length(max = 253), regex(pattern = "^[-a-z0-9.*]*$")))]
    pub api_groups: Vec<String>,
    /// Objects are not converted between steps, so list every version that is in use.
    #[schemars(length(min = 1, max = 16), inner(length(max = 63), regex(pattern = "^[-a-z0-9*]+$")))]
    pub api_versions: Vec<String>,
    /// Plurals, such as pods or pods/exec.
    #[schemars(length(min = 1, max = 64), inner(length(max = 127), regex(pattern = "^[-a-z0-9*]+(/[-a-z0-9*]+)?$")))]
    pub resources: Vec<String>,
    /// CREATE, UPDATE, DELETE, CONNECT, or "*" for all four.
    #[schemars(length(min = 1, max = 4))]
    pub operations: Vec<AdmissionOperation>,
    /// Cluster, Namespaced or, by default, "*" for both.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(regex(pattern = "^(Cluster|Namespaced|[*])$"))]
    pub scope: Option<String>,
}

impl AdmissionRule {
    /// Its operations, with "*" spelled out.
    pub fn expanded_operations(&self) -> &[AdmissionOperation] {
        use AdmissionOperation::*;
        if self.operations.contains(&All) { &[Create, Update, Delete, Connect] } else { &self.operations }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MatchCondition {
    /// What messages call it.
    #[schemars(length(min = 1, max = 317))]
    pub name: String,
    /// Standard CEL, without authorizer and Kubernetes' own functions.
    #[schemars(length(min = 1, max = 4000))]
    pub expression: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum ReinvocationPolicy {
    Never,
    IfNeeded,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "UPPERCASE")]
pub enum AdmissionOperation {
    Create,
    Update,
    Delete,
    Connect,
    #[serde(rename = "*")]
    All,
}

impl AdmissionOperation {
    /// As an AdmissionReview spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Create => "CREATE",
            Self::Update => "UPDATE",
            Self::Delete => "DELETE",
            Self::Connect => "CONNECT",
            Self::All => "*",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum FailurePolicy {
    Ignore,
    Fail,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [
    {"rule": "has(self.service) != has(self.url)", "message": "set one of service and url"},
    {"rule": "!has(self.caBundle) || !has(self.caBundleFrom)", "message": "set at most one of caBundle and caBundleFrom"},
]))]
pub struct Webhook {
    /// Its certificate must name NAME.NAMESPACE.svc.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub service: Option<ServiceReference>,
    /// An https URL with no query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 2048))]
    pub url: Option<String>,
    /// The authorities to trust, as base64 of PEM. Absent: the system's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 262_144))]
    pub ca_bundle: Option<String>,
    /// In place of caBundle: where the authorities are kept, as PEM. The controller needs list and watch on that object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ca_bundle_from: Option<CaBundleSource>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.secret) != has(self.configMap)", "message": "set one of secret and configMap"}]))]
pub struct CaBundleSource {
    /// A key of a Secret.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<KeyReference>,
    /// A key of a ConfigMap.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub config_map: Option<KeyReference>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct KeyReference {
    /// The object's namespace.
    #[schemars(length(max = 63), regex(pattern = "^[a-z0-9][-a-z0-9]*$"))]
    pub namespace: String,
    /// The object's name.
    #[schemars(length(max = 253), regex(pattern = "^[a-z0-9][-a-z0-9.]*$"))]
    pub name: String,
    /// Such as ca.crt.
    #[schemars(length(max = 253), regex(pattern = "^[-._a-zA-Z0-9]+$"))]
    pub key: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ServiceReference {
    /// The Service's namespace.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: String,
    /// The Service's name.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// The URL's path.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 1024), regex(pattern = "^(/[-A-Za-z0-9._~/]*)?$"))]
    pub path: Option<String>,
    /// Absent: the Service's only port, or else 443.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 65535))]
    pub port: Option<i32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Initializer {}

/// Where the step stands, and whether it is in force.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct AdmissionStepStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// From 1, among all steps. Absent for a member of a cycle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub position: Option<i32>,
    /// What keeps it from running, and names in before and after that no step has.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub problems: Vec<String>,
    /// Active: every request from now on meets this generation of the step.
    pub conditions: Vec<Condition>,
}
