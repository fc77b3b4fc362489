//! Removes objects that have left a set. An entry stays in the inventory until its object is dealt with.

use std::rc::Rc;

use keelson_api::{inventory::Entry, marks};
use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    config::Engine,
    results::{ObjectAction, ObjectResult},
};
use crate::{
    bundle::{
        concurrency::concurrently,
        desired::{ApplyProblem, ApplyStage, stage},
        plan::{self, PruneAction},
    },
    cluster::{
        ApiError, ResourceRef,
        discovery::{Discovery, DiscoveryError, Kind},
    },
};

#[derive(Default)]
pub struct Pruned {
    pub objects: Vec<ObjectResult>,
    /// The entries that could not be dealt with, and why.
    pub remaining: Vec<Entry>,
    pub problems: Vec<ApplyProblem>,
}

#[derive(Debug, thiserror::Error)]
enum PruneError {
    #[error(transparent)]
    Api(#[from] ApiError),
    #[error(transparent)]
    Discovery(#[from] DiscoveryError),
}

impl Engine<'_> {
    /// In the reverse of the order of applying.
    pub async fn prune(&self, entries: Vec<Entry>, delete: bool) -> Pruned {
        let stage_of = |entry: &Entry| -> ApplyStage { stage(&entry.key().group, &entry.kind) };
        let (mut entries, mut pruned) = (entries, Pruned::default());
        if entries.is_empty() {
            return pruned;
        }
        // A kind may have gone with its CRD since anyone last asked.
        let discovery = self.discovery_cache.fresh().await;
        entries.sort_by_key(|entry| std::cmp::Reverse(stage_of(entry)));
        for batch in entries.chunk_by(|a, b| stage_of(a) == stage_of(b)) {
            for (entry, result) in batch
                .iter()
                .zip(concurrently(batch.iter().map(|entry| self.prune_one(entry, &discovery, delete))).await)
            {
                match result {
                    Ok(object) => pruned.objects.extend(object),
                    Err(why) => {
                        pruned.problems.push(ApplyProblem::cluster(format_args!(
                            "{}: it is no longer in the set, but was not pruned: {why}",
                            entry.key()
                        )));
                        pruned.remaining.push(entry.clone());
                    }
                }
            }
        }
        pruned
    }

    async fn prune_one(
        &self,
        entry: &Entry,
        discovery: &Result<Rc<Discovery>, ApiError>,
        delete: bool,
    ) -> Result<Option<ObjectResult>, PruneError> {
        let key = entry.key();
        let discovery = discovery.as_ref().map_err(ApiError::clone)?;
        let Some(kind) = discovery.any_version(&key.group, &key.kind)? else {
            return Ok(None);
        };
        let target = kind.within(&key.namespace).named(&key.name);
        let mut retries = 0..5;
        loop {
            match self.prune_if_unchanged(entry, kind, &target, delete).await {
                Err(error) if error.code() == 409 && retries.next().is_some() => {}
                done => return Ok(done?),
            }
        }
    }

    /// Conditional on the version that was read: another set may take the object over, or a person protect it.
    async fn prune_if_unchanged(
        &self,
        entry: &Entry,
        kind: &Kind,
        target: &ResourceRef,
        delete: bool,
    ) -> Result<Option<ObjectResult>, ApiError> {
        // A version that has just been withdrawn must not read as an object that is gone.
        let found = self.cluster.get(target).await?;
        let (prune_action, Some(object)) = (plan::prune_action(self.set, entry, found.as_ref(), delete), found) else {
            return Ok(None);
        };
        let mut seen =
            json!({"uid": object["metadata"]["uid"], "resourceVersion": object["metadata"]["resourceVersion"]});
        let (action, done) = match prune_action {
            PruneAction::Forget => return Ok(None),
            PruneAction::Delete if self.dry_run => (ObjectAction::Pruned, Ok(())),
            PruneAction::Keep(why) if self.dry_run => (ObjectAction::Kept(why), Ok(())),
            PruneAction::Delete => (ObjectAction::Pruned, self.cluster.delete(target, seen).await),
            PruneAction::Keep(why) => {
                (seen["labels"], seen["annotations"]) = (json!({marks::SET: null}), json!({marks::OWNER: null}));
                (
                    ObjectAction::Kept(why),
                    self.cluster.merge::<IgnoredAny>(target, json!({"metadata": seen})).await.map(drop),
                )
            }
        };
        done?;
        Ok(Some(ObjectResult { key: entry.key(), kind: kind.clone(), action, before: Some(object), after: None }))
    }
}
