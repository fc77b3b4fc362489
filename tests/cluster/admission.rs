//! Admission steps.

mod certificates;
mod controller;
mod initializers;
mod safety;
