//! Growing waits between retries, and the memory that keeps one fault from being logged twice.

use std::time::Duration;

const FIRST: Duration = Duration::from_millis(100);
const LONGEST: Duration = Duration::from_secs(8);

#[derive(Default)]
pub struct Backoff {
    failures: u32,
    last_fault: String,
}

impl Backoff {
    /// Jittered, so that a fleet of agents does not return all at once.
    pub fn next_wait(&mut self) -> Duration {
        self.next_wait_between(FIRST, LONGEST)
    }

    pub fn next_wait_between(&mut self, first: Duration, longest: Duration) -> Duration {
        let wait = first.saturating_mul(1 << self.failures.min(16)).min(longest);
        self.failures += 1;
        wait.mul_f64(0.5 + fastrand::f64() / 2.0)
    }

    /// Whether this fault differs from the one before.
    pub fn is_news(&mut self, fault: &str) -> bool {
        let news = self.last_fault != fault;
        fault.clone_into(&mut self.last_fault);
        news
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }

    pub fn reset(&mut self) {
        *self = Self::default();
    }
}
