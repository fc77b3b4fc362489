//! Objects in the order of their index keys and names. Each is its own key, since copies of the keys would cost
//! a large fleet megabytes.

use std::{borrow::Borrow, cmp::Ordering, collections::BTreeSet, ops::Bound, sync::Arc};

use super::cached::Cached;
use crate::cluster::meta::Meta;

pub struct ObjectSet<K>(BTreeSet<Entry<K>>);

impl<K> Default for ObjectSet<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Cached> ObjectSet<K> {
    /// Returns the object that had the same index key and name.
    pub fn insert(&mut self, object: Arc<K>) -> Option<Arc<K>> {
        self.0.replace(Entry(object)).map(|entry| entry.0)
    }

    pub fn remove(&mut self, index_key: &str, name: &str) -> Option<Arc<K>> {
        self.0.take::<dyn Keyed>(&(index_key, name)).map(|entry| entry.0)
    }

    pub fn get(&self, index_key: &str, name: &str) -> Option<&Arc<K>> {
        self.0.get::<dyn Keyed>(&(index_key, name)).map(|entry| &entry.0)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Arc<K>> {
        self.0.iter().map(|entry| &entry.0)
    }

    pub fn by_index(&self, index_key: &str) -> impl Iterator<Item = &Arc<K>> {
        let from = self.0.range::<dyn Keyed, _>((Bound::Included(&(index_key, "") as &dyn Keyed), Bound::Unbounded));
        from.map(|entry| &entry.0).take_while(move |object| object.index_key() == index_key)
    }
}

struct Entry<K>(Arc<K>);

/// Lets the set be searched with an index key and a name, and no object.
trait Keyed {
    fn key(&self) -> (&str, &str);
}

impl Keyed for (&str, &str) {
    fn key(&self) -> (&str, &str) {
        *self
    }
}

impl<K: Cached> Keyed for Entry<K> {
    fn key(&self) -> (&str, &str) {
        (self.0.index_key(), self.0.name())
    }
}

impl<'a, K: Cached> Borrow<dyn Keyed + 'a> for Entry<K> {
    fn borrow(&self) -> &(dyn Keyed + 'a) {
        self
    }
}

/// The set needs an entry and what it is borrowed as to have the same order.
macro_rules! order_by_key {
    ($kind:ty $(, $object:ident)?) => {
        impl$(<$object: Cached>)? Ord for $kind {
            fn cmp(&self, other: &Self) -> Ordering {
                self.key().cmp(&other.key())
            }
        }

        impl$(<$object: Cached>)? PartialOrd for $kind {
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl$(<$object: Cached>)? PartialEq for $kind {
            fn eq(&self, other: &Self) -> bool {
                self.key() == other.key()
            }
        }

        impl$(<$object: Cached>)? Eq for $kind {}
    };
}

order_by_key!(dyn Keyed + '_);
order_by_key!(Entry<K>, K);

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use k8s_openapi::api::core::v1::ConfigMap;
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        #[test]
        fn it_answers_as_a_map_by_index_key_and_name_would(
            steps in prop::collection::vec(("[ab]{0,2}", "[ab]{0,2}", any::<bool>()), 0..80),
        ) {
            let (mut set, mut map) = (ObjectSet::<ConfigMap>::default(), BTreeMap::new());
            for (step, (namespace, name, is_removal)) in steps.into_iter().enumerate() {
                let key = (namespace.clone(), name.clone());
                if is_removal {
                    prop_assert_eq!(set.remove(&namespace, &name), map.remove(&key));
                } else {
                    let metadata = json!({"namespace": namespace, "name": name, "generation": step});
                    let object = Arc::new(serde_json::from_value::<ConfigMap>(json!({"metadata": metadata})).unwrap());
                    prop_assert_eq!(set.insert(object.clone()), map.insert(key.clone(), object));
                }
                prop_assert_eq!(set.get(&namespace, &name), map.get(&key));
                prop_assert!(set.iter().eq(map.values()));
                prop_assert!(set.by_index(&namespace).eq(map.values().filter(|it| it.index_key() == namespace)));
            }
        }
    }
}
