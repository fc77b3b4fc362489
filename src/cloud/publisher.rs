//! Writes what the journal knows to the API server. It runs beside the passes, so a slow cloud delays no status,
//! and a status that someone clears comes back without a call to the cloud.

use std::{convert::Infallible, sync::Arc};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;

use super::{
    health::{Health, provider_status},
    journal::Journal,
    objects::{Node, Service},
    progress::Standing,
    wishes::wish,
};
use crate::{
    api::marks,
    cluster::{ApiError, Target, backoff::Backoff, stored::Stored},
};

pub const WRITES_AT_ONCE: usize = 16;

pub async fn run(journal: &Journal<'_>) -> Infallible {
    let (context, mut backoff) = (journal.context, Backoff::default());
    let mut changes = context.caches.bell.subscribe();
    loop {
        let errors = if context.caches.are_current() { publish(journal).await } else { Vec::new() };
        for error in errors.iter().filter(|error| !error.is_race()) {
            context.metrics.count_error(error);
            if backoff.is_news(&error.to_string()) {
                tracing::warn!("{error}");
            }
        }
        if errors.is_empty() {
            backoff.reset();
        }
        tokio::select! {
            () = journal.news.notified() => {}
            _ = changes.changed() => {}
            () = tokio::time::sleep(backoff.next_wait()), if !errors.is_empty() => {}
        }
    }
}

async fn publish(journal: &Journal<'_>) -> Vec<ApiError> {
    let caches = journal.context.caches;
    let mut results = Vec::new();
    for node in caches.nodes.all() {
        results.push(answer_turn(journal, &node).await);
    }
    let services = stream::iter(caches.services_of(journal.name)).map(|service| publish_service(journal, service));
    results.extend(services.buffer_unordered(WRITES_AT_ONCE).collect::<Vec<_>>().await);
    results.push(publish_provider(journal).await);
    results.into_iter().filter_map(Result::err).collect()
}

async fn publish_service(journal: &Journal<'_>, mut service: Arc<Service>) -> Result<(), ApiError> {
    let (cluster, cache) = (journal.context.cluster, &journal.context.caches.services);
    let (status, is_removed) = {
        let state = journal.state.borrow();
        let progress = state.services.get(service.id()).map(|(_, progress)| progress);
        // What is known about an earlier wish says nothing about this one.
        let Some(progress) = progress.filter(|progress| Some(&progress.wish) == wish(&service, journal.name).as_ref())
        else {
            return Ok(());
        };
        (progress.status(&service, Timestamp::now()), progress.standing == Standing::Removed)
    };
    if status != service.status {
        let version = service.metadata.resource_version.as_deref();
        service = Arc::new(cluster.swap_status::<Service>(&Target::of(&*service), version, &status).await?);
        cache.remember((*service).clone());
    }
    if is_removed {
        set_finalizer(journal, &service, false).await?;
    }
    Ok(())
}

/// Adds the finalizer. A race with another writer, the publisher included, is no failure.
pub async fn claim(journal: &Journal<'_>, seen: &Service) -> Result<(), ApiError> {
    match set_finalizer(journal, seen, true).await {
        Err(error) if error.is_race() => {}
        claimed => return claimed,
    }
    match journal.context.cluster.get::<Service>(&Target::of(seen)).await? {
        Some(live) if live.provider() == Some(journal.name) && !live.is_terminating() => {
            set_finalizer(journal, &live, true).await
        }
        _ => Ok(()),
    }
}

async fn set_finalizer(journal: &Journal<'_>, service: &Service, present: bool) -> Result<(), ApiError> {
    let finalizers = marks::finalizers(&service.metadata, &marks::balancer_mark(journal.name), present);
    let written = journal.context.cluster.swap(service, json!({"metadata": {"finalizers": finalizers}})).await?;
    journal.context.caches.services.remember(written);
    Ok(())
}

/// Tells a node's turn that the node takes no more traffic, and takes that back once it does again.
async fn answer_turn(journal: &Journal<'_>, node: &Node) -> Result<(), ApiError> {
    let Some(turn) = journal.state.borrow().left.as_ref().map(|left| left.get(node.title()).cloned()) else {
        return Ok(());
    };
    let key = marks::balancer_mark(journal.name);
    if marks::annotation(&node.metadata, &key) != turn.as_deref() {
        let written = journal.context.cluster.swap(node, json!({"metadata": {"annotations": {key: turn}}})).await?;
        journal.context.caches.nodes.remember(written);
    }
    Ok(())
}

async fn publish_provider(journal: &Journal<'_>) -> Result<(), ApiError> {
    let (cluster, caches) = (journal.context.cluster, journal.context.caches);
    let _alone = journal.writing_places.lock().await;
    let Some(provider) = journal.provider() else { return Ok(()) };
    // Without its provider, a Service's load balancer could never be deleted.
    let is_needed = caches.services.all().iter().any(|service| service.is_held_by(journal.name));
    let is_kept = marks::has_finalizer(&provider.metadata, marks::PROVIDER_FINALIZER);
    let may_change = if is_needed { !provider.is_terminating() && !provider.is_paused() } else { true };
    if is_needed != is_kept && may_change {
        let finalizers = marks::finalizers(&provider.metadata, marks::PROVIDER_FINALIZER, is_needed);
        caches.providers.remember(cluster.swap(&*provider, json!({"metadata": {"finalizers": finalizers}})).await?);
        return Ok(());
    }
    let status = {
        let state = journal.state.borrow();
        let Some(health) = &state.health else { return Ok(()) };
        let services = state.services.values().map(|(_, progress)| progress);
        let services = services.filter(|progress| progress.standing != Standing::Removed).collect();
        let health = Health { trouble: health.as_ref().err(), services, places: &journal.places() };
        provider_status(&provider, &health, Timestamp::now())
    };
    if provider.status.as_ref() != Some(&status) {
        let version = provider.metadata.resource_version.as_deref();
        caches.providers.remember(cluster.swap_status(&Target::of(&*provider), version, &status).await?);
    }
    Ok(())
}
