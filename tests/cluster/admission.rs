//! Admission steps.

mod controller;
mod initializers;
mod safety;
