//! The command line, and the commands that belong to no controller.

mod check;
mod commands;
mod extremes;
mod kubeconfig;
mod proxies;
mod readiness;
mod sets;
mod terminal;
mod wait;
