//! Writes what the tracker knows to the API server. It runs beside the passes, so a slow cloud delays no status,
//! and a status that someone clears comes back without a call to the cloud.

use std::{convert::Infallible, sync::Arc};

use futures::{StreamExt, stream};
use jiff::Timestamp;
use keelson_api::marks;
use serde_json::json;

use super::{
    desired::desired_service,
    objects::{BackendNode, CloudService},
    provider_status::{ProviderHealth, provider_status},
    service_status::ServicePhase,
    state::StatusTracker,
};
use crate::cluster::{ApiError, ResourceRef, backoff::Backoff, meta::Meta};

pub const WRITES_AT_ONCE: usize = 16;

pub async fn run(tracker: &StatusTracker<'_>) -> Infallible {
    let (context, mut backoff) = (tracker.context, Backoff::default());
    let mut changes = context.caches.signal.subscribe();
    loop {
        let errors = if context.caches.are_current() { publish(tracker).await } else { Vec::new() };
        for error in errors.iter().filter(|error| !error.is_conflict()) {
            context.metrics.count_error(error);
            if backoff.is_new_error(&error.to_string()) {
                tracing::warn!("{error}");
            }
        }
        if errors.is_empty() {
            backoff.reset();
        }
        tokio::select! {
            () = tracker.status_changed.notified() => {}
            _ = changes.changed() => {}
            () = tokio::time::sleep(backoff.next_wait()), if !errors.is_empty() => {}
        }
    }
}

async fn publish(tracker: &StatusTracker<'_>) -> Vec<ApiError> {
    let caches = tracker.context.caches;
    let mut results = Vec::new();
    for node in caches.nodes.all() {
        results.push(acknowledge_turn(tracker, &node).await);
    }
    let services = stream::iter(caches.services_of(tracker.name)).map(|service| publish_service(tracker, service));
    results.extend(services.buffer_unordered(WRITES_AT_ONCE).collect::<Vec<_>>().await);
    results.push(publish_provider(tracker).await);
    results.into_iter().filter_map(Result::err).collect()
}

async fn publish_service(tracker: &StatusTracker<'_>, mut service: Arc<CloudService>) -> Result<(), ApiError> {
    let (cluster, cache) = (tracker.context.cluster, &tracker.context.caches.services);
    let (status, is_removed) = {
        let state = tracker.state.borrow();
        let progress = state.services.get(service.uid()).map(|(_, progress)| progress);
        // What is known about an earlier spec says nothing about this one.
        let Some(progress) =
            progress.filter(|progress| Some(&progress.desired) == desired_service(&service, tracker.name).as_ref())
        else {
            return Ok(());
        };
        (progress.status(&service, Timestamp::now()), progress.phase == ServicePhase::Removed)
    };
    if status != service.status {
        let version = service.metadata.resource_version.as_deref();
        service = Arc::new(
            cluster.replace_status_if_unchanged::<CloudService>(&ResourceRef::of(&*service), version, &status).await?,
        );
        cache.remember((*service).clone());
    }
    if is_removed {
        set_finalizer(tracker, &service, false).await?;
    }
    Ok(())
}

/// Adds the finalizer. A race with another writer, the status writer included, is no failure.
pub async fn add_finalizer(tracker: &StatusTracker<'_>, seen: &CloudService) -> Result<(), ApiError> {
    match set_finalizer(tracker, seen, true).await {
        Err(error) if error.is_conflict() => {}
        written => return written,
    }
    match tracker.context.cluster.get::<CloudService>(&ResourceRef::of(seen)).await? {
        Some(live) if live.provider() == Some(tracker.name) && !live.is_terminating() => {
            set_finalizer(tracker, &live, true).await
        }
        _ => Ok(()),
    }
}

async fn set_finalizer(tracker: &StatusTracker<'_>, service: &CloudService, present: bool) -> Result<(), ApiError> {
    let finalizers = marks::finalizers(&service.metadata, &marks::balancer_mark(tracker.name), present);
    let written =
        tracker.context.cluster.patch_if_unchanged(service, json!({"metadata": {"finalizers": finalizers}})).await?;
    tracker.context.caches.services.remember(written);
    Ok(())
}

/// Annotates a node that has left the pools, since its turn waits for that. Removes the annotation once it is back.
async fn acknowledge_turn(tracker: &StatusTracker<'_>, node: &BackendNode) -> Result<(), ApiError> {
    let Some(turn) = tracker.state.borrow().left.as_ref().map(|left| left.get(node.name()).cloned()) else {
        return Ok(());
    };
    let key = marks::balancer_mark(tracker.name);
    if marks::annotation(&node.metadata, &key) != turn.as_deref() {
        let written =
            tracker.context.cluster.patch_if_unchanged(node, json!({"metadata": {"annotations": {key: turn}}})).await?;
        tracker.context.caches.nodes.remember(written);
    }
    Ok(())
}

async fn publish_provider(tracker: &StatusTracker<'_>) -> Result<(), ApiError> {
    let (cluster, caches) = (tracker.context.cluster, tracker.context.caches);
    let _guard = tracker.writing_places.lock().await;
    let Some(provider) = tracker.provider() else { return Ok(()) };
    // Without its provider, a Service's load balancer could never be deleted.
    let is_needed = caches.services.all().iter().any(|service| service.has_finalizer_of(tracker.name));
    let is_kept = marks::has_finalizer(&provider.metadata, marks::PROVIDER_FINALIZER);
    let may_change = if is_needed { !provider.is_terminating() && !provider.is_paused() } else { true };
    if is_needed != is_kept && may_change {
        let finalizers = marks::finalizers(&provider.metadata, marks::PROVIDER_FINALIZER, is_needed);
        caches
            .providers
            .remember(cluster.patch_if_unchanged(&*provider, json!({"metadata": {"finalizers": finalizers}})).await?);
        return Ok(());
    }
    let status = {
        let state = tracker.state.borrow();
        let Some(health) = &state.health else { return Ok(()) };
        let services = state.services.values().map(|(_, progress)| progress);
        let services = services.filter(|progress| progress.phase != ServicePhase::Removed).collect();
        let health = ProviderHealth { shared_error: health.as_ref().err(), services, places: &tracker.places() };
        provider_status(&provider, &health, Timestamp::now())
    };
    if provider.status.as_ref() != Some(&status) {
        let version = provider.metadata.resource_version.as_deref();
        caches
            .providers
            .remember(cluster.replace_status_if_unchanged(&ResourceRef::of(&*provider), version, &status).await?);
    }
    Ok(())
}
