//! The API server, as every feature uses it: calls, watches, the Lease, Events and conditions.

pub mod access_review;
pub mod answer;
pub mod backoff;
pub mod cache;
pub mod client;
pub mod conditions;
pub mod connect;
pub mod discovery;
pub mod error;
pub mod events;
pub mod lease;
pub mod meta;
pub mod metrics;
pub mod rate_limit;
pub mod readiness_check;
pub mod request;
pub mod resource_ref;
pub mod root_cause;
pub mod throttling;
pub mod webhook;
pub mod write;

pub use self::{client::Cluster, error::ApiError, resource_ref::ResourceRef};

/// Sixteen random hex digits.
pub fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
