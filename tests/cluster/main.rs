//! The product, as processes with its shipped accounts, against a real control plane. Only kubelets are simulated.

mod agent;
mod apply;
mod budget;
mod bundle;
mod bundle_rights;
mod commands;
mod drain;
mod fence;
mod files;
mod install;
mod leadership;
mod once;
mod policy;
mod proof;
mod roll;
mod support;
mod tidy;
mod waiting;
