//! The AdmissionReview of an eviction, and its response. Pure. The Evictions of `policy/v1` and `v1beta1` read alike.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::DeleteOptions;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    answer::EvictionAnswer,
    registration::{exempt_namespaces, exempt_users},
};
use crate::{
    disruption::pod::Pod,
    text::{clip, one_line},
};

/// The API server may cut a longer one.
const WARNING_BYTES: usize = 250;

#[derive(Deserialize)]
pub struct EvictionReview {
    pub request: EvictionRequest,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EvictionRequest {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    sub_resource: String,
    user_info: EvictingUser,
    dry_run: bool,
    object: EvictionBody,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct EvictingUser {
    username: String,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EvictionBody {
    delete_options: DeleteOptions,
}

impl EvictionRequest {
    pub fn is_exempt(&self, own_namespace: &str) -> bool {
        // kubectl's dry run shows only in the Eviction.
        let is_dry_run = self.dry_run || self.object.delete_options.dry_run.iter().flatten().next().is_some();
        is_dry_run
            || self.sub_resource != "eviction"
            || exempt_namespaces(own_namespace).contains(&self.namespace.as_str())
            || exempt_users(own_namespace).contains(&self.user_info.username)
    }

    pub fn user(&self) -> String {
        clip(&self.user_info.username, 256)
    }

    pub fn grace_period_seconds(&self) -> Option<i64> {
        self.object.delete_options.grace_period_seconds
    }

    /// Whether the pod meets the preconditions. If not, the API server refuses the eviction, and Keelson must not make it.
    pub fn is_for(&self, pod: &Pod) -> bool {
        self.object.delete_options.preconditions.as_ref().is_none_or(|wanted| {
            (wanted.uid.is_none() || wanted.uid == pod.metadata.uid)
                && (wanted.resource_version.is_none() || wanted.resource_version == pod.metadata.resource_version)
        })
    }
}

/// A denial is always a 429, which drainers retry. It has no `retryAfterSeconds`, since client-go would then retry
/// ten times inside one call, and use up a drainer's time for all its other pods.
pub fn response(uid: &str, answer: &EvictionAnswer) -> Value {
    let mut response = match answer {
        EvictionAnswer::Allowed => json!({"allowed": true}),
        EvictionAnswer::Held(why) => {
            json!({"allowed": false, "status": {"code": 429, "reason": "TooManyRequests", "message": why}})
        }
        EvictionAnswer::Skipped(why) | EvictionAnswer::Failed(why) => {
            json!({"allowed": true, "warnings": [clip(&one_line(why), WARNING_BYTES)]})
        }
    };
    response["uid"] = json!(uid);
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dry_runs_and_keelsons_own_evictions_are_exempt() {
        let is_exempt = |changes: Value| {
            let mut request = json!({"namespace": "shop", "subResource": "eviction", "object": {"kind": "Eviction"}});
            json_patch::merge(&mut request, &changes);
            EvictionRequest::deserialize(request).unwrap().is_exempt("own")
        };
        assert!(!is_exempt(json!({"object": {"deleteOptions": {"dryRun": []}}})));
        assert!(!is_exempt(json!({"userInfo": {"username": "system:serviceaccount:shop:keelson-reboot"}})));
        for changes in [
            json!({"dryRun": true}),
            json!({"object": {"deleteOptions": {"dryRun": ["All"]}}}),
            json!({"namespace": "kube-system"}),
            json!({"namespace": "own"}),
            json!({"subResource": "exec"}),
            json!({"userInfo": {"username": "system:serviceaccount:own:keelson-reboot"}}),
        ] {
            assert!(is_exempt(changes.clone()), "{changes}");
        }
    }
}
