//! Writes JSON from a YAML parser's events.
//!
//! A serde deserializer would be shorter, but kubectl differs from YAML 1.2 in keys, numbers and merges, and a
//! deserializer knows neither an object's line nor how to go on after a broken document.

use std::collections::HashMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;
use serde_saphyr::granit_parser::{Event, Options, Parser, ScalarStyle, ScanError, Span, Tag};

use super::{
    bare_dash,
    compact::{ListWriter, MapWriter, Position},
    error::{LineError, ParseError},
    limits::{Limits, MOST_OBJECTS, Size},
    parsed::{self, Parsed, Receiver},
    scalar,
};

/// What an anchor or an alias costs besides its JSON. Anchors are charged too, since each is a copy.
const ALIAS_BYTES: usize = 64;

pub fn read(text: &str, limits: Limits, alias_bytes: &mut usize, receive: Receiver) {
    let has_content = |chunk: &str| chunk.lines().any(|line| !line.trim().is_empty() && !line.starts_with(['%', '#']));
    for (chunk, lines_before) in chunks(text).filter(|(chunk, _)| has_content(chunk)) {
        if !read_chunk(chunk, lines_before, limits, alias_bytes, receive) {
            return;
        }
    }
}

/// Splits at `---` first, as kubectl does, so that one broken document hides no error in the next.
fn chunks(mut rest: &str) -> impl Iterator<Item = (&str, usize)> {
    let is_marker =
        |line: &str| line.strip_prefix("---").is_some_and(|rest| rest.chars().next().is_none_or(char::is_whitespace));
    let mut lines_before = 0;
    std::iter::from_fn(move || {
        let mut lines = rest.split_inclusive('\n');
        let first = (lines.next()?.len(), 1);
        let (bytes, count) = lines
            .take_while(|line| !is_marker(line))
            .fold(first, |(bytes, count), line| (bytes + line.len(), count + 1));
        let chunk = (&rest[..bytes], lines_before);
        (rest, lines_before) = (&rest[bytes..], lines_before + count);
        Some(chunk)
    })
}

/// False if no more documents are wanted.
fn read_chunk(chunk: &str, lines_before: usize, limits: Limits, alias_bytes: &mut usize, receive: Receiver) -> bool {
    let mut options = Options::default();
    options.set_emit_comments(false);
    let spent_before = *alias_bytes;
    let reader = |events, are_dashes_replaced| Reader {
        events,
        are_dashes_replaced,
        lines_before,
        limits,
        alias_bytes: spent_before,
        anchors: HashMap::new(),
        item_lines: Vec::new(),
        stopped_at: None,
    };
    let mut current = reader(Box::new(Parser::new_from_str_with_options(chunk, options.clone())), false);
    // A lone word is held back: before an error it is the start of what broke, not a document.
    let (mut word, mut documents, mut to_skip) = (None, 0, 0);
    loop {
        let next = current.document();
        *alias_bytes = current.alias_bytes;
        match next {
            Ok(Some(_)) if to_skip > 0 => to_skip -= 1,
            Ok(Some(document)) => {
                documents += 1;
                if word.take().is_some_and(|word| !receive(Ok(word))) {
                    return false;
                }
                if document.json.starts_with('"') {
                    word = Some(document);
                } else if !receive(Ok(document)) {
                    return false;
                }
            }
            Ok(None) => return word.is_none_or(|word| receive(Ok(word))),
            Err(_)
                if !current.are_dashes_replaced && current.stopped_at.is_some_and(|at| bare_dash::is_at(chunk, at)) =>
            {
                let events = Parser::new_from_iter_with_options(bare_dash::replaced(chunk), options.clone());
                #[expect(
                    clippy::map_identity,
                    reason = "it shortens the lifetime of the events to that of the first ones"
                )]
                let events = events.map(|event| event.map(|(event, span)| -> (Event, Span) { (event, span) }));
                (current, to_skip) = (reader(Box::new(events), true), documents);
            }
            Err(error) => return receive(Err(error)),
        }
    }
}

struct Reader<'a> {
    events: Box<dyn Iterator<Item = Result<(Event<'a>, Span), ScanError>> + 'a>,
    are_dashes_replaced: bool,
    lines_before: usize,
    limits: Limits,
    alias_bytes: usize,
    /// Each value's JSON and depth.
    anchors: HashMap<usize, (Box<str>, usize)>,
    item_lines: Vec<usize>,
    /// The byte at which the parser gave up.
    stopped_at: Option<usize>,
}

