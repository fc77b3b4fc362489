//! The work behind `keelson plan`, `doctor` and `cleanup`. `cli` parses their flags and prints their results.

pub mod capacity;
pub mod cleanup;
pub mod doctor;
pub mod plan;
