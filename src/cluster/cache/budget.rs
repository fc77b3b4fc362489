//! The memory and the time that a group of caches share.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use tokio::sync::{Mutex, Semaphore};

use crate::cluster::{answer::TOO_LARGE, error::ErrorKind};

/// After an outage all caches list again, and what they read comes on top of what they hold.
const LISTS_AT_ONCE: usize = 2;
pub const BYTES_BETWEEN_YIELDS: usize = 128 << 10;
/// Only yielding would let a call of another task through one hop at a time, and a repair takes dozens of hops.
const BYTES_PER_SECOND: f64 = (24 << 20) as f64;

pub struct Budget {
    limit: usize,
    refusal: String,
    used: AtomicUsize,
    bytes_since_yield: Mutex<usize>,
    pub(super) lists: Semaphore,
}

impl Budget {
    /// `refusal` is the message of a cache that passes the limit.
    pub fn new(limit: usize, refusal: String) -> Arc<Self> {
        let lists = Semaphore::new(LISTS_AT_ONCE);
        Arc::new(Self { limit, refusal, used: AtomicUsize::new(0), bytes_since_yield: Mutex::new(0), lists })
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Lets other tasks run before this many bytes are worked on. The lock is held meanwhile, so that a hundred
    /// busy caches delay those tasks no more than one does.
    pub(super) async fn pace(&self, bytes: usize) {
        let mut since_yield = self.bytes_since_yield.lock().await;
        *since_yield += bytes;
        if *since_yield >= BYTES_BETWEEN_YIELDS {
            let pause = std::time::Duration::from_secs_f64(std::mem::take(&mut *since_yield) as f64 / BYTES_PER_SECOND);
            tokio::time::sleep(pause).await;
        }
    }
}

/// A part of a budget. Dropping it gives the bytes back.
pub struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Charge {
    pub fn new(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    pub fn set(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes, Relaxed);
        self.budget.used.fetch_sub(std::mem::replace(&mut self.bytes, bytes), Relaxed);
    }

    pub fn check(&self) -> Result<(), ErrorKind> {
        match self.budget.used() > self.budget.limit {
            true => Err(ErrorKind::refused(TOO_LARGE, "RequestEntityTooLarge", &self.budget.refusal)),
            false => Ok(()),
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
