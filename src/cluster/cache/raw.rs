//! An object as the API server sent it. Slim types are read straight from the text, so no tree of the whole is built.

use std::{ops::Range, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry;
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
    /// Where they stand in the text.
    managed_fields: Option<Range<usize>>,
}

#[derive(Clone, Debug)]
pub struct Unreadable {
    pub object: Arc<DynamicObject>,
    pub error: String,
}

impl Raw {
    /// Without its managed fields, which take longer to read than all the rest.
    pub fn parse<K: DeserializeOwned>(&self) -> Result<K, Unreadable> {
        let whole = self.json.get();
        match &self.managed_fields {
            Some(span) => self.parse_text(&[&whole[..span.start], "null", &whole[span.end..]].concat()),
            None => self.parse_text(whole),
        }
    }

    pub fn text(&self) -> &str {
        self.json.get()
    }

    /// It is kept by its name alone.
    pub fn unreadable(&self, error: impl ToString) -> Unreadable {
        let bare = DynamicObject { types: None, metadata: self.metadata.clone(), data: Default::default() };
        Unreadable { error: error.to_string(), object: Arc::new(bare) }
    }

    pub fn managed_fields(&self) -> Vec<ManagedFieldsEntry> {
        let text = self.managed_fields.clone().map(|span| &self.json.get()[span]);
        text.and_then(|text| serde_json::from_str(text).ok()).unwrap_or_default()
    }

    /// If that fails, the object is kept, with the field at fault.
    fn parse_text<K: DeserializeOwned>(&self, text: &str) -> Result<K, Unreadable> {
        serde_json::from_str(text).or_else(|_| {
            let tree = serde_json::from_str::<serde_json::Value>(text).unwrap_or_default();
            serde_path_to_error::deserialize(&tree).map_err(|error| match DynamicObject::deserialize(&tree) {
                Ok(object) => Unreadable { error: error.to_string(), object: Arc::new(object) },
                Err(_) => self.unreadable(error),
            })
        })
    }
}

impl<'de> Deserialize<'de> for Raw {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        struct Head<'a> {
            #[serde(borrow)]
            metadata: Identity<'a>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Identity<'a> {
            name: Option<String>,
            namespace: Option<String>,
            uid: Option<String>,
            resource_version: Option<String>,
            #[serde(borrow)]
            managed_fields: Option<&'a RawValue>,
        }
        let json = Box::<RawValue>::deserialize(deserializer)?;
        let Head { metadata: Identity { name, namespace, uid, resource_version, managed_fields } } =
            serde_json::from_str(json.get()).map_err(serde::de::Error::custom)?;
        let managed_fields = managed_fields.map(|part| {
            let start = part.get().as_ptr().addr() - json.get().as_ptr().addr();
            start..start + part.get().len()
        });
        let metadata = ObjectMeta { name, namespace, uid, resource_version, ..ObjectMeta::default() };
        Ok(Self { metadata, json, managed_fields })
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

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_the_objects_own_managed_fields_are_left_out() {
        let text = r#"{"spec": {"managedFields": ["é"]}, "metadata": {"managedFields" : [{"a": "]"}] , "name": "n"}}"#;
        let raw: Raw = serde_json::from_str(text).unwrap();
        let expected = json!({"spec": {"managedFields": ["é"]}, "metadata": {"managedFields": null, "name": "n"}});
        assert_eq!(raw.parse::<Value>().unwrap(), expected);
        assert_eq!(raw.text(), text);
    }
}
