//! Load balancers, against the simulated Azure.

mod auth;
mod azure_simulator;
mod azure_subscription;
mod controller;
mod errors;
mod faults;
mod probes;
mod regressions;
mod rights;
mod zones;
