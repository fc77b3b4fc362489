//! Releases held objects whose initializers are done, and applies the failure policy where one fails or times out.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::{api::core::v1::ObjectReference, apimachinery::pkg::apis::meta::v1::OwnerReference};
use keelson_api::values::Stamp;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    initializers::{HeldKind, HeldObject},
    reap_action::{self, ReapAction},
    reason::AdmissionEventReason,
    replica::AdmissionReplica,
};
use crate::cluster::{
    ApiError,
    backoff::Backoff,
    cache::{Cache, ChangeSignal},
    events::PendingEvent,
    lease::ServiceClock,
    meta::Meta,
};

const AT_ONCE: usize = 16;
/// An owner replaces a deleted Pod at once, so deletions for one owner grow this far apart.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

struct ReapTask {
    kind: HeldKind,
    object: Arc<HeldObject>,
    action: ReapAction,
}

#[derive(Default)]
struct ReaperState {
    /// By UID: the first pending step, and when it was first seen to be.
    first_pending: BTreeMap<String, (String, i64)>,
    /// By owner's UID, or by object's UID and version: no write until then, after a failure or while the watch catches up with one.
    pauses: BTreeMap<String, (Instant, Backoff)>,
}

impl ReaperState {
    fn pause(&mut self, key: &str, first: Duration) {
        let (until, backoff) = self.pauses.entry(key.into()).or_insert_with(|| (Instant::now(), Backoff::default()));
        *until = Instant::now() + backoff.next_wait_between(first, LONGEST_PAUSE);
    }

    fn paused_for(&self, key: &str) -> Option<Duration> {
        self.pauses.get(key).and_then(|(until, _)| until.checked_duration_since(Instant::now()))
    }
}

fn owner_of(object: &HeldObject) -> Option<&OwnerReference> {
    object.metadata.owner_references.as_ref()?.first()
}

fn version_of(object: &HeldObject) -> String {
    format!("{}@{}", object.uid(), object.metadata.resource_version.as_deref().unwrap_or_default())
}

pub async fn run(replica: &AdmissionReplica, clock: &ServiceClock) -> Infallible {
    let (signal, mut state) = (ChangeSignal::default(), ReaperState::default());
    let caches =
        HeldKind::ALL.map(|kind| (kind, Cache::<HeldObject>::watch(&replica.cluster, &kind.all_held(), &signal)));
    let (mut changes, mut plans) = (signal.subscribe(), replica.plans.subscribe());
    loop {
        changes.mark_unchanged();
        let held = caches.iter().flat_map(|(kind, cache)| cache.all().into_iter().map(move |held| (*kind, held)));
        let (tasks, wake) = plan_tasks(replica, clock, held, &mut state).await;
        let results: Vec<_> = stream::iter(&tasks)
            .map(async |task| (task, execute(replica, task).await))
            .buffer_unordered(AT_ONCE)
            .collect()
            .await;
        for (task, result) in results {
            state.pause(&version_of(&task.object), Duration::from_millis(500));
            if let Some(error) = result.err().filter(|error| !error.is_conflict()) {
                replica.controller_metrics.count_error(&error);
                tracing::warn!("{error}");
            }
        }
        if tasks.is_empty() {
            tokio::select! {
                _ = changes.changed() => {}
                _ = plans.changed() => {}
                () = tokio::time::sleep(wake.unwrap_or_default()), if wake.is_some() => {}
            }
        }
    }
}

