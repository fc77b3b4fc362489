//! What a RebootPolicy can wait for: gates before a turn, and hooks within one.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::values::DurationText;

pub const LONGEST_ANSWER: usize = 63;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.resource) != has(self.prometheus)", "message": "set one of resource and prometheus"}]))]
pub struct Gate {
    /// Shown when it is closed.
    #[schemars(length(min = 1, max = 63))]
    pub name: String,
    /// How long it must have been open since the last turn ended.
    #[serde(rename = "for", default = "DurationText::zero")]
    pub open_for: DurationText,
    /// Open while objects are ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub resource: Option<ResourceGate>,
    /// Open while a query has no result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub prometheus: Option<PrometheusGate>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.name) != has(self.selector)", "message": "set one of name and selector"}]))]
pub struct ResourceGate {
    /// The objects' API version.
    #[schemars(length(min = 1, max = 320))]
    pub api_version: String,
    /// The objects' kind.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// Absent: a cluster-scoped kind, or with a selector every namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
    /// The one object that must be ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub name: Option<String>,
    /// Every match must be ready.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
    /// Open also when nothing matches.
    #[serde(default)]
    pub allow_empty: bool,
    /// In CEL, with the object as `self`. Absent: Keelson's own readiness.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub ready: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct PrometheusGate {
    /// Where Prometheus is, without /api/v1/query.
    #[schemars(length(min = 1, max = 512))]
    pub url: String,
    /// PromQL. Any result closes the gate.
    #[schemars(length(min = 1, max = 4096))]
    pub block_if: String,
    /// A Secret in the operator's namespace, with any of token, username, password, ca.crt, tls.crt, tls.key and tenant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub auth_secret: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct GateStatus {
    /// The gate's name.
    pub name: String,
    /// Absent while it has not been read. Prometheus is asked only while a node waits for it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub open: Option<bool>,
    /// Why it is closed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.annotation) != has(self.podTemplate)", "message": "set one of annotation and podTemplate"}]))]
pub struct Hook {
    /// The node is labelled keelson.dev/stage with this while the turn waits.
    pub stage: HookStage,
    /// The node annotation that another controller sets to "true".
    #[schemars(length(min = 1, max = 317), regex(pattern = "^([a-z0-9.-]+/)?[A-Za-z0-9][-A-Za-z0-9_.]*$"))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub annotation: Option<String>,
    /// In place of an annotation: a PodTemplate in the namespace keelson-jobs, which must succeed as a Job on the node.
    #[serde(rename = "podTemplate", default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub pod_template: Option<String>,
    /// Then the turn steps back, or after the reboot fails.
    #[serde(default = "ten_minutes")]
    pub timeout: DurationText,
    /// A value of the annotation that ends the wait at once, as the timeout would. Absent: only "true" is an answer.
    #[serde(rename = "failOn", default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = LONGEST_ANSWER), regex(pattern = r"^[ !#-\[\]-~]+$"))]
    pub fail_on: Option<String>,
}

fn ten_minutes() -> DurationText {
    "10m".into()
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum HookStage {
    BeforeDrain,
    BeforeReboot,
    AfterReboot,
}
