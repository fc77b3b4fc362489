//! JSON that others wrote. It is read leniently: what is absent, or of another type, reads as empty.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// A value that is held as its text. Parsed, one with many small maps takes up to ninety times the memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(transparent)]
pub struct JsonText(Arc<RawValue>);

impl JsonText {
    pub fn of(value: &Value) -> Self {
        Self(serde_json::value::to_raw_value(value).unwrap_or_default().into())
    }

    /// What nests too deep to parse reads as null, and the metadata and status beside it are kept.
    pub fn parsed(&self) -> Value {
        let shallow = |_| keelson_api::shallow::read(&mut serde_json::Deserializer::from_str(self.as_str()));
        serde_json::from_str(self.as_str()).or_else(|error| shallow(error).map(|(value, _)| value)).unwrap_or_default()
    }

    pub fn as_str(&self) -> &str {
        self.0.get()
    }
}
