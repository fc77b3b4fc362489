//! The command line, and the commands that belong to no controller.

mod check;
mod commands;
mod readiness;
mod sets;
mod terminal;
mod wait;
