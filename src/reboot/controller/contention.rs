//! Notices when another writer keeps undoing a write to a node, so that the two do not fight. Pure.

use std::{collections::BTreeMap, time::Duration};

/// Once may be an accident, and a stale cache can repeat a write once more.
const CONTESTED_AFTER: u32 = 3;
/// A write that has lasted this long was not undone in a fight.
const FORGOTTEN_AFTER: Duration = Duration::from_secs(3600);

/// By what is written: the latest write's content, how often in a row it was made, and when last.
#[derive(Default)]
pub struct Contention(BTreeMap<String, (String, u32, Duration)>);

impl Contention {
    /// Notes a write that succeeded. Returns whether that makes it contested. `now` is on any clock that only goes forward.
    pub fn note(&mut self, key: &str, content: String, now: Duration) -> bool {
        let earlier = self.0.remove(key).filter(|(same, _, at)| *same == content && now < *at + FORGOTTEN_AFTER);
        let times = earlier.map_or(1, |(_, times, _)| times + 1);
        self.0.insert(key.into(), (content, times, now));
        times == CONTESTED_AFTER
    }

    pub fn is_contested(&self, key: &str, content: &str, now: Duration) -> bool {
        self.0.get(key).is_some_and(|(same, times, at)| {
            same == content && *times >= CONTESTED_AFTER && now < *at + FORGOTTEN_AFTER
        })
    }

    pub fn forget_old(&mut self, now: Duration) {
        self.0.retain(|_, (_, _, at)| now < *at + FORGOTTEN_AFTER);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_write_three_times_in_a_row_is_contested_and_only_for_a_while() {
        let mut contention = Contention::default();
        let said = ["on", "off", "on", "on", "on", "on"]
            .map(|content| contention.note("taint", content.into(), Duration::ZERO));
        assert_eq!(said, [false, false, false, false, true, false]);
        assert!(contention.is_contested("taint", "on", Duration::ZERO));
        assert!(
            !contention.is_contested("taint", "off", Duration::ZERO)
                && !contention.is_contested("taint", "on", FORGOTTEN_AFTER)
        );
    }
}
