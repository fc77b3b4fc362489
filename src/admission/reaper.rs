//! Releases what its initializers have finished with, and applies the failure policy to what they have not.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::ObjectReference;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::{
    holds::{self, Verdict},
    replica::Replica,
};
use crate::{
    api::node_reboot::Stamp,
    cluster::{
        ApiError, Target,
        backoff::Backoff,
        cache::{Bell, Cache, Cached},
        events::Notice,
        lease::ServiceClock,
    },
    json::{items, text},
};

const AT_ONCE: usize = 16;
/// An owner replaces a deleted Pod at once, so deletions for one owner grow this far apart.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Of a held object, only what the reaper reads.
#[derive(Clone, PartialEq, serde::Deserialize, kube::Resource)]
#[resource(inherit = k8s_openapi::api::core::v1::Pod)]
struct Held {
    metadata: kube::api::ObjectMeta,
    spec: Value,
}

impl Cached for Held {
    fn slim(&mut self) {
        self.spec = json!({"schedulingGates": self.spec["schedulingGates"]});
    }
}

struct Task {
    object: Value,
    target: Target,
    verdict: Verdict,
}

#[derive(Default)]
struct Memory {
    /// By UID: the first pending step, and when it was first seen to be.
    firsts: BTreeMap<String, (String, i64)>,
    /// By UID: no write until then, after a failure or while the watch catches up with one.
    pauses: BTreeMap<String, (Instant, Backoff)>,
}

impl Memory {
    fn pause(&mut self, key: &str, first: Duration) {
        let (until, backoff) = self.pauses.entry(key.into()).or_insert_with(|| (Instant::now(), Backoff::default()));
        *until = Instant::now() + backoff.next_wait_between(first, LONGEST_PAUSE);
    }

    fn paused_for(&self, key: &str) -> Option<Duration> {
        self.pauses.get(key).and_then(|(until, _)| until.checked_duration_since(Instant::now()))
    }
}

fn owner_of(object: &Value) -> Option<&str> {
    items(&object["metadata"]["ownerReferences"]).first()?["uid"].as_str()
}

fn version_of(object: &Value) -> String {
    format!("{}@{}", text(&object["metadata"]["uid"]), text(&object["metadata"]["resourceVersion"]))
}

pub async fn run(replica: &Replica, clock: &ServiceClock) -> Infallible {
    let (bell, mut memory) = (Bell::default(), Memory::default());
    let caches =
        holds::targets().map(|(kind, target)| (kind, Cache::<Held>::watch(&replica.cluster, &target, &bell), target));
    let (mut changes, mut plans) = (bell.subscribe(), replica.plans.subscribe());
    loop {
        changes.mark_unchanged();
        let held = caches
            .iter()
            .flat_map(|(kind, cache, target)| cache.all().into_iter().map(move |held| (*kind, target, held)));
        let (tasks, wake) = survey(replica, clock, held, &mut memory).await;
        let results: Vec<_> = stream::iter(&tasks)
            .map(async |task| (task, carry_out(replica, task).await))
            .buffer_unordered(AT_ONCE)
            .collect()
            .await;
        for (task, result) in results {
            memory.pause(&version_of(&task.object), Duration::from_millis(500));
            if let Some(error) = result.err().filter(|error| !error.is_race()) {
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

async fn survey<'a>(
    replica: &Replica,
    clock: &ServiceClock,
    held: impl Iterator<Item = (&'a str, &'a Target, Arc<Held>)>,
    memory: &mut Memory,
) -> (Vec<Task>, Option<Duration>) {
    let now = Stamp { lease: clock.lease_uid.clone(), millis: clock.millis() };
    let (mut firsts, mut tasks, mut waits) = (BTreeMap::new(), Vec::new(), Vec::new());
    let held: Vec<_> = held.filter(|(_, _, held)| held.metadata.deletion_timestamp.is_none()).collect();
    let (mut plan, mut is_confirmed) = (replica.plan(), false);
    for (kind, target, held) in held {
        let object =
            json!({"apiVersion": target.api_version(), "kind": kind, "metadata": held.metadata, "spec": held.spec});
        let (uid, first) = (
            text(&object["metadata"]["uid"]).to_owned(),
            holds::pending(&object).first().copied().unwrap_or_default().to_owned(),
        );
        // Another replica may have read a new step before this one has.
        if !first.is_empty() && plan.step(&first).is_none() && !is_confirmed {
            is_confirmed = replica.refresh(Instant::now()).await;
            plan = replica.plan();
            if !is_confirmed {
                return (tasks, Some(Duration::from_secs(1)));
            }
        }
        let seen = memory.firsts.get(&uid).filter(|(known, _)| *known == first).map_or(now.millis, |(_, seen)| *seen);
        firsts.insert(uid, (first, seen));
        let verdict = holds::judge(&object, &plan, &now, seen);
        let owner = owner_of(&object).filter(|_| matches!(verdict, Verdict::Delete("InitializerFailed", _)));
        match (memory.paused_for(&version_of(&object)).or(owner.and_then(|owner| memory.paused_for(owner))), verdict) {
            (_, Verdict::Wait(wait)) | (Some(wait), _) => waits.push(wait),
            (None, verdict) => {
                owner.into_iter().for_each(|owner| memory.pause(owner, Duration::from_millis(250)));
                let target = Target { labels: None, ..target.clone() }
                    .within(text(&object["metadata"]["namespace"]))
                    .named(text(&object["metadata"]["name"]));
                tasks.push(Task { object, target, verdict });
            }
        }
    }
    memory.firsts = firsts;
    memory.pauses.retain(|_, (until, _)| until.elapsed() < LONGEST_PAUSE);
    (tasks, waits.into_iter().min())
}

async fn carry_out(replica: &Replica, Task { object, target, verdict }: &Task) -> Result<(), ApiError> {
    let as_seen = json!({"uid": object["metadata"]["uid"], "resourceVersion": object["metadata"]["resourceVersion"]});
    let amend = async |mut patch: Value| {
        json_patch::merge(&mut patch["metadata"], &as_seen);
        replica.cluster.merge::<IgnoredAny>(target, patch).await.map(drop)
    };
    let (reason, why, outcome) = match verdict {
        Verdict::Wait(_) => return Ok(()),
        Verdict::Release => return amend(holds::release(object)).await,
        Verdict::Stamp(patch) => return amend(patch.clone()).await,
        Verdict::Skip(patch, why) => amend(patch.clone()).await.map(|()| ("InitializerSkipped", why, "skipped"))?,
        Verdict::Delete(reason, why) => {
            replica.cluster.delete(target, as_seen.clone()).await.map(|()| (*reason, why, "deleted"))?
        }
    };
    replica.metrics.count_reaped(outcome);
    let message = format!(
        "{} {}{}: {why}",
        text(&object["kind"]),
        text(&object["metadata"]["name"]),
        if outcome == "deleted" { " was deleted" } else { "" }
    );
    replica.recorder.record(Notice::warning(subjects(object), reason, message).merged_by(why));
    Ok(())
}

/// The object, and its owner, which is where people look once it is gone.
fn subjects(object: &Value) -> Vec<ObjectReference> {
    let metadata = &object["metadata"];
    let itself = json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "name": metadata["name"], "uid": metadata["uid"]});
    let reference = |named: &Value| {
        Some(ObjectReference {
            namespace: metadata["namespace"].as_str().map(Into::into),
            ..serde_json::from_value(named.clone()).ok()?
        })
    };
    [&itself].into_iter().chain(items(&metadata["ownerReferences"]).first()).filter_map(reference).collect()
}
