//! Removes objects from a set. An entry stays in the inventory until its object is dealt with.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use keelson_api::{inventory::Entry, marks};
use kube::api::PropagationPolicy;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::{
    config::Engine,
    results::{ApplyResult, ObjectAction, ObjectResult, Waiting},
};
use crate::{
    bundle::{
        concurrency::concurrently,
        order::stage,
        plan::{self, PruneAction, Removal},
        problem::ApplyProblem,
    },
    cluster::{
        ApiError, ResourceRef,
        discovery::{Discovery, DiscoveryError, Kind},
    },
    json::JsonText,
};

#[derive(Debug, thiserror::Error)]
enum PruneError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
    #[error("the run was stopped")]
    Stopped,
}

#[derive(Default)]
struct Pruned {
    /// Absent if this run did nothing to it.
    result: Option<ObjectResult>,
    /// Where it still is, although it has been deleted.
    terminating: Option<ResourceRef>,
}

#[derive(Deserialize)]
struct OnlyMetadata {
    metadata: kube::api::ObjectMeta,
}

impl Engine<'_> {
    /// In the reverse of the order of applying. Each stage is gone before the next, so that an operator outlives the
    /// resources that it finalizes. The last one is awaited only with `awaits_last`.
    pub(super) async fn prune(
        &self,
        goes: impl Fn(&Entry) -> bool,
        removal: Removal,
        awaits_last: bool,
        result: &mut ApplyResult,
    ) {
        let mut batches = BTreeMap::<_, Vec<Entry>>::new();
        for entry in result.state.inventory.iter().filter(|entry| goes(entry)) {
            let stage = stage(&entry.key().group, &entry.kind);
            batches.entry((entry.wave.unwrap_or_default(), stage)).or_default().push(entry.clone());
        }
        if batches.is_empty() {
            return;
        }
        // A kind may have gone with its CRD since anyone last asked.
        let discovery = self.discovery_cache.fresh().await;
        while let Some((_, batch)) = batches.pop_last() {
            let is_awaited = removal == Removal::LeftTheSet && (awaits_last || !batches.is_empty());
            let outcomes = concurrently(batch.iter().map(|entry| self.prune_one(entry, &discovery, removal))).await;
            let (mut done, mut terminating) = (BTreeSet::new(), Vec::new());
            for (key, outcome) in batch.iter().map(Entry::key).zip(outcomes) {
                match outcome {
                    Ok(pruned) => {
                        result.objects.extend(pruned.result);
                        // A volume stays for as long as its claim, which is never deleted.
                        match pruned.terminating.filter(|_| is_awaited && key.kind != "PersistentVolume") {
                            Some(target) => terminating.push((key, target)),
                            None => drop(done.insert(key)),
                        }
                    }
                    Err(PruneError::Stopped) => {}
                    Err(why) => result.problems.push(ApplyProblem::cluster(format_args!(
                        "{key}: it is no longer in the set, but was not pruned: {why}"
                    ))),
                }
            }
            result.state.inventory.retain(|entry| !done.contains(&entry.key()));
            if done.len() < batch.len() && !self.dry_run {
                result.waiting = (!terminating.is_empty()).then_some(Waiting::Gone(terminating));
                return;
            }
        }
    }

    async fn prune_one(
        &self,
        entry: &Entry,
        discovery: &Result<Arc<Discovery>, ApiError>,
        removal: Removal,
    ) -> Result<Pruned, PruneError> {
        let key = entry.key();
        let discovery = discovery.as_ref().map_err(ApiError::clone)?;
        let Some(kind) = discovery.any_version(&key.group, &key.kind)? else {
            return Ok(Pruned::default());
        };
        let mut retries = 0..5;
        while !self.is_stopped() {
            match self.prune_if_unchanged(entry, kind, removal).await {
                Err(error) if error.code() == 409 && retries.next().is_some() => {}
                done => return Ok(done?),
            }
        }
        Err(PruneError::Stopped)
    }

    /// Conditional on the version that was read: another set may take the object over, or a person protect it.
    async fn prune_if_unchanged(&self, entry: &Entry, kind: &Kind, removal: Removal) -> Result<Pruned, ApiError> {
        let target = kind.within(&entry.namespace).named(&entry.name);
        // A version that has just been withdrawn must not read as an object that is gone.
        let Some(text) = self.cluster.get::<JsonText>(&target).await? else { return Ok(Pruned::default()) };
        let metadata = serde_json::from_str::<OnlyMetadata>(text.as_str()).map(|it| it.metadata).unwrap_or_default();
        let mut seen = json!({"uid": metadata.uid, "resourceVersion": metadata.resource_version});
        let object = json!({"metadata": {"uid": metadata.uid, "annotations": metadata.annotations}});
        let deleted = if removal == Removal::HookPolicy { ObjectAction::HookDeleted } else { ObjectAction::Pruned };
        let (action, is_gone) = match plan::prune_action(self.set, entry, Some(&object), removal) {
            PruneAction::Forget => return Ok(Pruned::default()),
            PruneAction::Delete if self.dry_run => (deleted, true),
            PruneAction::Keep(why) if self.dry_run => (ObjectAction::Kept(why), true),
            PruneAction::Delete if metadata.deletion_timestamp.is_some() => {
                return Ok(Pruned { result: None, terminating: Some(target) });
            }
            PruneAction::Delete => (
                deleted,
                self.guarded(&target, self.cluster.delete_with(&target, seen, PropagationPolicy::Background)).await?,
            ),
            PruneAction::Keep(why) => {
                (seen["labels"], seen["annotations"]) =
                    (json!({marks::SET: null}), json!({marks::OWNER: null, marks::HOOK_RUN: null}));
                self.guarded(&target, self.cluster.merge::<IgnoredAny>(&target, json!({"metadata": seen}))).await?;
                (ObjectAction::Kept(why), true)
            }
        };
        let result = ObjectResult {
            key: entry.key(),
            kind: kind.clone(),
            action,
            before: self.dry_run.then_some(text),
            after: None,
        };
        Ok(Pruned { result: Some(result), terminating: (!is_gone).then_some(target) })
    }
}
