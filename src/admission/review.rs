//! A step's answer, checked and applied. Pure. Objects stay JSON, so fields that Keelson does not know survive.

use base64::{Engine, prelude::BASE64_STANDARD};
use json_patch::PatchOperation;
use serde_json::{Map, Value};

use crate::{
    cluster::http::Reply,
    json::{items, text},
    text::{clip, one_line},
};

/// A review holds an object and its older self, each of up to 3 MiB.
pub const MOST_BYTES: usize = 7 << 20;
const MOST_OPERATIONS: usize = 10_000;
/// Each of these can double the object, so it is measured after each.
const MOST_COPIES: usize = 100;
const DEEPEST: usize = 120;

#[derive(Debug, Default)]
pub struct Answer {
    /// The `status` of a refusal.
    pub denial: Option<Value>,
    /// The object, if the step has changed it.
    pub patched: Option<Value>,
    pub warnings: Vec<String>,
    pub audit_annotations: Map<String, Value>,
}

/// An error is the step's failure, to which its policy applies.
pub fn read(reply: &Reply, request: &Value) -> Result<Answer, String> {
    if reply.is_cut {
        return Err(format!("its answer is larger than the limit of {} MiB", MOST_BYTES >> 20));
    }
    if !reply.is_success() {
        return Err(format!(
            "it answered HTTP {}: {}",
            reply.status,
            clip(&one_line(&String::from_utf8_lossy(&reply.body)), 200)
        ));
    }
    let review = reply.json();
    let response = Some(&review["response"])
        .filter(|response| response.is_object())
        .ok_or("its answer is not an AdmissionReview with a response")?;
    if response["uid"] != request["uid"] {
        return Err("its answer has another uid than the request".into());
    }
    let is_allowed = response["allowed"] == true;
    Ok(Answer {
        denial: (!is_allowed).then(|| response["status"].clone()),
        patched: if is_allowed { patched(&request["object"], response)? } else { None },
        warnings: items(&response["warnings"])
            .iter()
            .take(16)
            .map(|warning| clip(&one_line(text(warning)), 512))
            .collect(),
        audit_annotations: response["auditAnnotations"].as_object().cloned().unwrap_or_default(),
    })
}

fn patched(object: &Value, response: &Value) -> Result<Option<Value>, String> {
    let Some(encoded) = Some(&response["patch"]).filter(|patch| !patch.is_null() && *patch != "") else {
        return Ok(None);
    };
    if response["patchType"] != "JSONPatch" {
        return Err("its patch has no patchType JSONPatch".into());
    }
    let decoded =
        encoded.as_str().and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()).ok_or("its patch is not base64")?;
    // Go writes an empty list as null.
    let operations: Option<Vec<PatchOperation>> =
        serde_json::from_slice(&decoded).map_err(|_| "its patch is not a JSON patch")?;
    let Some(operations) = operations.filter(|operations| !operations.is_empty()) else { return Ok(None) };
    let is_copy = |operation: &PatchOperation| matches!(operation, PatchOperation::Copy(_) | PatchOperation::Move(_));
    if operations.len() > MOST_OPERATIONS
        || operations.iter().filter(|operation| is_copy(operation)).count() > MOST_COPIES
    {
        return Err(format!(
            "its patch has more than the limit of {MOST_OPERATIONS} operations, or of {MOST_COPIES} copies and moves"
        ));
    }
    let (mut patched, too_large) = (object.clone(), || {
        format!("its patch makes the object larger than {} MiB or deeper than {DEEPEST}", MOST_BYTES >> 20)
    });
    for (index, operation) in operations.iter().enumerate() {
        if operation.path().count() > DEEPEST {
            return Err(too_large());
        }
        json_patch::patch_unsafe(&mut patched, std::slice::from_ref(operation)).map_err(|error| {
            format!(
                "operation {index} of its patch does not apply at {}: {}",
                clip(operation.path().as_str(), 200),
                error.kind
            )
        })?;
        if (is_copy(operation) || index + 1 == operations.len())
            && size(&patched, 0).is_none_or(|size| size > MOST_BYTES)
        {
            return Err(too_large());
        }
    }
    let is_same_kind = object.is_object() && ["apiVersion", "kind"].iter().all(|key| patched[key] == object[key]);
    match is_same_kind && patched.is_object() && (patched["metadata"].is_object() || object["metadata"].is_null()) {
        true => Ok(Some(patched)),
        false => Err("its patch replaces the object or its kind, or the request has no object to patch".into()),
    }
}

