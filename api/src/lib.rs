//! Keelson's custom resources, and the labels and annotations that it reads and writes.
//!
//! What these types store is a contract: fields are added, and never renamed or removed. The crate depends on no client
//! and no runtime. As with any library on `k8s-openapi`, your program enables one of that crate's version features.
//!
//! ```
//! use keelson_api::{NodeReboot, node_reboot::NodeRebootSpec};
//!
//! let request = NodeReboot::new("kernel", NodeRebootSpec { node_name: "node-1".into(), ..Default::default() });
//! assert!(request.is_waiting());
//! ```

// Clippy takes the repeated keys of kube's printer columns for a mistake.
#![allow(clippy::duplicated_attributes)]

pub mod admission_step;
pub mod bundle;
pub mod cloud_provider;
pub mod inventory;
pub mod marks;
pub mod node_agent;
pub mod node_power;
pub mod node_reboot;
pub mod node_upgrade;
pub mod notification;
pub mod peers;
pub mod readiness_rule;
pub mod reboot_gates;
pub mod reboot_ledger;
pub mod reboot_policy;
pub mod repair;
pub mod revision;
pub mod roll;
pub mod shallow;
pub mod silence;
pub mod turn_record;
pub mod values;
pub mod workload;

pub use admission_step::AdmissionStep;
pub use bundle::Bundle;
pub use cloud_provider::CloudProvider;
pub use node_agent::NodeAgent;
pub use node_power::NodePower;
pub use node_reboot::NodeReboot;
pub use node_upgrade::NodeUpgrade;
pub use readiness_rule::ReadinessRule;
pub use reboot_ledger::RebootLedger;
pub use reboot_policy::RebootPolicy;

pub const GROUP: &str = "keelson.dev";
/// Where `deploy/` installs the controllers.
pub const NAMESPACE: &str = "keelson-system";
