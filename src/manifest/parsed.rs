//! A parsed document, before it is known to be a Kubernetes object.

use std::collections::BTreeMap;

use serde_json::value::RawValue;

use super::error::LineError;

/// A value as compact JSON, its line, and the lines of its `items`.
pub struct Parsed {
    pub json: String,
    pub line: usize,
    pub item_lines: Vec<usize>,
}

/// Takes each document as soon as it is parsed, and says whether it wants another.
pub type Receiver<'a> = &'a mut dyn FnMut(Result<Parsed, LineError>) -> bool;

pub type Fields<'a> = BTreeMap<String, &'a RawValue>;

/// `None` if it is not a map. Its values stay text.
pub fn fields(json: &str) -> Option<Fields<'_>> {
    json.starts_with('{').then(|| serde_json::from_str(json).ok())?
}

/// Visits the elements of a list without collecting them.
pub fn for_each_element<'a>(list: &'a str, visit: impl FnMut(&'a RawValue)) {
    struct Elements<F>(F);
    impl<'a, F: FnMut(&'a RawValue)> serde::de::Visitor<'a> for Elements<F> {
        type Value = ();

        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("a list")
        }

        fn visit_seq<A: serde::de::SeqAccess<'a>>(mut self, mut list: A) -> Result<(), A::Error> {
            while let Some(element) = list.next_element()? {
                (self.0)(element);
            }
            Ok(())
        }
    }
    // What is not a list has no elements.
    let _ = serde::Deserializer::deserialize_seq(&mut serde_json::Deserializer::from_str(list), Elements(visit));
}

/// How many levels of maps and lists this JSON has.
pub fn depth(json: &str) -> usize {
    let (mut bytes, mut is_quoted, mut open, mut deepest) = (json.bytes(), false, 0usize, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => is_quoted = !is_quoted,
            b'[' | b'{' if !is_quoted => {
                open += 1;
                deepest = deepest.max(open);
            }
            b']' | b'}' if !is_quoted => open = open.saturating_sub(1),
            _ => {}
        }
    }
    deepest
}
