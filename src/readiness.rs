//! Says whether an object is ready, from the main object alone. Pure: an object in, a verdict out.

pub mod workloads;
