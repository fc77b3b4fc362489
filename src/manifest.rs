//! Reads manifests as kubectl does. Pure: it takes bytes, and gives every object and every error with its line.

mod encoding;
mod error;
mod json_stream;
mod parsed;
mod scalar;
mod yaml;

use std::{fmt, sync::Arc};

use serde_json::Value;

pub use self::error::SettingsError;
use self::{
    encoding::decode,
    error::{LineError, ParseError},
    parsed::{DEEPEST, Parsed, depth},
};
use crate::json::{JsonText, text};

pub const MOST_BYTES: usize = 64 << 20;
const MOST_OBJECTS: usize = 100_000;

/// Where an object or an error is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SourceLocation {
    pub source: Arc<str>,
    /// From 1. Zero where lines mean nothing.
    pub line: usize,
}

impl fmt::Display for SourceLocation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(&self.source) } else { write!(f, "{}:{}", self.source, self.line) }
    }
}

#[derive(Clone, Debug)]
pub struct Document {
    pub origin: SourceLocation,
    /// Empty if the object has none.
    pub api_version: String,
    pub kind: String,
    /// A map.
    pub object: JsonText,
    /// It came out of a Secret, so none of its values may be shown.
    pub confidential: bool,
}

#[derive(Debug, Default)]
pub struct Manifests {
    pub documents: Vec<Document>,
    /// Each begins with its location. None quotes the input, which may hold secrets.
    pub errors: Vec<String>,
    bytes: usize,
    aliases: yaml::AliasBudget,
}

impl Manifests {
    pub fn add_error(&mut self, origin: &SourceLocation, message: impl fmt::Display) {
        self.errors.push(format!("{origin}: {message}"));
    }

    /// Past a limit, nothing more is read.
    pub fn is_full(&self) -> bool {
        self.bytes > MOST_BYTES || self.documents.len() > MOST_OBJECTS
    }

    pub fn read(&mut self, source: &str, bytes: &[u8]) {
        let source = Arc::<str>::from(source);
        let at = |line| SourceLocation { source: source.clone(), line };
        if self.is_full() {
            return;
        }
        self.bytes += bytes.len();
        if self.is_full() {
            return self.add_error(
                &at(0),
                format_args!("the input is larger than the limit of {} MiB; split it into sets", MOST_BYTES >> 20),
            );
        }
        let text = match decode(bytes) {
            Ok(text) => text,
            Err((line, message)) => return self.add_error(&at(line), message),
        };
        let has_no_break_space = text.len() < 1 << 20 && text.contains('\u{a0}');
        let mut aliases = std::mem::take(&mut self.aliases);
        let parsed: Box<dyn Iterator<Item = _>> = match json_stream::documents(&text) {
            Some(values) => Box::new(values.into_iter()),
            None => Box::new(yaml::documents(&text, &mut aliases)),
        };
        for document in parsed {
            match document {
                Ok(Parsed { value, line, item_lines }) => self.add(at(line), value, &item_lines),
                Err((line, message))
                    if has_no_break_space
                        && text.lines().skip(line.saturating_sub(2)).take(2).any(|line| line.contains('\u{a0}')) =>
                {
                    self.add_error(&at(line), format_args!("{message}; retype the no-break space here as a plain one"));
                }
                Err((line, message)) => self.add_error(&at(line), message),
            }
            if self.is_full() {
                return self.add_error(
                    &at(0),
                    format_args!("there are more objects than the limit of {MOST_OBJECTS}; split them into sets"),
                );
            }
        }
        self.aliases = aliases;
    }

    /// Adds an object, or the items of a List.
    pub fn add(&mut self, origin: SourceLocation, mut object: Value, item_lines: &[usize]) {
        if object.is_null() {
            return;
        }
        if !object.is_object() {
            return self.add_error(
                &origin,
                "this is not a Kubernetes object; it must be a map with apiVersion, kind and metadata",
            );
        }
        let Some(kind) = object["kind"].as_str().filter(|kind| !kind.is_empty()).map(String::from) else {
            return self.add_error(&origin, "this object has no kind; add one, or take the file out of the set");
        };
        if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return self.add_error(&origin, "its kind has a character that no kind has; use plain letters and digits");
        }
        let Some(item_kind) = kind.strip_suffix("List").filter(|_| object.get("items").is_some() || kind == "List")
        else {
            if depth(&object) > DEEPEST {
                return self.add_error(&origin, ParseError::TooDeep);
            }
            let (api_version, object) = (text(&object["apiVersion"]).to_owned(), JsonText::of(&object));
            return self.documents.push(Document { origin, api_version, kind, object, confidential: false });
        };
        let items = match object["items"].take() {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            _ => return self.add_error(&origin, "the items of a List must be a list"),
        };
        for (index, mut item) in items.into_iter().enumerate() {
            // A typed list, as the API server sends it, leaves these out of its items.
            if item.is_object() && item["kind"].is_null() && !item_kind.is_empty() {
                (item["kind"], item["apiVersion"]) = (item_kind.into(), object["apiVersion"].clone());
            }
            self.add(
                SourceLocation { line: item_lines.get(index).copied().unwrap_or(origin.line), ..origin.clone() },
                item,
                &[],
            );
        }
    }
}

/// A configuration file: one map, in JSON or YAML. An error names its line, and quotes nothing.
pub fn settings(bytes: &[u8]) -> Result<serde_json::Map<String, Value>, SettingsError> {
    let at = |(line, error): LineError| SettingsError::Parse(line, error);
    let (text, mut aliases) = (decode(bytes).map_err(at)?, yaml::AliasBudget::default());
    let documents = json_stream::documents(&text).unwrap_or_else(|| yaml::documents(&text, &mut aliases).collect());
    let documents: Vec<Parsed> = documents.into_iter().collect::<Result<_, _>>().map_err(at)?;
    let mut values = documents.into_iter().map(|document| document.value).filter(|value| !value.is_null());
    match (values.next(), values.next()) {
        (Some(Value::Object(settings)), None) => Ok(settings),
        (None, _) => Err(SettingsError::Empty),
        _ => Err(SettingsError::NotOneMap),
    }
}

#[cfg(test)]
mod tests;