/// Roughly its bytes as JSON. `None` if it is too deep.
fn size(value: &Value, depth: usize) -> Option<usize> {
    match value {
        _ if depth > DEEPEST => None,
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

    fn answered(response: Value) -> Result<Answer, String> {
        let request = json!({"uid": "1", "object": {"kind": "Pod", "metadata": {}, "spec": {"a": "x".repeat(100)}}});
        read(
            &Reply { status: 200, body: json!({"response": response}).to_string().into(), ..Reply::default() },
            &request,
        )
    }

    fn with_patch(patch: Value) -> Result<Answer, String> {
        answered(
            json!({"uid": "1", "allowed": true, "patchType": "JSONPatch", "patch": BASE64_STANDARD.encode(patch.to_string())}),
        )
    }

    #[test]
    fn a_patch_that_would_explode_or_swap_the_object_is_the_steps_failure() {
        let doubling = (0..40).map(|index| json!({"op": "copy", "from": "/spec", "path": format!("/spec/{index}")}));
        let deepening = (1..200).map(|depth| json!({"op": "add", "path": "/n".repeat(depth), "value": {}}));
        for (patch, why) in [
            (doubling.collect(), "larger"),
            (deepening.collect(), "deeper"),
            (json!([{"op": "replace", "path": "/kind", "value": "Secret"}]), "its kind"),
            (json!([{"op": "remove", "path": "/absent"}]), "does not apply at /absent"),
        ] {
            assert!(with_patch(patch).unwrap_err().contains(why), "{why}");
        }
        assert!([json!(null), json!([])].into_iter().all(|nothing| with_patch(nothing).unwrap().patched.is_none()));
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
        use crate::admission::{holds, matching::Subject, plan::example};
        let object = json!({"kind": "Pod", "metadata": {"name": "a", "labels": {"a": "b"}, "annotations": {}}, "spec": {"schedulingGates": []}});
        let request = json!({"uid": "1", "operation": "CREATE", "resource": {"group": "", "version": "v1", "resource": "pods"}, "object": object});
        let patch = json!([{"op": "copy", "from": "/metadata", "path": "/spec/a"}, {"op": "add", "path": "/metadata/labels/c", "value": "d"}]);
        let plan = example(&[("s", json!({}))]);
        crate::fuzz::Fuzzer::run(&[include_str!("review.rs"), include_str!("holds.rs")], |fuzzer| {
            let patch = BASE64_STANDARD.encode(fuzzer.json(&patch).to_string());
            let review = json!({"response": {"uid": "1", "allowed": true, "patchType": "JSONPatch", "patch": patch, "warnings": ["w"]}});
            let review = if fuzzer.rng.bool() { fuzzer.json(&review) } else { review };
            let mut request = if fuzzer.rng.bool() { fuzzer.json(&request) } else { request.clone() };
            let reply = Reply { status: 200, body: review.to_string().into(), ..Reply::default() };
            let Ok(answer) = read(&reply, &request) else { return };
            assert!(answer.warnings.iter().all(|warning| crate::fuzz::is_printable(warning, 512)));
            if let Some(patched) = answer.patched.filter(|_| request.is_object()) {
                request["object"] = patched;
            }
            Subject { request: &request, namespace: None }.fit(&plan.steps[0]);
            if holds::exemption(&request["object"]).is_none() {
                let mut object = request["object"].clone();
                holds::place(&mut object, &["s"], "someone");
                holds::release(&object);
            }
        });
    }
}
