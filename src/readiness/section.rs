//! Reads the `spec` or `status` of a built-in kind into a small struct.

use serde::Deserialize;
use serde_json::Value;

/// A section that is absent reads as empty. So does one with a field of the wrong type, which only a file can have.
pub fn read<'a, T: Deserialize<'a> + Default>(section: &'a Value) -> T {
    T::deserialize(section).unwrap_or_default()
}
