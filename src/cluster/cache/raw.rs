//! An object as the API server sent it. Slim types are read straight from the text, so no tree of the whole is built.

use std::sync::Arc;

use kube::{
    Resource,
    api::{ApiResource, DynamicObject, ObjectMeta},
    core::DynamicResourceScope,
};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::value::RawValue;

#[derive(Clone, Debug)]
pub struct Raw {
    /// Name, namespace, UID and version only.
    pub metadata: ObjectMeta,
    json: Box<RawValue>,
}

#[derive(Clone, Debug)]
pub struct Unreadable {
    pub object: Arc<DynamicObject>,
    pub error: String,
}

impl Raw {
    /// If that fails, the object is kept whole, with the field at fault.
    pub fn parse<K: DeserializeOwned>(&self) -> Result<K, Unreadable> {
        serde_json::from_str(self.json.get()).or_else(|_| {
            let mut tree = serde_json::from_str::<serde_json::Value>(self.json.get()).unwrap_or_default();
            tree.pointer_mut("/metadata/managedFields").map(serde_json::Value::take);
            serde_path_to_error::deserialize(&tree).map_err(|error| {
                let bare = DynamicObject { types: None, metadata: self.metadata.clone(), data: Default::default() };
                let object = Arc::new(DynamicObject::deserialize(&tree).unwrap_or(bare));
                Unreadable { error: error.to_string(), object }
            })
        })
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head {
            metadata: Identity,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity {
            name: Option<String>,
            namespace: Option<String>,
            uid: Option<String>,
            resource_version: Option<String>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Head { metadata: Identity { name, namespace, uid, resource_version } } =
            serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        Ok(Self { metadata: ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() }, json })
    }
}

impl Resource for Raw {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::kind(resource)
    }

    fn group(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::group(resource)
    }

    fn version(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::version(resource)
    }

    fn plural(resource: &ApiResource) -> std::borrow::Cow<'_, str> {
        DynamicObject::plural(resource)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}
