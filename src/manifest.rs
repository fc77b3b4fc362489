//! Reads manifests as kubectl does. Pure: bytes in; objects, each with its place, and every fault, out.

mod scalar;
mod yaml;

use std::{fmt, sync::Arc};

use serde_json::Value;

pub const MOST_BYTES: usize = 64 << 20;
const MOST_OBJECTS: usize = 100_000;
const DEEPEST: usize = 100;

/// Where an object or a fault is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Origin {
    pub source: Arc<str>,
    /// From 1. Zero where lines mean nothing.
    pub line: usize,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 { f.write_str(&self.source) } else { write!(f, "{}:{}", self.source, self.line) }
    }
}

#[derive(Clone, Debug)]
pub struct Document {
    pub origin: Origin,
    /// A map with a kind.
    pub object: Value,
    /// It came out of a Secret, so none of its values may be shown.
    pub confidential: bool,
}

#[derive(Debug, Default)]
pub struct Manifests {
    pub documents: Vec<Document>,
    /// Each begins with its place. None quotes the input, which may hold secrets.
    pub faults: Vec<String>,
    bytes: usize,
    aliases: yaml::AliasBudget,
}

/// A parsed document, its line, and the lines of its `items`.
struct Parsed {
    value: Value,
    line: usize,
    item_lines: Vec<usize>,
}

/// A line, and what is wrong there.
type Fault = (usize, String);

impl Manifests {
    pub fn fault(&mut self, origin: &Origin, message: impl fmt::Display) {
        self.faults.push(format!("{origin}: {message}"));
    }

    /// Past a limit, nothing more is read.
    pub fn is_full(&self) -> bool {
        self.bytes > MOST_BYTES || self.documents.len() > MOST_OBJECTS
    }

    pub fn read(&mut self, source: &str, bytes: &[u8]) {
        let source = Arc::<str>::from(source);
        let at = |line| Origin { source: source.clone(), line };
        if self.is_full() {
            return;
        }
        self.bytes += bytes.len();
        if self.is_full() {
            return self.fault(
                &at(0),
                format_args!("the input is larger than the limit of {} MiB; split it into sets", MOST_BYTES >> 20),
            );
        }
        let text = match decode(bytes) {
            Ok(text) => text,
            Err((line, message)) => return self.fault(&at(line), message),
        };
        let has_odd_spaces = text.len() < 1 << 20 && text.contains('\u{a0}');
        let mut aliases = std::mem::take(&mut self.aliases);
        let parsed: Box<dyn Iterator<Item = _>> = match json_stream(&text) {
            Some(values) => Box::new(values.into_iter()),
            None => Box::new(yaml::documents(&text, &mut aliases)),
        };
        for document in parsed {
            match document {
                Ok(Parsed { value, line, item_lines }) => self.add(at(line), value, &item_lines),
                Err((line, message))
                    if has_odd_spaces
                        && text.lines().skip(line.saturating_sub(2)).take(2).any(|line| line.contains('\u{a0}')) =>
                {
                    self.fault(&at(line), format_args!("{message}; retype the no-break space here as a plain one"));
                }
                Err((line, message)) => self.fault(&at(line), message),
            }
            if self.is_full() {
                return self.fault(
                    &at(0),
                    format_args!("there are more objects than the limit of {MOST_OBJECTS}; split them into sets"),
                );
            }
        }
        self.aliases = aliases;
    }

