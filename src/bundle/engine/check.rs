//! Has the API server check every change in a dry run, before anything is written.

use std::collections::BTreeSet;

use super::{
    config::{Engine, RunOptions},
    item::RunItem,
    results::ObjectAction,
};
use crate::{
    bundle::{
        concurrency::concurrently,
        live,
        live_object::LiveObject,
        plan::{self, NeededChange},
        refusal,
    },
    cluster::ApiError,
};

impl Engine<'_> {
    /// Sends a dry run for every change that the API server can check yet.
    pub(super) async fn check(&self, items: &mut [RunItem], options: &RunOptions<'_>) {
        let pending = |group: &str, kind: &str| -> BTreeSet<String> {
            let of_kind = items.iter().filter(|item| item.is_pending() && item.desired.is(group, kind));
            of_kind.map(|item| item.desired.key.name.clone()).collect()
        };
        let (changing_definitions, mut new_namespaces) =
            (pending("apiextensions.k8s.io", "CustomResourceDefinition"), pending("", "Namespace"));
        new_namespaces.extend(options.creates_namespace.then(|| self.set.namespace.clone()));
        let checks = items.iter_mut().filter(|item| item.is_pending() && !item.checked).map(async |item| {
            let (desired, all) = (&item.desired, &item.desired.kind.all);
            let is_namespace_new = new_namespaces.contains(&desired.key.namespace);
            let only_reports = item.change == NeededChange::Repair && !(options.repairs)(&desired.key);
            if self.is_stopped()
                || (item.change == NeededChange::Repair && !only_reports && !self.dry_run && !desired.may_be_replaced)
            {
                return;
            }
            let answer = match changing_definitions.contains(&format!("{}.{}", all.plural, all.group)) {
                true => None,
                false => Some(self.try_change(item).await),
            };
            let is_too_early = |error: &ApiError| {
                may_pass_later(error, is_namespace_new)
                    || (item.is_deferred && error.code() >= 500 && error.to_string().contains("failed calling webhook"))
            };
            let answer = answer.filter(|answer| !answer.as_ref().is_err_and(is_too_early));
            item.checked = answer.is_some() || item.is_deferred;
            item.result = match answer {
                Some(Err(error)) => Some(Err(self.refused(item, &error))),
                answer if self.dry_run || only_reports => {
                    let after = match answer {
                        Some(Ok(Some(after))) => after,
                        _ => live::inspect(self.body_of_new(item).await, &self.set.manager()).await,
                    };
                    Some(Ok(match self.action(item, &after).await {
                        ObjectAction::Repaired(drift) if only_reports => {
                            (ObjectAction::Drifted(drift), item.live.clone())
                        }
                        ObjectAction::Replaced if only_reports => {
                            (ObjectAction::Drifted("an immutable field differs".into()), item.live.clone())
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

    /// The object as it would be, or `None` if it is to be replaced and the server would accept the new one.
    async fn try_change(&self, item: &mut RunItem) -> Result<Option<LiveObject>, ApiError> {
        if !item.is_replaced {
            match self.send(item, true).await {
                Err(error) if refusal::is_immutable(&error) && may_replace(item) => item.is_replaced = true,
                answer => return answer.map(Some),
            }
        }
        let collection = item.desired.kind.within(&item.desired.key.namespace);
        match self.cluster.try_create(&collection, &self.body_of_new(item).await).await {
            // The old object still holds its name, and a Service its addresses and ports.
            Err(error) if error.code() == 409 => Ok(None),
            Err(error) if matches!(refusal::causes(&error), [only] if only.message.contains("already allocated")) => {
                Ok(None)
            }
            answer => answer.map(|()| None),
        }
    }
}

fn may_replace(item: &RunItem) -> bool {
    let is_protected =
        |object: serde_json::Value| plan::protection(&item.desired.key, &object["metadata"]["annotations"]).is_some();
    item.desired.may_be_replaced
        && item.live.as_ref().is_some_and(|live| !is_protected(live.text.parsed()))
        && !is_protected(item.desired.object.parsed())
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
