//! Drains and reboots nodes.
//!
//! Two pure decisions do the thinking. [`queue`] looks at the whole [`fleet`] and hands out slots; [`turn`] looks at
//! one node and names its next write. [`controller`] and `worker` only feed them and carry out what they say.

pub mod agenda;
mod calendar;
pub mod census;
pub mod checkup;
pub mod cleanup;
mod contention;
pub mod controller;
pub mod eviction;
mod exits;
pub mod fleet;
pub mod forecast;
mod gatekeeper;
mod gates;
pub mod holds;
pub mod intake;
mod jobs;
mod kin;
pub mod marking;
pub mod metrics;
mod mirror;
mod news;
mod notices;
pub mod notifier;
pub mod objects;
mod observer;
pub mod owners;
pub mod patches;
mod pdb_message;
pub mod placement;
mod pod;
mod pods;
pub mod policy;
pub mod prerequisites;
pub mod queue;
pub mod quorum;
pub mod reasons;
pub mod records;
pub mod rivals;
mod room;
pub mod roster;
mod steering;
pub mod summary;
pub mod surge;
mod tally;
pub mod turn;
pub mod watches;
mod worker;
mod workload_reader;
mod writes;

#[cfg(test)]
mod fixtures;
