//! What makes a manifest wrong in any cluster. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::marks;
use serde_json::Value;

use crate::bundle::hook::HookError;

/// Why a manifest cannot be applied in any cluster. No variant holds a value of the manifest.
#[derive(Debug, thiserror::Error)]
pub enum InvalidObject {
    #[error("this is an input of kustomize; pipe `kubectl kustomize DIR` into `-f -`")]
    KustomizeInput,
    #[error("it is larger than the API server's limit of 3 MiB")]
    TooLarge,
    #[error("it has no apiVersion")]
    NoApiVersion,
    #[error("generateName cannot be applied twice; give it a name")]
    GenerateName,
    #[error("it has no metadata.name, or one that is not text; add it, in quotes if it looks like a number")]
    NoName,
    #[error("no object can have this name")]
    InvalidName,
    #[error("its namespace must be text; put it in quotes")]
    NamespaceNotText,
    #[error("labels and annotations must be maps of text; put values such as yes, true or 1 in quotes")]
    LabelsNotText,
    #[error("{0} must be a map")]
    SecretDataNotMap(&'static str),
    #[error("a key under {0} has a character other than letters, digits, -, _ and .")]
    InvalidSecretKey(&'static str),
    #[error("{field}.{key} must be text; put it in quotes")]
    SecretValueNotText { field: &'static str, key: String },
    #[error("data.{0} is not base64; plain text goes under stringData")]
    SecretValueNotBase64(String),
    #[error("{} must be a whole number in quotes, such as \"1\" or \"-1\"", marks::WAVE)]
    InvalidWave,
    #[error("{0} must be \"true\" or \"false\"")]
    InvalidSwitch(&'static str),
    #[error("{} works on objects with a pod template, such as a Deployment", marks::RESTART_ON_CHANGE)]
    NoPodTemplate,
    #[error(transparent)]
    Hook(#[from] HookError),
}

pub fn check_shape(object: &Value) -> Result<(), InvalidObject> {
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str().unwrap_or_default();
    let is_map_of_text = |value: &Value| {
        value.is_null() || value.as_object().is_some_and(|map| map.values().all(|v| v.is_string() || v.is_null()))
    };
    match () {
        () if crate::json::text(&object["apiVersion"]).starts_with("kustomize.config.k8s.io/") => {
            Err(InvalidObject::KustomizeInput)
        }
        () if object["apiVersion"].as_str().is_none_or(str::is_empty) => Err(InvalidObject::NoApiVersion),
        () if name.is_empty() && metadata["generateName"].is_string() => Err(InvalidObject::GenerateName),
        () if name.is_empty() => Err(InvalidObject::NoName),
        () if name.contains(['/', '%']) || name == "." || name == ".." => Err(InvalidObject::InvalidName),
        () if !(metadata["namespace"].is_null() || metadata["namespace"].is_string()) => {
            Err(InvalidObject::NamespaceNotText)
        }
        () if !is_map_of_text(&metadata["labels"]) || !is_map_of_text(&metadata["annotations"]) => {
            Err(InvalidObject::LabelsNotText)
        }
        () => Ok(()),
    }
}

pub fn wave(object: &Value) -> Result<Option<i32>, InvalidObject> {
    let written = object["metadata"]["annotations"][marks::WAVE].as_str();
    written.map(|wave| wave.trim().parse().map_err(|_| InvalidObject::InvalidWave)).transpose()
}

/// An annotation that turns something on. A mistyped value must not allow a deletion, nor pass unnoticed.
pub fn switch(object: &Value, key: &'static str) -> Result<bool, InvalidObject> {
    let written = object["metadata"]["annotations"][key].as_str().unwrap_or("false");
    written.to_lowercase().parse().map_err(|_| InvalidObject::InvalidSwitch(key))
}

/// The server would record ownership of `stringData`, which it does not store, and so never notice a change to `data`.
pub fn fold_string_data(secret: &mut Value) -> Result<(), InvalidObject> {
    let mut data = serde_json::Map::new();
    for field in ["data", "stringData"] {
        let entries = match secret.as_object_mut().and_then(|secret| secret.remove(field)) {
            Some(Value::Object(entries)) => entries,
            None | Some(Value::Null) => continue,
            Some(_) => return Err(InvalidObject::SecretDataNotMap(field)),
        };
        for (key, value) in entries {
            // With the space after the colon missing, a value becomes part of its key.
            if !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
                return Err(InvalidObject::InvalidSecretKey(field));
            }
            let text = value
                .as_str()
                .or(value.is_null().then_some(""))
                .ok_or_else(|| InvalidObject::SecretValueNotText { field, key: key.clone() })?;
            let bytes = match field {
                "data" => BASE64_STANDARD
                    .decode(text.replace(['\r', '\n'], ""))
                    .map_err(|_| InvalidObject::SecretValueNotBase64(key.clone()))?,
                _ => text.into(),
            };
            data.insert(key, BASE64_STANDARD.encode(bytes).into());
        }
    }
    if !data.is_empty() {
        secret["data"] = data.into();
    }
    Ok(())
}
