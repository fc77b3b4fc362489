//! What a set has applied. It is stored in a Bundle's status, and in a ConfigMap for `keelson apply`.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum State {
    Ready,
    Progressing,
    Failed,
    Suspended,
    Terminating,
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Entry {
    /// The object's API version.
    pub api_version: String,
    /// The object's kind.
    pub kind: String,
    /// The object's namespace, if it has one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    /// The object's name.
    pub name: String,
    /// The object's UID. Absent while it is about to be created.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    /// A digest of the manifest that was applied. A Secret's leaves out the values.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub digest: String,
    /// A digest of the fields that the set owned after that. Whoever changes one takes it away.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub fields: String,
    /// For a Job with a TTL: the earliest that the TTL can remove it. If it is gone before, somebody deleted it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_from: Option<Time>,
    /// The object's wave, unless that is 0. Higher waves are deleted first.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub wave: Option<i32>,
    /// It is a hook, so it is not repaired, and counts toward Ready only while it is awaited.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub hook: bool,
    /// It has left the set, and is yet to be pruned.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub obsolete: bool,
    /// Ready, Progressing, Failed, Suspended, Terminating or Unknown.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub state: Option<State>,
    /// The rule that gave the state.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub rule: String,
    /// What the rule saw.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// How the object differs from its manifest, and who changed it, while that is not repaired.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub drift: String,
}

/// An object's identity. It leaves out the version, since one object can be read in several.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub group: String,
    pub kind: String,
    pub namespace: String,
    pub name: String,
}

impl std::fmt::Display for Key {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}{}{}", self.kind, self.namespace, if self.namespace.is_empty() { "" } else { "/" }, self.name)
    }
}

impl Entry {
    /// Whether the set is ready only while this object is.
    pub fn counts_toward_ready(&self) -> bool {
        !self.hook && !self.obsolete
    }

    pub fn key(&self) -> Key {
        let group = self.api_version.split_once('/').map_or("", |(group, _)| group).into();
        Key { group, kind: self.kind.clone(), namespace: self.namespace.clone(), name: self.name.clone() }
    }
}
