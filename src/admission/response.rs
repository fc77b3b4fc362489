//! A step's answer, checked and applied. Pure. Objects stay JSON, so fields that Keelson does not know survive.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{StatusCause, StatusDetails};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use super::{
    defaults,
    patch::{PatchError, PatchOperation},
    review::{AdmissionRequest, Denial, MAX_REVIEW_BYTES},
};
use crate::{
    http::client::Reply,
    json::{items, text},
    text::{clip, one_line},
};

const MAX_OPERATIONS: usize = 10_000;
/// Each of these can double the object, so it is measured after each.
const MAX_COPIES: usize = 100;
const MAX_DEPTH: usize = 120;
const MAX_CAUSES: usize = 32;

#[derive(Debug)]
pub struct StepResponse {
    pub denial: Option<Denial>,
    /// The object, if the step has changed it.
    pub patched: Option<Value>,
    pub warnings: Vec<String>,
    pub audit_annotations: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ResponseError {
    #[error("its answer is larger than the limit of {} MiB", MAX_REVIEW_BYTES >> 20)]
    TooLarge,
    #[error("it answered HTTP {status}: {body}")]
    Status { status: u16, body: String },
    #[error("its answer is not an AdmissionReview with a response")]
    NotAReview,
    #[error("its answer has another uid than the request")]
    OtherUid,
    #[error("its patch has no patchType JSONPatch")]
    PatchType,
    #[error("its patch is not base64")]
    NotBase64,
    #[error("its patch is not a JSON patch")]
    NotAPatch,
    #[error("its patch has more than the limit of {MAX_OPERATIONS} operations, or of {MAX_COPIES} copies and moves")]
    TooManyOperations,
    #[error("its patch makes the object larger than {mib} MiB or deeper than {MAX_DEPTH}", mib = MAX_REVIEW_BYTES >> 20)]
    ObjectTooLarge,
    #[error("operation {index} of its patch does not apply at {path}: {cause}")]
    DoesNotApply { index: usize, path: String, cause: PatchError },
    #[error("its patch replaces the object or its kind, or the request has no object to patch")]
    ReplacesObject,
}

/// A step's `response`. A field of the wrong type reads as absent, so that a malformed denial is still a denial.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct WebhookResponse {
    #[serde(deserialize_with = "or_default")]
    uid: Option<String>,
    #[serde(deserialize_with = "or_default")]
    allowed: bool,
    #[serde(deserialize_with = "or_default")]
    status: WebhookStatus,
    #[serde(deserialize_with = "or_default")]
    patch_type: String,
    /// A malformed patch must fail the step, and not read as absent.
    patch: Value,
    #[serde(deserialize_with = "or_default")]
    warnings: Vec<Value>,
    #[serde(deserialize_with = "or_default")]
    audit_annotations: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct WebhookStatus {
    #[serde(deserialize_with = "or_default")]
    code: u16,
    #[serde(deserialize_with = "or_default")]
    message: String,
    #[serde(deserialize_with = "or_default")]
    reason: Option<String>,
    details: Value,
}

fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(deserializer: D) -> Result<T, D::Error> {
    Value::deserialize(deserializer).map(|value| T::deserialize(value).unwrap_or_default())
}

impl WebhookStatus {
    /// Only what is sure to parse: an answer that the API server cannot read would count as a failed call.
    fn into_denial(self) -> Denial {
        let why =
            [self.message.as_str(), self.reason.as_deref().unwrap_or_default()].into_iter().find(|why| !why.is_empty());
        let message = clip(why.unwrap_or("it gave no reason"), 4096);
        let code = if (400..600).contains(&self.code) { self.code } else { 400 };
        let details = self.details.is_object().then(|| Box::new(checked_details(&self.details)));
        Denial { code, message, reason: self.reason, details }
    }
}

fn checked_details(details: &Value) -> StatusDetails {
    let clipped = |value: &Value| value.as_str().map(|text| clip(text, 1024));
    let causes = items(&details["causes"]).iter().filter(|cause| cause.is_object()).take(MAX_CAUSES);
    let causes = Vec::from_iter(causes.map(|cause| StatusCause {
        field: clipped(&cause["field"]),
        message: clipped(&cause["message"]),
        reason: clipped(&cause["reason"]),
    }));
    StatusDetails {
        causes: Some(causes).filter(|causes| !causes.is_empty()),
        group: clipped(&details["group"]),
        kind: clipped(&details["kind"]),
        name: clipped(&details["name"]),
        retry_after_seconds: details["retryAfterSeconds"].as_u64().and_then(|seconds| seconds.try_into().ok()),
        uid: clipped(&details["uid"]),
    }
}

pub fn read(reply: &Reply, request: &AdmissionRequest) -> Result<StepResponse, ResponseError> {
    if reply.is_cut {
        return Err(ResponseError::TooLarge);
    }
    if !reply.is_success() {
        let body = clip(&one_line(&String::from_utf8_lossy(&reply.body)), 200);
        return Err(ResponseError::Status { status: reply.status, body });
    }
    let response = reply.json().get_mut("response").map(Value::take).filter(Value::is_object);
    let response =
        response.and_then(|response| WebhookResponse::deserialize(response).ok()).ok_or(ResponseError::NotAReview)?;
    if response.uid.as_ref() != Some(&request.uid) {
        return Err(ResponseError::OtherUid);
    }
    let patched = if response.allowed { patched(&request.object, &response)? } else { None };
    let annotations = response.audit_annotations.into_iter();
    Ok(StepResponse {
        denial: (!response.allowed).then(|| response.status.into_denial()),
        patched,
        warnings: response.warnings.iter().take(16).map(|warning| clip(&one_line(text(warning)), 512)).collect(),
        audit_annotations: annotations.filter_map(|(key, value)| Some((key, value.as_str()?.to_owned()))).collect(),
    })
}

fn patched(object: &Value, response: &WebhookResponse) -> Result<Option<Value>, ResponseError> {
    if response.patch.is_null() || response.patch == "" {
        return Ok(None);
    }
    if response.patch_type != "JSONPatch" {
        return Err(ResponseError::PatchType);
    }
    let decoded = response.patch.as_str().and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
    // Go writes an empty list as null.
    let operations: Option<Vec<PatchOperation>> =
        serde_json::from_slice(&decoded.ok_or(ResponseError::NotBase64)?).map_err(|_| ResponseError::NotAPatch)?;
    let Some(operations) = operations.filter(|operations| !operations.is_empty()) else { return Ok(None) };
    if operations.len() > MAX_OPERATIONS
        || operations.iter().filter(|operation| operation.is_copy_or_move()).count() > MAX_COPIES
    {
        return Err(ResponseError::TooManyOperations);
    }
    let mut patched = object.clone();
    for (index, operation) in operations.iter().enumerate() {
        if operation.depth() > MAX_DEPTH {
            return Err(ResponseError::ObjectTooLarge);
        }
        operation.apply(&mut patched).map_err(|cause| ResponseError::DoesNotApply {
            index,
            path: clip(&operation.path, 200),
            cause,
        })?;
        if (operation.is_copy_or_move() || index + 1 == operations.len())
            && size(&patched, 0).is_none_or(|size| size > MAX_REVIEW_BYTES)
        {
            return Err(ResponseError::ObjectTooLarge);
        }
    }
    defaults::fill_in(&mut patched);
    let is_same_kind = object.is_object() && ["apiVersion", "kind"].iter().all(|key| patched[key] == object[key]);
    match is_same_kind && patched.is_object() && (patched["metadata"].is_object() || object["metadata"].is_null()) {
        true => Ok(Some(patched).filter(|patched| patched != object)),
        false => Err(ResponseError::ReplacesObject),
    }
}

/// Roughly its bytes as JSON. `None` if it is too deep.
fn size(value: &Value, depth: usize) -> Option<usize> {
    match value {
        _ if depth > MAX_DEPTH => None,
        Value::Object(fields) => fields.iter().map(|(key, value)| Some(key.len() + 4 + size(value, depth + 1)?)).sum(),
        Value::Array(values) => values.iter().map(|value| Some(2 + size(value, depth + 1)?)).sum(),
        other => Some(2 + text(other).len()),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    fn answered(response: Value) -> Result<StepResponse, ResponseError> {
        let object = json!({"kind": "Pod", "metadata": {}, "spec": {"a": "x".repeat(100)}});
        let request = json!({"uid": "1", "operation": "CREATE", "resource": {}, "object": object});
        read(
            &Reply { status: 200, body: json!({"response": response}).to_string().into(), ..Reply::default() },
            &AdmissionRequest::deserialize(request).unwrap(),
        )
    }

    fn with_patch(patch: Value) -> Result<StepResponse, ResponseError> {
        answered(
            json!({"uid": "1", "allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())}),
        )
    }

    #[test]
    fn a_patch_that_would_bloat_or_replace_the_object_is_the_steps_failure() {
        let doubling = (0..40).map(|index| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{index}")}));
        let deepening = (1..200).map(|depth| json!({"op": "add", "path": "/n".repeat(depth), "value": {}}));
        for (patch, why) in [
            (doubling.collect(), "larger"),
            (deepening.collect(), "deeper"),
            (json!([{"op": "replace", "path": "/kind", "value": "Secret"}]), "its kind"),
            (json!([{"op": "remove", "path": "/absent"}]), "does not apply at /absent"),
        ] {
            assert!(with_patch(patch).unwrap_err().to_string().contains(why), "{why}");
        }
        assert!([json!(null), json!([])].into_iter().all(|nothing| with_patch(nothing).unwrap().patched.is_none()));
    }

    #[test]
    fn a_denials_details_are_checked_and_cut_to_size() {
        let causes = vec![json!({"field": "spec", "message": "x".repeat(5000), "reason": 1}); 100];
        let details = json!({"name": "p", "kind": [], "retryAfterSeconds": 1_u64 << 40, "causes": causes});
        let denial = answered(json!({"uid": "1", "status": {"details": details}})).unwrap().denial.unwrap();
        let cause = json!({"field": "spec", "message": clip(&"x".repeat(5000), 1024)});
        assert_eq!(json!(denial.details), json!({"name": "p", "causes": vec![cause; MAX_CAUSES]}));
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn nothing_but_a_plain_true_allows(allowed in crate::testing::any_json(), junk in crate::testing::any_json()) {
            let answer = answered(json!({"uid": "1", "allowed": allowed, "patch": junk, "warnings": junk, "status": junk, "auditAnnotations": junk}));
            prop_assert!(allowed == true || answer.unwrap().denial.is_some());
            prop_assert!(with_patch(junk).map_or(true, |answer| answer.patched.is_none()));
        }
    }

    #[test]
    fn fuzz_admission_reviews() {
        use crate::admission::{initializers, matching::MatchInput, plan::example};
        let object = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a", "labels": {"a": "b"}, "annotations": {}}, "spec": {"schedulingGates": []}});
        let request = json!({"uid": "1", "operation": "CREATE", "resource": {"group": "", "version": "v1", "resource": "pods"}, "object": object});
        let patch = json!([{"op": "copy", "from": "/metadata", "path": "/spec/a"}, {"op": "add", "path": "/metadata/labels/c", "value": "d"}]);
        let plan = example(&[("s", json!({}))]);
        crate::testing::fuzz::Fuzzer::run(
            &[include_str!("review.rs"), include_str!("response.rs"), include_str!("initializers.rs")],
            |fuzzer| {
                let patch = BASE64_STANDARD.encode(fuzzer.json(&patch).to_string());
                let review = json!({"response": {"uid": "1", "allowed": true, "patchType": "JSONPatch", "patch": patch, "warnings": ["w"]}});
                let review = if fuzzer.rng.bool() { fuzzer.json(&review) } else { review };
                let request = if fuzzer.rng.bool() { fuzzer.json(&request) } else { request.clone() };
                let Ok(mut request) = AdmissionRequest::deserialize(request) else { return };
                let reply = Reply { status: 200, body: review.to_string().into(), ..Reply::default() };
                let Ok(answer) = read(&reply, &request) else { return };
                assert!(answer.warnings.iter().all(|warning| crate::testing::fuzz::is_printable(warning, 512)));
                if let Some(patched) = answer.patched {
                    request.object = patched;
                }
                MatchInput { request: &request, namespace: None }.match_step(&plan.steps[0]);
                if initializers::exemption(&request.object).is_none() {
                    let mut object = request.object.clone();
                    initializers::hold(&mut object, &["s"], "someone");
                    initializers::hold(&mut object, &[], "someone");
                }
            },
        );
    }
}
