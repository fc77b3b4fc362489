//! Drains and reboots nodes.
//!
//! Two pure decisions do the thinking. [`queue`] looks at the whole [`fleet`] and hands out slots; [`turn`] looks at
//! one node and names its next write. [`controller`] and `worker` only feed them and carry out what they say.

mod calendar;
pub mod cleanup;
pub mod controller;
mod eviction;
pub mod fleet;
pub mod holds;
pub mod intake;
pub mod metrics;
mod notices;
pub mod objects;
mod observer;
mod owners;
mod pods;
pub mod policy;
pub mod prerequisites;
pub mod queue;
pub mod reasons;
pub mod summary;
pub mod turn;
pub mod watches;
mod worker;
mod writes;

#[cfg(test)]
mod fixtures;
