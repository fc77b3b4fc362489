//! Switches machines off and on, and takes a dead node out of service while its machine is off.
//!
//! [`cycle`] decides, purely. A [`worker`] for each NodePower reads, asks it for a step, and takes that step through an
//! [`executor`]. The reboot controller only orders a cycle, and waits for it.

pub mod caches;
pub mod controller;
pub mod cycle;
pub mod executor;
pub mod node;
mod redfish;
mod redfish_system;
pub mod status;
pub mod uuid;
pub mod view;
mod worker;
