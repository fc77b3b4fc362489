//! Keelson's custom resources and marks. What these types store is a contract: add fields, never rename them.

// Clippy takes the repeated keys of kube's printer columns for a mistake.
#![allow(clippy::duplicated_attributes)]

pub mod admission_step;
pub mod bundle;
pub mod cloud_provider;
pub mod inventory;
pub mod marks;
pub mod node_agent;
pub mod node_reboot;
pub mod notification;
pub mod peers;
pub mod readiness_rule;
pub mod reboot_gates;
pub mod reboot_ledger;
pub mod reboot_policy;
#[cfg(test)]
mod schema;
pub mod values;

pub use admission_step::AdmissionStep;
pub use bundle::Bundle;
pub use cloud_provider::CloudProvider;
pub use node_agent::NodeAgent;
pub use node_reboot::NodeReboot;
pub use readiness_rule::ReadinessRule;
pub use reboot_ledger::RebootLedger;
pub use reboot_policy::RebootPolicy;

pub const GROUP: &str = "keelson.dev";
/// Where `deploy/` installs the controllers.
pub const NAMESPACE: &str = "keelson-system";
