//! Cuts JSON into objects as its bytes arrive, so that no whole page of a list is ever held. Pure.

#[derive(Default)]
pub struct Splitter {
    /// The depth at which the wanted objects begin.
    level: usize,
    depth: usize,
    /// The wanted objects are not values of a map, such as the list's metadata.
    is_in_map: bool,
    is_quoted: bool,
    is_escaped: bool,
    object: Vec<u8>,
    rest: Vec<u8>,
}

impl Splitter {
    pub fn of_events() -> Self {
        Self::default()
    }

    pub fn of_items() -> Self {
        Self { level: 2, ..Self::default() }
    }

    /// How many bytes it has taken, and the object that ends with the last of them.
    pub fn feed(&mut self, bytes: &[u8]) -> (usize, Option<Vec<u8>>) {
        for (index, &byte) in bytes.iter().enumerate() {
            let is_structure = self.is_structure(byte);
            let begins = is_structure && byte == b'{' && self.depth == self.level && !self.is_in_map;
            match byte {
                b'{' | b'[' if is_structure => {
                    self.depth += 1;
                    self.is_in_map = if self.depth == self.level { byte == b'{' } else { self.is_in_map };
                }
                b'}' | b']' if is_structure => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            if begins || !self.object.is_empty() {
                self.object.push(byte);
                if self.depth == self.level {
                    self.rest.extend((self.level > 0).then_some(b'0'));
                    return (index + 1, Some(std::mem::take(&mut self.object)));
                }
            } else if self.level > 0 {
                self.rest.push(byte);
            }
        }
        (bytes.len(), None)
    }

    fn is_structure(&mut self, byte: u8) -> bool {
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = true,
            b'"' => self.is_quoted = !self.is_quoted,
            _ => return !self.is_quoted,
        }
        false
    }

    pub fn held_bytes(&self) -> usize {
        self.object.len() + self.rest.len()
    }

    /// The list, with a zero in place of each item.
    pub fn rest(&self) -> &[u8] {
        &self.rest
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};
    use serde_json::{Value, json};

    use super::*;
    use crate::testing::any_json;

    fn split(splitter: &mut Splitter, text: &str, chunk: usize) -> Vec<Value> {
        let mut objects = Vec::new();
        for mut bytes in text.as_bytes().chunks(chunk) {
            while !bytes.is_empty() {
                let (taken, object) = splitter.feed(bytes);
                objects.extend(object.map(|object| serde_json::from_slice::<Value>(&object).unwrap()));
                bytes = &bytes[taken..];
            }
        }
        objects
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn objects_come_out_whole_wherever_the_bytes_were_cut(values in vec(any_json(), 0..4), chunk in 1usize..40) {
            let objects = Vec::from_iter(values.iter().map(|value| json!({"a": value, "b": "\\\"}]\\"})));
            let list = |items: Value| json!({"a": {"b": {}}, "items": items, "metadata": {"c": {"d": [{}]}}});
            let mut splitter = Splitter::of_items();
            prop_assert_eq!(&split(&mut splitter, &format!("{:#}", list(json!(objects))), chunk), &objects);
            prop_assert_eq!(serde_json::from_slice::<Value>(splitter.rest()).unwrap(), list(json!(vec![0; objects.len()])));

            let (mut splitter, events) = (Splitter::of_events(), String::from_iter(objects.iter().map(|object| format!("{object}\n"))));
            prop_assert_eq!((split(&mut splitter, &events, chunk), splitter.held_bytes()), (objects, 0));
        }
    }
}
