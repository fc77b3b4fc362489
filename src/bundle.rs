//! Applies sets of manifests. One [`engine`] serves both `keelson apply` and the Bundle [`controller`].
//!
//! The engine reads what is there, has the server check every change, writes the inventory, applies up to the
//! next wave or hook, and prunes. It never waits: its caller does, and runs it again. `order` and `plan` decide, purely.

mod adoption;
mod body;
mod concurrency;
pub mod context;
pub mod controller;
pub mod desired;
pub mod diff;
mod dirty_set;
pub mod engine;
pub mod hook;
pub mod inventory_store;
mod live;
mod live_object;
mod managed_fields;
mod merge;
pub mod metrics;
mod order;
mod plan;
mod pod_template;
pub mod problem;
mod reason;
mod reconcile;
mod redact;
mod refusal;
mod restart;
pub mod revision_store;
pub mod set_id;
pub mod set_state;
#[cfg(test)]
mod sim;
pub mod sources;
mod status;
mod status_size;
pub mod watches;
