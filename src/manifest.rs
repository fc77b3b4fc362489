//! Reads manifests as kubectl does. Pure: it takes bytes, and gives every object and every error with its line.

mod bare_dash;
mod compact;
mod encoding;
mod error;
mod hints;
mod json_stream;
mod limits;
mod parsed;
mod scalar;
mod yaml;

use std::{cell::LazyCell, fmt, sync::Arc};

use serde_json::{Value, value::RawValue};

use self::{
    encoding::decode,
    error::LineError,
    hints::Hints,
    limits::{DEEPEST, Limits, MOST_ERRORS, MOST_OBJECT_BYTES, MOST_OBJECTS, Size},
    parsed::{Fields, Parsed, Receiver},
};
pub use self::{
    error::{ParseError, SettingsError},
    limits::MOST_BYTES,
    parsed::depth,
};
use crate::json::JsonText;

/// A typed list's kind and apiVersion are copied into each of its items. No real ones come near this.
const MOST_TYPE_BYTES: usize = 512;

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

#[derive(Clone, Debug, Default)]
pub struct Manifests {
    pub documents: Vec<Document>,
    /// Each begins with its location. None quotes the input, which may hold secrets.
    pub errors: Vec<String>,
    limits: Limits,
    input_bytes: usize,
    alias_bytes: usize,
    object_bytes: usize,
}

/// A typed list, as the API server sends it, leaves these out of its items.
#[derive(Clone, Copy)]
struct ItemType<'a> {
    kind: &'a RawValue,
    api_version: &'a RawValue,
}

impl Manifests {
    /// Reads at most this many bytes. Aliases may expand to half as much, and the objects, as JSON, to the sum.
    pub fn with_limit(bytes: usize) -> Self {
        Self { limits: Limits { input: bytes.min(MOST_BYTES) }, ..Self::default() }
    }

    pub fn add_error(&mut self, origin: &SourceLocation, message: impl fmt::Display) {
        match self.errors.len() {
            ..MOST_ERRORS => self.errors.push(format!("{origin}: {message}")),
            MOST_ERRORS => {
                self.errors.push(format!("{origin}: there are more errors; only the first {MOST_ERRORS} are shown"))
            }
            _ => {}
        }
    }

    /// Past a limit, nothing more is read.
    pub fn is_full(&self) -> bool {
        self.passed_limit().is_some()
    }

    fn passed_limit(&self) -> Option<ParseError> {
        match self.limits {
            Limits { input } if self.input_bytes > input => Some(ParseError::InputTooLarge(Size(input))),
            limits if self.object_bytes > limits.objects() => Some(ParseError::ObjectsTooLarge(Size(limits.objects()))),
            _ => (self.documents.len() > MOST_OBJECTS).then_some(ParseError::TooManyObjects),
        }
    }

    /// However many errors there are, since it is why the rest is not read.
    fn report_passed_limit(&mut self, source: &str) {
        self.errors.extend(self.passed_limit().map(|error| format!("{source}: {error}")));
    }

    pub fn read(&mut self, source: &str, bytes: &[u8]) {
        let source = Arc::<str>::from(source);
        let at = |line| SourceLocation { source: source.clone(), line };
        if self.is_full() {
            return;
        }
        self.input_bytes += bytes.len();
        if self.is_full() {
            return self.report_passed_limit(&source);
        }
        let text = match decode(bytes) {
            Ok(text) => text,
            Err((line, message)) => return self.add_error(&at(line), message),
        };
        let hints = LazyCell::new(|| Hints::of(&text));
        let mut alias_bytes = self.alias_bytes;
        parse(&text, self.limits, &mut alias_bytes, &mut |document| {
            match document {
                Ok(Parsed { json, line, item_lines }) => self.add_json(at(line), &json, &item_lines, None),
                Err((line, message)) => self.add_error(&at(line), format_args!("{message}{}", hints.near(line))),
            }
            !self.is_full()
        });
        self.alias_bytes = alias_bytes;
    }

    /// Adds an object, or the items of a List.
    pub fn add(&mut self, origin: SourceLocation, object: Value, item_lines: &[usize]) {
        self.add_json(origin, &object.to_string(), item_lines, None);
    }

