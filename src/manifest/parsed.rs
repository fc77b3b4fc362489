//! A parsed document, before it is known to be a Kubernetes object.

use serde_json::Value;

/// The most levels of nesting in an object.
pub const DEEPEST: usize = 100;

/// A value, its line, and the lines of its `items`.
pub struct Parsed {
    pub value: Value,
    pub line: usize,
    pub item_lines: Vec<usize>,
}

pub fn depth(value: &Value) -> usize {
    match value {
        Value::Array(list) => 1 + list.iter().map(depth).max().unwrap_or(0),
        Value::Object(map) => 1 + map.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
