//! The leader's loop: one worker for each provider that exists, or that a Service names.

use std::{collections::BTreeSet, convert::Infallible};

use futures::{StreamExt, stream::FuturesUnordered};

use super::{context::CloudContext, worker};

pub async fn run(context: &CloudContext<'_>) -> Infallible {
    let (mut running, mut workers) = (BTreeSet::new(), FuturesUnordered::new());
    let mut changes = context.caches.signal.subscribe();
    loop {
        for name in context.caches.provider_names().into_iter().filter(|name| running.insert(name.clone())) {
            workers.push(async move {
                worker::run(context, &name).await;
                name
            });
        }
        tokio::select! {
            Some(ended) = workers.next() => drop(running.remove(&ended)),
            _ = changes.changed() => {}
        }
    }
}
