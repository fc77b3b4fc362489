//! Makes many API calls, a bounded number at a time.

use futures::StreamExt;

/// More would only queue in the API server.
const CALLS_IN_FLIGHT: usize = 16;

/// The results are in the order of the calls.
pub async fn concurrently<T>(calls: impl IntoIterator<Item = impl Future<Output = T>>) -> Vec<T> {
    let numbered = calls.into_iter().enumerate().map(async |(index, call)| (index, call.await));
    let mut results: Vec<_> = futures::stream::iter(numbered).buffer_unordered(CALLS_IN_FLIGHT).collect().await;
    results.sort_by_key(|(index, _)| *index);
    results.into_iter().map(|(_, result)| result).collect()
}
