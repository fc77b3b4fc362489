//! Builds JSON values from a YAML parser's events.
//!
//! A serde deserializer would be shorter, but kubectl differs from YAML 1.2 in keys, numbers and merges, and a
//! deserializer knows neither an object's line nor how to go on after a broken document.

use std::{borrow::Cow, collections::HashMap};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Map, Value};
use serde_saphyr::granit_parser::{Event, Parser, ScalarStyle, StrInput, Tag};

use super::{
    error::{LineError, ParseError},
    parsed::{self, DEEPEST, Parsed},
    scalar,
};

/// Charged for anchors too, since each is a copy. A value counts as 64 bytes, and text as its length besides.
const MOST_ALIAS_BYTES: usize = 32 << 20;

const MOST_BARE_DASHES: usize = 32;

#[derive(Debug, Default)]
pub struct AliasBudget {
    spent: usize,
}

/// Splits at `---` first, as kubectl does, so that one broken document hides no error in the next.
pub fn documents<'a>(
    text: &'a str,
    aliases: &'a mut AliasBudget,
) -> impl Iterator<Item = Result<Parsed, LineError>> + 'a {
    let mut starts = vec![(0, 0)];
    let mut offset = 0;
    for (index, line) in text.split_inclusive('\n').enumerate() {
        if line.strip_prefix("---").is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace)) {
            starts.push((offset, index));
        }
        offset += line.len();
    }
    let ends: Vec<_> = starts.iter().skip(1).map(|(offset, _)| *offset).chain([text.len()]).collect();
    let has_content = |chunk: &str| chunk.lines().any(|line| !line.trim().is_empty() && !line.starts_with(['%', '#']));
    let chunks = starts.into_iter().zip(ends).map(|((start, lines_before), end)| (&text[start..end], lines_before));
    chunks
        .filter(move |(chunk, _)| has_content(chunk))
        .flat_map(move |(chunk, lines_before)| parse(chunk, lines_before, aliases))
}

/// kubectl takes a bare dash in `[cat, -]`, which YAML forbids. Each one is quoted, and the document read again.
fn parse(chunk: &str, lines_before: usize, aliases: &mut AliasBudget) -> Vec<Result<Parsed, LineError>> {
    let (mut chunk, mut retries) = (Cow::Borrowed(chunk), 0..MOST_BARE_DASHES);
    loop {
        let parser = Parser::new_from_str(&chunk);
        let mut builder = Builder {
            parser,
            lines_before,
            anchors: HashMap::new(),
            aliases,
            item_lines: Vec::new(),
            stopped_at: None,
        };
        let documents = builder.all();
        let is_bare_dash = |at: &usize| {
            chunk.get(*at..).is_some_and(|rest| ["-,", "-]", "-}"].iter().any(|dash| rest.starts_with(dash)))
        };
        let Some(at) = builder.stopped_at.filter(is_bare_dash).filter(|_| retries.next().is_some()) else {
            return documents;
        };
        chunk = format!("{}'-'{}", &chunk[..at], &chunk[at + 1..]).into();
    }
}

struct Builder<'a> {
    parser: Parser<'a, StrInput<'a>>,
    lines_before: usize,
    /// With each value's cost and depth.
    anchors: HashMap<usize, (Value, usize, usize)>,
    aliases: &'a mut AliasBudget,
    item_lines: Vec<usize>,
    /// The byte at which the parser gave up.
    stopped_at: Option<usize>,
}

impl<'a> Builder<'a> {
    fn all(&mut self) -> Vec<Result<Parsed, LineError>> {
        let mut documents = Vec::new();
        loop {
            match self.next().and_then(|(event, line)| match event {
                Event::StreamEnd => Ok(None),
                event => Ok(Some((self.node(event, line, 0, false)?, line))),
            }) {
                Ok(None) => return documents,
                Ok(Some((value, line))) => {
                    documents.push(Ok(Parsed { value, line, item_lines: std::mem::take(&mut self.item_lines) }))
                }
                Err(error) => {
                    // A lone word before the error is the start of what broke, not a document.
                    documents.pop_if(|last| last.as_ref().is_ok_and(|last| last.value.is_string()));
                    documents.push(Err(error));
                    return documents;
                }
            }
        }
    }

