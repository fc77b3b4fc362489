//! Webhooks and initializers, in a declared order.
//!
//! The API server calls one webhook, which every replica serves: [`chain`] runs the matching steps and returns one
//! patch. The leader keeps the registration, the certificates and the steps' statuses, and reaps what initializers hold.

mod authority;
mod caller;
mod chain;
pub mod cleanup;
pub mod controller;
mod holds;
pub mod matching;
pub mod metrics;
mod order;
pub mod plan;
mod reaper;
mod registration;
pub mod replica;
mod review;
pub mod server;
mod statuses;

pub use holds::exemption as initializer_exemption;

/// Of the registration, the Service, the ClusterRole, the account and the Lease.
pub const NAME: &str = "keelson-admission";
