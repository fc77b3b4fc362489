//! Load balancers for Services of class `keelson.dev/<provider>`, with the cloud's own errors on the Service.
//!
//! Each CloudProvider has one worker, and the worker makes one pass at a time. A pass takes every Service and node
//! at once, so a balancer has one writer and changes are batched. Only `azure` knows a cloud.

mod azure;
pub mod cleanup;
pub mod context;
pub mod controller;
mod desired;
mod error;
pub mod metrics;
pub mod objects;
mod provider;
mod provider_status;
mod reason;
mod service_status;
mod setup;
mod state;
mod status_writer;
mod worker;
