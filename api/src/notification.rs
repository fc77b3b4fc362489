use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// In the operator's namespace.
pub const SECRET: &str = "keelson-notify";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Notification {
    /// The key that holds the URL, in the Secret keelson-notify of the operator's namespace.
    #[serde(default = "url")]
    #[schemars(length(min = 1, max = 253))]
    pub secret_key: String,
    /// JSON, or Slack for an incoming webhook.
    #[serde(default)]
    pub format: Format,
    /// Any of Started, Finished, Aborted, Failed and Halted. Absent: all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(min = 1, max = 5))]
    pub events: Vec<Occasion>,
}

fn url() -> String {
    "url".into()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Format {
    #[default]
    #[serde(rename = "JSON")]
    Json,
    Slack,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub enum Occasion {
    Started,
    Finished,
    Aborted,
    Failed,
    Halted,
}
