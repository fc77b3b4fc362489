//! Keeps a list and a watch going for a cache.

use std::{sync::Arc, time::Duration};

use futures::StreamExt;
use kube::{
    Api,
    api::ApiResource,
    runtime::watcher::{self, Event},
};

use super::{
    budget::{BYTES_BETWEEN_YIELDS, Budget},
    budgeted::BudgetedWatch,
    raw::Raw,
    sink::{Failure, PAGE_DEADLINE, PAGE_SIZE, Sink, WATCH_SECONDS},
};
use crate::cluster::{
    answer::TOO_LARGE,
    backoff::Backoff,
    client::Cluster,
    error::{ApiError, ErrorKind},
    resource_ref::ResourceRef,
};

/// Slow, since each try may read as much as the whole budget.
const FIRST_WAIT_FOR_ROOM: Duration = Duration::from_secs(5);
const LONGEST_WAIT_FOR_ROOM: Duration = Duration::from_secs(60);

/// Lists and watches for ever. Any error starts over with a list, which gives a definite moment of being current again.
pub async fn follow(cluster: Cluster, target: ResourceRef, budget: Option<Arc<Budget>>, mut sink: Box<dyn Sink>) {
    let mut backoff = Backoff::default();
    loop {
        let began = tokio::time::Instant::now();
        let (verb, cause) = match &budget {
            Some(budget) => {
                Box::pin(BudgetedWatch { cluster: &cluster, target: &target, budget, sink: &mut *sink }.until_error())
                    .await
            }
            None => until_error(&cluster, &target, &mut *sink).await,
        };
        // A list that succeeds is no progress if its watch is refused at once.
        if began.elapsed() > PAGE_DEADLINE {
            backoff.reset();
        }
        let error = ApiError::new(verb, &target, cause);
        if error.code() != 410 && backoff.is_new_error(&error.to_string()) {
            tracing::warn!("{error}");
        }
        let wait = match error.code() {
            TOO_LARGE => backoff.next_wait_between(FIRST_WAIT_FOR_ROOM, LONGEST_WAIT_FOR_ROOM),
            _ => backoff.next_wait(),
        };
        sink.failure(error);
        tokio::time::sleep(wait).await;
    }
}

async fn until_error(cluster: &Cluster, target: &ResourceRef, sink: &mut dyn Sink) -> Failure {
    let resource = ApiResource {
        group: target.group.clone(),
        version: target.version.clone(),
        api_version: target.api_version(),
        kind: String::new(),
        plural: target.plural.clone(),
    };
    let api: Api<Raw> = match &target.namespace {
        Some(namespace) => Api::namespaced_with(cluster.client(), namespace, &resource),
        None => Api::all_with(cluster.client(), &resource),
    };
    let mut config = watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE_SIZE);
    (config.label_selector, config.field_selector) = (target.labels.clone(), target.fields.clone());

    let mut events = watcher::watcher(api, config).boxed();
    let (mut listing, mut bytes_since_yield) = (true, 0);
    loop {
        // The watcher bounds its watches but not its lists.
        let next =
            if listing { tokio::time::timeout(PAGE_DEADLINE, events.next()).await } else { Ok(events.next().await) };
        match next {
            Ok(Some(Ok(event))) => {
                listing = matches!(event, Event::Init | Event::InitApply(_));
                if let Event::InitApply(object) | Event::Apply(object) | Event::Delete(object) = &event {
                    bytes_since_yield += object.text().len();
                }
                if let Err(cause) = sink.event(event) {
                    return ("watch", cause);
                }
                // The objects of a page are all ready at once, and the Lease is renewed on this thread.
                if bytes_since_yield >= BYTES_BETWEEN_YIELDS {
                    bytes_since_yield = 0;
                    tokio::task::yield_now().await;
                }
            }
            Ok(Some(Err(watcher::Error::InitialListFailed(error)))) => return ("list", error.into()),
            Ok(Some(Err(watcher::Error::WatchStartFailed(error) | watcher::Error::WatchFailed(error)))) => {
                return ("watch", error.into());
            }
            Ok(Some(Err(watcher::Error::WatchError(status)))) => return ("watch", ErrorKind::Refused(status)),
            Ok(Some(Err(error))) => return ("watch", ErrorKind::Unreadable(error.to_string())),
            Ok(None) | Err(_) => return ("list", ErrorKind::timeout(PAGE_DEADLINE)),
        }
    }
}
