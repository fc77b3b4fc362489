//! Surge for other drainers' evictions, through a validating webhook that fails open. It needs no custom resource.
//!
//! Every replica answers: from [`summaries`] where they settle it, or else from the live reads of [`examine`], which
//! write a [`request`] on a pod that needs a surge. Only the leader acts on requests, in one [`worker`] per workload.

mod answer;
pub mod cleanup;
pub mod controller;
mod events;
mod examine;
#[cfg(test)]
mod fixtures;
pub mod metrics;
pub mod plan;
pub mod registration;
pub mod replica;
mod request;
mod review;
pub mod server;
mod step;
mod summaries;
mod vetoes;
mod worker;

/// Of the registration, the Service, the ClusterRole, the account and the Lease.
pub const NAME: &str = "keelson-surge";
pub const DEFAULT_TIMEOUT: &str = "3m";
