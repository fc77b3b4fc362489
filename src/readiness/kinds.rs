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

/// The built-in kind that this one differs from only in case. With no cluster to ask, it would pass for a custom kind.
pub fn miscased_kind(object: &Value) -> Option<&'static str> {
    const BUILT_IN: &str = "ConfigMap CronJob DaemonSet Deployment Endpoints HorizontalPodAutoscaler Job LimitRange Namespace Node \
        PersistentVolume PersistentVolumeClaim Pod PodDisruptionBudget PodTemplate ReplicaSet ReplicationController ResourceQuota \
        Secret Service ServiceAccount StatefulSet";
    let (group, kind) = group_and_kind(object);
    BUILT_IN.split(' ').find(|known| !group.contains('.') && *known != kind && known.eq_ignore_ascii_case(kind))
}
