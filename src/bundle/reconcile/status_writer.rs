//! Writes a Bundle's status, which is also where its inventory is kept.

use std::sync::Arc;

use keelson_api::{Bundle, bundle::BundleStatus};
use serde_json::{Value, json};

use super::session::Reconciler;
use crate::{
    bundle::{
        inventory_store::InventoryStore,
        reason::BundleReason,
        set_state::SetState,
        status::{self, BundleState},
        status_size,
    },
    cluster::{
        ApiError, ResourceRef,
        error::{ErrorKind, INSTALL_CRDS},
    },
};

impl Reconciler<'_> {
    pub(super) async fn report(&mut self, state: &BundleState) -> Result<(), ApiError> {
        let mut status = status::with_conditions(&self.bundle, self.status.clone(), state, jiff::Timestamp::now());
        status_size::fit(&self.bundle, &mut status);
        if self.bundle.status.as_ref() == Some(&status) {
            return Ok(());
        }
        let mut event = status::state_event(&self.bundle, state);
        // Whatever else has changed, this controller is the only writer of the inventory, and it must not be lost.
        let mut written = self.write_status(&self.bundle, &status).await;
        if written.as_ref().is_err_and(|error| error.code() == 409) {
            let current = self.shared.context.cluster.get::<Bundle>(&ResourceRef::of(&*self.bundle)).await?;
            if let Some(current) = current.filter(|current| {
                current.metadata.uid == self.bundle.metadata.uid && current.status == self.bundle.status
            }) {
                written = self.write_status(&current, &status).await;
            }
        }
        let written = written?;
        // An inventory is only ever applied from the spec that this reconcile began with.
        if written.metadata.generation == self.bundle.metadata.generation {
            self.bundle = Arc::new(written.clone());
        }
        self.shared.context.caches.bundles.remember(written);
        if let (Some(event), BundleState::Stalled(BundleReason::ObjectFailed | BundleReason::HookFailed, _)) =
            (&mut event, state)
        {
            event.message += &self.root_cause().await.unwrap_or_default();
        }
        event.into_iter().for_each(|event| self.shared.context.recorder.record(event));
        Ok(())
    }

    async fn write_status(&self, seen: &Bundle, status: &BundleStatus) -> Result<Bundle, ApiError> {
        self.shared
            .context
            .cluster
            .replace_status_if_unchanged(&ResourceRef::of(seen), seen.metadata.resource_version.as_deref(), status)
            .await
    }
}

impl InventoryStore for Reconciler<'_> {
    async fn save(&mut self, state: &SetState) -> Result<(), ApiError> {
        let before = self.set_state();
        if *state == before && self.bundle.status.as_ref().is_some_and(|stored| stored.progress == state.progress) {
            return Ok(());
        }
        self.store_set_state(state.clone());
        let mut written = self.report(&status::applying()).await;
        // The API server drops what its CRD lacks. With no record of them, hooks would run again and again.
        if written.is_ok()
            && state.progress.is_some()
            && self.bundle.status.as_ref().is_some_and(|stored| stored.progress.is_none())
        {
            let why = ErrorKind::refused(
                422,
                "Invalid",
                &format!("Keelson's CRDs are older than its controller; {INSTALL_CRDS}"),
            );
            written = Err(ApiError::new("patch", &ResourceRef::of(&*self.bundle), why));
        }
        if written.is_err() {
            self.store_set_state(before);
        }
        written
    }

    async fn owner(&self) -> Value {
        json!(kube::Resource::owner_ref(&*self.bundle, &()))
    }
}
