//! The commands that work on sets of manifests.

pub mod apply;
mod args;
pub mod delete;
pub mod diff;
mod diff_bundle;
pub mod list;
mod partial_input;
mod report;
pub mod revisions;
mod rollout;
mod stored;
pub mod wait;
