//! A seeded fuzzer for the tests of parsers. `KEELSON_FUZZ` says how many inputs each gets.
//!
//! It mutates samples as trees and as bytes, with the words of the parser's own source as its dictionary.

use std::panic::{AssertUnwindSafe, catch_unwind};

use serde_json::{Value, json};

use super::setting;

const TOKENS: &str = "\0|\r\n|\n|\t|\u{feff}|\u{1b}[2J|\u{202e}|\u{200f}|\u{2028}|\u{9b}|\u{a0}|é|İ|𝄞|---\n|...\n|- |: |? |&a |*a|<<: |!!binary |!!int |{|}|[|]|\"|'|\\|#|>-\n|%|/|~1|\
                      -|.|0x|0o|1e999|.nan|9223372036854775807|18446744073709551616|9999-12-31T23:59:59Z|-009999-01-02T01:59:59Z";

pub struct Fuzzer {
    pub rng: fastrand::Rng,
    words: Vec<&'static str>,
    last: Vec<Vec<u8>>,
}

fn some_part<'a>(value: &'a mut Value, rng: &mut fastrand::Rng) -> &'a mut Value {
    let size = value.as_array().map(Vec::len).or(value.as_object().map(|map| map.len())).unwrap_or(0);
    if size == 0 || rng.u8(..6) == 0 {
        return value;
    }
    let nth = rng.usize(..size);
    let part = match value {
        Value::Object(map) => map.values_mut().nth(nth).unwrap(),
        list => &mut list[nth],
    };
    some_part(part, rng)
}

impl Fuzzer {
    /// Fails if `feed` panics, and shows the input. The same inputs come on every run, unless `KEELSON_SEED` is set.
    pub fn run(sources: &[&'static str], mut feed: impl FnMut(&mut Self)) {
        let words =
            sources.iter().flat_map(|source| source.split('"')).filter(|word| word.len() < 40 && !word.contains('\n'));
        let rng = fastrand::Rng::with_seed(setting("KEELSON_SEED").unwrap_or(0));
        let mut fuzzer = Self { rng, words: words.chain(TOKENS.split('|')).collect(), last: Vec::new() };
        for _ in 0..setting("KEELSON_FUZZ").unwrap_or(1000) {
            fuzzer.last.clear();
            if catch_unwind(AssertUnwindSafe(|| feed(&mut fuzzer))).is_err() {
                panic!("on {:?}", Vec::from_iter(fuzzer.last.iter().map(|input| String::from_utf8_lossy(input))));
            }
        }
    }

    pub fn word(&mut self) -> &'static str {
        self.words[self.rng.usize(..self.words.len())]
    }

    pub fn pick<'a, T>(&mut self, samples: &'a [T]) -> &'a T {
        &samples[self.rng.usize(..samples.len())]
    }

    pub fn bytes(&mut self, sample: &[u8]) -> Vec<u8> {
        let mut bytes = sample.to_vec();
        for _ in 0..self.rng.usize(..4) {
            let start = self.rng.usize(..=bytes.len());
            let end = bytes.len().min(start + self.rng.usize(..8));
            let new = match self.rng.u8(..6) {
                0 => Vec::new(),
                1 => vec![self.rng.u8(..)],
                2 => bytes[start..end].repeat(self.rng.usize(..200)),
                3 => self.word().into(),
                _ => self.rng.choice(Vec::from_iter(TOKENS.split('|'))).unwrap().into(),
            };
            bytes.splice(start..if self.rng.bool() { end } else { start }, new);
        }
        self.last.push(bytes.clone());
        bytes
    }

    pub fn text(&mut self, sample: &str) -> String {
        String::from_utf8_lossy(&self.bytes(sample.as_bytes())).into()
    }

    pub fn json(&mut self, sample: &Value) -> Value {
        let (mut value, kept) = (sample.clone(), self.last.len());
        for _ in 0..self.rng.usize(..6) {
            let other = some_part(&mut value, &mut self.rng).clone();
            let part = some_part(&mut value, &mut self.rng);
            match (self.rng.u8(..9), &mut *part) {
                (0..3, Value::Object(map)) => _ = map.insert(self.word().into(), other),
                (0..3, Value::Array(list)) => list.push(other),
                (0..3, Value::String(text)) => *text = self.text(text),
                (3, _) => *part = other,
                (4, _) => *part = json!({self.word(): [part.take()]}),
                (5 | 6, _) => *part = self.word().into(),
                _ => {
                    *part = self
                        .pick(&[
                            json!(null),
                            json!(true),
                            json!([]),
                            json!({}),
                            json!(-1),
                            json!(0),
                            json!(i64::MAX),
                            json!(i64::MIN),
                            json!(u64::MAX),
                            json!(1e308),
                        ])
                        .clone()
                }
            }
        }
        self.last.truncate(kept);
        self.last.push(value.to_string().into());
        value
    }
}

/// Whether a message is fit for a terminal, a status or an Event.
pub fn is_printable(message: &str, most_bytes: usize) -> bool {
    message.len() <= most_bytes && !message.contains(crate::text::is_unprintable)
}