impl<'a> Reader<'a> {
    fn document(&mut self) -> Result<Option<Parsed>, LineError> {
        let (event, line) = self.next()?;
        if event == Event::StreamEnd {
            return Ok(None);
        }
        let json = self.node(event, line, Position::root(self.limits))?;
        Ok(Some(Parsed { json, line, item_lines: std::mem::take(&mut self.item_lines) }))
    }

    /// The next event that is part of a value, or the end.
    fn next(&mut self) -> Result<(Event<'a>, usize), LineError> {
        loop {
            match self.events.next() {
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

    fn node(&mut self, event: Event<'a>, line: usize, position: Position) -> Result<String, LineError> {
        let here = |error| (line, error);
        position.check_depth(0).map_err(here)?;
        let (json, anchor) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let text = if self.are_dashes_replaced { bare_dash::restored(&text).into() } else { text };
                position.check_size(text.len()).map_err(here)?;
                (resolve(&text, style, tag.as_deref()).map_err(here)?.to_string(), anchor)
            }
            Event::SequenceStart(_, anchor, _) => (self.sequence(position)?, anchor),
            Event::MappingStart(_, anchor, _) => (self.mapping(position)?, anchor),
            Event::Alias(anchor) if self.anchors.contains_key(&anchor) => {
                self.spend(self.anchors[&anchor].0.len()).map_err(here)?;
                let (json, height) = &self.anchors[&anchor];
                return position.check_depth(*height).map(|()| json.to_string()).map_err(here);
            }
            _ => return Err(here(ParseError::UnknownAlias)),
        };
        if anchor != 0 {
            self.spend(json.len()).map_err(here)?;
            self.anchors.insert(anchor, (json.as_str().into(), parsed::depth(&json)));
        }
        Ok(json)
    }

    fn spend(&mut self, bytes: usize) -> Result<(), ParseError> {
        self.alias_bytes = self.alias_bytes.saturating_add(ALIAS_BYTES + bytes);
        match self.alias_bytes > self.limits.aliases() {
            true => Err(ParseError::AliasesTooLarge(Size(self.limits.aliases()))),
            false => Ok(()),
        }
    }

    fn sequence(&mut self, position: Position) -> Result<String, LineError> {
        let mut list = ListWriter::new(position);
        loop {
            let (event, line) = self.next()?;
            if event == Event::SequenceEnd {
                return Ok(list.finish());
            }
            if position.is_documents_items() && self.item_lines.len() <= MOST_OBJECTS {
                self.item_lines.push(line);
            }
            let element = self.node(event, line, list.next_position())?;
            list.push(&element).map_err(|error| (line, error))?;
        }
    }

    /// What comes later wins, be it a repeated key or a merge.
    fn mapping(&mut self, position: Position) -> Result<String, LineError> {
        let mut map = MapWriter::new(position);
        loop {
            let (event, line) = self.next()?;
            if event == Event::MappingEnd {
                return Ok(map.finish());
            }
            let is_merge = event.scalar() == Some(("<<", ScalarStyle::Plain));
            let key = self.node(event, line, map.key_position())?;
            let key = match key.as_bytes().first() {
                Some(b'"') => serde_json::from_str(&key).unwrap_or_default(),
                Some(b'[' | b'{' | b'n') => return Err((line, ParseError::KeyNotText)),
                _ => key,
            };
            let (event, line) = self.next()?;
            let value = self.node(event, line, map.value_position(&key))?;
            if is_merge { merge(&mut map, &value) } else { map.insert(key, value) }.map_err(|error| (line, error))?;
        }
    }
}

/// In a list of maps, the earlier wins.
fn merge(map: &mut MapWriter, json: &str) -> Result<(), ParseError> {
    let mut parts = Vec::new();
    match json.starts_with('[') {
        true => parsed::for_each_element(json, |part| parts.push(part.get())),
        false => parts.push(json),
    }
    for part in parts.into_iter().rev() {
        for (key, value) in parsed::fields(part).ok_or(ParseError::InvalidMerge)? {
            map.insert(key, value.get().into())?;
        }
    }
    Ok(())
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