async fn plan_tasks(
    replica: &AdmissionReplica,
    clock: &ServiceClock,
    held: impl Iterator<Item = (HeldKind, Arc<HeldObject>)>,
    state: &mut ReaperState,
) -> (Vec<ReapTask>, Option<Duration>) {
    let now = Stamp { lease: clock.lease_uid.clone(), millis: clock.millis() };
    let (mut first_pending, mut tasks, mut waits) = (BTreeMap::new(), Vec::new(), Vec::new());
    let held: Vec<_> = held.filter(|(_, held)| !held.is_terminating()).collect();
    let (mut plan, mut is_confirmed) = (replica.plan(), false);
    for (kind, object) in held {
        let first = object.pending().first().copied().unwrap_or_default().to_owned();
        // Another replica may have read a new step before this one has.
        if !first.is_empty() && plan.step(&first).is_none() && !is_confirmed {
            is_confirmed = replica.refresh(Instant::now()).await;
            plan = replica.plan();
            if !is_confirmed {
                return (tasks, Some(Duration::from_secs(1)));
            }
        }
        let seen = state
            .first_pending
            .get(object.uid())
            .filter(|(known, _)| *known == first)
            .map_or(now.millis, |(_, seen)| *seen);
        first_pending.insert(object.uid().to_owned(), (first, seen));
        let action = reap_action::decide(&object, &plan, &now, seen);
        let owner = owner_of(&object)
            .map(|owner| owner.uid.as_str())
            .filter(|_| matches!(action, ReapAction::Delete(AdmissionEventReason::InitializerFailed, _)));
        match (state.paused_for(&version_of(&object)).or(owner.and_then(|owner| state.paused_for(owner))), action) {
            (_, ReapAction::Wait(wait)) | (Some(wait), _) => waits.push(wait),
            (None, action) => {
                owner.into_iter().for_each(|owner| state.pause(owner, Duration::from_millis(250)));
                tasks.push(ReapTask { kind, object, action });
            }
        }
    }
    state.first_pending = first_pending;
    state.pauses.retain(|_, (until, _)| until.elapsed() < LONGEST_PAUSE);
    (tasks, waits.into_iter().min())
}

async fn execute(replica: &AdmissionReplica, ReapTask { kind, object, action }: &ReapTask) -> Result<(), ApiError> {
    let target = &kind.target(object);
    let as_seen = json!({"uid": object.metadata.uid, "resourceVersion": object.metadata.resource_version});
    let patch_as_seen = async |mut patch: Value| {
        json_patch::merge(&mut patch["metadata"], &as_seen);
        replica.cluster.merge::<IgnoredAny>(target, patch).await.map(drop)
    };
    let (reason, why, outcome) = match action {
        ReapAction::Wait(_) => return Ok(()),
        ReapAction::Release => return patch_as_seen(object.release_patch(*kind)).await,
        ReapAction::Stamp(patch) => return patch_as_seen(patch.clone()).await,
        ReapAction::Skip(patch, why) => {
            patch_as_seen(patch.clone()).await.map(|()| (AdmissionEventReason::InitializerSkipped, why, "skipped"))?
        }
        ReapAction::Delete(reason, why) => {
            replica.cluster.delete(target, as_seen.clone()).await.map(|()| (*reason, why, "deleted"))?
        }
    };
    replica.metrics.count_reaped(outcome);
    let deleted = if matches!(action, ReapAction::Delete(..)) { " was deleted" } else { "" };
    let message = format!("{} {}{deleted}: {why}", kind.name(), object.name());
    replica
        .recorder
        .record(PendingEvent::warning(event_subjects(*kind, object), reason.as_str(), message).merged_by(why));
    Ok(())
}

/// The object, and its owner, which is where people look once it is gone.
fn event_subjects(kind: HeldKind, object: &HeldObject) -> Vec<ObjectReference> {
    let reference = |api_version: &str, kind: &str, name: &str, uid: &str| ObjectReference {
        api_version: Some(api_version.into()),
        kind: Some(kind.into()),
        namespace: object.metadata.namespace.clone(),
        name: Some(name.into()),
        uid: Some(uid.into()),
        ..ObjectReference::default()
    };
    let itself = reference(&kind.collection().api_version(), kind.name(), object.name(), object.uid());
    let owner = owner_of(object).map(|owner| reference(&owner.api_version, &owner.kind, &owner.name, &owner.uid));
    [itself].into_iter().chain(owner).collect()
}
