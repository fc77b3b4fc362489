//! The writing half of a run: dry runs and applies.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};

use super::{
    config::{Engine, RunOptions},
    item::RunItem,
    results::ObjectAction,
};
use crate::{
    bundle::{
        concurrency::concurrently,
        desired::ApplyStage,
        diff, live, managed_fields,
        plan::{self, NeededChange},
        set_id::SetId,
    },
    cluster::{ApiError, backoff::Backoff, client::Apply},
};

const NEW_KIND_SERVED_WITHIN: Duration = Duration::from_secs(30);

impl Engine<'_> {
    /// Sends a dry run for every change that the API server can check yet.
    pub(super) async fn check(&self, items: &mut [RunItem], options: &RunOptions<'_>) {
        let changing_definitions: BTreeSet<_> =
            (items.iter().filter(|item| item.is_pending() && item.desired.key.group == "apiextensions.k8s.io"))
                .map(|item| item.desired.key.name.clone())
                .collect();
        let is_namespace = |item: &&RunItem| item.is_pending() && item.desired.is("", "Namespace");
        let new_namespaces: BTreeSet<_> =
            items.iter().filter(is_namespace).map(|item| item.desired.key.name.clone()).collect();
        let checks = items.iter_mut().filter(|item| item.is_pending() && !item.checked).map(async |item| {
            let (desired, all) = (&item.desired, &item.desired.kind.all);
            let is_namespace_new = new_namespaces.contains(&desired.key.namespace);
            let only_reports = item.change == NeededChange::Repair && !(options.repairs)(&desired.key);
            if item.change == NeededChange::Repair && !only_reports && !self.dry_run {
                return;
            }
            let answer = match changing_definitions.contains(&format!("{}.{}", all.plural, all.group)) {
                true => None,
                false => Some(self.send(item, true).await)
                    .filter(|answer| !answer.as_ref().is_err_and(|error| may_pass_later(error, is_namespace_new))),
            };
            item.checked = answer.is_some();
            item.result = match answer {
                Some(Err(error)) => Some(Err(item.desired.problem(describe_error(&error)))),
                answer if self.dry_run || only_reports => {
                    let after = answer.and_then(Result::ok).unwrap_or_else(|| item.desired.object.clone());
                    Some(Ok(match self.action(item, &after) {
                        ObjectAction::Repaired(drift) if only_reports => {
                            (ObjectAction::Drifted(drift), item.live.clone())
                        }
                        _ if only_reports => (ObjectAction::Unchanged, item.live.clone()),
                        action => (action, Some(after)),
                    }))
                }
                _ => None,
            };
        });
        concurrently(checks).await;
    }

    pub(super) async fn write(&self, items: &mut [RunItem], stage: ApplyStage) {
        let writes =
            items.iter_mut().filter(|item| item.is_pending() && item.desired.stage == stage).map(async |item| {
                item.result = Some(match self.send(item, false).await {
                    Ok(after) => {
                        let after = self.release_old_fields(item).await.unwrap_or(after);
                        Ok((self.action(item, &after), Some(after)))
                    }
                    Err(error) => Err(item.desired.problem(describe_error(&error))),
                });
            });
        concurrently(writes).await;
    }

    async fn send(&self, item: &mut RunItem, dry_run: bool) -> Result<Value, ApiError> {
        let (target, manager) = (item.desired.target(), self.set.manager());
        let mut backoff = Backoff::default();
        let mut retries = 0..5;
        loop {
            // Unforced, a create loses to another set that made the object a moment ago.
            let how = Apply { manager: &manager, force: item.live.is_some(), dry_run };
            let body = plan::body(self.set, &item.desired, item.live.as_ref(), item.autoscaled);
            let error = match self.cluster.apply(&target, body, how).await {
                Err(error) if matches!(error.code(), 409 | 429 | 503) && retries.next().is_some() => error,
                answer => return answer,
            };
            if error.code() == 409 {
                let live = live::get(self.cluster, &target).await?;
                let owner = live.as_ref().and_then(SetId::owning);
                // The inventory names the object that was seen, so a successor would never be pruned.
                let is_replaced = item.live.as_ref().is_some_and(|seen| {
                    live.as_ref().is_none_or(|live| live["metadata"]["uid"] != seen["metadata"]["uid"])
                });
                if is_replaced
                    || owner.is_some_and(|owner| owner != *self.set && Some(&owner) != item.taken_from.as_ref())
                {
                    return Err(error);
                }
                item.live = live;
            }
            tokio::time::sleep(backoff.next_wait()).await;
        }
    }

    /// An empty apply in the old set's name drops the fields that only it had.
    async fn release_old_fields(&self, item: &RunItem) -> Option<Value> {
        let (manager, object) = (item.taken_from.as_ref()?.manager(), &item.desired.object);
        let metadata = json!({"name": item.desired.key.name, "uid": item.live.as_ref()?["metadata"]["uid"]});
        let mut empty = json!({"apiVersion": object["apiVersion"], "kind": object["kind"], "metadata": metadata});
        if managed_fields::owns_replicas(item.live.as_ref()?, &manager)
            && (item.autoscaled || object["spec"]["replicas"].is_null())
        {
            empty["spec"] = json!({"replicas": item.live.as_ref()?["spec"]["replicas"]});
        }
        self.cluster
            .apply(&item.desired.target(), empty, Apply { manager: &manager, force: false, dry_run: false })
            .await
            .ok()
    }

    fn action(&self, item: &RunItem, after: &Value) -> ObjectAction {
        match (&item.change, &item.live) {
            (NeededChange::Repair, live) => diff::drift(live.as_ref(), after, &self.set.manager())
                .map_or(ObjectAction::Unchanged, ObjectAction::Repaired),
            (_, None) => ObjectAction::Created,
            (_, Some(live)) if diff::paths(live, after).is_empty() => ObjectAction::Unchanged,
            _ => ObjectAction::Configured,
        }
    }

    /// A CRD that was just applied is served a moment later.
    pub(super) async fn await_new_kinds(&self, items: &mut [RunItem]) {
        let is_new_definition = |item: &RunItem| {
            item.desired.key.group == "apiextensions.k8s.io"
                && matches!(
                    item.result,
                    Some(Ok((ObjectAction::Created | ObjectAction::Configured | ObjectAction::Repaired(_), _)))
                )
        };
        if !items.iter().any(is_new_definition) {
            return;
        }
        let deadline = tokio::time::Instant::now() + NEW_KIND_SERVED_WITHIN;
        while !items.iter().any(RunItem::has_failed) && tokio::time::Instant::now() < deadline {
            let Ok(discovery) = self.discovery_cache.fresh().await else { return };
            let is_served =
                |item: &RunItem| discovery.find(&item.desired.kind.all.api_version(), &item.desired.key.kind).is_ok();
            if items.iter().filter(|item| item.is_pending()).all(is_served) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}

/// A dry run can fail because it needs an object that this set has yet to apply: a namespace, an account, a role, a class.
fn may_pass_later(error: &ApiError, is_namespace_new: bool) -> bool {
    if error.status().and_then(|status| status.details.as_ref()).is_some_and(|details| details.kind == "namespaces") {
        return is_namespace_new && error.code() == 404;
    }
    let message = error.status().map_or("", |status| &status.message);
    let lacks_object = ["not found", "no PriorityClass", "exceeded quota", "status unknown for quota"]
        .iter()
        .any(|sign| message.contains(sign));
    error.code() == 404 || (error.code() == 403 && !error.lacks_right() && lacks_object)
}

/// The object is named already, so a plain refusal needs only the server's message.
fn describe_error(error: &ApiError) -> String {
    match error.status().filter(|_| !error.lacks_right() && error.code() != 401) {
        Some(status) if status.message.contains("immutable") => {
            format!("{}; delete the object so that it is created again, or give it a new name", status.message)
        }
        Some(status) => status.message.clone(),
        None => error.to_string(),
    }
}
