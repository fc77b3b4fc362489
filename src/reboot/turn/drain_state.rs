//! How far a drain has come.

use std::time::Duration;

use keelson_api::node_reboot::{BlockedPod, Refusal};

use super::step::Step;
use crate::reboot::model::reasons::Reason;

/// What still keeps the node from being empty.
pub struct DrainWait {
    pub reason: Reason,
    pub message: String,
    pub blocked: Vec<BlockedPod>,
    pub retry: Option<Duration>,
    /// `None` keeps those on record.
    pub refusals: Option<Vec<Refusal>>,
}

impl DrainWait {
    pub fn new(reason: Reason, message: String) -> Self {
        Self { reason, message, blocked: Vec::new(), retry: None, refusals: None }
    }
}

pub enum DrainState {
    Act(Step),
    Waiting(DrainWait),
    Empty,
}
