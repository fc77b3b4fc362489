//! How much is read. Together these bound the memory that any input takes.

use std::fmt;

pub const MOST_BYTES: usize = 64 << 20;
pub const MOST_OBJECTS: usize = 100_000;
pub const MOST_ERRORS: usize = 1000;
/// The API server's own limit, on compact JSON.
pub const MOST_OBJECT_BYTES: usize = 3 << 20;
/// The most levels of nesting in an object.
pub const DEEPEST: usize = 100;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub input: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { input: MOST_BYTES }
    }
}

impl Limits {
    /// For all anchors and aliases.
    pub fn aliases(self) -> usize {
        self.input / 2
    }

    /// For all objects, as compact JSON.
    pub fn objects(self) -> usize {
        self.input + self.aliases()
    }
}

/// A number of bytes, in the largest unit that divides it.
#[derive(Debug)]
pub struct Size(pub usize);

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.trailing_zeros() {
            20.. => write!(f, "{} MiB", self.0 >> 20),
            10.. => write!(f, "{} KiB", self.0 >> 10),
            _ => write!(f, "{} bytes", self.0),
        }
    }
}
