//! What one evaluation may spend, and has spent.

use std::{
    cell::RefCell,
    collections::HashMap,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    time::{Duration, Instant},
};

const STEPS: usize = 100_000;
const MEMORY: usize = 32 << 20;
/// For what is slow without being large, such as a long comparison in a loop.
pub const DEADLINE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Limit {
    #[error("it takes more than the limit of 100,000 steps")]
    Steps,
    #[error("it takes more than the limit of 1s")]
    Time,
    #[error("its values take more than the limit of 32 MiB")]
    Memory,
    #[error("a regular expression is over the limit of 1,024 bytes, or of 4 MiB once compiled")]
    PatternSize,
    #[error("a regular expression that ignores case is over the limit of 16 character classes")]
    PatternClasses,
    #[error("a regular expression takes more than the limit of 2,000,000 steps on this text")]
    PatternSteps,
    #[error("the text of a duration is over the limit of 1,024 bytes")]
    Duration,
}

struct Spent {
    deadline: Instant,
    steps: usize,
    bytes: usize,
    /// The largest value so far at each place in the expression.
    largest: HashMap<i64, usize>,
}

thread_local! {
    static SPENT: RefCell<Option<Spent>> = const { RefCell::new(None) };
}

/// While this is true a panic is the library's, on a user's expression, and must not end the process.
pub fn is_running() -> bool {
    SPENT.with(|spent| spent.try_borrow().map_or(true, |spent| spent.is_some()))
}

/// The error is `None` if the library panicked.
pub fn within<T>(time: Duration, work: impl FnOnce() -> T) -> Result<T, Option<Limit>> {
    SPENT.set(Some(Spent { deadline: Instant::now() + time, steps: 0, bytes: 0, largest: HashMap::new() }));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    SPENT.set(None);
    outcome.map_err(|cause| cause.downcast_ref().copied())
}

/// Ends the evaluation. It unwinds because CEL lets `||`, `&&` and the macros drop an error and go on.
pub fn exceed(limit: Limit) -> ! {
    resume_unwind(Box::new(limit))
}

fn spend(change: impl FnOnce(&mut Spent)) {
    let exceeded = SPENT.with_borrow_mut(|spent| {
        let spent = spent.as_mut()?;
        change(spent);
        match () {
            () if spent.steps > STEPS => Some(Limit::Steps),
            () if spent.bytes > MEMORY => Some(Limit::Memory),
            () => (Instant::now() >= spent.deadline).then_some(Limit::Time),
        }
    });
    if let Some(limit) = exceeded {
        exceed(limit);
    }
}

pub fn check_time() {
    spend(|_| {});
}

pub fn step() {
    spend(|spent| spent.steps += 1);
}

/// For a value that may last until the evaluation ends.
pub fn keep(bytes: usize) {
    spend(|spent| spent.bytes += bytes);
}

/// For a value that is gone before the same place gives another. CEL has no recursion, so only the largest counts.
pub fn hold(place: i64, bytes: usize) {
    spend(|spent| {
        let largest = spent.largest.entry(place).or_default();
        spent.bytes += bytes.saturating_sub(*largest);
        *largest = bytes.max(*largest);
    });
}
