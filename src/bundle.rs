//! Applies sets of manifests. One [`engine`] serves both `keelson apply` and the Bundle [`controller`].
//!
//! The engine reads what is there, has the server check every change, writes the inventory, applies in stages, and
//! prunes. What it does with each object is decided purely, in `plan`.

pub mod changes;
pub mod controller;
pub mod desired;
pub mod engine;
mod fields;
pub mod identity;
mod live;
pub mod metrics;
mod plan;
pub mod prune;
mod reconcile;
pub mod record;
mod redact;
mod sources;
mod status;
pub mod watches;

/// Calls in flight at once. More would only queue in the API server.
const AT_ONCE: usize = 16;

async fn concurrently<T>(calls: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    use futures::StreamExt;
    let numbered = calls.into_iter().enumerate().map(async |(index, call)| (index, call.await));
    let mut results: Vec<_> = futures::stream::iter(numbered).buffer_unordered(AT_ONCE).collect().await;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
