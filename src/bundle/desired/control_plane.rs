//! Takes out of a manifest what is the control plane's to fill, so that no apply or repair fights it. Pure.
//!
//! Charts leave empty placeholders for such fields, and `kubectl get -o yaml` leaves their values.

use serde_json::Value;

use crate::{json::text, readiness::group_and_kind};

const METADATA: [&str; 7] =
    ["creationTimestamp", "deletionTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];
const ANNOTATION_PREFIXES: [&str; 8] = [
    "deployment.kubernetes.io/revision",
    "deprecated.daemonset.template.generation",
    "batch.kubernetes.io/job-tracking",
    "endpoints.kubernetes.io/last-change-trigger-time",
    "pv.kubernetes.io/b",
    "volume.kubernetes.io/selected-node",
    "volume.kubernetes.io/storage-provisioner",
    "volume.beta.kubernetes.io/storage-provisioner",
];
const JOB_UID_LABELS: [&str; 2] = ["controller-uid", "batch.kubernetes.io/controller-uid"];

/// Paths that are left out if they are empty. `*` stands for every item of a list.
fn placeholders(group: &str, kind: &str) -> &'static [&'static str] {
    match (group, kind) {
        ("", "Service") => &["spec/clusterIP", "spec/clusterIPs", "spec/healthCheckNodePort", "spec/ports/*/nodePort"],
        ("", "ServiceAccount") => &["secrets", "imagePullSecrets"],
        ("", "PersistentVolumeClaim") => &["spec/volumeName"],
        ("", "Pod") => &["spec/nodeName"],
        ("", "Endpoints") => &["subsets"],
        ("admissionregistration.k8s.io", _) => &["webhooks/*/clientConfig/caBundle"],
        ("apiregistration.k8s.io", _) => &["spec/caBundle"],
        ("apiextensions.k8s.io", _) => &["spec/conversion/webhook/clientConfig/caBundle"],
        _ => &[],
    }
}

fn is_empty(value: &Value) -> bool {
    // `Cg==` is a line break, which generators write because the field was once required.
    value.is_null() || value == "" || value == "Cg==" || value == 0 || value.as_array().is_some_and(Vec::is_empty)
}

fn remove(value: &mut Value, path: &str, is_meant: fn(&Value) -> bool) {
    match (path.split_once('/'), value) {
        (Some(("*", rest)), Value::Array(items)) => items.iter_mut().for_each(|item| remove(item, rest, is_meant)),
        (Some((key, rest)), Value::Object(map)) => {
            map.get_mut(key).into_iter().for_each(|it| remove(it, rest, is_meant))
        }
        (None, Value::Object(map)) if map.get(path).is_some_and(is_meant) => drop(map.remove(path)),
        _ => {}
    }
}

fn remove_keys(object: &mut Value, pointer: &str, is_meant: impl Fn(&str) -> bool) {
    if let Some(Value::Object(map)) = object.pointer_mut(pointer) {
        map.retain(|key, _| !is_meant(key));
    }
}

pub fn leave_its_fields(object: &mut Value) {
    let (group, kind) = group_and_kind(object);
    let (group, kind) = (group.to_owned(), kind.to_owned());
    remove_keys(object, "/metadata", |key| METADATA.contains(&key));
    remove_keys(object, "/metadata/annotations", |key| ANNOTATION_PREFIXES.iter().any(|it| key.starts_with(it)));
    remove(object, "spec/replicas", Value::is_null);
    placeholders(&group, &kind).iter().for_each(|path| remove(object, path, is_empty));
    match (group.as_str(), kind.as_str()) {
        ("rbac.authorization.k8s.io", "ClusterRole") if object["aggregationRule"].is_object() => {
            remove(object, "rules", |_| true)
        }
        ("", "Secret") if text(&object["type"]) == "kubernetes.io/service-account-token" => {
            ["data/token", "data/ca.crt", "data/namespace"].iter().for_each(|path| remove(object, path, is_empty));
        }
        ("batch", "Job") if object["spec"]["manualSelector"] != true => {
            remove(object, "spec/selector", |selector| {
                JOB_UID_LABELS.iter().any(|key| selector["matchLabels"][key].is_string())
            });
            for labels in ["/metadata/labels", "/spec/template/metadata/labels"] {
                remove_keys(object, labels, |key| JOB_UID_LABELS.contains(&key));
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn placeholders_go_and_values_stay() {
        for (api_version, kind, written, applied) in [
            (
                "v1",
                "Service",
                json!({"spec": {"clusterIP": "", "ports": [{"nodePort": null}, {"nodePort": 30001}]}}),
                json!({"spec": {"ports": [{}, {"nodePort": 30001}]}}),
            ),
            ("v1", "Service", json!({"spec": {"clusterIP": "None"}}), json!({"spec": {"clusterIP": "None"}})),
            ("apps/v1", "Deployment", json!({"spec": {"replicas": 0}}), json!({"spec": {"replicas": 0}})),
            ("rbac.authorization.k8s.io/v1", "ClusterRole", json!({"rules": []}), json!({"rules": []})),
            (
                "rbac.authorization.k8s.io/v1",
                "ClusterRole",
                json!({"rules": [], "aggregationRule": {}}),
                json!({"aggregationRule": {}}),
            ),
            ("apiregistration.k8s.io/v1", "APIService", json!({"spec": {"caBundle": "Cg=="}}), json!({"spec": {}})),
        ] {
            let [mut written, applied] = [written, applied].map(|mut object| {
                (object["apiVersion"], object["kind"]) = (api_version.into(), kind.into());
                object
            });
            leave_its_fields(&mut written);
            assert_eq!(written, applied);
        }
    }
}
