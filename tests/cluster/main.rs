//! The product, as processes with its shipped accounts, against a real control plane. Kubelets and Azure are simulated.

mod admission;
mod bundle;
mod cli;
mod cloud;
mod install;
mod logs;
mod project;
mod reboot;
mod repair;
mod support;
mod surge;
