//! CEL's values: how they are made from JSON, and about how much memory they take.

use std::collections::HashMap;

use cel::common::{
    types::{CelBool, CelBytes, CelDouble, CelInt, CelList, CelMap, CelMapKey, CelNull, CelOptional, CelString},
    value::Val,
};
use serde_json::Value;

use super::budget;

/// An allocation and the pointer to it.
const VALUE: usize = 64;
/// The smallest hash table.
const TABLE: usize = 256;

pub fn size(value: &dyn Val) -> usize {
    let of_entries = |map: &CelMap| map.iter().map(|(key, value)| size(key.inner()) + size(&**value)).sum::<usize>();
    let contents = (value.downcast_ref::<CelString>().map(|text| text.inner().len()))
        .or_else(|| value.downcast_ref::<CelBytes>().map(|bytes| bytes.inner().len()))
        .or_else(|| value.downcast_ref::<CelList>().map(|list| list.iter().map(|item| size(&**item)).sum()))
        .or_else(|| value.downcast_ref::<CelMap>().map(|map| TABLE + of_entries(map)))
        .or_else(|| value.downcast_ref::<CelOptional>()?.inner().map(size));
    VALUE + contents.unwrap_or(0)
}

/// Whole numbers become `int`, as they do in Kubernetes' own CEL. Text is borrowed.
fn from_json(value: &Value) -> Box<dyn Val + '_> {
    match value {
        Value::Null => Box::new(CelNull),
        Value::Bool(holds) => Box::new(CelBool::from(*holds)),
        Value::Number(number) => match number.as_i64() {
            Some(whole) => Box::new(CelInt::from(whole)),
            None => Box::new(CelDouble::from(number.as_f64().unwrap_or_default())),
        },
        Value::String(text) => Box::new(CelString::from(text.as_str())),
        Value::Array(list) => {
            budget::keep(list.len() * VALUE);
            Box::new(CelList::from(list.iter().map(from_json).collect::<Vec<_>>()))
        }
        Value::Object(fields) => from_fields(fields.iter().collect()),
    }
}

pub fn from_fields<'v>(fields: Vec<(&'v String, &'v Value)>) -> Box<dyn Val + 'v> {
    budget::keep(TABLE + fields.len() * 2 * VALUE);
    let entries = fields.into_iter().map(|(key, value)| (CelMapKey::from(key.as_str()), from_json(value)));
    Box::new(CelMap::from(entries.collect::<HashMap<_, _>>()))
}
