//! Reads JSON of any depth. The API server stores objects that nest far deeper than serde_json reads.

use std::{cell::Cell, fmt};

use serde::{
    Deserializer,
    de::{DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_json::Value;

/// serde_json stops at 128, which must leave room for a Bundle, and a list, around the value.
const LEVELS: usize = 120;

/// The value with null for whatever lies too deep, and whether anything did.
pub fn read<'de, D: Deserializer<'de>>(deserializer: D) -> Result<(Value, bool), D::Error> {
    let is_cut = Cell::new(false);
    let value = Reader { levels: LEVELS, is_cut: &is_cut }.deserialize(deserializer)?;
    Ok((value, is_cut.get()))
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    levels: usize,
    is_cut: &'a Cell<bool>,
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        match self.levels.checked_sub(1) {
            Some(levels) => deserializer.deserialize_any(Self { levels, ..self }),
            None => {
                self.is_cut.set(true);
                // serde_json skips a value without recursion.
                deserializer.deserialize_ignored_any(IgnoredAny).map(|_| Value::Null)
            }
        }
    }
}

macro_rules! scalars {
    ($($visit:ident: $type:ty),*) => {
        $(fn $visit<E>(self, value: $type) -> Result<Value, E> {
            Ok(value.into())
        })*
    };
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any JSON value")
    }

    scalars!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = serde_json::Map::new();
        while let Some(key) = entries.next_key()? {
            map.insert(key, entries.next_value_seed(self)?);
        }
        Ok(map.into())
    }
}

#[test]
fn what_is_not_too_deep_is_read_as_it_is() {
    let from = |text: &str| read(&mut serde_json::Deserializer::from_str(text)).unwrap();
    let plain = r#"{"a": [1, -1, 0.5, "é\n", true, null, {}]}"#;
    assert_eq!(from(plain), (serde_json::from_str(plain).unwrap(), false));
    let (value, is_cut) = from(&format!(r#"{{"a": {}{}, "b": 1}}"#, "[".repeat(9000), "]".repeat(9000)));
    assert!(is_cut && value["b"] == 1);
}
