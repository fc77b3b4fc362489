//! Where an object's pod template is, and which ConfigMaps and Secrets it uses. Pure.

use std::collections::BTreeSet;

use serde_json::Value;

/// A JSON pointer.
pub fn path(object: &Value) -> Option<&'static str> {
    let has_containers =
        |path: &&str| object.pointer(path).is_some_and(|template| template["spec"]["containers"].is_array());
    ["/spec/template", "/spec/jobTemplate/spec/template"].into_iter().find(has_containers)
}

/// Kinds and names. Pull secrets are not among them, since a running pod does not read them.
pub fn configuration_used(template: &Value) -> BTreeSet<(&'static str, String)> {
    let mut used = BTreeSet::new();
    collect(&template["spec"], &mut used);
    used
}

fn collect(value: &Value, used: &mut BTreeSet<(&'static str, String)>) {
    crate::json::items(value).iter().for_each(|item| collect(item, used));
    for (key, child) in value.as_object().into_iter().flatten() {
        let name = child["name"].as_str().or(child["secretName"].as_str()).map(String::from);
        match key.as_str() {
            "configMap" | "configMapRef" | "configMapKeyRef" => used.extend(name.map(|name| ("ConfigMap", name))),
            "secret" | "secretRef" | "secretKeyRef" => used.extend(name.map(|name| ("Secret", name))),
            _ => collect(child, used),
        }
    }
}

/// Sets an annotation on the object or template at this JSON pointer.
pub fn annotate(object: &mut Value, pointer: &str, key: &str, value: &str) {
    let is_map = |value: &Value| value.is_null() || value.is_object();
    // A manifest of another shape is left for the API server to refuse.
    if let Some(target) = object
        .pointer_mut(pointer)
        .filter(|it| is_map(it) && is_map(&it["metadata"]) && is_map(&it["metadata"]["annotations"]))
    {
        target["metadata"]["annotations"][key] = value.into();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn every_way_of_using_configuration_is_found() {
        let template = json!({"spec": {
            "imagePullSecrets": [{"name": "pull"}],
            "initContainers": [{"envFrom": [{"configMapRef": {"name": "a"}}, {"secretRef": {"name": "b"}}]}],
            "containers": [{"env": [{"valueFrom": {"configMapKeyRef": {"name": "c"}}}, {"valueFrom": {"secretKeyRef": {"name": "d"}}}]}],
            "volumes": [{"configMap": {"name": "e"}}, {"secret": {"secretName": "f"}}, {"projected": {"sources": [{"secret": {"name": "g"}}]}}],
        }});
        let names = |of: &str| {
            String::from_iter(
                configuration_used(&template).into_iter().filter(|(kind, _)| *kind == of).map(|(_, name)| name),
            )
        };
        assert_eq!((names("ConfigMap"), names("Secret")), ("ace".into(), "bdfg".into()));
    }
}
