//! Which node goes next, and why the others wait. Pure.
//!
//! A [`pass`] looks at the whole [`fleet`]. [`queue`] hands out slots to the nodes that [`blockers`] and [`limits`] let
//! through, and [`actions`] collects the writes that follow.

pub mod actions;
pub mod blockers;
pub mod canary;
pub mod estimate;
pub mod events;
pub mod fleet;
pub mod gates;
pub mod health;
pub mod housekeeping;
pub mod idle_nodes;
pub mod limits;
pub mod needs;
pub mod notice;
pub mod pass;
pub mod pdb_usage;
pub mod policy_status;
pub mod queue;
pub mod repair;
mod repair_requests;
pub mod roll_order;
pub mod silences;
pub mod soft_taint;
pub mod tasks;
pub mod upgrade_status;
