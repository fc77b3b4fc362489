//! Admission steps.

mod certificates;
mod controller;
mod differential;
mod initializers;
mod safety;
