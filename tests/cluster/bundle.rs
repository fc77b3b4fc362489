//! Bundles, and the commands that share their engine.

mod apply;
mod controller;
mod rights;
mod watch_budget;
