//! What a call is aimed at: enough to build its URL, and to say which right it needs.

use std::fmt;

use kube::Resource;

use crate::http::client::escape;

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ResourceRef {
    pub group: String,
    pub version: String,
    pub plural: String,
    pub namespace: Option<String>,
    pub name: Option<String>,
    pub subresource: Option<&'static str>,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

impl ResourceRef {
    pub fn new(api_version: &str, plural: &str) -> Self {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        Self { group: group.into(), version: version.into(), plural: plural.into(), ..Self::default() }
    }

    /// `/api` or `/apis`.
    pub fn discovery(root: &str) -> Self {
        Self { plural: root.into(), ..Self::default() }
    }

    pub fn all<K: Resource<DynamicType = ()>>() -> Self {
        Self::new(&K::api_version(&()), &K::plural(&()))
    }

    pub fn of<K: Resource<DynamicType = ()>>(object: &K) -> Self {
        Self { namespace: object.meta().namespace.clone(), name: object.meta().name.clone(), ..Self::all::<K>() }
    }

    pub fn within(self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    pub fn named(self, name: &str) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    pub fn subresource(self, subresource: &'static str) -> Self {
        Self { subresource: Some(subresource), ..self }
    }

    pub fn labelled(self, selector: &str) -> Self {
        Self { labels: Some(selector.into()), ..self }
    }

    pub fn with_field(self, field: &str, value: &str) -> Self {
        let value = value.replace('\\', "\\\\").replace(',', "\\,").replace('=', "\\=");
        Self { fields: Some(format!("{field}={value}")), ..self }
    }

    /// The collection that holds only this object, which is how one object is watched.
    pub fn as_collection(&self) -> Self {
        let collection = Self { name: None, ..self.clone() };
        match &self.name {
            Some(name) => collection.with_field("metadata.name", name),
            None => collection,
        }
    }

    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }

    /// As an RBAC rule spells it: `pods/eviction`.
    pub fn resource(&self) -> String {
        self.subresource.map_or_else(|| self.plural.clone(), |subresource| format!("{}/{subresource}", self.plural))
    }

    /// The path of the collection, whether or not one object is named.
    pub fn collection_path(&self) -> String {
        let root = match (self.group.as_str(), self.version.as_str()) {
            ("", "") => "",
            ("", _) => "api",
            _ => "apis",
        };
        let mut segments = vec![root, &self.group, &self.version];
        segments.extend(self.namespace.iter().flat_map(|namespace| ["namespaces", namespace]));
        segments.push(&self.plural);
        segments.into_iter().filter(|part| !part.is_empty()).map(|part| format!("/{}", escape(part))).collect()
    }
}

impl fmt::Display for ResourceRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.resource())?;
        if !self.group.is_empty() {
            write!(f, " ({})", self.group)?;
        }
        if let Some(name) = &self.name {
            write!(f, " {name:?}")?;
        }
        match &self.namespace {
            Some(namespace) => write!(f, " in namespace {namespace}"),
            None => Ok(()),
        }
    }
}
