//! Other reboot tools: the ones to wait for, and the annotations of theirs that Keelson serves. Pure.

pub mod flatcar;
pub mod other_tools;
