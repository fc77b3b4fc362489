//! The inventory of `keelson apply`: a versioned ConfigMap, which a namespace admin can write with no CRD.

use k8s_openapi::api::core::v1::ConfigMap;
use keelson_api::{inventory::Entry, marks};
use serde_json::json;

use super::{engine::InventoryStore, set_id::SetId};
use crate::cluster::{ApiError, Cluster, ResourceRef, error::ErrorKind};

const VERSION: &str = "1";

pub struct ConfigMapStore<'a> {
    cluster: &'a Cluster,
    target: ResourceRef,
    /// As last read or written. Every write is conditional on it, so two runs cannot both go on.
    stored: Option<ConfigMap>,
    pub inventory: Vec<Entry>,
}

impl<'a> ConfigMapStore<'a> {
    pub async fn read(cluster: &'a Cluster, set: &SetId) -> Result<Self, ApiError> {
        let target = set.inventory_ref();
        let stored = cluster.get::<ConfigMap>(&target).await?;
        let inventory = stored.as_ref().map(parse).transpose();
        let inventory = inventory
            .map_err(|why| ApiError::new("get", &target, ErrorKind::Unreadable(why.to_string())))?
            .unwrap_or_default();
        Ok(Self { cluster, target, stored, inventory })
    }

    pub fn exists(&self) -> bool {
        self.stored.is_some()
    }

    pub async fn delete(self) -> Result<(), ApiError> {
        let Some(stored) = self.stored else { return Ok(()) };
        self.cluster.delete(&self.target, json!({"resourceVersion": stored.metadata.resource_version})).await
    }
}

#[derive(Debug, thiserror::Error)]
enum InventoryError {
    #[error("its list of objects is damaged: {0}")]
    Damaged(#[from] serde_json::Error),
    #[error("it has inventory version {0}, which needs a newer keelson")]
    UnknownVersion(String),
    #[error("it is not an inventory of Keelson's")]
    NotAnInventory,
}

fn parse(stored: &ConfigMap) -> Result<Vec<Entry>, InventoryError> {
    let value = |key: &str| stored.data.as_ref()?.get(key).map(String::as_str);
    match (value("version"), value("objects")) {
        (Some(VERSION), Some(objects)) => Ok(serde_json::from_str(objects)?),
        (Some(version), Some(_)) => Err(InventoryError::UnknownVersion(version.into())),
        _ => Err(InventoryError::NotAnInventory),
    }
}

impl InventoryStore for ConfigMapStore<'_> {
    async fn save(&mut self, inventory: &[Entry]) -> Result<(), ApiError> {
        if inventory == self.inventory {
            return Ok(());
        }
        let mut body = json!({
            "metadata": {"name": self.target.name, "labels": {marks::INVENTORY: "true"}},
            "data": {"version": VERSION, "objects": json!(inventory).to_string()},
        });
        self.stored = Some(match &self.stored {
            Some(stored) => {
                body["metadata"]["resourceVersion"] = json!(stored.metadata.resource_version);
                self.cluster.merge(&self.target, body).await?
            }
            None => self.cluster.create(&ResourceRef { name: None, ..self.target.clone() }, &body).await?,
        });
        self.inventory = inventory.into();
        Ok(())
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
        assert_eq!(json!(parse(&stored("1")).unwrap()), serde_json::from_str::<serde_json::Value>(objects).unwrap());
        assert!(parse(&stored("2")).unwrap_err().to_string().contains("newer keelson"));
    }
}
