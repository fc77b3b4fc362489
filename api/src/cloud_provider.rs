//! CloudProvider: the cloud that gives Services their load balancers.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, LabelSelector};
use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{marks, values::DurationText};

/// Which cloud, and which nodes take the traffic.
#[derive(CustomResource, Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[kube(group = "keelson.dev", version = "v1alpha1", kind = "CloudProvider")]
#[kube(status = "CloudProviderStatus", category = "keelson", derive = "PartialEq")]
#[kube(doc = "Gives a load balancer to every Service with loadBalancerClass: keelson.dev/<name>.")]
#[kube(printcolumn(name = "Ready", type_ = "string", json_path = ".status.conditions[?(@.type==\"Ready\")].status"))]
#[kube(printcolumn(name = "Services", type_ = "integer", json_path = ".status.services"))]
#[kube(printcolumn(name = "Waiting", type_ = "integer", json_path = ".status.waiting"))]
#[kube(printcolumn(
    name = "Message",
    type_ = "string",
    json_path = ".status.conditions[?(@.type==\"Ready\")].message"
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct CloudProviderSpec {
    /// The nodes that take traffic. Absent: every node.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub node_selector: Option<LabelSelector>,
    /// How often the cloud is read while nothing changes, to repair drift and sweep orphans. At least 1s.
    #[serde(default = "five_minutes")]
    pub resync_interval: DurationText,
    /// Microsoft Azure.
    pub azure: AzureSpec,
}

fn five_minutes() -> DurationText {
    "5m".into()
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct AzureSpec {
    /// A Secret in the controller's namespace, whose key azure.json is as the stock Azure provider reads it.
    #[schemars(length(min = 1, max = 253), regex(pattern = "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$"))]
    pub config_secret: String,
    /// Absent: that of the cloud which azure.json names. Plain http is for loopback only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub resource_manager_endpoint: Option<String>,
    /// Where to sign in. Absent: that of the cloud which azure.json names. Plain http is for loopback only.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub authority_host: Option<String>,
    /// Used only with useManagedIdentityExtension. Absent: Azure's instance metadata service.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 512))]
    pub managed_identity_endpoint: Option<String>,
}

/// Whether the cloud can be used, and for whom.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct CloudProviderStatus {
    /// The generation that this status describes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
    /// Ready: the cloud accepts the configuration and the credentials. QuotaExceeded: a limit holds up a Service.
    pub conditions: Vec<Condition>,
    /// How many Services it serves.
    pub services: u32,
    /// How many of them are not yet as they ask.
    pub waiting: u32,
    /// Where in the cloud it may have made something. Written before the first write there, so that nothing leaks.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub places: Vec<String>,
}

impl CloudProvider {
    pub fn is_paused(&self) -> bool {
        marks::is_on(marks::annotation(&self.metadata, marks::PAUSED))
    }
}
