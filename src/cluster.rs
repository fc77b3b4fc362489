//! Plumbing that every feature shares: calls, watches, the Lease, Events and conditions.

pub mod backoff;
pub mod cache;
pub mod cause;
pub mod client;
pub mod conditions;
pub mod connect;
pub mod discovery;
pub mod error;
pub mod events;
pub mod http;
pub mod judge;
pub mod lease;
pub mod metrics;
pub mod ration;
pub mod rights;
pub mod stored;
pub mod target;
pub mod trust;
pub mod write;

pub use client::Cluster;
pub use error::ApiError;
pub use target::Target;

/// Sixteen random hex digits.
pub fn random_id() -> String {
    format!("{:016x}", fastrand::u64(..))
}
