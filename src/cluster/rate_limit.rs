//! Paces what would otherwise come in floods. Pure.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

const KEYS_KEPT: usize = 8192;

/// Allows a burst for each key, and then one per period.
pub struct RateLimit {
    burst: u32,
    period: Duration,
    /// When each key has its whole burst again.
    restored_at: BTreeMap<u64, Duration>,
}

impl RateLimit {
    pub const fn new(burst: u32, period: Duration) -> Self {
        Self { burst, period, restored_at: BTreeMap::new() }
    }

    /// `now` is on any clock that only goes forward.
    pub fn allows(&mut self, key: impl Hash, now: Duration) -> bool {
        if self.restored_at.len() >= KEYS_KEPT {
            // Those that were used only once are no floods.
            self.restored_at.retain(|_, restored| *restored > now + self.period);
            if self.restored_at.len() >= KEYS_KEPT / 2 {
                self.restored_at.clear();
            }
        }
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let restored = self.restored_at.entry(hasher.finish()).or_default();
        let after = now.max(*restored) + self.period;
        let is_allowed = after <= now + self.period * self.burst;
        if is_allowed {
            *restored = after;
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_gets_its_burst_and_then_one_per_period_while_others_pass() {
        let mut limit = RateLimit::new(5, Duration::from_secs(60));
        let mut passed = 0;
        for tick in 0..60_000 {
            let now = Duration::from_millis(10 * tick);
            passed += usize::from(limit.allows("flood", now));
            assert!(limit.allows(tick, now) && limit.restored_at.len() <= KEYS_KEPT);
        }
        assert_eq!(passed, 5 + 9);
    }
}
