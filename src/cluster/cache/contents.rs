//! What a cache holds. Pure. It never goes back in time: a write's answer is put in at once, and the watch's older
//! events are dropped. An object that cannot be read is set aside by name and stops nothing.

use std::{collections::BTreeMap, sync::Arc};

use kube::api::ObjectMeta;

use super::{
    cached::Cached,
    object_set::ObjectSet,
    raw::{Raw, Unreadable},
};
use crate::cluster::meta::version;

/// Index key and name.
pub type CacheKey = (String, String);

/// Enough for one that is held by its name alone, as those of caches with a budget are.
const UNREADABLE_BYTES: usize = 2048;

pub struct Contents<K> {
    objects: ObjectSet<K>,
    /// By UID.
    unreadable: BTreeMap<String, Unreadable>,
    watched_version: u64,
    object_bytes: usize,
}

impl<K> Default for Contents<K> {
    fn default() -> Self {
        Self { objects: ObjectSet::default(), unreadable: BTreeMap::new(), watched_version: 0, object_bytes: 0 }
    }
}

fn key<K: Cached>(object: &K) -> CacheKey {
    (object.index_key().to_owned(), object.meta().name.clone().unwrap_or_default())
}

/// Each change returns the object's key, unless nothing but its resourceVersion is new.
impl<K: Cached> Contents<K> {
    fn put(&mut self, mut object: K) -> Option<CacheKey> {
        object.meta_mut().managed_fields = None;
        object.slim();
        let (key, mut changed) = (key(&object), true);
        if let Some(old) = self.objects.get(&key.0, &key.1) {
            if version(old.meta()) > version(object.meta()) {
                return None;
            }
            let new_version =
                std::mem::replace(&mut object.meta_mut().resource_version, old.meta().resource_version.clone());
            changed = **old != object;
            object.meta_mut().resource_version = new_version;
        }
        self.replace(&key, Some(object));
        changed.then_some(key)
    }

    fn replace(&mut self, key: &CacheKey, new: Option<K>) {
        self.object_bytes += new.as_ref().map_or(0, K::held_bytes);
        let old = match new {
            Some(new) => self.objects.insert(Arc::new(new)),
            None => self.objects.remove(&key.0, &key.1),
        };
        self.object_bytes = self.object_bytes.saturating_sub(old.map_or(0, |old| old.held_bytes()));
    }

    /// Without the objects that a list in progress holds too.
    pub(super) fn bytes(&self) -> usize {
        self.object_bytes + self.unreadable.len() * UNREADABLE_BYTES
    }

    /// After a list has been given up.
    pub(super) fn recount(&mut self) {
        self.object_bytes = self.objects.iter().map(|object| object.held_bytes()).sum();
    }

    /// Takes in the answer to a write.
    pub fn remember(&mut self, object: K) -> Option<CacheKey> {
        // If the watch is already past this version, it may have seen the object deleted.
        (version(object.meta()) > self.watched_version).then(|| self.put(object))?
    }

    /// Takes in an event of the watch.
    pub fn observe(&mut self, object: K, is_deleted: bool) -> Option<CacheKey> {
        let seen = version(object.meta());
        self.watched_version = self.watched_version.max(seen);
        if !is_deleted {
            return self.put(object);
        }
        let key = key(&object);
        if self.objects.get(&key.0, &key.1).is_some_and(|held| version(held.meta()) <= seen) {
            self.replace(&key, object.remains());
        }
        Some(key)
    }

