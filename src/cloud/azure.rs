//! Azure, through its Resource Manager (ARM).
//!
//! A provider owns one public and one internal Standard balancer, each with a pool of node addresses. It never writes
//! to a network interface, a scale set, or another controller's balancer. Resources stay JSON, so that a
//! read-modify-write keeps the fields that others set.

mod address;
mod annotations;
mod arm;
mod auth;
mod balancer;
mod client;
mod config;
mod error;
mod location;
mod names;
mod operation;
mod pool;
mod probe;
mod resource;
mod security;
mod sync;
mod zones;

pub use self::client::Azure;
