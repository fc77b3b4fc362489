//! Keeps secret values out of messages. The API server and webhooks quote what they refuse.

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::inventory::Key;
use serde_json::Value;

/// Shorter values would match all over any sentence, and are no secrets.
const SHORTEST: usize = 4;

fn leaves(value: &Value, into: &mut Vec<String>) {
    match value {
        Value::Array(list) => list.iter().for_each(|item| leaves(item, into)),
        Value::Object(map) => map.values().for_each(|item| leaves(item, into)),
        Value::String(text) => into.push(text.clone()),
        Value::Number(number) => into.push(number.to_string()),
        Value::Null | Value::Bool(_) => {}
    }
}

/// `message` without any value of `object`, other than those that identify it.
pub fn message(object: &Value, key: &Key, api_version: &str, message: &str) -> String {
    let mut secrets = Vec::new();
    if key.group.is_empty() && key.kind == "Secret" {
        leaves(&object["data"], &mut secrets);
        let decoded: Vec<_> = secrets.iter().filter_map(|text| BASE64_STANDARD.decode(text).ok()).collect();
        secrets.extend(decoded.iter().map(|bytes| String::from_utf8_lossy(bytes).into_owned()));
    }
    leaves(object, &mut secrets);
    secrets.retain(|text| ![key.kind.as_str(), &key.namespace, &key.name, api_version].contains(&text.as_str()));
    // Quoted, a value has its line breaks and quotes escaped.
    secrets.extend(
        secrets
            .iter()
            .map(|text| Value::from(text.as_str()).to_string().trim_matches('"').to_owned())
            .collect::<Vec<_>>(),
    );
    secrets.retain(|text| text.len() >= SHORTEST);
    secrets.sort_by_key(|text| std::cmp::Reverse(text.len()));
    secrets.iter().fold(message.to_owned(), |message, secret| message.replace(secret, "(hidden)"))
}
