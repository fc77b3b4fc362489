//! Bundles, and the commands that share their engine.

mod apply;
mod concurrent;
mod controller;
mod differential;
mod fields;
mod helm;
mod limits;
mod order;
mod revisions;
mod rights;
mod support;
mod watch_budget;
