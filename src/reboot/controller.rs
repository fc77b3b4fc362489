//! Every call and watch of the reboot controller.
//!
//! [`dispatcher`] runs the schedule over the fleet, and starts a [`worker`] for each node that has a turn. A worker reads
//! its node with [`node_view`], asks `turn::next` for a step, and sends that with [`writes`].

pub mod auth_secret;
pub mod contention;
pub mod context;
pub mod dispatcher;
pub mod gate_watch;
pub mod job_watch;
pub mod live_read;
pub mod metrics;
pub mod node_view;
pub mod notice;
pub mod notifier;
pub mod other_tool_watch;
pub mod preflight;
pub mod reads;
pub mod related_pods;
pub mod silencer;
pub mod tasks;
pub mod upgrade_watch;
pub mod wakeups;
pub mod watches;
pub mod worker;
pub mod writes;
