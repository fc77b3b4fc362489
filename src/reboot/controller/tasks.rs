//! Work under way, by key, and work that must wait after a failure.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use futures::{FutureExt, future::LocalBoxFuture, stream::FuturesUnordered};
use tokio::time::Instant;

use super::context::RebootContext;
use crate::cluster::{ApiError, backoff::Backoff};

/// How long a write that leaves nothing for the cache is given to show up in the watch.
const WATCH_LAG: Duration = Duration::from_millis(250);
const FORGOTTEN_AFTER: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Tasks<'a> {
    pub running: FuturesUnordered<LocalBoxFuture<'a, (String, Result<bool, ApiError>)>>,
    pub keys: BTreeSet<String>,
    delayed: BTreeMap<String, (Instant, Backoff)>,
}

impl<'a> Tasks<'a> {
    pub fn is_failing(&self, key: &str) -> bool {
        self.delayed.get(key).is_some_and(|(_, backoff)| backoff.failures() > 2)
    }

    pub fn start(&mut self, key: String, job: impl Future<Output = Result<bool, ApiError>> + 'a) {
        let waiting = self.delayed.get(&key).is_some_and(|(until, _)| *until > Instant::now());
        if !waiting && self.keys.insert(key.clone()) {
            self.running.push(job.map(|result| (key, result)).boxed_local());
        }
    }

    pub fn finish(&mut self, context: &RebootContext, key: String, result: Result<bool, ApiError>) {
        self.keys.remove(&key);
        let mut backoff = self.delayed.remove(&key).map(|(_, backoff)| backoff).unwrap_or_default();
        let wait = match result {
            Ok(true) => return,
            Ok(false) => WATCH_LAG.max(backoff.next_wait()),
            Err(error) if error.is_conflict() => backoff.next_wait() / 4,
            Err(error) => {
                context.metrics.count_error(&error);
                if backoff.is_new_error(&error.to_string()) {
                    tracing::warn!("{error}");
                }
                backoff.next_wait()
            }
        };
        self.delayed.insert(key, (Instant::now() + wait, backoff));
    }

    pub fn next_retry(&mut self) -> Option<Instant> {
        let now = Instant::now();
        self.delayed.retain(|_, (until, _)| *until + FORGOTTEN_AFTER > now);
        self.delayed.values().map(|(until, _)| *until).filter(|until| *until > now).min()
    }
}
