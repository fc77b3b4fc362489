//! The writing half of a run.

use std::time::Duration;

use keelson_api::marks;
use kube::api::PropagationPolicy;
use serde_json::json;

use super::{
    config::Engine,
    item::{RunItem, WriteGroup},
    results::ObjectAction,
};
use crate::{
    bundle::{
        concurrency::{concurrently, offload},
        diff,
        live_object::LiveObject,
        plan::{self, NeededChange},
        problem::ApplyProblem,
        refusal,
    },
    cluster::ApiError,
};

const NEW_KIND_SERVED_WITHIN: Duration = Duration::from_secs(30);

impl Engine<'_> {
    pub(super) async fn write(&self, items: &mut [RunItem], group: &WriteGroup) {
        let of_group = items
            .iter_mut()
            .filter(|item| item.is_due() && (&item.position, item.desired.ordering.stage) == (&group.0, group.1));
        concurrently(of_group.map(|item| self.write_one(item))).await;
    }

    pub(super) async fn write_one(&self, item: &mut RunItem) {
        if self.is_stopped() {
            return;
        }
        let written = async {
            if item.is_replaced && !self.delete_old(item).await? {
                return Ok((ObjectAction::Terminating, None));
            }
            // A retry reads the object again, by when a part of the change may have been made.
            let (before, after) = (item.live.clone(), self.send(item, false).await?);
            item.live = before.or(item.live.take());
            Ok((self.action(item, &after).await, Some(after)))
        };
        item.result = Some(written.await.map_err(|error| self.refused(item, &error)));
        // Only its version is needed from here on, and a large set must not be held twice.
        item.live.iter_mut().for_each(LiveObject::forget_text);
    }

    /// Returns whether it is gone.
    async fn delete_old(&self, item: &mut RunItem) -> Result<bool, ApiError> {
        let (Some(old), target) = (item.live.take(), item.desired.target()) else { return Ok(true) };
        // A Job is held until its pods have gone, so that two runs of a migration never overlap.
        let propagation =
            if item.desired.is("batch", "Job") { PropagationPolicy::Foreground } else { PropagationPolicy::Background };
        Ok(!old.is_terminating
            && self.guarded(&target, self.cluster.delete_with(&target, json!({"uid": old.uid}), propagation)).await?)
    }

    pub(super) fn refused(&self, item: &RunItem, error: &ApiError) -> ApplyProblem {
        let key = &item.desired.key;
        let remedy = match refusal::is_immutable(error) && item.live.is_some() {
            false => String::new(),
            true if item.desired.may_be_replaced || plan::holds_data(&key.group, &key.kind) => {
                "; Keelson does not delete this object to change it, so give it a new name".into()
            }
            true => format!(
                "; give the object a new name, or annotate it {}: \"true\" to have it deleted and created again",
                marks::REPLACE
            ),
        };
        item.desired.problem(refusal::describe(error, &item.desired.object) + &remedy)
    }

    pub(super) async fn action(&self, item: &RunItem, after: &LiveObject) -> ObjectAction {
        let is_repair = item.change == NeededChange::Repair;
        let (kind, manager, after) = (item.desired.kind.clone(), self.set.manager(), after.text.clone());
        let before = match &item.live {
            _ if item.is_replaced => return ObjectAction::Replaced,
            None if is_repair => return ObjectAction::Repaired("it was deleted".into()),
            None => return ObjectAction::Created,
            Some(live) => live.text.clone(),
        };
        offload([before.as_str().len() + after.as_str().len()], move || {
            let (before, after) = (kind.typed(before.parsed()), after.parsed());
            match is_repair {
                true => diff::drift(before, after, &manager).map_or(ObjectAction::Unchanged, ObjectAction::Repaired),
                false if diff::paths(before, after).is_empty() => ObjectAction::Unchanged,
                false => ObjectAction::Configured,
            }
        })
        .await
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
            if items.iter().filter(|item| item.is_due()).all(is_served) {
                return;
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
