//! Where a set's state is kept. For `keelson apply` that is a ConfigMap, which a namespace admin can write with no CRD.
//!
//! The ConfigMap is the set's lock too. A run names itself in it before its first write, and renews that as it goes.

use std::{cell::Cell, collections::BTreeMap, time::Duration};

use k8s_openapi::api::core::v1::ConfigMap;
use keelson_api::marks;
use serde_json::{Value, json};
use tokio::{sync::Mutex, time::Instant};

use super::{set_id::SetId, set_state::SetState};
use crate::cluster::{ApiError, Cluster, ResourceRef, error::ErrorKind, random_id};

const VERSION: &str = "1";
const WRITER: &str = "writer";
const RENEW_AFTER: Duration = Duration::from_secs(2);
/// A writer that has not renewed for this long, by the clock of the one that waits, is taken for dead.
const LOCK_EXPIRES: Duration = Duration::from_secs(10);
const LOOK_AGAIN: Duration = Duration::from_millis(200);
/// The code of the refusal to write once another run has the lock.
pub const LOCKED: u16 = 423;

pub trait InventoryStore {
    /// Called before a run's first write, whether or not the state has changed.
    async fn save(&mut self, state: &SetState) -> Result<(), ApiError>;

    /// An owner reference to the object that holds the state, once it is saved.
    async fn owner(&self) -> Value;
}

pub struct ConfigMapStore<'a> {
    cluster: &'a Cluster,
    target: ResourceRef,
    writer_id: String,
    /// As last read or written. Every write is conditional on it, so two runs cannot both go on.
    stored: Mutex<Option<ConfigMap>>,
    /// When the last renewal was sent, while this run has the lock.
    renewed: Cell<Option<Instant>>,
    /// As it was read.
    pub state: SetState,
}

fn value<'a>(stored: Option<&'a ConfigMap>, key: &str) -> Option<&'a str> {
    stored?.data.as_ref()?.get(key).map(String::as_str)
}

impl<'a> ConfigMapStore<'a> {
    pub async fn read(cluster: &'a Cluster, set: &SetId) -> Result<Self, ApiError> {
        let target = set.inventory_ref();
        let stored = cluster.get::<ConfigMap>(&target).await?;
        let state = stored.as_ref().map(parse).transpose();
        let state = state
            .map_err(|why| ApiError::new("get", &target, ErrorKind::Unreadable(why.to_string())))?
            .unwrap_or_default();
        Ok(Self {
            cluster,
            target,
            writer_id: random_id(),
            stored: Mutex::new(stored),
            renewed: Cell::default(),
            state,
        })
    }

