//! The API server enforces a ValidatingAdmissionPolicy only a moment after it has stored it.

use serde_json::json;

use crate::{
    api::{Api, path_of},
    wait::until,
};

/// Returns once all that exist now are enforced. They are loaded in order, so it adds one more and waits for that.
pub async fn until_in_force(api: &Api) {
    let name = format!("last-{:x}", fastrand::u64(..));
    let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"], "operations": ["CREATE"]});
    let matching = json!({"resourceRules": [rule], "objectSelector": {"matchLabels": {"probe": name}}});
    let objects = [
        ("ValidatingAdmissionPolicy", json!({"matchConstraints": matching, "validations": [{"expression": "false"}]})),
        ("ValidatingAdmissionPolicyBinding", json!({"policyName": name, "validationActions": ["Deny"]})),
    ]
    .map(|(kind, spec)| {
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec})
    });
    for object in &objects {
        api.apply(object.clone()).await;
    }
    let probe = json!({"metadata": {"name": "probe", "labels": {"probe": name}}});
    until("the admission policies", async || {
        let answer = api.try_create("/api/v1/namespaces/default/configmaps?dryRun=All", probe.clone()).await;
        answer.is_err_and(|refusal| refusal.message.contains(&name))
    })
    .await;
    for object in objects.iter().rev() {
        api.delete(&path_of(object)).await;
    }
}
