//! The state of one object during a run.

use serde_json::Value;

use super::results::ObjectAction;
use crate::bundle::{
    desired::{ApplyProblem, Desired},
    plan::NeededChange,
    set_id::SetId,
};

pub struct RunItem {
    pub desired: Desired,
    pub live: Option<Value>,
    pub change: NeededChange,
    pub taken_from: Option<SetId>,
    pub autoscaled: bool,
    /// The server has accepted it in a dry run.
    pub checked: bool,
    /// `None` while it still has to be written.
    pub result: Option<Result<(ObjectAction, Option<Value>), ApplyProblem>>,
}

impl RunItem {
    pub fn is_pending(&self) -> bool {
        self.result.is_none()
    }

    pub fn has_failed(&self) -> bool {
        matches!(self.result, Some(Err(_)))
    }
}
