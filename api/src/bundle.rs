//! The Bundle resource: a set of manifests that is applied with a service account's rights.

use std::borrow::Cow;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    inventory::Entry,
    readiness_rule::ReadinessRuleSpec,
    revision::{Revision, SetProgress},
    values::DurationText,
};

/// What to apply, as whom, and how to keep it.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "Bundle", namespaced)]
#[kube(status = "BundleStatus", shortname = "bdl", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Applies any manifests with the rights of a service account in this namespace, and keeps them so.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Reason", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].reason"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].message"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct BundleSpec {
    /// Sources, writes, watches and pruning all use this account. You must be allowed to impersonate it.
    #[schemars(length(min = 1, max = 253), regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub service_account_name: String,
    /// Objects, written here. Whoever may read the Bundle can read them, so put Secrets in a source.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub resources: Vec<Inline>,
    /// ConfigMaps and Secrets in this namespace whose every key holds manifests.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub sources: Vec<Source>,
    /// Objects that something else deploys. They count toward Ready, and are never written.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub observe: Vec<Observed>,
    /// Repair changes that others make to applied fields, or only Report them.
    #[serde(default)]
    pub drift: Drift,
    /// Delete objects that leave the Bundle. Never a Namespace, CRD or PVC, nor one annotated keelson.dev/prune: "false".
    #[serde(default = "yes")]
    pub prune: bool,
    /// Prune before waiting for readiness, for an old object that holds a volume or a port that a new one needs.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub prune_first: bool,
    /// Go back to the last revision that did not fail, if a new one fails or is not ready in time. Revisions are kept in Secrets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub rollback_on_failure: bool,
    /// With rollbackOnFailure: how long a new revision may take to be ready. Absent: 5m.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout: Option<DurationText>,
    /// Orphan the objects when the Bundle is deleted, or Delete them.
    #[serde(default)]
    pub deletion_policy: DeletionPolicy,
    /// Bundles in this namespace that must be Ready before a change to this one is applied.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 64))]
    pub depends_on: Vec<String>,
    /// Rules that come before the cluster's ReadinessRules.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 32))]
    pub readiness_rules: Vec<ReadinessRuleSpec>,
    /// Write nothing and watch nothing.
    #[serde(default)]
    pub suspend: bool,
}

fn yes() -> bool {
    true
}

/// An object held as JSON text, which takes a tenth of the memory of a parsed one.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(into = "Value")]
pub struct Inline(Box<str>);

/// An object that is too deep to read is left empty, so that the rest of its Bundle can be read.
impl<'de> Deserialize<'de> for Inline {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (object, is_cut) = crate::shallow::read(deserializer)?;
        Ok(if is_cut { Self("".into()) } else { object.into() })
    }
}

impl From<Value> for Inline {
    fn from(object: Value) -> Self {
        Self(object.to_string().into())
    }
}

impl From<Inline> for Value {
    fn from(inline: Inline) -> Self {
        inline.parsed()
    }
}

impl Inline {
    /// If so, it parses as null.
    pub fn is_too_deep(&self) -> bool {
        self.0.is_empty()
    }

    /// In bytes, as JSON.
    pub fn size(&self) -> usize {
        self.0.len()
    }

    pub fn parsed(&self) -> Value {
        serde_json::from_str(&self.0).unwrap_or_default()
    }
}

impl JsonSchema for Inline {
    fn schema_name() -> Cow<'static, str> {
        "Inline".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.configMap) != has(self.secret)", "message": "give either configMap or secret"}]))]
pub struct Source {
    /// A ConfigMap's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub config_map: Option<String>,
    /// A Secret's name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub secret: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = [{"rule": "has(self.name) != has(self.selector)", "message": "give either name or selector"}]))]
pub struct Observed {
    /// The objects' API version.
    pub api_version: String,
    /// Their kind.
    pub kind: String,
    /// Their namespace. Absent: the Bundle's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 63))]
    pub namespace: Option<String>,
    /// One object.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub name: Option<String>,
    /// All that match. At least one must.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub selector: Option<LabelSelector>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Drift {
    #[default]
    Repair,
    Report,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum DeletionPolicy {
    #[default]
    Orphan,
    Delete,
}

/// What was applied, and how it is doing.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct BundleStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// The generation and the versions of the sources that were last applied in full.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub applied_revision: String,
    /// The generation and the versions of the sources that the conditions speak of.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub observed_revision: String,
    /// How far the latest change has come.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<SetProgress>,
    /// The latest revision, and before it those whose manifests are kept.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub revisions: Vec<Revision>,
    /// Ready, Reconciling, Stalled and Drifted.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub conditions: Vec<Condition>,
    /// Every object that the Bundle has applied or is about to, with its verdict.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub inventory: Vec<Entry>,
    /// The observed objects, with their verdicts; at most 200, the unready first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub observed: Vec<Entry>,
}
