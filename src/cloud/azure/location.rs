//! Where in Azure a provider's resources go.

use std::collections::BTreeMap;

#[derive(Clone, Default)]
pub struct AzureLocation {
    pub subscription: String,
    pub location: String,
    pub group: String,
    pub balancer_group: String,
    /// Group and name.
    pub network: (String, String),
    pub subnet: Option<String>,
    /// Group and name.
    pub security_group: Option<(String, String)>,
    pub tags: BTreeMap<String, String>,
}
