//! Growing waits between retries, and the memory that keeps one error from being logged twice.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Backoff {
    failures: u32,
    last_error: String,
}

impl Backoff {
    /// Jittered, so that a fleet of agents does not return all at once.
    pub fn next_wait(&mut self) -> Duration {
        self.next_wait_between(FIRST, LONGEST)
    }

    pub fn next_wait_between(&mut self, first: Duration, longest: Duration) -> Duration {
        // Halved, since the jitter adds up to as much again.
        let builder = ExponentialBuilder::new().with_min_delay(first / 2).with_max_delay(longest / 2);
        let builder = builder.with_jitter().with_jitter_seed(fastrand::u64(..)).without_max_times();
        let wait = builder.build().nth(self.failures.min(16) as usize);
        self.failures += 1;
        wait.unwrap_or(longest)
    }

    /// Whether this error differs from the one before.
    pub fn is_new_error(&mut self, error: &str) -> bool {
        let is_new = self.last_error != error;
        error.clone_into(&mut self.last_error);
        is_new
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}

#[test]
fn waits_double_up_to_the_longest_and_the_jitter_only_shortens_them() {
    let mut backoff = Backoff::default();
    for doublings in 0..20 {
        let (most, wait) = ((FIRST * (1 << doublings)).min(LONGEST), backoff.next_wait());
        assert!((most.mul_f64(0.49)..=most.mul_f64(1.01)).contains(&wait), "{wait:?} for {most:?}");
    }
}
