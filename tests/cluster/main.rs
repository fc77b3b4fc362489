//! The product, as processes with its shipped accounts, against a real control plane. Kubelets and Azure are simulated.

mod agent;
mod apply;
mod azure_simulator;
mod azure_subscription;
mod budget;
mod bundle;
mod bundle_rights;
mod cloud;
mod cloud_errors;
mod cloud_faults;
mod cloud_reports;
mod cloud_sign_in;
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
