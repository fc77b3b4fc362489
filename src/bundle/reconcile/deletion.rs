//! What becomes of a deleted Bundle's objects. Only `deletionPolicy: Delete` needs a finalizer, so only it has one.

use std::{sync::Arc, time::Duration};

use serde_json::{Value, json};

use super::{Look, Standing, Stop};
use crate::{
    api::{Bundle, bundle::DeletionPolicy, marks},
    bundle::{engine::Engine, identity::SetId, status},
    cluster::{ApiError, Target},
};

impl Look<'_> {
    pub(super) async fn keep_finalizer(&mut self) -> Result<(), ApiError> {
        self.set_finalizer(self.bundle.spec.deletion_policy == DeletionPolicy::Delete).await
    }

    async fn set_finalizer(&mut self, present: bool) -> Result<(), ApiError> {
        if marks::has_finalizer(&self.bundle.metadata, marks::BUNDLE_FINALIZER) != present {
            let finalizers = marks::finalizers(&self.bundle.metadata, marks::BUNDLE_FINALIZER, present);
            let bundle: Bundle = self
                .shared
                .context
                .cluster
                .swap(&*self.bundle, json!({"metadata": {"finalizers": finalizers}}))
                .await?;
            self.bundle = Arc::new(bundle);
        }
        Ok(())
    }

    pub(super) async fn finalize(&mut self) -> Result<Option<Standing>, Stop> {
        self.session.subscriptions.clear();
        let spec = &self.bundle.spec;
        let deletes = marks::has_finalizer(&self.bundle.metadata, marks::BUNDLE_FINALIZER)
            && spec.deletion_policy == DeletionPolicy::Delete
            && !spec.suspend;
        let definition =
            Target::new("apiextensions.k8s.io/v1", "customresourcedefinitions").named("bundles.keelson.dev");
        // Uninstalling Keelson deletes every Bundle, and must not take the applications with it.
        if deletes && !self.status.inventory.is_empty() && !self.is_going(&definition).await? {
            let stuck = match self.delete_objects().await {
                Err(Stop::Standing(standing)) => Some(standing),
                other => other?,
            };
            // In a namespace that is being deleted the account goes too, and so does everything that it made there.
            if stuck.is_some() && !self.is_going(&Target::new("v1", "namespaces").named(&self.namespace())).await? {
                self.again_in(Duration::from_secs(5));
                return Ok(stuck);
            }
        }
        self.set_finalizer(false).await?;
        Ok(None)
    }

    async fn is_going(&self, target: &Target) -> Result<bool, ApiError> {
        let object = self.shared.context.cluster.get::<Value>(target).await?;
        Ok(object.is_none_or(|object| object["metadata"]["deletionTimestamp"].is_string()))
    }

    async fn delete_objects(&mut self) -> Result<Option<Standing>, Stop> {
        self.session.cluster = None;
        let (cluster, set) = (self.account().await?, SetId::of_bundle(&self.bundle));
        let engine = Engine { cluster: &cluster, directory: &self.shared.directory, set: &set, dry_run: false };
        let pruned = engine.prune(std::mem::take(&mut self.status.inventory), true).await;
        status::run_notices(&self.bundle, &pruned.records)
            .into_iter()
            .for_each(|notice| self.shared.context.recorder.record(notice));
        self.status.inventory = pruned.remaining;
        let way_out = "To leave the rest in place, set deletionPolicy to Orphan";
        Ok(pruned
            .problems
            .first()
            .map(|problem| Standing::Stalled("DeleteFailed", format!("{}. {way_out}", problem.message))))
    }
}
