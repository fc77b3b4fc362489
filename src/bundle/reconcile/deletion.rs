//! What becomes of a deleted Bundle's objects. Only `deletionPolicy: Delete` needs a finalizer, so only it has one.

use std::{sync::Arc, time::Duration};

use keelson_api::{Bundle, bundle::DeletionPolicy, marks};
use kube::core::PartialObjectMeta;
use serde_json::json;

use super::session::{EarlyExit, Reconciler};
use crate::{
    bundle::{
        engine::Engine,
        reason::BundleReason,
        set_id::SetId,
        status::{self, BundleState},
    },
    cluster::{ApiError, ResourceRef},
};

impl Reconciler<'_> {
    pub(super) async fn sync_finalizer(&mut self) -> Result<(), ApiError> {
        self.set_finalizer(self.bundle.spec.deletion_policy == DeletionPolicy::Delete).await
    }

    async fn set_finalizer(&mut self, present: bool) -> Result<(), ApiError> {
        if marks::has_finalizer(&self.bundle.metadata, marks::BUNDLE_FINALIZER) != present {
            let finalizers = marks::finalizers(&self.bundle.metadata, marks::BUNDLE_FINALIZER, present);
            let bundle: Bundle = self
                .shared
                .context
                .cluster
                .patch_if_unchanged(&*self.bundle, json!({"metadata": {"finalizers": finalizers}}))
                .await?;
            self.bundle = Arc::new(bundle);
        }
        Ok(())
    }

    pub(super) async fn finalize(&mut self) -> Result<Option<BundleState>, EarlyExit> {
        self.session.subscriptions.clear();
        let spec = &self.bundle.spec;
        let deletes = marks::has_finalizer(&self.bundle.metadata, marks::BUNDLE_FINALIZER)
            && spec.deletion_policy == DeletionPolicy::Delete
            && !spec.suspend;
        let definition =
            ResourceRef::new("apiextensions.k8s.io/v1", "customresourcedefinitions").named("bundles.keelson.dev");
        // Uninstalling Keelson deletes every Bundle, and must not take the applications with it.
        if deletes && !self.status.inventory.is_empty() && !self.is_being_deleted(&definition).await? {
            let stuck = match self.delete_objects().await {
                Err(EarlyExit::Report(state)) => Some(state),
                other => other?,
            };
            // In a namespace that is being deleted the account goes too, and so does everything that it made there.
            if stuck.is_some()
                && !self.is_being_deleted(&ResourceRef::new("v1", "namespaces").named(&self.namespace())).await?
            {
                self.requeue_after(Duration::from_secs(5));
                return Ok(stuck);
            }
        }
        self.set_finalizer(false).await?;
        Ok(None)
    }

    async fn is_being_deleted(&self, target: &ResourceRef) -> Result<bool, ApiError> {
        let object = self.shared.context.cluster.get::<PartialObjectMeta>(target).await?;
        Ok(object.is_none_or(|object| object.metadata.deletion_timestamp.is_some()))
    }

    async fn delete_objects(&mut self) -> Result<Option<BundleState>, EarlyExit> {
        self.session.cluster = None;
        let (cluster, set) = (self.impersonate().await?, SetId::of_bundle(&self.bundle));
        let engine =
            Engine { cluster: &cluster, discovery_cache: &self.shared.discovery_cache, set: &set, dry_run: false };
        let pruned = engine.prune(std::mem::take(&mut self.status.inventory), true).await;
        status::run_events(&self.bundle, &pruned.objects)
            .into_iter()
            .for_each(|event| self.shared.context.recorder.record(event));
        self.status.inventory = pruned.remaining;
        let remedy = "To delete the Bundle and leave its remaining objects in place, set deletionPolicy to Orphan";
        Ok(pruned
            .problems
            .first()
            .map(|problem| BundleState::Stalled(BundleReason::DeleteFailed, format!("{}. {remedy}", problem.message))))
    }
}
