//! Applies sets of manifests. One [`engine`] serves both `keelson apply` and the Bundle [`controller`].
//!
//! The engine reads what is there, has the server check every change, writes the inventory, applies in stages, and
//! prunes. What it does with each object is decided purely, in `plan`.

mod concurrency;
pub mod context;
pub mod controller;
pub mod desired;
pub mod diff;
mod dirty_set;
pub mod engine;
pub mod inventory_store;
mod live;
mod managed_fields;
pub mod metrics;
mod plan;
mod reason;
mod reconcile;
mod redact;
pub mod set_id;
#[cfg(test)]
mod sim;
mod sources;
mod status;
pub mod watches;
