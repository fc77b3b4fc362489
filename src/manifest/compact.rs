//! Writes a document as compact JSON while it is parsed, and stops as soon as it is too large.
//!
//! No tree is built, since a tree of small maps takes a hundred times the memory of its text.

use std::collections::BTreeMap;

use super::{
    error::ParseError,
    limits::{DEEPEST, Limits, MOST_OBJECT_BYTES, Size},
};

/// A List's wrapping takes two levels.
const DEEPEST_IN_LIST: usize = DEEPEST + 2;
/// For the List's own fields, so that an item can be as large as any object.
const LIST_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// A document or an item.
    Object,
    /// Whether these are a List's is not known yet, since `kind` often comes after them.
    Items,
    Other,
}

/// Where in its document a value is, and how large it may be.
#[derive(Clone, Copy)]
pub struct Position {
    role: Role,
    depth: usize,
    object_room: usize,
    items_room: usize,
    limits: Limits,
}

impl Position {
    pub fn root(limits: Limits) -> Self {
        let object_room = MOST_OBJECT_BYTES + LIST_BYTES;
        Self { role: Role::Object, depth: 0, object_room, items_room: limits.objects(), limits }
    }

    pub fn is_documents_items(self) -> bool {
        self.role == Role::Items && self.depth == 1
    }

    pub fn check_depth(self, height: usize) -> Result<(), ParseError> {
        if self.depth + height > DEEPEST_IN_LIST { Err(ParseError::TooDeep) } else { Ok(()) }
    }

    pub fn check_size(self, bytes: usize) -> Result<(), ParseError> {
        if bytes > self.object_room { Err(ParseError::ObjectTooLarge) } else { Ok(()) }
    }

    fn inner(self, role: Role, taken: usize) -> Self {
        Self { role, depth: self.depth + 1, object_room: self.object_room.saturating_sub(taken), ..self }
    }
}

pub fn quoted(text: &str) -> String {
    serde_json::to_string(text).unwrap_or_default()
}

pub struct ListWriter {
    position: Position,
    json: String,
}

impl ListWriter {
    pub fn new(position: Position) -> Self {
        Self { position, json: "[".into() }
    }

    pub fn next_position(&self) -> Position {
        let Self { position, json } = self;
        match position.role {
            Role::Items => {
                let items_room = position.items_room.saturating_sub(json.len());
                Position { items_room, ..position.inner(Role::Object, 0) }
            }
            _ => position.inner(Role::Other, json.len()),
        }
    }

    pub fn push(&mut self, element: &str) -> Result<(), ParseError> {
        let bytes = self.json.len() + element.len();
        match self.position.role {
            Role::Items if bytes > self.position.items_room => {
                return Err(ParseError::ObjectsTooLarge(Size(self.position.limits.objects())));
            }
            Role::Items => {}
            _ => self.position.check_size(bytes)?,
        }
        if self.json.len() > 1 {
            self.json.push(',');
        }
        self.json.push_str(element);
        Ok(())
    }

    pub fn finish(self) -> String {
        self.json + "]"
    }
}

/// Keys are sorted, and the later of two equal ones wins.
pub struct MapWriter {
    position: Position,
    entries: BTreeMap<String, String>,
    /// At least this much will be written, besides any `items`.
    bytes: usize,
}

impl MapWriter {
    pub fn new(position: Position) -> Self {
        Self { position, entries: BTreeMap::new(), bytes: 0 }
    }

    pub fn key_position(&self) -> Position {
        self.position.inner(Role::Other, self.bytes)
    }

    /// Drops the key's earlier value, so that the two need not fit together.
    pub fn value_position(&mut self, key: &str) -> Position {
        self.remove(key);
        self.position.inner(if self.is_items(key) { Role::Items } else { Role::Other }, self.bytes + key.len())
    }

    pub fn insert(&mut self, key: String, value: String) -> Result<(), ParseError> {
        self.remove(&key);
        self.bytes += self.cost(&key, &value);
        self.entries.insert(key, value);
        self.position.check_size(self.bytes)
    }

    pub fn finish(self) -> String {
        join(self.entries.iter().map(|(key, value)| (key.as_str(), value.as_str())))
    }

    fn remove(&mut self, key: &str) {
        self.bytes -= self.entries.remove(key).map_or(0, |value| self.cost(key, &value));
    }

    fn is_items(&self, key: &str) -> bool {
        self.position.role == Role::Object && key == "items"
    }

    fn cost(&self, key: &str, value: &str) -> usize {
        if self.is_items(key) && value.starts_with('[') { 0 } else { key.len() + value.len() + r#""":,"#.len() }
    }
}

/// A map, from its keys and the JSON of their values.
pub fn join<'a>(entries: impl Iterator<Item = (&'a str, &'a str)> + Clone) -> String {
    let mut json =
        String::with_capacity(entries.clone().map(|(key, value)| key.len() + value.len() + 4).sum::<usize>() + 2);
    json.push('{');
    for (key, value) in entries {
        json.extend([if json.len() > 1 { "," } else { "" }, &quoted(key), ":", value]);
    }
    json + "}"
}
