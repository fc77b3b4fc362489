//! Gives a patched Pod or pod template the form that the next native webhook would see. Pure.
//!
//! The API server decodes, defaults and encodes an object after each patch, and webhooks write their patches against
//! the result. This covers what injectors add: containers, volumes, labels and annotations.

use serde_json::{Map, Value, json};

use crate::json::text;

type Fields = Map<String, Value>;

/// 0644.
const FILE_MODE: u32 = 420;

pub fn fill_in(object: &mut Value) {
    let template = match (text(&object["apiVersion"]), text(&object["kind"])) {
        ("v1", "Pod") => "",
        ("apps/v1", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet") | ("batch/v1", "Job") => {
            "/spec/template"
        }
        ("batch/v1", "CronJob") => "/spec/jobTemplate/spec/template",
        _ => return,
    };
    let Some(Value::Object(pod)) = object.pointer_mut(template) else { return };
    if let Some(metadata) = object_at(pod, "metadata") {
        string_maps(metadata, &["labels", "annotations"]);
    }
    let Some(spec) = object_at(pod, "spec") else { return };
    drop_unset(spec);
    string_maps(spec, &["nodeSelector"]);
    set_default(spec, "securityContext", Fields::new());
    objects_at(spec, "volumes").for_each(volume);
    for list in ["initContainers", "containers"] {
        objects_at(spec, list).for_each(|fields| container(fields, template.is_empty()));
    }
}

fn object_at<'a>(fields: &'a mut Fields, key: &str) -> Option<&'a mut Fields> {
    fields.get_mut(key)?.as_object_mut()
}

fn objects_at<'a>(fields: &'a mut Fields, key: &str) -> impl Iterator<Item = &'a mut Fields> + use<'a> {
    fields.get_mut(key).and_then(Value::as_array_mut).into_iter().flatten().filter_map(Value::as_object_mut)
}

fn set_default(fields: &mut Fields, key: &str, value: impl Into<Value>) {
    if fields.get(key).is_none_or(|present| present.is_null() || present == "") {
        fields.insert(key.into(), value.into());
    }
}

/// The API server writes `containers` even when it is empty.
fn drop_unset(fields: &mut Fields) {
    fields
        .retain(|key, value| key == "containers" || !(value.is_null() || value.as_array().is_some_and(Vec::is_empty)));
}

/// Go reads a null in such a map as the empty string, and does not write an empty map.
fn string_maps(fields: &mut Fields, keys: &[&str]) {
    for key in keys {
        match fields.get_mut(*key) {
            Some(Value::Object(map)) if !map.is_empty() => {
                map.values_mut().filter(|value| value.is_null()).for_each(|value| *value = json!(""));
            }
            Some(Value::Object(_) | Value::Null) => drop(fields.remove(*key)),
            _ => {}
        }
    }
}

fn container(fields: &mut Fields, is_in_pod: bool) {
    drop_unset(fields);
    set_default(fields, "resources", Fields::new());
    set_default(fields, "terminationMessagePath", "/dev/termination-log");
    set_default(fields, "terminationMessagePolicy", "File");
    if let Some(policy) = fields.get("image").and_then(Value::as_str).and_then(pull_policy) {
        set_default(fields, "imagePullPolicy", policy);
    }
    objects_at(fields, "ports").for_each(|port| set_default(port, "protocol", "TCP"));
    for variable in objects_at(fields, "env") {
        if let Some(field) = object_at(variable, "valueFrom").and_then(|source| object_at(source, "fieldRef")) {
            set_default(field, "apiVersion", "v1");
        }
    }
    for key in ["livenessProbe", "readinessProbe", "startupProbe"] {
        object_at(fields, key).into_iter().for_each(probe);
    }
    if let Some(resources) = object_at(fields, "resources") {
        resources.retain(|_, value| !value.is_null() && !value.as_object().is_some_and(Fields::is_empty));
        if is_in_pod {
            request_the_limits(resources);
        }
    }
}

/// `None` for a name that the API server may not parse. It then decides, once the chain has ended.
fn pull_policy(image: &str) -> Option<&'static str> {
    let (named, digest) = image.split_once('@').map_or((image, None), |(named, digest)| (named, Some(digest)));
    let tagged = named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/'));
    let is_word = |word: &str| !word.is_empty() && word.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit());
    match (tagged, digest) {
        (Some((name, "latest")), _) => name.split(['/', '.', ':', '-', '_']).all(is_word).then_some("Always"),
        (None, None) => named.split(['/', '.', ':', '-', '_']).all(is_word).then_some("Always"),
        _ => Some("IfNotPresent"),
    }
}

fn request_the_limits(resources: &mut Fields) {
    let Some(Value::Object(limits)) = resources.get("limits").cloned() else { return };
    set_default(resources, "requests", Fields::new());
    if let Some(requests) = object_at(resources, "requests") {
        limits.into_iter().for_each(|(name, limit)| set_default(requests, &name, limit));
    }
}

fn probe(fields: &mut Fields) {
    for (key, value) in [("timeoutSeconds", 1), ("periodSeconds", 10), ("successThreshold", 1), ("failureThreshold", 3)]
    {
        set_default(fields, key, value);
    }
    if let Some(get) = object_at(fields, "httpGet") {
        set_default(get, "path", "/");
        set_default(get, "scheme", "HTTP");
    }
}

/// One with no source is left to the API server. Were it given `emptyDir` here, a later source would make two.
fn volume(fields: &mut Fields) {
    for key in ["configMap", "secret", "downwardAPI", "projected"] {
        object_at(fields, key).into_iter().for_each(|source| set_default(source, "defaultMode", FILE_MODE));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_template_gets_no_requests_and_a_kind_of_another_group_gets_nothing() {
        let template = json!({"spec": {"containers": [{"resources": {"limits": {"cpu": "1"}}}, {}]}});
        let mut job = json!({"apiVersion": "batch/v1", "kind": "Job", "spec": {"template": template}});
        let mut other = json!({"apiVersion": "example.com/v1", "kind": "Job", "spec": {"template": template}});
        fill_in(&mut job);
        fill_in(&mut other);
        let containers = &job["spec"]["template"]["spec"]["containers"];
        assert_eq!(containers[0]["resources"], json!({"limits": {"cpu": "1"}}));
        assert_eq!((&containers[1]["resources"], &other["spec"]["template"]), (&json!({}), &template));
    }

    #[test]
    fn only_the_latest_image_is_always_pulled() {
        let images = ["a", "host:5000/a", "a:latest", "a:1", "a@sha256:00", "Not Valid"];
        let (always, once) = (Some("Always"), Some("IfNotPresent"));
        assert_eq!(images.map(pull_policy), [always, always, always, once, once, None]);
    }
}
