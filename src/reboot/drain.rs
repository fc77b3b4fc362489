//! How each pod leaves a node. Pure.
//!
//! [`filter`] says whether a pod stays, must go, or blocks the drain. [`strategy`] chooses between eviction and surge.

pub mod deferral;
pub mod filter;
pub mod owners;
pub mod strategy;
pub mod workloads;
