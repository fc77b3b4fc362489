//! An object as it is in the cluster: its text, and the few facts that a run decides by. Pure.

use serde_json::Value;

use super::{adoption::Managers, hook, managed_fields, set_id::SetId};
use crate::json::JsonText;

#[derive(Clone, Debug)]
pub struct LiveObject {
    /// The items of a list lack `apiVersion` and `kind`.
    pub text: JsonText,
    pub uid: String,
    pub resource_version: String,
    pub created: Option<jiff::Timestamp>,
    pub is_terminating: bool,
    pub owner: Option<SetId>,
    /// Keelson's own.
    annotations: Vec<(String, String)>,
    /// Of the fields that the set owns.
    pub fingerprint: String,
    pub has_replicas: bool,
    pub was_autoscaled: bool,
    pub ttl_seconds: Option<i64>,
    /// For a Job or a Pod.
    pub has_failed: bool,
    /// Another tool or set holds fields that the set is to take over.
    pub has_earlier_deployer: bool,
}

impl LiveObject {
    pub fn new(text: JsonText, manager: &str) -> Self {
        let object = text.parsed();
        let (metadata, string) = (&object["metadata"], |value: &Value| crate::json::text(value).to_owned());
        let own = metadata["annotations"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(key, _)| key.starts_with(keelson_api::marks::PREFIX));
        Self {
            uid: string(&metadata["uid"]),
            resource_version: string(&metadata["resourceVersion"]),
            created: metadata["creationTimestamp"].as_str().and_then(|time| time.parse().ok()),
            is_terminating: metadata["deletionTimestamp"].is_string(),
            owner: SetId::owning(&object),
            annotations: own
                .map(|(key, value)| (key.clone(), crate::text::clip(crate::json::text(value), 256)))
                .collect(),
            fingerprint: managed_fields::fingerprint(&object, manager),
            has_replicas: object["spec"]["replicas"].is_number(),
            was_autoscaled: managed_fields::was_autoscaled(&object),
            ttl_seconds: object["spec"]["ttlSecondsAfterFinished"].as_i64(),
            has_failed: hook::outcome(&object) == Some(false),
            has_earlier_deployer: Managers { own: manager.into(), taken_from: None }.after_takeover(&object).is_some(),
            text,
        }
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.iter().find(|(present, _)| present == key).map(|(_, value)| value.as_str())
    }

    pub fn is_same_version(&self, other: &Self) -> bool {
        self.resource_version == other.resource_version
    }

    pub fn forget_text(&mut self) {
        self.text = JsonText::of(&Value::Null);
    }

    pub fn size(&self) -> usize {
        self.text.as_str().len()
    }
}
