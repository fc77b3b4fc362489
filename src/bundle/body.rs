//! What is sent for one object. Pure.

use keelson_api::marks;
use serde_json::Value;

use super::{adoption::Managers, desired::Desired, managed_fields, pod_template};

/// A hook that its TTL removed before anybody saw it end would have to run again.
const SHORTEST_HOOK_TTL: i64 = 60;

/// The live object, with the managed fields that hold once the set has taken over from earlier deployers.
pub fn as_taken_over(mut live: Value, managers: &Managers) -> Value {
    if let Some(entries) = managers.after_takeover(&live) {
        live["metadata"]["managedFields"] = entries.into();
    }
    live
}

/// It can only hit the object that was seen, and it leaves `replicas` to an autoscaler.
pub fn body(desired: &Desired, live: Option<&Value>, manager: &str) -> Value {
    let mut body = desired.object.parsed();
    for (key, value) in [(marks::HOOK_RUN, &desired.hook_run), (marks::SALT, &desired.salt)] {
        value.iter().for_each(|value| pod_template::annotate(&mut body, "", key, value));
    }
    if let Some(ttl) =
        body.pointer_mut("/spec/ttlSecondsAfterFinished").filter(|ttl| desired.hook_run.is_some() && ttl.is_i64())
    {
        *ttl = ttl.as_i64().max(Some(SHORTEST_HOOK_TTL)).into();
    }
    if let Some(template) = pod_template::path(&body) {
        desired
            .config_digest
            .iter()
            .for_each(|digest| pod_template::annotate(&mut body, template, marks::CONFIG_DIGEST, digest));
        // The server copies the account to this older field, and back. Unless the set owns both, it can never drop it.
        if let Some(pod) = body
            .pointer_mut(&format!("{template}/spec"))
            .filter(|_| ["apps", "batch"].contains(&desired.key.group.as_str()))
            && pod["serviceAccountName"].is_string()
        {
            pod["serviceAccount"] = pod["serviceAccountName"].clone();
        }
    }
    let Some(live) = live else { return body };
    body["metadata"]["uid"] = live["metadata"]["uid"].clone();
    let Some(spec) =
        body.get_mut("spec").and_then(Value::as_object_mut).filter(|_| live["spec"]["replicas"].is_number())
    else {
        return body;
    };
    if desired.autoscaled {
        spec.remove("replicas");
    }
    // Giving up a field that nobody else owns resets it to 1. So keep what is there, until somebody else sets it.
    if !spec.contains_key("replicas") && managed_fields::owned(live, manager)["f:spec"]["f:replicas"].is_object() {
        spec.insert("replicas".into(), live["spec"]["replicas"].clone());
        body["metadata"]["resourceVersion"] = live["metadata"]["resourceVersion"].clone();
    }
    body
}
