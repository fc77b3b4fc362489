//! When another writer undoes each repair at once, repairs back off, object by object.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use tokio::time::Instant;

use crate::api::inventory::Key;

const FREE_REPAIRS: u32 = 5;
/// An object that stays repaired this long starts afresh.
const PEACE: Duration = Duration::from_secs(10);
const LONGEST_TRUCE: Duration = Duration::from_secs(300);

/// For each object, its repairs in a row, and when the next is allowed.
#[derive(Default)]
pub struct Fights(BTreeMap<Key, (u32, Instant)>);

impl Fights {
    /// Returns the first wait of a fight, which is the moment to speak of it.
    pub fn note_repair(&mut self, key: &Key) -> Option<Duration> {
        let now = Instant::now();
        self.0.retain(|_, (_, allowed)| *allowed + PEACE > now);
        let (repairs, allowed) = self.0.entry(key.clone()).or_insert((0, now));
        *repairs += 1;
        let wait = repairs
            .checked_sub(FREE_REPAIRS)
            .map_or(Duration::ZERO, |over| Duration::from_secs(2 << over.min(16)).min(LONGEST_TRUCE));
        *allowed = now + wait;
        (*repairs == FREE_REPAIRS).then_some(wait)
    }

    pub fn is_in_truce(&self, key: &Key) -> bool {
        self.0.get(key).is_some_and(|(_, allowed)| *allowed > Instant::now())
    }

    pub fn truces(&self) -> BTreeSet<Key> {
        self.0.keys().filter(|key| self.is_in_truce(key)).cloned().collect()
    }

    pub fn next_truce_end(&self) -> Option<Instant> {
        self.0.values().map(|(_, allowed)| *allowed).filter(|allowed| *allowed > Instant::now()).min()
    }
}
