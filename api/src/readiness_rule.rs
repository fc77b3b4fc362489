//! The ReadinessRule resource: when objects of one kind count as ready.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// When objects of one kind count as ready, in CEL. The object is `self`.
#[derive(CustomResource, Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "ReadinessRule")]
#[kube(shortname = "rdr", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Overrides how Keelson judges one kind, cluster-wide. Of two rules for a kind, the first by name wins.")]
#[kube(printcolumn(name = "Group", type_ = "string", json_path = ".spec.group"))]
#[kube(printcolumn(name = "Kind", type_ = "string", json_path = ".spec.kind"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct ReadinessRuleSpec {
    /// The API group, without a version. Absent: the core group.
    #[serde(default)]
    #[schemars(length(max = 253), regex(pattern = "^[-a-z0-9.]*$"))]
    pub group: String,
    /// The kind.
    #[schemars(length(min = 1, max = 63))]
    pub kind: String,
    /// True when the object is ready. A field that is not there yet means that it is not.
    #[schemars(length(min = 1, max = 4096))]
    pub ready: String,
    /// True when waiting is pointless. It is asked first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 4096))]
    pub failed: Option<String>,
}
