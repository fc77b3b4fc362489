//! Bounds the calls in flight, and keeps work on large objects off the thread that renews the Lease.

use std::sync::LazyLock;

use futures::StreamExt;
use tokio::{
    runtime::{Builder, Runtime},
    sync::{Semaphore, SemaphorePermit},
    task::JoinHandle,
};

/// More would only queue in the API server.
const CALLS_IN_FLIGHT: usize = 16;
/// Work on less text than this takes a millisecond or two.
pub const QUICK_BYTES: usize = 64 << 10;
/// How much text may be in parsed form at once. That takes up to a hundred times the memory.
const PARSED_BYTES: usize = 1 << 20;

/// An allocator keeps freed memory for the thread that used it, so larger objects than this are all parsed on one.
const LARGE_BYTES: usize = 256 << 10;

static FOR_LARGE_OBJECTS: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_current_thread()
        .max_blocking_threads(1)
        .build()
        .expect("a runtime without drivers needs nothing from the system")
});
static PARSING: ParseBudget = ParseBudget::new();

/// Makes large objects take turns at being parsed. Small ones never wait for them.
pub struct ParseBudget(Semaphore);

impl ParseBudget {
    pub const fn new() -> Self {
        Self(Semaphore::const_new(PARSED_BYTES))
    }

    pub async fn reserve(&self, bytes: usize) -> Option<SemaphorePermit<'_>> {
        if bytes <= QUICK_BYTES { None } else { self.0.acquire_many(bytes.min(PARSED_BYTES) as u32).await.ok() }
    }
}

/// The results are in the order of the calls.
pub async fn concurrently<T>(calls: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    let numbered = calls.into_iter().enumerate().map(async |(index, call)| (index, call.await));
    let mut results: Vec<_> = futures::stream::iter(numbered).buffer_unordered(CALLS_IN_FLIGHT).collect().await;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}

/// Runs `work`, which parses texts of these sizes one after another, on another thread unless it is quick.
pub async fn offload<T: Send + 'static>(
    sizes: impl IntoIterator<Item = usize>,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (total, largest) = sizes.into_iter().fold((0, 0), |(total, largest), size| (total + size, size.max(largest)));
    if total <= QUICK_BYTES {
        return work();
    }
    if largest > LARGE_BYTES {
        return joined(FOR_LARGE_OBJECTS.spawn_blocking(work)).await;
    }
    let permit = PARSING.reserve(largest).await;
    on_another_thread(move || (work(), permit).0).await
}

pub async fn on_another_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    joined(tokio::task::spawn_blocking(work)).await
}

async fn joined<T>(task: JoinHandle<T>) -> T {
    task.await.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}
