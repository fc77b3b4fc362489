//! The inventory of `keelson apply`: a versioned ConfigMap, which a namespace admin can write with no CRD.

use serde_json::{Value, json};

use super::{engine::Keeper, identity::SetId};
use crate::{
    api::{inventory::Entry, marks},
    cluster::{ApiError, Cluster, Target, error::Cause},
};

const VERSION: &str = "1";

pub struct Record<'a> {
    cluster: &'a Cluster,
    target: Target,
    /// As last read or written. Every write is conditional on it, so two runs cannot both go on.
    stored: Option<Value>,
    pub inventory: Vec<Entry>,
}

impl<'a> Record<'a> {
    pub async fn read(cluster: &'a Cluster, set: &SetId) -> Result<Self, ApiError> {
        let target = set.record();
        let stored = cluster.get::<Value>(&target).await?;
        let inventory = stored.as_ref().map(|stored| parse(&stored["data"])).transpose();
        let inventory =
            inventory.map_err(|why| ApiError::new("get", &target, Cause::Unreadable(why)))?.unwrap_or_default();
        Ok(Self { cluster, target, stored, inventory })
    }

    pub fn exists(&self) -> bool {
        self.stored.is_some()
    }

    pub async fn delete(self) -> Result<(), ApiError> {
        let Some(stored) = self.stored else { return Ok(()) };
        self.cluster.delete(&self.target, json!({"resourceVersion": stored["metadata"]["resourceVersion"]})).await
    }
}

fn parse(data: &Value) -> Result<Vec<Entry>, String> {
    match (data["version"].as_str(), data["objects"].as_str()) {
        (Some(VERSION), Some(objects)) => {
            serde_json::from_str(objects).map_err(|error| format!("its list of objects is damaged: {error}"))
        }
        (Some(version), Some(_)) => Err(format!("it has inventory version {version}, which needs a newer keelson")),
        _ => Err("it is not an inventory of Keelson's".into()),
    }
}

impl Keeper for Record<'_> {
    async fn keep(&mut self, inventory: &[Entry]) -> Result<(), ApiError> {
        if inventory == self.inventory {
            return Ok(());
        }
        let mut body = json!({
            "metadata": {"name": self.target.name, "labels": {marks::INVENTORY: "true"}},
            "data": {"version": VERSION, "objects": json!(inventory).to_string()},
        });
        self.stored = Some(match &self.stored {
            Some(stored) => {
                body["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
                self.cluster.merge(&self.target, body).await?
            }
            None => self.cluster.create(&Target { name: None, ..self.target.clone() }, &body).await?,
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
        assert_eq!(
            json!(parse(&json!({"version": "1", "objects": objects})).unwrap()),
            serde_json::from_str::<Value>(objects).unwrap()
        );
        assert!(parse(&json!({"version": "2", "objects": objects})).unwrap_err().contains("newer keelson"));
    }
}
