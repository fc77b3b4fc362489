//! What a run did.

use std::collections::BTreeSet;

use keelson_api::inventory::Key;

use crate::{
    bundle::{plan::WhyKept, problem::ApplyProblem, set_state::SetState},
    cluster::{ResourceRef, discovery::Kind},
    json::JsonText,
};

#[derive(Clone, Debug, PartialEq)]
pub enum ObjectAction {
    Created,
    Configured,
    /// Deleted and made again.
    Replaced,
    /// It is to be made again, and the old one has not gone yet.
    Terminating,
    Unchanged,
    /// A Job that its TTL has removed.
    Finished,
    Repaired(String),
    /// Changed by someone else, and not repaired.
    Drifted(String),
    Pruned,
    /// A hook that asked for it.
    HookDeleted,
    Kept(WhyKept),
}

impl ObjectAction {
    pub fn is_change(&self) -> bool {
        !matches!(self, Self::Unchanged | Self::Finished)
    }
}

pub struct ObjectResult {
    pub key: Key,
    pub kind: Kind,
    pub action: ObjectAction,
    /// Only in a dry run.
    pub before: Option<JsonText>,
    pub after: Option<JsonText>,
}

/// What must happen before the next run can go further.
#[derive(Clone, Debug)]
pub enum Waiting {
    Step(AwaitedStep),
    /// These have been deleted, and must be gone.
    Gone(Vec<(Key, ResourceRef)>),
}

#[derive(Clone, Debug)]
pub struct AwaitedStep {
    /// For `SetState::complete_step`, once the objects are ready or the hook has succeeded.
    pub index: usize,
    pub objects: Vec<Key>,
    /// `None` for a hook.
    pub wave: Option<i32>,
    pub is_last_wave: bool,
    pub delete_on_failure: BTreeSet<Key>,
}

#[derive(Default)]
pub struct ApplyResult {
    /// The caller must save it.
    pub state: SetState,
    /// The run got past its checks, and the state is that of its manifests.
    pub is_recorded: bool,
    pub objects: Vec<ObjectResult>,
    /// Changes that are still to be made.
    pub unapplied: Vec<Key>,
    pub warnings: Vec<String>,
    pub problems: Vec<ApplyProblem>,
    pub waiting: Option<Waiting>,
}
