//! A set's history, and how far its latest change has come. Both are stored beside the inventory.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One version of a set's manifests.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct Revision {
    /// It counts up from 1.
    pub number: u32,
    /// Progressing, Applied (and not awaited), Ready or Failed.
    pub state: RevisionState,
    /// Why it failed.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub message: String,
    /// When it was first applied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub started_at: Option<Time>,
    /// The user who applied it with the command.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub applied_by: String,
    /// For a rollback: the revision whose manifests it restores.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restores: Option<u32>,
    /// Of the Secret that keeps its manifests, if there is one.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub checksum: String,
    /// Why its manifests could not be kept.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub not_kept: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum RevisionState {
    #[default]
    Progressing,
    Applied,
    Ready,
    Failed,
}

/// What is being done to a set. It decides which hooks run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum SetOperation {
    Install,
    #[default]
    Upgrade,
    Rollback,
    Delete,
}

/// How far the latest operation has come, so that another process can go on with it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct SetProgress {
    /// Random. The hooks of this operation carry it.
    pub id: String,
    /// Install, Upgrade, Rollback or Delete.
    pub operation: SetOperation,
    /// A digest of the manifests, without the values of Secrets.
    pub digest: String,
    /// For a Bundle, the generation and the versions of the sources that asked for it. For the command, digests of its folders.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub requested_by: String,
    /// How many of its waves and hooks are done.
    pub completed_steps: u32,
    /// Every object has been written, and every hook has run.
    pub written: bool,
    /// What left the set has been pruned, too.
    pub finished: bool,
    /// How a hook failed. It does not run again until the spec or a source changes.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub hook_failure: String,
    /// The manifests have hooks that run when the set is deleted.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_delete_hooks: bool,
}