    pub(super) fn observe_raw(&mut self, raw: &Raw, is_deleted: bool) -> Option<CacheKey> {
        let ObjectMeta { uid, namespace, name, .. } = &raw.metadata;
        let was_unreadable = self.unreadable.remove(uid.as_deref().unwrap_or_default());
        let unreadable = match K::from_raw(raw) {
            Ok(object) => return self.observe(object, is_deleted),
            Err(unreadable) => unreadable,
        };
        self.watched_version = self.watched_version.max(version(&raw.metadata));
        let mut held = None;
        if was_unreadable.is_none() {
            held = self.objects.iter().find(|held| held.meta().uid == *uid).map(|held| key(&**held));
            held.iter().for_each(|key| self.replace(key, None));
            if !is_deleted {
                tracing::warn!(name, error = unreadable.error, "an object cannot be read; correct or delete it");
            }
        }
        self.unreadable.extend((!is_deleted).then(|| (uid.clone().unwrap_or_default(), unreadable)));
        held.or_else(|| Some((namespace.clone().unwrap_or_default(), name.clone().unwrap_or_default())))
    }

    /// Takes in an item of a list. The earlier list's copy is let go, so that a list does not double the memory.
    pub(super) fn relist(&mut self, raw: &Raw, earlier: &mut Self) {
        if let Some((index_key, name)) = self.observe_raw(raw, false)
            && let Some((old, new)) = earlier.objects.get(&index_key, &name).zip(self.objects.get(&index_key, &name))
            && version(old.meta()) <= version(new.meta())
        {
            earlier.object_bytes = earlier.object_bytes.saturating_sub(old.held_bytes());
            earlier.objects.insert(new.clone());
        }
    }

    pub fn get(&self, index_key: &str, name: &str) -> Option<Arc<K>> {
        self.objects.get(index_key, name).cloned()
    }

    pub fn all(&self) -> impl ExactSizeIterator<Item = &Arc<K>> {
        self.objects.iter()
    }

    pub fn by_index(&self, index_key: &str) -> Vec<Arc<K>> {
        self.objects.by_index(index_key).cloned().collect()
    }

    pub fn unreadable(&self) -> Vec<Unreadable> {
        self.unreadable.values().cloned().collect()
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::*;

    fn map(version: u64, data: serde_json::Value) -> Raw {
        let metadata = json!({"name": "a", "uid": "1", "resourceVersion": version.to_string()});
        serde_json::from_value(json!({"metadata": metadata, "data": data})).unwrap()
    }

    #[test]
    fn a_late_event_does_not_undo_a_newer_write() {
        let mut contents = Contents::<ConfigMap>::default();
        contents.remember(map(9, json!({"v": "new"})).parse().unwrap());
        assert_eq!(contents.observe_raw(&map(8, json!({"v": "old"})), false), None);
        contents.observe_raw(&map(8, json!({})), true);
        assert_eq!(contents.get("", "a").unwrap().data.as_ref().unwrap()["v"], "new");
    }

    #[test]
    fn a_change_to_nothing_that_is_held_wakes_nobody() {
        let mut contents = Contents::<ConfigMap>::default();
        assert!(contents.observe_raw(&map(1, json!({})), false).is_some());
        assert_eq!(contents.observe_raw(&map(2, json!({})), false), None);
        assert_eq!(version(&contents.get("", "a").unwrap().metadata), 2);
    }

    #[test]
    fn an_unreadable_object_is_set_aside_with_its_field_until_corrected() {
        let mut contents = Contents::<ConfigMap>::default();
        contents.observe_raw(&map(1, json!({})), false);
        contents.observe_raw(&map(2, json!({"v": 5})), false);
        assert_eq!(contents.all().len(), 0);
        assert!(contents.unreadable["1"].error.starts_with("data.v:"));
        contents.observe_raw(&map(3, json!({})), false);
        assert_eq!((contents.all().len(), contents.unreadable.len()), (1, 0));
    }

    #[test]
    fn a_second_list_keeps_one_copy_of_each_object() {
        let (mut first, mut second) = (Contents::<ConfigMap>::default(), Contents::default());
        first.observe_raw(&map(1, json!({})), false);
        second.relist(&map(2, json!({})), &mut first);
        assert!(Arc::ptr_eq(&first.get("", "a").unwrap(), &second.get("", "a").unwrap()));
    }
}
