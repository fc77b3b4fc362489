//! Reading and echoing ARM's resources. Pure.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::json::{items, text};

/// What ARM adds to the children of a resource, and refuses or ignores when it is sent back.
const READ_ONLY: [&str; 12] = [
    "etag",
    "type",
    "provisioningState",
    "resourceGuid",
    "ipConfiguration",
    "backendIPConfiguration",
    "backendIPConfigurations",
    "networkInterfaceIPConfiguration",
    "inboundNatRulesPortMapping",
    "outboundRule",
    "fqdn",
    "subnets",
];
/// In a child these only point back at what refers to it.
const BACK_REFERENCES: [&str; 4] = ["loadBalancingRules", "inboundNatRules", "inboundNatPools", "outboundRules"];

/// Safe as one segment of an id.
pub fn is_name(name: &str) -> bool {
    let is_allowed = |c: char| c.is_alphanumeric() || "-_.()".contains(c);
    (1..=90).contains(&name.chars().count()) && name.chars().all(is_allowed) && !name.ends_with('.')
}

pub fn name(resource: &Value) -> &str {
    text(&resource["name"])
}

pub fn children<'a>(resource: &'a Value, list: &str) -> &'a [Value] {
    items(&resource["properties"][list])
}

pub fn child<'a>(resource: &'a Value, list: &str, wanted: &str) -> Option<&'a Value> {
    children(resource, list).iter().find(|child| name(child).eq_ignore_ascii_case(wanted))
}

pub fn tag<'a>(resource: &'a Value, key: &str) -> Option<&'a str> {
    resource["tags"].as_object()?.iter().find(|(existing, _)| existing.eq_ignore_ascii_case(key))?.1.as_str()
}

/// Adds tags to those that others have set. Azure takes two keys that differ in case for one.
pub fn add_tags(resource: &mut Value, tags: &serde_json::Map<String, Value>) {
    let mut all = resource["tags"].as_object().cloned().unwrap_or_default();
    all.retain(|existing, _| !tags.keys().any(|key| key.eq_ignore_ascii_case(existing)));
    all.extend(tags.clone());
    resource["tags"] = all.into();
}

/// Of two keys that differ in case, the later stays.
pub fn distinct_tags<'a>(tags: impl Iterator<Item = (&'a str, &'a str)>) -> serde_json::Map<String, Value> {
    let by_key: BTreeMap<_, _> =
        tags.map(|(key, value)| (key.to_lowercase(), (key.to_owned(), value.into()))).collect();
    by_key.into_values().collect()
}

pub fn has_tags(resource: &Value, tags: &serde_json::Map<String, Value>) -> bool {
    tags.iter().all(|(key, value)| tag(resource, key) == value.as_str())
}

#[derive(Clone, Copy, PartialEq)]
pub enum Provisioning {
    Done,
    /// It may match what is wanted and still not work. Writing it again repairs it.
    Failed,
    /// Another write now would cancel the one under way.
    Busy,
}

pub fn provisioning(resource: &Value) -> Provisioning {
    match text(&resource["properties"]["provisioningState"]).to_lowercase().as_str() {
        "" | "succeeded" => Provisioning::Done,
        "failed" | "canceled" => Provisioning::Failed,
        _ => Provisioning::Busy,
    }
}

/// Whether `live` has all that `wanted` says. Lists are sets, and ARM returns ids and enums in any case.
pub fn satisfies(live: &Value, wanted: &Value) -> bool {
    match (live, wanted) {
        (_, Value::Object(fields)) => fields.iter().all(|(key, value)| match key.as_str() {
            "requestPath" => live[key] == *value,
            _ => satisfies(&live[key], value),
        }),
        (_, Value::Array(wanted)) => {
            items(live).len() == wanted.len()
                && wanted.iter().all(|item| items(live).iter().any(|live| satisfies(live, item)))
        }
        (Value::String(live), Value::String(wanted)) => live.to_lowercase() == wanted.to_lowercase(),
        _ => live == wanted,
    }
}

/// Part of a resource that was read, ready to be sent back.
pub fn writable(value: &Value) -> Value {
    match value {
        Value::Object(fields) => {
            let is_kept = |(key, value): &(&String, &Value)| {
                !READ_ONLY.contains(&key.as_str()) && !BACK_REFERENCES.contains(&key.as_str()) && !value.is_null()
            };
            fields.iter().filter(is_kept).map(|(key, value)| (key.clone(), writable(value))).collect()
        }
        Value::Array(values) => values.iter().map(writable).collect(),
        other => other.clone(),
    }
}

/// A resource that was read, without its properties, as the start of a PUT.
pub fn envelope(live: &Value) -> Value {
    let kept = ["location", "extendedLocation", "sku", "tags", "zones"].into_iter().filter(|key| !live[key].is_null());
    kept.map(|key| (key, live[key].clone())).collect()
}
