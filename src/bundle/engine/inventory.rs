//! Keeps the stored state in step with a run. The inventory names an object before that object is created.

use std::collections::BTreeMap;

use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use keelson_api::inventory::Entry;
use serde_json::{Value, json};

use super::{
    config::{Engine, RunOptions},
    item::{Run, RunItem},
    results::{ApplyResult, ObjectAction, ObjectResult, Waiting},
};
use crate::{
    bundle::{
        inventory_store::InventoryStore,
        plan::{self, NeededChange},
        problem::ApplyProblem,
        revision_store,
    },
    cluster::ResourceRef,
    json::text,
};

impl Engine<'_> {
    /// Saves the operation, and an entry for every object that is about to be created, adopted or changed.
    pub(super) async fn record_inventory(
        &self,
        run: &mut Run,
        options: &RunOptions<'_>,
        result: &mut ApplyResult,
        store: &mut impl InventoryStore,
    ) -> Result<(), ApplyProblem> {
        let mut entries: BTreeMap<_, _> = run.state.inventory.drain(..).map(|entry| (entry.key(), entry)).collect();
        for item in run.items.iter().filter(|item| item.is_due()) {
            let uid = item.live.as_ref().filter(|_| !item.is_replaced).map_or("", |live| &live.uid);
            // Until the write is known to have landed, the object may hold either manifest, so it matches neither.
            if entries.get(&item.desired.key).is_none_or(|entry| {
                entry.uid != uid || (item.change == NeededChange::Apply && !entry.digest.is_empty())
            }) {
                entries.insert(item.desired.key.clone(), Entry { uid: uid.into(), ..item.desired.entry() });
            }
        }
        run.state.inventory = entries.into_values().collect();
        let has_deletions = !run.spent_hooks.is_empty()
            || run.state.is_being_deleted()
            || run.state.inventory.iter().any(|entry| entry.obsolete);
        if run.state == result.state
            && !has_deletions
            && run.to_keep.is_none()
            && !run.items.iter().any(RunItem::is_due)
        {
            return Ok(());
        }
        if !self.set.is_bundle && run.state.revisions.len() > result.state.revisions.len() {
            let user = self.user().await;
            run.state.revisions.last_mut().into_iter().for_each(|revision| revision.applied_by = user.clone());
        }
        self.create_own_namespace(run, options).await?;
        store.save(&run.state).await.map_err(|error| match error.code() == 409 {
            true => ApplyProblem::conflict(),
            false
                if error
                    .status()
                    .and_then(|status| status.details.as_ref())
                    .is_some_and(|details| details.kind == "namespaces") =>
            {
                ApplyProblem::cluster(format_args!(
                    "namespace {} does not exist; check -n, or pass --create-namespace",
                    self.set.namespace
                ))
            }
            false => ApplyProblem::cluster(format_args!("the inventory cannot be written: {error}")),
        })?;
        result.state = run.state.clone();
        Ok(())
    }

    async fn user(&self) -> String {
        let review = self.cluster.create::<Value>(&ResourceRef::all::<SelfSubjectReview>(), &json!({})).await;
        crate::text::clip(text(&review.unwrap_or_default()["status"]["userInfo"]["username"]), 128)
    }

    /// The inventory cannot come before its own namespace, which is never pruned anyway.
    async fn create_own_namespace(&self, run: &mut Run, options: &RunOptions<'_>) -> Result<(), ApplyProblem> {
        let is_own = |item: &&mut RunItem| {
            item.desired.is("", "Namespace") && item.desired.key.name == self.set.namespace && item.live.is_none()
        };
        if let Some(namespace) = run.items.iter_mut().filter(|item| item.is_pending()).find(is_own) {
            // There is no lock yet.
            Engine { guard: None, ..*self }.write_one(namespace).await;
        } else if options.creates_namespace {
            let created = self
                .cluster
                .create::<Value>(
                    &ResourceRef::new("v1", "namespaces"),
                    &json!({"metadata": {"name": self.set.namespace}}),
                )
                .await;
            created
                .err()
                .filter(|error| error.code() != 409)
                .map_or(Ok(()), |error| Err(ApplyProblem::cluster(error)))?;
        }
        Ok(())
    }

    /// A set whose manifests cannot be kept is applied all the same.
    pub(super) async fn keep_revision(
        &self,
        run: &mut Run,
        options: &RunOptions<'_>,
        result: &mut ApplyResult,
        store: &mut impl InventoryStore,
    ) {
        if let Some((content, revision)) = run.to_keep.take().zip(result.state.revisions.last_mut()) {
            match revision_store::keep(self.cluster, self.set, revision.number, content, store.owner().await).await {
                Ok(checksum) => revision.checksum = checksum,
                Err(why) => {
                    revision.not_kept = crate::text::clip(&why.to_string(), 256);
                    let hooks = result.state.progress.as_ref().is_some_and(|progress| progress.has_delete_hooks)
                        && !self.set.is_bundle;
                    let lost = if hooks {
                        "it cannot be restored, and its delete hooks cannot run"
                    } else {
                        "it cannot be restored"
                    };
                    result.warnings.push(format!("revision {} is not kept, so {lost}: {why}", revision.number));
                }
            }
        }
        for revision in result.state.surplus_revisions(options.revisions_kept.max(1)) {
            if options.revisions_kept > 0 || !revision.checksum.is_empty() {
                // One that stays goes with the inventory, which owns it.
                let _ = revision_store::discard(self.cluster, self.set, &revision).await;
            }
            result.state.revisions.retain(|kept| kept.number != revision.number);
        }
    }

    /// Moves what became of each object into `summary`, and brings its inventory up to date.
    pub(super) fn collect_results(&self, run: &mut Run, summary: &mut ApplyResult) {
        if self.dry_run {
            summary.state = run.state.clone();
        }
        let mut entries: BTreeMap<_, _> = summary.state.inventory.drain(..).map(|entry| (entry.key(), entry)).collect();
        let mut terminating = Vec::new();
        for RunItem { desired, live, change, result, warnings, is_deferred, .. } in std::mem::take(&mut run.items) {
            summary.warnings.extend(warnings.iter().map(|warning| desired.describe(warning)));
            let (action, after) = match result {
                Some(Err(problem)) => {
                    summary.problems.push(problem);
                    continue;
                }
                Some(Ok(_)) if is_deferred => continue,
                Some(Ok(done)) => done,
                None => {
                    summary.unapplied.push(desired.key);
                    continue;
                }
            };
            if action == ObjectAction::Terminating {
                terminating.push((desired.key.clone(), desired.target()));
            }
            if let Some(entry) = entries.get_mut(&desired.key) {
                entry.drift = if let ObjectAction::Drifted(drift) = &action { drift.clone() } else { String::new() };
                // Unless the set has written, the old fingerprint stays, so that a field which it lost is still compared.
                let has_written = |after: &&_| match change {
                    NeededChange::Repair => live.as_ref().is_none_or(|live| !live.is_same_version(after)),
                    // A hook may have been made by a run that was cut short.
                    _ => change == NeededChange::Apply || desired.hook_run.is_some(),
                };
                if let Some(after) = after.as_ref().filter(has_written) {
                    entry.api_version = desired.kind.all.api_version();
                    entry.expires_from = plan::earliest_expiry(&desired, after);
                    (entry.uid, entry.digest, entry.fields) =
                        (after.uid.clone(), desired.digest, after.fingerprint.clone());
                }
            }
            let (before, after) = (live.filter(|_| self.dry_run).map(|live| live.text), after.map(|after| after.text));
            summary.objects.push(ObjectResult { key: desired.key, kind: desired.kind, action, before, after });
        }
        summary.state.inventory = entries.into_values().collect();
        summary.waiting = (!terminating.is_empty()).then_some(Waiting::Gone(terminating));
    }
}
