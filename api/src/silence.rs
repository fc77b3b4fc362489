use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// In a matcher's value, this stands for the node's name.
pub const NODE_VARIABLE: &str = "$(NODE)";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Silence {
    /// Where Alertmanager is, without /api/v2.
    #[schemars(length(min = 1, max = 512))]
    pub url: String,
    /// An alert is silenced if all of these match it.
    #[schemars(length(min = 1, max = 16))]
    pub matchers: Vec<Matcher>,
    /// A Secret in the operator's namespace, with any of token, username, password, ca.crt, tls.crt, tls.key and tenant.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub auth_secret: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Matcher {
    /// The name of an alert's label.
    #[schemars(length(min = 1, max = 128))]
    pub name: String,
    /// Its value, in which $(NODE) stands for the node's name.
    #[schemars(length(max = 512))]
    pub value: String,
    /// The value is a regular expression, which must match the whole label.
    #[serde(default)]
    pub is_regex: bool,
    /// With false, the label must not match.
    #[serde(default = "yes")]
    pub is_equal: bool,
}

fn yes() -> bool {
    true
}