    fn add_json(&mut self, origin: SourceLocation, json: &str, item_lines: &[usize], item_type: Option<ItemType>) {
        if json == "null" || self.is_full() {
            return;
        }
        let Some(mut fields) = parsed::fields(json) else {
            return self.add_error(
                &origin,
                "this is not a Kubernetes object; it must be a map with apiVersion, kind and metadata",
            );
        };
        let item_type = item_type.filter(|_| fields.get("kind").is_none_or(|kind| kind.get() == "null"));
        if let Some(ItemType { kind, api_version }) = item_type {
            fields.extend([("kind".into(), kind), ("apiVersion".into(), api_version)]);
        }
        let kind = text_of(&fields, "kind");
        if kind.is_empty() {
            return self.add_error(&origin, "this object has no kind; add one, or take the file out of the set");
        }
        if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return self.add_error(&origin, "its kind has a character that no kind has; use plain letters and digits");
        }
        if let Some(item_kind) = kind.strip_suffix("List").filter(|_| fields.contains_key("items") || kind == "List") {
            return self.add_items(&origin, &fields, item_kind, item_lines);
        }
        let typed = item_type.map(|_| compact::join(fields.iter().map(|(key, value)| (key.as_str(), value.get()))));
        self.add_object(origin, text_of(&fields, "apiVersion"), kind, typed.as_deref().unwrap_or(json));
    }

    fn add_items(&mut self, origin: &SourceLocation, list: &Fields, item_kind: &str, item_lines: &[usize]) {
        let field = |name| list.get(name).copied().unwrap_or(RawValue::NULL);
        let (items, api_version) = (field("items").get(), field("apiVersion"));
        if items != "null" && !items.starts_with('[') {
            return self.add_error(origin, "the items of a List must be a list");
        }
        let kind = serde_json::value::to_raw_value(item_kind).ok().filter(|_| !item_kind.is_empty());
        if kind.is_some() && item_kind.len() + api_version.get().len() > MOST_TYPE_BYTES {
            return self.add_error(origin, "this List's kind or apiVersion is longer than any real one; correct it");
        }
        let (item_type, mut lines) = (kind.as_deref().map(|kind| ItemType { kind, api_version }), item_lines.iter());
        parsed::for_each_element(items, |item| {
            let line = lines.next().copied().unwrap_or(origin.line);
            self.add_json(SourceLocation { line, ..origin.clone() }, item.get(), &[], item_type);
        });
    }

    fn add_object(&mut self, origin: SourceLocation, api_version: String, kind: String, json: &str) {
        if json.len() > MOST_OBJECT_BYTES {
            return self.add_error(&origin, ParseError::ObjectTooLarge);
        }
        if depth(json) > DEEPEST {
            return self.add_error(&origin, ParseError::TooDeep);
        }
        let object = match serde_json::from_str(json) {
            Ok(object) => object,
            Err(error) => return self.add_error(&origin, ParseError::Json(error)),
        };
        let source = origin.source.clone();
        self.object_bytes += json.len() + api_version.len() + kind.len();
        self.documents.push(Document { origin, api_version, kind, object, confidential: false });
        self.report_passed_limit(&source);
    }
}

/// Empty if the field is absent or is not text.
fn text_of(fields: &Fields, name: &str) -> String {
    fields.get(name).and_then(|value| serde_json::from_str(value.get()).ok()).unwrap_or_default()
}

fn parse(text: &str, limits: Limits, alias_bytes: &mut usize, receive: Receiver) {
    if !json_stream::read(text, limits, receive) {
        yaml::read(text, limits, alias_bytes, receive);
    }
}

/// A configuration file: one map, in JSON or YAML. An error names its line, and quotes nothing.
pub fn settings(bytes: &[u8]) -> Result<serde_json::Map<String, Value>, SettingsError> {
    let at = |(line, error): LineError| SettingsError::Parse(line, error);
    let (mut values, mut failure) = (Vec::new(), None);
    parse(&decode(bytes).map_err(at)?, Limits::default(), &mut 0, &mut |document| {
        match document {
            Ok(Parsed { json, .. }) => values.extend((json != "null" && values.len() < 2).then_some(json)),
            Err(error) => failure = Some(at(error)),
        }
        failure.is_none()
    });
    match (failure, values.as_slice()) {
        (Some(failure), _) => Err(failure),
        (None, []) => Err(SettingsError::Empty),
        (None, [json]) => serde_json::from_str(json).map_err(|_| SettingsError::NotOneMap),
        (None, _) => Err(SettingsError::NotOneMap),
    }
}

#[cfg(test)]
mod long_runs;
#[cfg(test)]
mod tests;
