//! Repairs, and the power controller. Management controllers are simulated, by the testbed and by sushy-tools.

mod brakes;
mod conditions;
mod emulator;
mod power_cycle;
mod races;
mod redfish;
mod rights;
mod support;
