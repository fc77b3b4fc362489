//! Why an input cannot be parsed. No message quotes the input, which may hold secrets.

use super::parsed::DEEPEST;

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
    #[error("this is not valid YAML: {0}")]
    Yaml(String),
    #[error("it nests deeper than the limit of {DEEPEST} levels")]
    TooDeep,
    #[error("its aliases expand past the limit of {mebibytes} MiB")]
    AliasesTooLarge { mebibytes: usize },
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