    /// Reads it once no other run is writing. `on_wait` is called for each version that has a writer.
    pub async fn read_unlocked(
        cluster: &'a Cluster,
        set: &SetId,
        mut on_wait: impl FnMut(&SetState),
    ) -> Result<Self, ApiError> {
        let mut seen: Option<(String, Instant)> = None;
        loop {
            let asked = Instant::now();
            let store = Self::read(cluster, set).await?;
            match (store.writer().await, &seen) {
                (None, _) => return Ok(store),
                (Some(writer), Some((same, since))) if writer == *same && asked >= *since + LOCK_EXPIRES => {
                    return Ok(store);
                }
                (Some(writer), Some((same, _))) if writer == *same => {}
                (Some(writer), _) => {
                    on_wait(&store.state);
                    seen = Some((writer, Instant::now()));
                }
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    pub async fn exists(&self) -> bool {
        self.stored.lock().await.is_some()
    }

    pub async fn writer(&self) -> Option<String> {
        value(self.stored.lock().await.as_ref(), WRITER).map(String::from)
    }

    pub fn has_lock(&self) -> bool {
        self.renewed.get().is_some()
    }

    /// Returns once the lock is certain to last for a while yet.
    pub async fn confirm_lock(&self) -> Result<(), ApiError> {
        let mut stored = self.stored.lock().await;
        match self.renewed.get() {
            Some(renewed) if renewed.elapsed() < RENEW_AFTER => Ok(()),
            Some(_) => self.write(&mut stored, json!({}), true).await,
            None => Err(self.lost_lock()),
        }
    }

    /// Runs beside a run, so that one slow call does not cost it the lock. It ends once `is_done` has been set.
    pub async fn renew_until(&self, is_done: &tokio::sync::Notify) {
        while tokio::time::timeout(RENEW_AFTER / 2, is_done.notified()).await.is_err() {
            if self.has_lock() {
                // The next write meets the same error, if it lasts.
                let _ = self.confirm_lock().await;
            }
        }
    }

    /// Saves the state if it has changed, and gives up the lock.
    pub async fn close(&self, state: &SetState) -> Result<(), ApiError> {
        let mut stored = self.stored.lock().await;
        let is_saved =
            stored.as_ref().map_or(Some(SetState::default()), |stored| parse(stored).ok()).as_ref() == Some(state);
        if is_saved && value(stored.as_ref(), WRITER).is_none() {
            return Ok(());
        }
        self.write(&mut stored, data(state), false).await
    }

    pub async fn delete(&self) -> Result<(), ApiError> {
        let Some(stored) = &*self.stored.lock().await else { return Ok(()) };
        self.renewed.set(None);
        self.cluster.delete(&self.target, json!({"resourceVersion": stored.metadata.resource_version})).await
    }

    async fn write(&self, stored: &mut Option<ConfigMap>, mut data: Value, locks: bool) -> Result<(), ApiError> {
        data[WRITER] = json!(locks.then(|| format!("{}/{}", self.writer_id, random_id())));
        let sent = Instant::now();
        let mut written = self.send(stored.as_ref(), &data).await;
        if written.as_ref().is_err_and(ApiError::is_conflict) && self.has_lock() {
            // A write of this run may have landed although its answer was lost.
            let current = self.cluster.get::<ConfigMap>(&self.target).await?;
            let is_own = value(current.as_ref(), WRITER).is_some_and(|writer| writer.starts_with(&self.writer_id));
            // An earlier release writes the inventory and knows no lock.
            let objects = value(current.as_ref(), "objects");
            if !is_own || ![value(stored.as_ref(), "objects"), data["objects"].as_str()].contains(&objects) {
                self.renewed.set(None);
                return Err(self.lost_lock());
            }
            written = self.send(current.as_ref(), &data).await;
        }
        *stored = Some(written?);
        self.renewed.set(locks.then_some(sent));
        Ok(())
    }

    async fn send(&self, seen: Option<&ConfigMap>, data: &Value) -> Result<ConfigMap, ApiError> {
        let mut body =
            json!({"metadata": {"name": self.target.name, "labels": {marks::INVENTORY: "true"}}, "data": data});
        let Some(seen) = seen else {
            body["data"].as_object_mut().into_iter().for_each(|data| data.retain(|_, value| !value.is_null()));
            return self.cluster.create(&ResourceRef { name: None, ..self.target.clone() }, &body).await;
        };
        body["metadata"]["resourceVersion"] = json!(seen.metadata.resource_version);
        self.cluster.merge(&self.target, body).await
    }

    fn lost_lock(&self) -> ApiError {
        let why = "another apply has taken the set over, since this one had stalled";
        ApiError::new("patch", &self.target, ErrorKind::refused(LOCKED, "Locked", why))
    }
}

impl InventoryStore for &ConfigMapStore<'_> {
    async fn save(&mut self, state: &SetState) -> Result<(), ApiError> {
        self.write(&mut *self.stored.lock().await, data(state), true).await
    }

    async fn owner(&self) -> Value {
        let uid = self.stored.lock().await.as_ref().and_then(|stored| stored.metadata.uid.clone());
        json!({"apiVersion": "v1", "kind": "ConfigMap", "name": self.target.name, "uid": uid})
    }
}

#[derive(Debug, thiserror::Error)]
pub enum InventoryError {
    #[error("its list of objects is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it has inventory version {0}, which needs a newer keelson")]
    UnknownVersion(String),
    #[error("it is not an inventory of Keelson's")]
    NotAnInventory,
}

fn data(SetState { inventory, progress, revisions }: &SetState) -> Value {
    let parts = [("objects", json!(inventory)), ("progress", json!(progress)), ("revisions", json!(revisions))];
    json!(BTreeMap::from_iter(
        parts.map(|(key, part)| (key, part.to_string())).into_iter().chain([("version", VERSION.into())])
    ))
}

pub fn parse(stored: &ConfigMap) -> Result<SetState, InventoryError> {
    let value = |key: &str| value(Some(stored), key);
    match (value("version"), value("objects")) {
        (Some(VERSION), Some(objects)) => Ok(SetState {
            inventory: serde_json::from_str(objects)?,
            progress: serde_json::from_str(value("progress").unwrap_or("null"))?,
            revisions: serde_json::from_str(value("revisions").unwrap_or("[]"))?,
        }),
        (Some(version), Some(_)) => Err(InventoryError::UnknownVersion(version.into())),
        _ => Err(InventoryError::NotAnInventory),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_opens_and_a_later_one_is_refused() {
        let objects = r#"[{"apiVersion":"apps/v1","kind":"Deployment","namespace":"a","name":"web","uid":"1","digest":"d","fields":"f"}]"#;
        let stored = |version: &str| ConfigMap {
            data: Some([("version".into(), version.into()), ("objects".into(), objects.into())].into()),
            ..ConfigMap::default()
        };
        assert_eq!(
            json!(parse(&stored("1")).unwrap().inventory),
            serde_json::from_str::<serde_json::Value>(objects).unwrap()
        );
        assert!(parse(&stored("2")).unwrap_err().to_string().contains("newer keelson"));
    }
}
