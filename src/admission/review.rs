//! An AdmissionReview, as the API server sends it and as Keelson answers it. Pure.
//!
//! The request is passed on to each step, so every field that Keelson does not know is kept, and objects stay JSON.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::StatusDetails;
use keelson_api::admission_step::AdmissionOperation;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// A review holds an object and its older self, each of up to 3 MiB.
pub const MAX_REVIEW_BYTES: usize = 7 << 20;

#[derive(Serialize, Deserialize)]
pub struct AdmissionReview {
    pub request: AdmissionRequest,
    #[serde(flatten)]
    other: Map<String, Value>,
}

/// It has no `Debug`, since the object may be a Secret.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct AdmissionRequest {
    pub uid: String,
    pub operation: AdmissionOperation,
    pub resource: RequestResource,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    sub_resource: String,
    #[serde(default)]
    pub kind: RequestKind,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    #[serde(default)]
    pub user_info: RequestUser,
    #[serde(default)]
    pub dry_run: bool,
    #[serde(default)]
    pub object: Value,
    #[serde(default)]
    pub old_object: Value,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestResource {
    pub group: String,
    pub version: String,
    pub resource: String,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RequestKind {
    pub kind: String,
    #[serde(flatten)]
    other: Map<String, Value>,
}

#[derive(Default, Serialize, Deserialize)]
pub struct RequestUser {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub username: Option<String>,
    #[serde(flatten)]
    other: Map<String, Value>,
}

impl AdmissionRequest {
    /// One that no API server sent, to see which steps would match it.
    pub fn hypothetical(
        operation: AdmissionOperation,
        resource: RequestResource,
        namespace: Option<&str>,
        object: Value,
    ) -> Self {
        Self {
            uid: String::new(),
            operation,
            resource,
            sub_resource: String::new(),
            kind: RequestKind::default(),
            namespace: namespace.map(Into::into),
            name: None,
            user_info: RequestUser::default(),
            dry_run: false,
            object,
            old_object: Value::Null,
            other: Map::new(),
        }
    }

    /// As a rule spells it: `pods/exec`.
    pub fn resource_path(&self) -> String {
        match self.sub_resource.as_str() {
            "" => self.resource.resource.clone(),
            subresource => format!("{}/{subresource}", self.resource.resource),
        }
    }

    pub fn is_about_a_namespace(&self) -> bool {
        self.resource.group.is_empty() && self.resource.resource == "namespaces"
    }

    /// The namespace that the object is in. The request for a Namespace names that one, but it is in none.
    pub fn object_namespace(&self) -> Option<&str> {
        self.namespace.as_deref().filter(|namespace| !namespace.is_empty() && !self.is_about_a_namespace())
    }
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AdmissionResponse {
    pub uid: String,
    pub allowed: bool,
    pub warnings: Vec<String>,
    pub audit_annotations: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<Denial>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch_type: Option<&'static str>,
    /// Base64 of a JSON patch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub patch: Option<String>,
}

/// The `status` of a request that is not allowed.
#[derive(Debug, Serialize)]
pub struct Denial {
    pub code: u16,
    pub message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Box<StatusDetails>>,
}

impl Denial {
    pub fn new(code: u16, message: String) -> Self {
        Self { code, message, reason: None, details: None }
    }
}

#[test]
fn a_review_is_passed_on_with_every_field_that_it_came_with() {
    let sent = serde_json::json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": {
        "uid": "1", "operation": "CONNECT", "name": "a", "namespace": "n", "subResource": "exec", "dryRun": false,
        "resource": {"group": "", "version": "v1", "resource": "pods"},
        "kind": {"group": "", "version": "v1", "kind": "PodExecOptions"},
        "userInfo": {"username": "me", "groups": ["g"], "extra": {"k": ["v"]}},
        "object": {"big": u64::MAX, "half": 0.5}, "oldObject": null, "options": null, "future": {"field": 1},
    }});
    let review: AdmissionReview = serde_json::from_str(&sent.to_string()).unwrap();
    assert_eq!(serde_json::to_value(review).unwrap(), sent);
}
