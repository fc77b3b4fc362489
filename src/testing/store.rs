//! The API server's rules for a write: preconditions, finalizers and generations.

use std::collections::BTreeMap;

use jiff::Timestamp;
use keelson_api::values::stored_time;
use serde_json::{Value, json};

use crate::{
    cluster::write::{Verb, Write},
    json::{items, text},
};

#[derive(Default)]
pub struct Store {
    /// By plural and name. There is one namespace.
    objects: BTreeMap<(String, String), Value>,
    version: u64,
}

pub struct WriteEffect<'a> {
    pub object: std::borrow::Cow<'a, Value>,
    pub is_gone: bool,
}

impl Store {
    pub fn get(&self, plural: &str, name: &str) -> Option<&Value> {
        self.objects.get(&(plural.into(), name.into()))
    }

    pub fn list(&self, plural: &str) -> impl Iterator<Item = &Value> {
        self.objects.iter().filter(move |((kind, _), _)| kind == plural).map(|(_, object)| object)
    }

    /// The error is the status code.
    pub fn apply(&mut self, Write { verb, target, body }: Write, now: Timestamp) -> Result<WriteEffect<'_>, u16> {
        let key = (target.plural, target.name.unwrap_or_else(|| text(&body["metadata"]["name"]).into()));
        let old = self.objects.get(&key);
        let mut new = match (verb, old) {
            (Verb::Create, Some(_)) => return Err(409),
            (Verb::Create, None) => {
                let mut new = body;
                let identity = json!({"uid": format!("u{}", self.version), "creationTimestamp": stored_time(now), "generation": 1});
                json_patch::merge(&mut new["metadata"], &identity);
                new
            }
            (_, None) => return Err(404),
            (_, Some(old)) => amended(old, verb, body, now)?,
        };
        if old != Some(&new) {
            self.version += 1;
            new["metadata"]["resourceVersion"] = self.version.to_string().into();
        }
        if new["metadata"]["deletionTimestamp"].is_string() && items(&new["metadata"]["finalizers"]).is_empty() {
            self.objects.remove(&key);
            return Ok(WriteEffect { object: std::borrow::Cow::Owned(new), is_gone: true });
        }
        let held = self.objects.entry(key).insert_entry(new).into_mut();
        Ok(WriteEffect { object: std::borrow::Cow::Borrowed(held), is_gone: false })
    }
}

fn amended(old: &Value, verb: Verb, body: Value, now: Timestamp) -> Result<Value, u16> {
    let mut new = old.clone();
    match verb {
        Verb::JsonPatch => {
            let patch: json_patch::Patch = serde_json::from_value(body).unwrap();
            json_patch::patch_unsafe(&mut new, &patch).map_err(|_| 409u16)?;
        }
        Verb::Delete => {
            json_patch::merge(&mut new["metadata"], &body);
            if old["metadata"]["deletionTimestamp"].is_null() {
                new["metadata"]["deletionTimestamp"] = json!(stored_time(now));
            }
        }
        Verb::Merge | Verb::StrategicMerge | Verb::Create => json_patch::merge(&mut new, &body),
    }
    let (before, after) = (&old["metadata"], &new["metadata"]);
    let adds_finalizer = items(&after["finalizers"]).len() > items(&before["finalizers"]).len();
    if ["uid", "resourceVersion"].iter().any(|field| before[field] != after[field]) {
        return Err(409);
    } else if adds_finalizer && before["deletionTimestamp"].is_string() {
        return Err(422);
    }
    if old["spec"] != new["spec"] {
        new["metadata"]["generation"] = json!(before["generation"].as_i64().map(|generation| generation + 1));
    }
    Ok(new)
}
