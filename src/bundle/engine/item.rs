//! The state of a run, and of each object in it.

use std::collections::BTreeSet;

use keelson_api::inventory::Key;

use super::results::ObjectAction;
use crate::bundle::{
    desired::Desired,
    live_object::LiveObject,
    order::{ApplyStage, Position, SetSchedule},
    plan::NeededChange,
    problem::ApplyProblem,
    revision_store::RevisionContent,
    set_id::SetId,
    set_state::SetState,
};

/// Objects that are written together.
pub type WriteGroup = (Position, ApplyStage);

pub struct Run {
    /// What is stored before the first write. Until then the caller's state stands.
    pub state: SetState,
    pub items: Vec<RunItem>,
    pub schedule: SetSchedule,
    /// The index of the step that this run applies up to.
    pub step: usize,
    /// What that step waits for.
    pub awaited: Vec<Key>,
    /// Hooks that ask to be deleted: now that they have served, and if the awaited one fails.
    pub spent_hooks: BTreeSet<Key>,
    pub delete_on_failure: BTreeSet<Key>,
    pub to_keep: Option<RevisionContent>,
}

pub struct RunItem {
    pub desired: Desired,
    pub live: Option<LiveObject>,
    pub change: NeededChange,
    pub position: Position,
    /// It belongs to a later step.
    pub is_deferred: bool,
    pub taken_from: Option<SetId>,
    /// The live object has to be deleted first.
    pub is_replaced: bool,
    /// The server has accepted it in a dry run.
    pub checked: bool,
    pub warnings: BTreeSet<String>,
    /// `None` while it still has to be written.
    pub result: Option<Result<(ObjectAction, Option<LiveObject>), ApplyProblem>>,
}

impl RunItem {
    pub fn is_pending(&self) -> bool {
        self.result.is_none()
    }

    /// This run is to write it.
    pub fn is_due(&self) -> bool {
        self.is_pending() && !self.is_deferred
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.result, Some(Err(_)))
    }

    pub fn awaits_deletion(&self) -> bool {
        matches!(self.result, Some(Ok((ObjectAction::Terminating, _))))
    }

    pub fn group(&self) -> WriteGroup {
        (self.position.clone(), self.desired.ordering.stage)
    }
}
