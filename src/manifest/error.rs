//! Why an input cannot be parsed. No message quotes the input, which may hold secrets.

use super::limits::{DEEPEST, MOST_OBJECT_BYTES, MOST_OBJECTS, Size};

/// A line, and what is wrong there.
pub type LineError = (usize, ParseError);

#[derive(Debug, thiserror::Error)]
pub enum ParseError {
    #[error("this is not {0}; save the file as UTF-8")]
    Encoding(&'static str),
    #[error("this holds a NUL byte, as binary files and UTF-16 without a byte order mark do; save the file as UTF-8")]
    Nul,
    #[error("this is not valid JSON: {0}")]
    Json(serde_json::Error),
    #[error("this is not valid JSON: a number is out of range, or an escape is half of a surrogate pair")]
    JsonScalar,
    #[error("this is not valid YAML: {0}")]
    Yaml(String),
    #[error("it nests deeper than the limit of {DEEPEST} levels")]
    TooDeep,
    #[error("its aliases expand past the limit of {0}")]
    AliasesTooLarge(Size),
    #[error("the input is larger than the limit of {0}; split it into sets")]
    InputTooLarge(Size),
    #[error("as JSON, the objects are larger than the limit of {0}; split them into sets")]
    ObjectsTooLarge(Size),
    #[error("there are more objects than the limit of {MOST_OBJECTS}; split them into sets")]
    TooManyObjects,
    #[error(
        "this object is larger than the API server's limit of {}, as JSON with any aliases expanded; split it",
        Size(MOST_OBJECT_BYTES)
    )]
    ObjectTooLarge,
    #[error("this alias has no finished anchor before it; if it is meant as text, put it in quotes")]
    UnknownAlias,
    #[error("a key must be text; if this is a template, render it first")]
    KeyNotText,
    #[error("`<<` takes a map or a list of maps")]
    InvalidMerge,
    #[error("!!binary takes base64")]
    InvalidBinary,
    #[error("JSON has no infinity and no NaN; put the value in quotes")]
    NotFinite,
}

#[derive(Debug, thiserror::Error)]
pub enum SettingsError {
    #[error("line {0}: {1}")]
    Parse(usize, ParseError),
    #[error("it is empty")]
    Empty,
    #[error("it must hold one map of keys and values")]
    NotOneMap,
}