    /// The next event that is part of a value, or the end.
    fn next(&mut self) -> Result<(Event<'a>, usize), LineError> {
        loop {
            match self.parser.next_event() {
                None => return Ok((Event::StreamEnd, 0)),
                Some(Err(error)) => {
                    self.stopped_at = error.marker().byte_offset();
                    return Err((
                        self.lines_before + error.marker().line(),
                        ParseError::Yaml(error.info().to_string()),
                    ));
                }
                Some(Ok((event, span))) => {
                    if event.is_node()
                        || matches!(
                            event,
                            Event::SequenceEnd | Event::MappingEnd | Event::UnresolvedAlias(_) | Event::StreamEnd
                        )
                    {
                        return Ok((event, self.lines_before + span.start.line()));
                    }
                }
            }
        }
    }

    fn node(&mut self, event: Event<'a>, line: usize, depth: usize, is_items: bool) -> Result<Value, LineError> {
        // A List's wrapping takes two levels.
        if depth > DEEPEST + 2 {
            return Err((line, ParseError::TooDeep));
        }
        let (value, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                (resolve(&text, style, tag.as_deref()).map_err(|why| (line, why))?, anchor)
            }
            Event::SequenceStart(_, anchor, _) => (self.sequence(depth, is_items)?, anchor),
            Event::MappingStart(_, anchor, _) => (self.mapping(depth)?, anchor),
            Event::Alias(anchor) if self.anchors.contains_key(&anchor) => {
                let (_, cost, height) = self.anchors[&anchor];
                self.spend(cost, line)?;
                return if depth + height > DEEPEST + 2 {
                    Err((line, ParseError::TooDeep))
                } else {
                    Ok(self.anchors[&anchor].0.clone())
                };
            }
            _ => {
                return Err((line, ParseError::UnknownAlias));
            }
        };
        if anchor != 0 {
            let cost = cost(&value);
            self.spend(cost, line)?;
            self.anchors.insert(anchor, (value.clone(), cost, parsed::depth(&value)));
        }
        Ok(value)
    }

    fn spend(&mut self, cost: usize, line: usize) -> Result<(), LineError> {
        self.aliases.spent = self.aliases.spent.saturating_add(cost);
        match self.aliases.spent > MOST_ALIAS_BYTES {
            true => Err((line, ParseError::AliasesTooLarge { mebibytes: MOST_ALIAS_BYTES >> 20 })),
            false => Ok(()),
        }
    }

    fn sequence(&mut self, depth: usize, is_items: bool) -> Result<Value, LineError> {
        let mut list = Vec::new();
        loop {
            let (event, line) = self.next()?;
            if event == Event::SequenceEnd {
                return Ok(list.into());
            }
            self.item_lines.extend(is_items.then_some(line));
            list.push(self.node(event, line, depth + 1, false)?);
        }
    }

    /// What comes later wins, be it a repeated key or a merge.
    fn mapping(&mut self, depth: usize) -> Result<Value, LineError> {
        let mut map = Map::new();
        loop {
            let (event, line) = self.next()?;
            if event == Event::MappingEnd {
                return Ok(map.into());
            }
            let is_merge = event.scalar() == Some(("<<", ScalarStyle::Plain));
            let key = match self.node(event, line, depth + 1, false)? {
                Value::String(key) => key,
                key @ (Value::Bool(_) | Value::Number(_)) => key.to_string(),
                _ => return Err((line, ParseError::KeyNotText)),
            };
            let (event, line) = self.next()?;
            match self.node(event, line, depth + 1, depth == 0 && key == "items")? {
                Value::Object(merged) if is_merge => map.extend(merged),
                Value::Array(merged) if is_merge && merged.iter().all(Value::is_object) => {
                    map.extend(merged.into_iter().rev().filter_map(|part| part.as_object().cloned()).flatten());
                }
                _ if is_merge => return Err((line, ParseError::InvalidMerge)),
                value => drop(map.insert(key, value)),
            }
        }
    }
}

fn resolve(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, ParseError> {
    match tag.map(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:")).as_ref().map(Option::as_deref) {
        Some(Some("binary")) => {
            let bytes = BASE64_STANDARD
                .decode(text.split_whitespace().collect::<String>())
                .map_err(|_| ParseError::InvalidBinary)?;
            Ok(String::from_utf8_lossy(&bytes).into())
        }
        Some(Some("int" | "float" | "bool" | "null")) => scalar::resolve(text),
        None if style == ScalarStyle::Plain => scalar::resolve(text),
        _ => Ok(text.into()),
    }
}

fn cost(value: &Value) -> usize {
    64 + match value {
        Value::Array(list) => list.iter().map(cost).sum(),
        Value::Object(map) => map.iter().map(|(key, value)| key.len() + cost(value)).sum(),
        Value::String(text) => text.len(),
        _ => 0,
    }
}
