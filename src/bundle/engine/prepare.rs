//! The reading half of a run: what is wanted, what is there, and whose it is.

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{inventory::Entry, marks, revision::SetOperation};

use super::{
    config::{Engine, Intent, RunOptions},
    item::{Run, RunItem},
    progress::{self, ObservedSet},
    results::{ApplyResult, ObjectAction},
};
use crate::{
    bundle::{
        concurrency::offload,
        desired::{self, Desired, ResolvedSet},
        live,
        order::Ordering,
        plan::NeededChange,
        problem::{ApplyProblem, ProblemCause},
        restart,
        revision_store::{self, RevisionContent},
        set_id::{digest, new_salt},
        set_state::SetState,
    },
    cluster::{answer::TOO_LARGE, random_id},
    manifest::{Document, Manifests},
};

/// An entry's UID, digests and verdict, which are not known before the apply, and its field names.
const ENTRY_GROWTH: usize = 220;

impl Engine<'_> {
    /// `None` after a problem that leaves nothing to check.
    pub(super) async fn prepare(
        &self,
        manifests: Manifests,
        options: &RunOptions<'_>,
        result: &mut ApplyResult,
    ) -> Option<Run> {
        let is_deletion =
            options.intent == Intent::Delete || (options.intent == Intent::Continue && result.state.is_being_deleted());
        result.problems.extend(manifests.errors.iter().map(ApplyProblem::input));
        let may_be_empty = is_deletion || (options.may_be_empty && result.state.inventory.is_empty());
        let documents = manifests.documents;
        let observed = self.observe(documents.clone(), is_deletion, may_be_empty, options, result).await;
        let (mut observed, failures) = observed.map_err(|problem| result.problems.push(problem)).ok()?;
        let secrets_digest = secrets_digest(observed.objects.iter().map(|(desired, _)| desired));
        if let (Intent::Apply, Some(digest), Some(revision)) =
            (options.intent, &secrets_digest, result.state.revision())
        {
            observed.has_kept_secrets =
                revision_store::secrets_digest(self.cluster, self.set, revision).await.map(|kept| kept == *digest);
        }
        let state = progress::next_state(self.set, result.state.clone(), &observed, options, random_id());
        let (mut run, [unserved, unserved_later]) =
            progress::plan_run(self.set, state, observed, options, self.dry_run);
        result.problems.extend(unserved.into_iter().chain(failures));
        if self.dry_run {
            result.warnings.extend(
                unserved_later.iter().map(|problem| format!("{}. An earlier wave may bring it", problem.message)),
            );
        }
        run.to_keep = needs_keeping(&run.state, options).then_some(RevisionContent { documents, secrets_digest });

        let obsolete = Vec::from_iter(run.state.inventory.iter().filter(|entry| entry.obsolete).map(Entry::key));
        let objection = (options.intent == Intent::Apply && !obsolete.is_empty()).then(|| {
            (options.objection_to_pruning)(
                result.state.progress.as_ref().map_or("", |last| &last.requested_by),
                &obsolete,
            )
        });
        if let Some(objection) = objection.flatten().filter(|_| result.problems.is_empty()) {
            result.problems.push(ApplyProblem::input(objection));
            return None;
        }
        let mut gone_sets = BTreeMap::new();
        for item in &mut run.items {
            self.resolve_ownership(item, options, &mut gone_sets).await;
        }
        self.find_autoscaled(&mut run.items, options).await;
        Some(run)
    }

    /// Also returns the problems of the objects that could not be read.
    async fn observe(
        &self,
        documents: Vec<Document>,
        is_deletion: bool,
        may_be_empty: bool,
        options: &RunOptions<'_>,
        result: &mut ApplyResult,
    ) -> Result<(ObservedSet, Vec<ApplyProblem>), ApplyProblem> {
        let (sizes, limit) =
            (Vec::from_iter(documents.iter().map(|it| it.object.as_str().len())), options.limits.object_bytes);
        let too_large = |what: &str| {
            ApplyProblem::new(
                ProblemCause::TooLarge,
                format_args!("{what} are larger than the limit of {} MiB; split the set", limit >> 20),
            )
        };
        if sizes.iter().sum::<usize>() > limit {
            return Err(too_large("the manifests"));
        }
        let kinds = BTreeSet::from_iter(documents.iter().map(|it| (it.api_version.as_str(), it.kind.as_str())));
        let (discovery, set) = (
            self.discovery_cache.ensure_kinds(kinds.into_iter()).await.map_err(ApplyProblem::cluster)?,
            self.set.clone(),
        );
        let ResolvedSet { mut desired, mut unserved, problems, digest } =
            offload(sizes, move || desired::resolve(&set, documents, &discovery)).await;
        if is_deletion {
            // An object that can no longer be applied must not keep the set from being deleted.
            let is_needed =
                |it: &Ordering| it.hook.as_ref().is_some_and(|hook| hook.phases(SetOperation::Delete).next().is_some());
            desired.retain(|one| is_needed(&one.ordering));
            unserved.clear();
        } else {
            result.problems.extend(problems);
        }
        if desired.is_empty() && unserved.is_empty() && result.problems.is_empty() && !may_be_empty {
            return Err(ApplyProblem::input(
                "the set is empty, which would prune everything; to remove its objects, delete the set",
            ));
        }
        too_big(&desired, &result.state.inventory, options.limits.inventory_bytes)
            .filter(|_| !is_deletion)
            .map_or(Ok(()), Err)?;

        let found = live::read(self.cluster, &desired, &self.set.manager(), limit).await;
        let (mut objects, mut failures) = (Vec::new(), Vec::new());
        for (desired, found) in desired.into_iter().zip(found) {
            match found {
                Ok(live) => objects.push((desired, live)),
                Err(error) if error.code() == TOO_LARGE => return Err(too_large("the set's objects in the cluster")),
                Err(error) => failures.push(desired.problem(error)),
            }
        }
        if objects.iter().any(|(desired, _)| !desired.restarts_with.is_empty()) {
            restart::add_digests(
                &mut Vec::from_iter(objects.iter_mut().map(|(desired, live)| (desired, live.as_ref()))),
                &new_salt(),
            );
        }
        Ok((ObservedSet { objects, unserved, digest, has_kept_secrets: None, now: jiff::Timestamp::now() }, failures))
    }

    async fn find_autoscaled(&self, items: &mut [RunItem], options: &RunOptions<'_>) {
        let may_be_scaled = |item: &&RunItem| {
            item.is_pending() && !item.desired.autoscaled && item.live.as_ref().is_some_and(|live| live.has_replicas)
        };
        let namespaces = items.iter().filter(may_be_scaled).map(|item| item.desired.key.namespace.as_str()).collect();
        let scaled = live::autoscaled(&self.cluster.reading_at_most(options.limits.object_bytes), namespaces).await;
        for item in items {
            let by_history = || item.live.as_ref().is_some_and(|live| live.was_autoscaled);
            item.desired.autoscaled |= scaled
                .get(&item.desired.key.namespace)
                .map_or_else(by_history, |keys| keys.contains(&item.desired.key));
        }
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
                if is_gone || options.take_over || item.desired.takes_over == Some(owner.to_string()) {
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

fn too_big(desired: &[Desired], inventory: &[Entry], limit: usize) -> Option<ApplyProblem> {
    let mut all: BTreeMap<_, _> = inventory.iter().map(|entry| (entry.key(), entry.api_version.len())).collect();
    all.extend(desired.iter().map(|one| (one.key.clone(), one.kind.all.api_version().len())));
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

fn needs_keeping(state: &SetState, options: &RunOptions) -> bool {
    let is_wanted =
        options.revisions_kept > 0 || state.progress.as_ref().is_some_and(|progress| progress.has_delete_hooks);
    let is_untried =
        state.revision().is_some_and(|revision| revision.checksum.is_empty() && revision.not_kept.is_empty());
    is_wanted && is_untried && !state.is_being_deleted()
}

/// Of the values of all Secrets, if there are any.
fn secrets_digest<'a>(desired: impl Iterator<Item = &'a Desired>) -> Option<String> {
    let digests = BTreeSet::from_iter(desired.filter_map(|one| one.secret_digest.as_deref()));
    (!digests.is_empty()).then(|| digest(&String::from_iter(digests)))
}
