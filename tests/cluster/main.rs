//! The product, as processes with its shipped accounts, against a real control plane. Only kubelets are simulated.

mod agent;
mod budget;
mod commands;
mod drain;
mod fence;
mod install;
mod leadership;
mod once;
mod policy;
mod proof;
mod roll;
mod support;
mod tidy;
