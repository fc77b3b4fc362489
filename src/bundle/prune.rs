//! Removes objects that have left a set. An entry stays in the inventory until its object is dealt with.

use std::rc::Rc;

use serde::de::IgnoredAny;
use serde_json::json;

use super::{
    concurrently,
    desired::{Problem, Stage, stage},
    engine::{Action, Engine, Record},
    plan::{self, Parting},
};
use crate::{
    api::{inventory::Entry, marks},
    cluster::{
        ApiError, Target,
        discovery::{Discovery, Kind},
    },
};

#[derive(Default)]
pub struct Pruned {
    pub records: Vec<Record>,
    /// The entries that could not be dealt with, and why.
    pub remaining: Vec<Entry>,
    pub problems: Vec<Problem>,
}

impl Engine<'_> {
    /// In the reverse of the order of applying.
    pub async fn prune(&self, entries: Vec<Entry>, delete: bool) -> Pruned {
        let stage_of = |entry: &Entry| -> Stage { stage(&entry.key().group, &entry.kind) };
        let (mut entries, mut pruned) = (entries, Pruned::default());
        if entries.is_empty() {
            return pruned;
        }
        // A kind may have gone with its CRD since anyone last asked.
        let discovery = self.directory.fresh().await;
        entries.sort_by_key(|entry| std::cmp::Reverse(stage_of(entry)));
        for batch in entries.chunk_by(|a, b| stage_of(a) == stage_of(b)) {
            for (entry, result) in batch
                .iter()
                .zip(concurrently(batch.iter().map(|entry| self.part_with(entry, &discovery, delete))).await)
            {
                match result {
                    Ok(record) => pruned.records.extend(record),
                    Err(why) => {
                        pruned
                            .problems
                            .push(Problem::cluster(format_args!("{}: it has left the set, but {why}", entry.key())));
                        pruned.remaining.push(entry.clone());
                    }
                }
            }
        }
        pruned
    }

    async fn part_with(
        &self,
        entry: &Entry,
        discovery: &Result<Rc<Discovery>, ApiError>,
        delete: bool,
    ) -> Result<Option<Record>, String> {
        let key = entry.key();
        let discovery = discovery.as_ref().map_err(ToString::to_string)?;
        let Some(kind) = discovery.any_version(&key.group, &key.kind)? else { return Ok(None) };
        let target = kind.within(&key.namespace).named(&key.name);
        let mut retries = 0..5;
        loop {
            match self.part_as_seen(entry, kind, &target, delete).await {
                Err(error) if error.code() == 409 && retries.next().is_some() => {}
                done => return done.map_err(|error| error.to_string()),
            }
        }
    }

    /// Conditional on the version that was judged: another set may take the object over, or a person protect it.
    async fn part_as_seen(
        &self,
        entry: &Entry,
        kind: &Kind,
        target: &Target,
        delete: bool,
    ) -> Result<Option<Record>, ApiError> {
        // A version that has just been withdrawn must not read as an object that is gone.
        let found = self.cluster.get(target).await?;
        let (parting, Some(object)) = (plan::parting(self.set, entry, found.as_ref(), delete), found) else {
            return Ok(None);
        };
        let mut seen =
            json!({"uid": object["metadata"]["uid"], "resourceVersion": object["metadata"]["resourceVersion"]});
        let (action, done) = match parting {
            Parting::Forget => return Ok(None),
            Parting::Delete if self.dry_run => (Action::Pruned, Ok(())),
            Parting::Keep(why) if self.dry_run => (Action::Kept(why), Ok(())),
            Parting::Delete => (Action::Pruned, self.cluster.delete(target, seen).await),
            Parting::Keep(why) => {
                (seen["labels"], seen["annotations"]) = (json!({marks::SET: null}), json!({marks::OWNER: null}));
                (Action::Kept(why), self.cluster.merge::<IgnoredAny>(target, json!({"metadata": seen})).await.map(drop))
            }
        };
        done?;
        Ok(Some(Record { key: entry.key(), kind: kind.clone(), action, before: Some(object), after: None }))
    }
}
