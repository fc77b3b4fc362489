//! The reading half of a run: what is wanted, what is there, and whose it is.

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{
    inventory::{Entry, Key},
    marks,
};

use super::{
    config::{Engine, RunOptions},
    item::RunItem,
    results::{ApplyResult, ObjectAction},
};
use crate::{
    bundle::{
        desired::{self, ApplyProblem, Desired},
        live, managed_fields,
        plan::{self, NeededChange},
    },
    manifest::Manifests,
};

/// An entry's UID, digests and verdict, which are not known before the apply, and its field names.
const ENTRY_GROWTH: usize = 220;

impl Engine<'_> {
    pub(super) async fn prepare(
        &self,
        manifests: Manifests,
        options: &RunOptions<'_>,
        result: &mut ApplyResult,
    ) -> Vec<RunItem> {
        let problems = &mut result.problems;
        problems.extend(manifests.errors.into_iter().map(ApplyProblem::input));
        if manifests.documents.is_empty()
            && problems.is_empty()
            && !(options.may_be_empty && result.inventory.is_empty())
        {
            problems.push(ApplyProblem::input(
                "the set is empty, which would prune everything; to remove its objects, delete the set",
            ));
        }
        let kinds = manifests.documents.iter().map(|document| (document.api_version.as_str(), document.kind.as_str()));
        let discovery = match self.discovery_cache.ensure_kinds(kinds.collect::<BTreeSet<_>>().into_iter()).await {
            Ok(discovery) => discovery,
            Err(error) => {
                problems.push(ApplyProblem::cluster(error));
                return Vec::new();
            }
        };
        let (desired, unresolved) = desired::resolve(self.set, manifests.documents, &discovery);
        problems.extend(unresolved);
        let entries: BTreeMap<_, _> = result.inventory.iter().map(|entry| (entry.key(), entry)).collect();
        if let Some(problem) = too_big(&desired, &entries, options.inventory_bytes) {
            problems.push(problem);
            return Vec::new();
        }

        let found = live::read(self.cluster, &desired).await;
        let mut items = Vec::new();
        let mut gone_sets = BTreeMap::new();
        for (desired, found) in desired.into_iter().zip(found) {
            let (live, failure) =
                found.map_or_else(|error| (None, Some(Err(desired.problem(error)))), |live| (live, None));
            let change = plan::needed_change(
                self.set,
                &desired,
                entries.get(&desired.key).copied(),
                live.as_ref(),
                jiff::Timestamp::now(),
            );
            let autoscaled = desired.autoscaled;
            let mut item =
                RunItem { desired, live, change, taken_from: None, autoscaled, checked: false, result: failure };
            self.resolve_ownership(&mut item, options, &mut gone_sets).await;
            items.push(item);
        }
        let may_be_scaled = |item: &&RunItem| {
            item.is_pending()
                && !item.autoscaled
                && item.live.as_ref().is_some_and(|live| live["spec"]["replicas"].is_number())
        };
        let scaled = live::autoscaled(
            self.cluster,
            items.iter().filter(may_be_scaled).map(|item| item.desired.key.namespace.as_str()).collect(),
        )
        .await;
        for item in &mut items {
            let by_history = || item.live.as_ref().is_some_and(managed_fields::was_autoscaled);
            item.autoscaled |= scaled
                .get(&item.desired.key.namespace)
                .map_or_else(by_history, |keys| keys.contains(&item.desired.key));
        }
        items
    }

    /// Gives a result to the items that need no write, and to those that another set owns.
    async fn resolve_ownership(
        &self,
        item: &mut RunItem,
        options: &RunOptions<'_>,
        gone_sets: &mut BTreeMap<String, bool>,
    ) {
        match item.change.clone() {
            _ if !item.is_pending() => {}
            NeededChange::Nothing => item.result = Some(Ok((ObjectAction::Unchanged, item.live.take()))),
            NeededChange::Finished => item.result = Some(Ok((ObjectAction::Finished, None))),
            NeededChange::Apply | NeededChange::Repair => {}
            NeededChange::Foreign(owner) => {
                let is_gone = match gone_sets.get(&owner.to_string()) {
                    Some(is_gone) => *is_gone,
                    None => owner.is_gone(self.cluster).await,
                };
                gone_sets.insert(owner.to_string(), is_gone);
                if is_gone || options.take_over || plan::may_take_over(&item.desired, &owner) {
                    (item.change, item.taken_from) = (NeededChange::Apply, Some(owner));
                } else {
                    let flag = if self.set.is_bundle { "" } else { ", or pass --take-over" };
                    let remedy = format!("to hand it over, annotate this manifest {}: {owner}{flag}", marks::TAKE_OVER);
                    item.result = Some(Err(ApplyProblem::cluster(format_args!(
                        "{}: {}: it belongs to {owner}; {remedy}",
                        item.desired.origin, item.desired.key
                    ))));
                }
            }
        }
    }
}

fn too_big(desired: &[Desired], entries: &BTreeMap<Key, &Entry>, limit: usize) -> Option<ApplyProblem> {
    let mut all: BTreeMap<_, _> = entries.iter().map(|(key, entry)| (key, entry.api_version.len())).collect();
    all.extend(desired.iter().map(|one| (&one.key, one.kind.all.api_version().len())));
    let bytes: usize = all
        .iter()
        .map(|(key, version)| version + key.kind.len() + key.namespace.len() + key.name.len() + ENTRY_GROWTH)
        .sum();
    let capacity = all.len() * limit / bytes.max(1);
    (bytes > limit).then(|| {
        ApplyProblem::input(format!(
            "the inventory of these {} objects would be too big; a set can have about {capacity} of them, so split it",
            all.len()
        ))
    })
}
