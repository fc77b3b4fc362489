//! What both ways of listing and watching have in common.

use std::time::Duration;

use kube::runtime::watcher::Event;

use super::raw::Raw;
use crate::cluster::error::{ApiError, ErrorKind};

pub const PAGE_SIZE: u32 = 100;
pub const PAGE_DEADLINE: Duration = Duration::from_secs(60);
/// Also the longest that a silently dead connection goes unnoticed.
pub const WATCH_SECONDS: u32 = 120;

/// The verb that failed, and why.
pub type Failure = (&'static str, ErrorKind);

pub trait Sink: Send {
    /// Fails if the budget is passed.
    fn event(&mut self, event: Event<Raw>) -> Result<(), ErrorKind>;

    fn failure(&mut self, error: ApiError);
}
