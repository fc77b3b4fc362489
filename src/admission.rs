//! Webhooks and initializers, in a declared order.
//!
//! The API server calls one webhook, which every replica serves: [`chain`] runs the matching steps and returns one
//! patch. The leader keeps the registration, the certificates and the steps' statuses, and releases or deletes held objects.

mod ca_bundles;
mod chain;
pub mod cleanup;
mod client;
pub mod controller;
mod defaults;
mod error;
mod handshakes;
pub mod initializers;
mod match_conditions;
pub mod matching;
pub mod metrics;
mod ordering;
mod patch;
pub mod plan;
mod reap_action;
mod reaper;
mod reason;
mod registration;
mod reinvocation;
pub mod replica;
mod response;
pub mod review;
pub mod server;
mod status;

/// Of the registration, the Service, the ClusterRole, the account and the Lease.
pub const NAME: &str = "keelson-admission";
