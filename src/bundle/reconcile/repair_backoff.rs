//! When another writer undoes each repair at once, repairs back off, object by object.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use keelson_api::inventory::Key;
use tokio::time::Instant;

const FREE_REPAIRS: u32 = 5;
/// An object that stays repaired this long starts afresh.
const RESET_AFTER: Duration = Duration::from_secs(10);
const LONGEST_WAIT: Duration = Duration::from_secs(300);

/// For each object, its repairs in a row, and when the next is allowed.
#[derive(Default)]
pub struct RepairBackoff(BTreeMap<Key, (u32, Instant)>);

impl RepairBackoff {
    /// Returns the wait only when the back-off begins, so that there is one Event about it.
    pub fn note_repair(&mut self, key: &Key) -> Option<Duration> {
        let now = Instant::now();
        self.0.retain(|_, (_, allowed)| *allowed + RESET_AFTER > now);
        let (repairs, allowed) = self.0.entry(key.clone()).or_insert((0, now));
        *repairs += 1;
        let wait = repairs
            .checked_sub(FREE_REPAIRS)
            .map_or(Duration::ZERO, |over| Duration::from_secs(2 << over.min(16)).min(LONGEST_WAIT));
        *allowed = now + wait;
        (*repairs == FREE_REPAIRS).then_some(wait)
    }

    pub fn is_backing_off(&self, key: &Key) -> bool {
        self.0.get(key).is_some_and(|(_, allowed)| *allowed > Instant::now())
    }

    pub fn backing_off(&self) -> BTreeSet<Key> {
        self.0.keys().filter(|key| self.is_backing_off(key)).cloned().collect()
    }

    pub fn next_allowed(&self) -> Option<Instant> {
        self.0.values().map(|(_, allowed)| *allowed).filter(|allowed| *allowed > Instant::now()).min()
    }
}
