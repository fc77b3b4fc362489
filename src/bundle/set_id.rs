//! Which set an object belongs to.

use std::fmt;

use keelson_api::{Bundle, marks};
use serde_json::Value;

use crate::cluster::{Cluster, ResourceRef};

#[derive(Clone, Debug, PartialEq)]
pub struct SetId {
    pub is_bundle: bool,
    pub namespace: String,
    pub name: String,
}

/// Stored in labels and inventories, so its length must not change.
pub fn digest(text: &str) -> String {
    crate::text::digest(text, 16)
}

/// Not to be guessed, unlike `cluster::random_id`.
pub fn new_salt() -> String {
    let bytes: [u8; 32] =
        ring::rand::generate(&ring::rand::SystemRandom::new()).expect("the system has no random numbers").expose();
    crate::text::digest(&format!("{bytes:?}"), 32)
}

impl fmt::Display for SetId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}/{}", if self.is_bundle { "bundle" } else { "set" }, self.namespace, self.name)
    }
}

impl SetId {
    pub fn of_bundle(bundle: &Bundle) -> Self {
        let (namespace, name) = (bundle.metadata.namespace.clone(), bundle.metadata.name.clone());
        Self { is_bundle: true, namespace: namespace.unwrap_or_default(), name: name.unwrap_or_default() }
    }

    pub fn owning(object: &Value) -> Option<Self> {
        let mut parts = object["metadata"]["annotations"][marks::OWNER].as_str()?.splitn(3, '/');
        Some(Self { is_bundle: parts.next()? == "bundle", namespace: parts.next()?.into(), name: parts.next()?.into() })
    }

    /// The value of the label on its objects.
    pub fn label(&self) -> String {
        digest(&self.to_string())
    }

    /// Each set has its own field manager, so the server can distinguish one set's fields from another's.
    pub fn manager(&self) -> String {
        let readable = format!("keelson/{self}");
        if readable.len() <= 128 { readable } else { format!("keelson/{}", self.label()) }
    }

    /// The object that holds its inventory.
    pub fn inventory_ref(&self) -> ResourceRef {
        match self.is_bundle {
            true => ResourceRef::all::<Bundle>().within(&self.namespace).named(&self.name),
            false => ResourceRef::new("v1", "configmaps")
                .within(&self.namespace)
                .named(&format!("keelson-set-{}", self.name)),
        }
    }

    /// The Secret that keeps the manifests of one of its revisions.
    pub fn revision_ref(&self, number: u32) -> ResourceRef {
        let name = if self.name.len() <= 200 { self.name.clone() } else { self.label() };
        let name = format!("keelson-{}-{name}.v{number}", if self.is_bundle { "bundle" } else { "set" });
        ResourceRef::new("v1", "secrets").within(&self.namespace).named(&name)
    }

    /// Only if that is certain. A set whose inventory cannot be read still owns its objects.
    pub async fn is_gone(&self, cluster: &Cluster) -> bool {
        cluster
            .get::<serde::de::IgnoredAny>(&self.inventory_ref())
            .await
            .map_or_else(|error| error.code() == 404, |inventory| inventory.is_none())
    }
}
