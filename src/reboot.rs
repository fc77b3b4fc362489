//! Drains and reboots nodes.
//!
//! Two pure decisions do the thinking. [`schedule`] looks at the whole fleet and hands out slots. [`turn`] looks at one
//! node and names its next write, with [`drain`] saying how each pod leaves. [`controller`] feeds both, and carries out
//! what they say.

pub mod commands;
pub mod compat;
pub mod controller;
pub mod drain;
pub mod model;
pub mod schedule;
#[cfg(test)]
mod sim;
pub mod turn;

#[cfg(test)]
mod fixtures;
