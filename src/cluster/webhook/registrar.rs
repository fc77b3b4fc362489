//! Keeps a webhook configuration as its controller wants it, without fighting a platform that edits it.

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::{Resource, api::DynamicObject};
use serde_json::{Value, json};

use super::platform_edits;
use crate::cluster::{
    ApiError, Cluster, ResourceRef,
    cache::{Cache, ChangeSignal},
    client::Apply,
};

struct WrittenRegistration {
    /// The webhooks that Keelson last asked for, without a platform's edits.
    wanted: Value,
    /// What the API server made of them, also without.
    stored: Value,
    uid: Option<String>,
}

pub struct Registrar {
    cluster: Cluster,
    controller: &'static str,
    kind: String,
    target: ResourceRef,
    registered: Cache<DynamicObject>,
    written: Option<WrittenRegistration>,
}

impl Registrar {
    /// `K` is the kind of webhook configuration.
    pub fn start<K: Resource<DynamicType = ()>>(
        cluster: &Cluster,
        controller: &'static str,
        signal: &ChangeSignal,
    ) -> Self {
        let (kind, target) = (K::kind(&()).into(), ResourceRef::all::<K>().named(controller));
        let registered = Cache::watch(cluster, &target, signal);
        Self { cluster: cluster.clone(), controller, kind, target, registered, written: None }
    }

    pub fn is_current(&self) -> bool {
        self.registered.is_current()
    }

    /// Returns whether it had to write.
    pub async fn register(&mut self, webhooks: Value) -> Result<bool, ApiError> {
        let stored = self.registered.get(self.controller);
        let to_write = match (&stored, &self.written) {
            (Some(stored), Some(written)) if stored.metadata.uid == written.uid => {
                let stored = &stored.data["webhooks"];
                if webhooks == written.wanted && platform_edits::without(stored.clone()) == written.stored {
                    return Ok(false);
                }
                platform_edits::kept(webhooks.clone(), stored, &written.wanted)
            }
            // A new leader cannot tell a platform's expressions from its predecessor's. The platform adds its own again.
            _ => webhooks.clone(),
        };
        let written: DynamicObject = match stored {
            Some(stored) => {
                // A merge patch replaces the whole list, and so also what somebody has added to it.
                let patch =
                    json!({"metadata": {"resourceVersion": stored.metadata.resource_version}, "webhooks": to_write});
                self.cluster.merge(&self.target, patch).await?
            }
            None => self.create(&to_write).await?,
        };
        let stored = platform_edits::without(written.data["webhooks"].clone());
        self.written = Some(WrittenRegistration { wanted: webhooks, stored, uid: written.metadata.uid.clone() });
        self.registered.remember(written);
        Ok(true)
    }

    /// It belongs to the controller's ClusterRole, so that removing the component cannot leave it behind.
    async fn create(&self, webhooks: &Value) -> Result<DynamicObject, ApiError> {
        let role = self.cluster.get::<ClusterRole>(&ResourceRef::all::<ClusterRole>().named(self.controller)).await?;
        let owners = Vec::from_iter(role.and_then(|role| role.owner_ref(&())));
        let metadata = json!({"name": self.controller, "ownerReferences": owners});
        let object = json!({"apiVersion": self.target.api_version(), "kind": self.kind, "metadata": metadata, "webhooks": webhooks});
        // Unlike a create, an apply can be granted for one name.
        self.cluster.apply_as(&self.target, object, Apply { manager: "keelson", force: true, dry_run: false }).await
    }

    pub async fn unregister(&self) -> Result<(), ApiError> {
        match self.registered.get(self.controller) {
            Some(_) => self.cluster.delete(&self.target, json!({})).await,
            None => Ok(()),
        }
    }
}
