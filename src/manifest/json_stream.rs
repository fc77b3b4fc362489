//! Reads one JSON value after another, as `kubectl get -o json` prints them.

use std::{cell::Cell, fmt};

use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::{
    compact::{ListWriter, MapWriter, Position, quoted},
    error::ParseError,
    limits::Limits,
    parsed::{Parsed, Receiver},
    scalar,
};

/// False, with nothing received, if it is not JSON from its start: YAML can begin with a brace too.
pub fn read(text: &str, limits: Limits, receive: Receiver) -> bool {
    if !text.trim_start().starts_with('{') || text.contains("\n---") {
        return false;
    }
    let mut stream = serde_json::Deserializer::from_str(text).into_iter::<&RawValue>();
    let (mut line, mut counted) = (1, 0);
    loop {
        let is_first = stream.byte_offset() == 0;
        let start = text.len() - text[stream.byte_offset()..].trim_start().len();
        line += text[counted..start].matches('\n').count();
        counted = start;
        let document = match stream.next() {
            Some(Ok(raw)) => compact(raw, limits).map_err(|(within, error)| (line + within, error)),
            Some(Err(error)) => Err((error.line(), ParseError::Json(error))),
            None => return true,
        };
        let is_broken = matches!(document, Err((_, ParseError::Json(_) | ParseError::JsonScalar)));
        if is_broken && is_first {
            return false;
        }
        if !receive(document.map(|json| Parsed { json, line, item_lines: Vec::new() })) || is_broken {
            return true;
        }
    }
}

/// An error comes with the number of lines before it.
fn compact(raw: &RawValue, limits: Limits) -> Result<String, (usize, ParseError)> {
    let refusal = Cell::new(None);
    let writer = Writer { position: Position::root(limits), refusal: &refusal };
    writer
        .deserialize(raw)
        .map_err(|error| (error.line().saturating_sub(1), refusal.take().unwrap_or(ParseError::JsonScalar)))
}

#[derive(Clone, Copy)]
struct Writer<'a> {
    position: Position,
    /// serde's errors carry only text.
    refusal: &'a Cell<Option<ParseError>>,
}

impl Writer<'_> {
    fn at(self, position: Position) -> Self {
        Self { position, ..self }
    }

    fn check<E: de::Error>(self, result: Result<(), ParseError>) -> Result<(), E> {
        result.map_err(|error| {
            self.refusal.set(Some(error));
            E::custom("past a limit")
        })
    }
}

impl<'de> DeserializeSeed<'de> for Writer<'_> {
    type Value = String;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<String, D::Error> {
        self.check(self.position.check_depth(0))?;
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Writer<'_> {
    type Value = String;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON")
    }

    fn visit_unit<E>(self) -> Result<String, E> {
        Ok("null".into())
    }

    fn visit_bool<E>(self, value: bool) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_i64<E>(self, value: i64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_u64<E>(self, value: u64) -> Result<String, E> {
        Ok(value.to_string())
    }

    fn visit_f64<E>(self, value: f64) -> Result<String, E> {
        Ok(scalar::whole_if_possible(value).to_string())
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<String, E> {
        self.check(self.position.check_size(text.len())).map(|()| quoted(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<String, A::Error> {
        let mut list = ListWriter::new(self.position);
        while let Some(element) = elements.next_element_seed(self.at(list.next_position()))? {
            self.check(list.push(&element))?;
        }
        Ok(list.finish())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<String, A::Error> {
        let mut map = MapWriter::new(self.position);
        while let Some(key) = entries.next_key::<String>()? {
            let value = entries.next_value_seed(self.at(map.value_position(&key)))?;
            self.check(map.insert(key, value))?;
        }
        Ok(map.finish())
    }
}
