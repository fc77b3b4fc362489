//! What becomes of a deleted Bundle's objects. Only `deletionPolicy: Delete` needs a finalizer, so only it has one.

use std::{sync::Arc, time::Duration};

use keelson_api::{Bundle, bundle::DeletionPolicy, marks};
use kube::core::PartialObjectMeta;
use serde_json::json;

use super::session::{EarlyExit, Reconciler};
use crate::{
    bundle::{
        engine::{Intent, Waiting},
        hook,
        reason::BundleReason,
        revision_store,
        set_id::SetId,
        set_state::SetState,
        sources,
        status::{self, BundleState},
    },
    cluster::{ApiError, Cluster, ResourceRef},
    manifest::Manifests,
    readiness::State,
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
        let has_work = !self.status.inventory.is_empty() || !self.history().is_finished();
        if deletes && has_work && !self.is_being_deleted(&definition).await? {
            let stuck = match self.delete_objects().await {
                Err(EarlyExit::Report(state)) => Some(state),
                other => other?,
            };
            // In a namespace that is being deleted the account goes too, and so does everything that it made there.
            if stuck.is_some()
                && !self.is_being_deleted(&ResourceRef::new("v1", "namespaces").named(&self.namespace())).await?
            {
                self.requeue_after(Duration::from_secs(if matches!(stuck, Some(BundleState::Stalled(..))) {
                    5
                } else {
                    1
                }));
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

    /// `None` once all is gone. The watches have stopped, so a run is also how it learns that a hook has ended.
    async fn delete_objects(&mut self) -> Result<Option<BundleState>, EarlyExit> {
        self.session.cluster = None;
        let (cluster, history) = (self.impersonate().await?, self.history());
        let manifests = self.manifests_with_delete_hooks(&cluster, &history).await?;
        let intent = if history.is_being_deleted() { Intent::Continue } else { Intent::Delete };
        let result = self.run_engine(&cluster, manifests, "deletion", intent).await?;
        let step = match (result.problems.first(), result.waiting) {
            (Some(problem), _) => return Ok(Some(delete_failed(&problem.message))),
            (None, None) => return Ok(None),
            (None, Some(Waiting::Gone(objects))) => return Ok(Some(status::awaiting_deletion(&objects))),
            (None, Some(Waiting::Step(step))) => step,
        };
        let hook = result.objects.iter().find(|object| step.objects.contains(&object.key));
        let verdict =
            hook.and_then(|hook| Some((&hook.key, hook::verdict(&hook.kind.typed(hook.after.as_ref()?.parsed()))?)));
        Ok(Some(match verdict {
            Some((key, verdict)) if verdict.state == State::Failed => {
                delete_failed(&format!("the hook {key} failed: {}. Delete it to run it again", verdict.message))
            }
            Some((key, verdict)) if verdict.state != State::Ready => {
                BundleState::Reconciling(BundleReason::Progressing, format!("{key}: {}", verdict.message))
            }
            None if !step.objects.is_empty() => status::applying(),
            _ => {
                self.amend_history(|history| history.complete_step(step.index));
                self.requeue_after(Duration::ZERO);
                status::applying()
            }
        }))
    }

    /// From the latest revision's Secret, since the sources are often deleted together with their Bundle.
    async fn manifests_with_delete_hooks(
        &mut self,
        cluster: &Cluster,
        history: &SetState,
    ) -> Result<Manifests, EarlyExit> {
        let Some(revision) =
            history.revision().filter(|_| history.progress.as_ref().is_some_and(|it| it.has_delete_hooks))
        else {
            return Ok(Manifests::default());
        };
        if let Ok(manifests) = revision_store::load(cluster, &SetId::of_bundle(&self.bundle), revision).await {
            return Ok(manifests);
        }
        let mut objects = Vec::new();
        for source in &self.bundle.spec.sources {
            let missing = || {
                EarlyExit::Report(delete_failed(&format!(
                    "its delete hooks are in {}, which cannot be read",
                    sources::label(source)
                )))
            };
            objects.push(
                cluster.get(&sources::target(source, &self.namespace())).await.ok().flatten().ok_or_else(missing)?,
            );
        }
        Ok(self.read_sources(objects).await)
    }
}

fn delete_failed(why: &str) -> BundleState {
    let remedy = "To delete the Bundle and leave its remaining objects in place, set deletionPolicy to Orphan";
    BundleState::Stalled(BundleReason::DeleteFailed, format!("{why}. {remedy}"))
}
