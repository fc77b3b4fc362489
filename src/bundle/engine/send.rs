//! Gets one object's manifest into the cluster, or has the server say what that would do.

use serde_json::{Value, json};

use super::{config::Engine, item::RunItem};
use crate::{
    bundle::{
        adoption::Managers,
        body::{as_taken_over, body},
        concurrency::offload,
        live,
        live_object::LiveObject,
        merge::{self, MergedObject},
        plan::NeededChange,
        refusal,
        set_id::SetId,
    },
    cluster::{ApiError, answer::ApiAnswer, backoff::Backoff, client::Apply},
    json::JsonText,
};

/// Each conflict that the server names costs a call.
const MOST_CONFLICTS: usize = 16;

impl Engine<'_> {
    /// Returns the object as it is, or would be, afterwards.
    pub(super) async fn send(&self, item: &mut RunItem, dry_run: bool) -> Result<LiveObject, ApiError> {
        let mut backoff = Backoff::default();
        // The client does not repeat a 429 that has no Retry-After, or one for a write that names a resourceVersion.
        let mut retries = 0..5;
        loop {
            let error = match self.attempt(item, dry_run).await {
                Err(error) if matches!(error.code(), 409 | 429 | 503) && retries.next().is_some() => error,
                answer => return answer,
            };
            if error.code() == 409 {
                let live = live::get(self.cluster, &item.desired.target(), &self.set.manager()).await?;
                // The inventory names the object that was seen, so a successor would never be pruned.
                let is_replaced =
                    item.live.as_ref().is_some_and(|seen| live.as_ref().is_none_or(|live| live.uid != seen.uid));
                let owner = live.as_ref().and_then(|live| live.owner.as_ref());
                if is_replaced
                    || owner.is_some_and(|owner| owner != self.set && Some(owner) != item.taken_from.as_ref())
                {
                    return Err(error);
                }
                item.live = live;
            }
            tokio::time::sleep(backoff.next_wait()).await;
        }
    }

    async fn attempt(&self, item: &mut RunItem, dry_run: bool) -> Result<LiveObject, ApiError> {
        let Some(mut live) = item.live.clone() else { return self.apply(item, None, dry_run).await };
        let has_takeover = live.has_earlier_deployer || item.taken_from.is_some();
        if has_takeover && !dry_run {
            live = self.take_over_fields(item, live).await?;
        }
        let is_repair = item.change == NeededChange::Repair;
        // A dry run cannot take fields over, so it would not show that those go which the manifest lacks.
        let needs_patch = (has_takeover && self.dry_run)
            || (is_repair
                && self
                    .with_live(item, &live, move |live, body, manager| {
                        MergedObject::new(live, &body, manager, true).has_edited_key
                    })
                    .await);
        let refusal = match self.apply_unless(needs_patch, item, &live, dry_run).await {
            // Before a takeover, any field that is yet to go can be the cause.
            Some(Err(error))
                if refusal::causes(&error)
                    .iter()
                    .any(|cause| merge::is_conflict(cause) || (has_takeover && dry_run)) =>
            {
                Some(error)
            }
            Some(answer) => return answer,
            None => None,
        };
        let patched = match (self.patch(item, &live, dry_run).await, refusal) {
            (Err(error), Some(refusal)) if error.code() == 422 && !has_takeover => return Err(refusal),
            (patched, _) => patched?,
        };
        if dry_run {
            return Ok(patched);
        }
        let live = self.take_over_fields(item, patched).await?;
        self.apply(item, Some(&live), false).await
    }

    async fn apply_unless(
        &self,
        is_skipped: bool,
        item: &mut RunItem,
        live: &LiveObject,
        dry_run: bool,
    ) -> Option<Result<LiveObject, ApiError>> {
        if is_skipped { None } else { Some(self.apply(item, Some(live), dry_run).await) }
    }

    async fn apply(
        &self,
        item: &mut RunItem,
        live: Option<&LiveObject>,
        dry_run: bool,
    ) -> Result<LiveObject, ApiError> {
        let (target, manager) = (item.desired.target(), self.set.manager());
        let body = match live {
            Some(live) => self.with_live(item, live, |_, body, _| JsonText::of(&body)).await,
            None => self.body_of_new(item).await,
        };
        // Unforced, a create loses to another set that made the object a moment ago.
        let call = self.cluster.apply_text(&target, &body, Apply { manager: &manager, force: live.is_some(), dry_run });
        self.finish_call(item, call, dry_run).await
    }

    /// Makes the change as a merge patch, without what the server finds in conflict with the manifest.
    async fn patch(&self, item: &mut RunItem, live: &LiveObject, dry_run: bool) -> Result<LiveObject, ApiError> {
        let (target, manager, is_repair) =
            (item.desired.target(), self.set.manager(), item.change == NeededChange::Repair);
        let mut refusals: Vec<ApiError> = Vec::new();
        loop {
            let conflicts = Vec::from_iter(refusals.iter().map(|refusal| refusal::causes(refusal).to_vec()));
            let patch = self.with_live(item, live, move |live, body, manager| {
                let mut merged = MergedObject::new(live, &body, manager, is_repair);
                conflicts.iter().all(|causes| merged.resolve(causes)).then(|| JsonText::of(&merged.patch()))
            });
            let patch = match (patch.await, refusals.last()) {
                (Some(patch), _) if refusals.len() <= MOST_CONFLICTS => patch,
                (_, refusal) => return Err(refusal.expect("only a refusal leaves no patch").clone()),
            };
            let call = self.cluster.merge_text(&target, &patch, Apply { manager: &manager, force: false, dry_run });
            match self.finish_call(item, call, dry_run).await {
                Err(error) if error.code() == 422 => refusals.push(error),
                answer => return answer,
            }
        }
    }

    /// Changes only who owns the fields. The apply that follows then removes those that the manifest lacks.
    async fn take_over_fields(&self, item: &mut RunItem, live: LiveObject) -> Result<LiveObject, ApiError> {
        let patch = self.with_live(item, &live, |mut live, _, _| {
            let mut take = |field: &str| live["metadata"][field].take();
            JsonText::of(&json!({"metadata": {"resourceVersion": take("resourceVersion"), "managedFields": take("managedFields")}}))
        });
        let (patch, target, manager) = (patch.await, item.desired.target(), self.set.manager());
        let call = self.cluster.merge_text(&target, &patch, Apply { manager: &manager, force: false, dry_run: false });
        let answer = self.guarded(&target, call).await?;
        Ok(live::inspect(answer.body, &manager).await)
    }

    async fn finish_call(
        &self,
        item: &mut RunItem,
        call: impl Future<Output = Result<ApiAnswer<JsonText>, ApiError>>,
        dry_run: bool,
    ) -> Result<LiveObject, ApiError> {
        let answer = if dry_run { call.await } else { self.guarded(&item.desired.target(), call).await }?;
        item.warnings.extend(answer.warnings);
        Ok(live::inspect(answer.body, &self.set.manager()).await)
    }

    pub(super) async fn body_of_new(&self, item: &RunItem) -> JsonText {
        let (desired, manager) = (item.desired.clone(), self.set.manager());
        offload([desired.object.as_str().len()], move || JsonText::of(&body(&desired, None, &manager))).await
    }

    /// `work` gets the live object as it is once taken over, what to send for it, and the set's field manager.
    async fn with_live<T: Send + 'static>(
        &self,
        item: &RunItem,
        live: &LiveObject,
        work: impl FnOnce(Value, Value, &str) -> T + Send + 'static,
    ) -> T {
        let (desired, text) = (item.desired.clone(), live.text.clone());
        let managers = Managers { own: self.set.manager(), taken_from: item.taken_from.as_ref().map(SetId::manager) };
        offload([live.size() + desired.object.as_str().len()], move || {
            let live = as_taken_over(desired.kind.typed(text.parsed()), &managers);
            let body = body(&desired, Some(&live), &managers.own);
            work(live, body, &managers.own)
        })
        .await
    }
}
