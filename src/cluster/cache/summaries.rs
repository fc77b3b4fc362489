//! A watched collection of which only a few bytes are kept for each object, and nothing for most.

use std::{
    collections::BTreeMap,
    ops::Bound,
    sync::{Arc, Mutex},
};

use kube::runtime::watcher::Event;
use tokio::task::AbortHandle;

use super::{ChangeSignal, Listener, follow::follow, lock, raw::Raw, sink::Sink};
use crate::cluster::{ApiError, Cluster, ResourceRef, error::ErrorKind};

pub trait Summary: Clone + PartialEq + Send + 'static {
    /// `None` for an object that is of no interest.
    fn of(object: &Raw) -> Option<Self>;
}

struct Entry<V> {
    summary: V,
    /// The latest list that it was in or came after.
    list: u32,
}

/// A new list replaces entries one by one, so that it does not double the memory.
struct SummaryTable<V> {
    /// By namespace, and then by name.
    entries: BTreeMap<String, BTreeMap<Box<str>, Entry<V>>>,
    list: u32,
    is_current: bool,
}

impl<V: Clone + PartialEq> SummaryTable<V> {
    /// Returns whether anything changed.
    fn set(&mut self, object: &Raw, summary: Option<V>) -> bool {
        let namespace = object.metadata.namespace.clone().unwrap_or_default();
        let name = object.metadata.name.as_deref().unwrap_or_default();
        let names = self.entries.entry(namespace.clone()).or_default();
        let earlier = match summary.clone() {
            Some(summary) => names.insert(name.into(), Entry { summary, list: self.list }),
            None => names.remove(name),
        };
        if names.is_empty() {
            self.entries.remove(&namespace);
        }
        earlier.map(|entry| entry.summary) != summary
    }

    fn apply(&mut self, event: Event<Raw>, summarize: impl Fn(&Raw) -> Option<V>) -> bool {
        match event {
            Event::Apply(object) => return self.set(&object, summarize(&object)),
            Event::Delete(object) => return self.set(&object, None),
            Event::Init => (self.list, self.is_current) = (self.list.wrapping_add(1), false),
            Event::InitApply(object) => drop(self.set(&object, summarize(&object))),
            Event::InitDone => {
                self.entries.values_mut().for_each(|names| names.retain(|_, entry| entry.list == self.list));
                self.entries.retain(|_, names| !names.is_empty());
                self.is_current = true;
            }
        }
        self.is_current
    }
}

struct TableUpdater<V, F> {
    table: Arc<Mutex<SummaryTable<V>>>,
    summarize: F,
    listener: Listener,
}

impl<V: Clone + PartialEq + Send, F: Fn(&Raw) -> Option<V> + Send> Sink for TableUpdater<V, F> {
    fn event(&mut self, event: Event<Raw>) -> Result<(), ErrorKind> {
        let changed = match &event {
            Event::Apply(object) | Event::Delete(object) => Some(object.metadata.clone()),
            _ => None,
        };
        if lock(&self.table).apply(event, &self.summarize) {
            (self.listener)(
                changed
                    .as_ref()
                    .map(|it| (it.namespace.as_deref().unwrap_or_default(), it.name.as_deref().unwrap_or_default())),
            );
        }
        Ok(())
    }

    fn failure(&mut self, _: ApiError) {
        lock(&self.table).is_current = false;
    }
}

/// Dropping it ends the watch.
pub struct Summaries<V> {
    table: Arc<Mutex<SummaryTable<V>>>,
    task: AbortHandle,
}

impl<V> Drop for Summaries<V> {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl<V: Summary> Summaries<V> {
    pub fn watch(cluster: &Cluster, target: ResourceRef, signal: &ChangeSignal) -> Self {
        let signal = signal.clone();
        Self::watch_with(cluster, target, V::of, Arc::new(move |_| signal.send_replace(())))
    }
}

impl<V: Clone + PartialEq + Send + 'static> Summaries<V> {
    pub fn watch_with(
        cluster: &Cluster,
        target: ResourceRef,
        summarize: impl Fn(&Raw) -> Option<V> + Send + 'static,
        listener: Listener,
    ) -> Self {
        let table = Arc::new(Mutex::new(SummaryTable { entries: BTreeMap::new(), list: 0, is_current: false }));
        let sink = Box::new(TableUpdater { table: table.clone(), summarize, listener });
        Self { table, task: tokio::spawn(follow(cluster.clone(), target, None, sink)).abort_handle() }
    }

    /// Listed, and watched without an error since.
    pub fn is_current(&self) -> bool {
        lock(&self.table).is_current
    }

    pub fn get(&self, namespace: &str, name: &str) -> Option<V> {
        Some(lock(&self.table).entries.get(namespace)?.get(name)?.summary.clone())
    }

    /// Those in the namespace whose names begin with the prefix, and that `is_wanted` accepts, with their names.
    pub fn find(&self, namespace: &str, prefix: &str, is_wanted: impl Fn(&V) -> bool) -> Vec<(Box<str>, V)> {
        let table = lock(&self.table);
        let Some(names) = table.entries.get(namespace) else { return Vec::new() };
        (names.range::<str, _>((Bound::Included(prefix), Bound::Unbounded)))
            .take_while(|(name, _)| name.starts_with(prefix))
            .filter(|(_, entry)| is_wanted(&entry.summary))
            .map(|(name, entry)| (name.clone(), entry.summary.clone()))
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    impl Summary for u8 {
        fn of(object: &Raw) -> Option<Self> {
            object.parse::<serde_json::Value>().ok()?["kept"].as_u64()?.try_into().ok()
        }
    }

    fn apply(table: &mut SummaryTable<u8>, event: Event<Raw>) -> bool {
        table.apply(event, u8::of)
    }

    #[test]
    fn a_new_list_drops_what_went_meanwhile_and_only_a_change_is_signalled() {
        let object = |name, kept: Option<u8>| {
            serde_json::from_value::<Raw>(json!({"metadata": {"namespace": "n", "name": name}, "kept": kept})).unwrap()
        };
        let mut table = SummaryTable::<u8> { entries: BTreeMap::new(), list: 0, is_current: true };
        let changes = [("a", Some(1)), ("a", Some(1)), ("b", Some(1)), ("c", None)];
        assert_eq!(
            changes.map(|(name, kept)| apply(&mut table, Event::Apply(object(name, kept)))),
            [true, false, true, false]
        );

        assert!(!apply(&mut table, Event::Init) && !apply(&mut table, Event::InitApply(object("b", Some(2)))));
        assert_eq!(table.entries["n"].len(), 2);
        assert!(apply(&mut table, Event::InitDone));
        assert_eq!(Vec::from_iter(table.entries["n"].iter().map(|(name, it)| (&**name, it.summary))), [("b", 2)]);
        assert!(apply(&mut table, Event::Apply(object("b", None))) && table.entries.is_empty());
    }
}
