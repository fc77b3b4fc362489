//! What an object's group and kind alone say about it.

use serde_json::Value;

use crate::json::text;

pub fn group_and_kind(object: &Value) -> (&str, &str) {
    (text(&object["apiVersion"]).split_once('/').map_or("", |(group, _)| group), text(&object["kind"]))
}

/// Kinds that are in force as soon as they exist.
pub fn never_has_status(group: &str, kind: &str) -> bool {
    match group {
        "" => ["ConfigMap", "Endpoints", "LimitRange", "PodTemplate", "ResourceQuota", "Secret", "ServiceAccount"]
            .contains(&kind),
        "networking.k8s.io" => ["IngressClass", "NetworkPolicy"].contains(&kind),
        "storage.k8s.io" => kind != "VolumeAttachment",
        "apps" => kind == "ControllerRevision",
        keelson_api::GROUP => kind == "ReadinessRule",
        _ => [
            "admissionregistration",
            "coordination",
            "discovery",
            "flowcontrol.apiserver",
            "node",
            "rbac.authorization",
            "scheduling",
        ]
        .iter()
        .any(|area| group.strip_suffix(".k8s.io") == Some(area)),
    }
}