    /// Adds an object, or the items of a List.
    pub fn add(&mut self, origin: Origin, mut object: Value, item_lines: &[usize]) {
        if object.is_null() {
            return;
        }
        if !object.is_object() {
            return self.fault(
                &origin,
                "this is not a Kubernetes object; it must be a map with apiVersion, kind and metadata",
            );
        }
        let Some(kind) = object["kind"].as_str().filter(|kind| !kind.is_empty()).map(String::from) else {
            return self.fault(&origin, "this object has no kind; add one, or take the file out of the set");
        };
        if !kind.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            return self.fault(&origin, "its kind has a character that no kind has; use plain letters and digits");
        }
        let Some(item_kind) = kind.strip_suffix("List").filter(|_| object.get("items").is_some() || kind == "List")
        else {
            if depth(&object) > DEEPEST {
                return self.fault(&origin, yaml::too_deep());
            }
            return self.documents.push(Document { origin, object, confidential: false });
        };
        let items = match object["items"].take() {
            Value::Array(items) => items,
            Value::Null => Vec::new(),
            _ => return self.fault(&origin, "the items of a List must be a list"),
        };
        for (index, mut item) in items.into_iter().enumerate() {
            // A typed list, as the API server sends it, leaves these out of its items.
            if item.is_object() && item["kind"].is_null() && !item_kind.is_empty() {
                (item["kind"], item["apiVersion"]) = (item_kind.into(), object["apiVersion"].clone());
            }
            self.add(
                Origin { line: item_lines.get(index).copied().unwrap_or(origin.line), ..origin.clone() },
                item,
                &[],
            );
        }
    }
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(list) => 1 + list.iter().map(depth).max().unwrap_or(0),
        Value::Object(map) => 1 + map.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

/// A configuration file: one map, in JSON or YAML. A fault names its line, and quotes nothing.
pub fn settings(bytes: &[u8]) -> Result<serde_json::Map<String, Value>, String> {
    let at = |(line, message): Fault| if line == 0 { message } else { format!("line {line}: {message}") };
    let (text, mut aliases) = (decode(bytes).map_err(at)?, yaml::AliasBudget::default());
    let documents = json_stream(&text).unwrap_or_else(|| yaml::documents(&text, &mut aliases).collect());
    let documents: Vec<Parsed> = documents.into_iter().collect::<Result<_, _>>().map_err(at)?;
    let mut values = documents.into_iter().map(|document| document.value).filter(|value| !value.is_null());
    match (values.next(), values.next()) {
        (Some(Value::Object(settings)), None) => Ok(settings),
        (None, _) => Err("it is empty".into()),
        _ => Err("it must hold one map of keys and values".into()),
    }
}

/// A text file, in whichever encoding manifests may be.
pub fn text_of(bytes: &[u8]) -> Option<String> {
    decode(bytes).ok()
}

fn decode(bytes: &[u8]) -> Result<String, Fault> {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let (pairs, rest) = bytes.as_chunks::<2>();
        let text =
            String::from_utf16(&pairs.iter().copied().map(unit).collect::<Vec<_>>()).ok().filter(|_| rest.is_empty());
        text.ok_or((0, "it begins like UTF-16 but is not; save it as UTF-8".to_owned()))
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=255, 0, ..] => utf16(u16::from_le_bytes)?,
        [0xfe, 0xff, ..] | [0, 1..=255, ..] => utf16(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.into()).map_err(|error| {
            let line = 1 + bytes[..error.utf8_error().valid_up_to()].iter().filter(|byte| **byte == b'\n').count();
            (line, "this is not UTF-8; save the file as UTF-8".to_owned())
        })?,
    };
    // Files that were joined with `cat` have a byte order mark at the start of a later line, too.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace("\n\u{feff}", "\n");
    Ok(text.trim_start_matches('\u{feff}').trim_end_matches('\u{1a}').into())
}

/// `None` if it is not JSON from its start: YAML can begin with a brace too.
fn json_stream(text: &str) -> Option<Vec<Result<Parsed, Fault>>> {
    if !text.trim_start().starts_with('{') || text.contains("\n---") {
        return None;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let (mut parsed, mut line, mut counted) = (Vec::new(), 1, 0);
    loop {
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        match stream.next() {
            Some(Ok(mut value)) => {
                scalar::make_whole(&mut value);
                parsed.push(Ok(Parsed { value, line, item_lines: Vec::new() }));
            }
            Some(Err(_)) if parsed.is_empty() => return None,
            Some(Err(error)) => {
                parsed.push(Err((error.line(), format!("this is not valid JSON: {error}"))));
                return Some(parsed);
            }
            None => return Some(parsed),
        }
    }
}

#[cfg(test)]
mod tests;
