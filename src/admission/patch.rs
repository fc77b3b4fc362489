//! One operation of a JSON patch, applied as the API server applies a webhook's. Pure.
//!
//! That is looser than RFC 6902, and webhooks rely on it: an absent key or value reads as null, and a negative index
//! counts from the end.

use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum PatchVerb {
    Add,
    Remove,
    Replace,
    Move,
    Copy,
    Test,
}

#[derive(Deserialize)]
pub struct PatchOperation {
    op: PatchVerb,
    pub path: String,
    from: Option<String>,
    #[serde(default)]
    value: Value,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PatchError {
    #[error("path is invalid")]
    Path,
    #[error("\"from\" path is invalid")]
    From,
    #[error("value did not match")]
    TestFailed,
}

impl PatchOperation {
    pub fn is_copy_or_move(&self) -> bool {
        matches!(self.op, PatchVerb::Copy | PatchVerb::Move)
    }

    pub fn depth(&self) -> usize {
        self.path.matches('/').count()
    }

    /// After an error the object may be partly changed.
    pub fn apply(&self, object: &mut Value) -> Result<(), PatchError> {
        let (path, from) = (self.path.as_str(), self.from.as_deref().ok_or(PatchError::From));
        let applied = match self.op {
            PatchVerb::Add => add(object, path, self.value.clone()),
            PatchVerb::Remove => remove(object, path).map(drop),
            PatchVerb::Replace => entry(object, path).map(|entry| *entry = self.value.clone()),
            PatchVerb::Move => {
                let value = remove(object, from?).ok_or(PatchError::From)?;
                add(object, path, value)
            }
            PatchVerb::Copy => {
                let value = read(object, from?).ok_or(PatchError::From)?.clone();
                add(object, path, value)
            }
            PatchVerb::Test => match read(object, path) {
                Some(found) if *found != self.value => return Err(PatchError::TestFailed),
                found => found.map(drop),
            },
        };
        applied.ok_or(PatchError::Path)
    }
}

fn unescape(segment: &str) -> String {
    segment.replace("~1", "/").replace("~0", "~")
}

/// One of `count` places.
fn index(key: &str, count: usize) -> Option<usize> {
    let written: isize = key.parse().ok()?;
    usize::try_from(written).ok().or_else(|| count.checked_add_signed(written)).filter(|index| *index < count)
}

fn child<'a>(parent: &'a mut Value, key: &str) -> Option<&'a mut Value> {
    match parent {
        Value::Object(fields) => fields.get_mut(key),
        Value::Array(items) => index(key, items.len()).map(|index| &mut items[index]),
        _ => None,
    }
}

/// What holds the path's last key, and that key.
fn parent<'a>(object: &'a mut Value, path: &str) -> Option<(&'a mut Value, String)> {
    let mut segments = path.strip_prefix('/')?.split('/');
    let key = unescape(segments.next_back()?);
    Some((segments.try_fold(object, |parent, segment| child(parent, &unescape(segment)))?, key))
}

fn read<'a>(object: &'a mut Value, path: &str) -> Option<&'a Value> {
    if path.is_empty() {
        return Some(object);
    }
    match parent(object, path)? {
        (Value::Object(fields), key) => Some(fields.get(&key).unwrap_or(&Value::Null)),
        (other, key) => child(other, &key).map(|value| &*value),
    }
}

/// An absent key is created.
fn entry<'a>(object: &'a mut Value, path: &str) -> Option<&'a mut Value> {
    if path.is_empty() {
        return Some(object);
    }
    match parent(object, path)? {
        (Value::Object(fields), key) => Some(fields.entry(key).or_insert(Value::Null)),
        (other, key) => child(other, &key),
    }
}

fn add(object: &mut Value, path: &str, value: Value) -> Option<()> {
    match parent(object, path) {
        Some((Value::Array(items), key)) if key == "-" => items.push(value),
        Some((Value::Array(items), key)) => items.insert(index(&key, items.len() + 1)?, value),
        _ => *entry(object, path)? = value,
    }
    Some(())
}

fn remove(object: &mut Value, path: &str) -> Option<Value> {
    match parent(object, path)? {
        (Value::Object(fields), key) => fields.remove(&key),
        (Value::Array(items), key) => index(&key, items.len()).map(|index| items.remove(index)),
        _ => None,
    }
}

#[test]
fn a_patch_may_be_as_loose_as_the_api_server_allows_and_no_looser() {
    use serde_json::json;
    let list = |items: Value| Ok(json!({"list": items}));
    for (operation, expected) in [
        (json!({"op": "replace", "path": "/a~1b", "value": 1}), Ok(json!({"list": [1, 2], "a/b": 1}))),
        (json!({"op": "add", "path": "/a"}), Ok(json!({"list": [1, 2], "a": null}))),
        (json!({"op": "test", "path": "/a", "value": null}), list(json!([1, 2]))),
        (json!({"op": "add", "path": "/list/-1", "value": 3}), list(json!([1, 2, 3]))),
        (json!({"op": "replace", "path": "/list/-1", "value": 3}), list(json!([1, 3]))),
        (json!({"op": "remove", "path": "/list/-2"}), list(json!([2]))),
        (json!({"op": "move", "from": "/list/0", "path": "/list/-"}), list(json!([2, 1]))),
        (json!({"op": "remove", "path": "/list/-3"}), Err(PatchError::Path)),
        (json!({"op": "replace", "path": "/list/2", "value": 3}), Err(PatchError::Path)),
        (json!({"op": "replace", "path": "/a/b", "value": 3}), Err(PatchError::Path)),
        (json!({"op": "move", "from": "/list", "path": "/list/0"}), Err(PatchError::Path)),
        (json!({"op": "move", "from": "/a", "path": "/b"}), Err(PatchError::From)),
        (json!({"op": "test", "path": "/a", "value": 1}), Err(PatchError::TestFailed)),
    ] {
        let mut object = json!({"list": [1, 2]});
        let applied = PatchOperation::deserialize(&operation).unwrap().apply(&mut object);
        assert_eq!(applied.map(|()| object), expected, "{operation}");
    }
}
