//! A Bundle's manifests: those written in it, and those in its ConfigMaps and Secrets. Pure.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::{Bundle, bundle::Source};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    cluster::ResourceRef,
    manifest::{Manifests, SourceLocation},
};

/// The contents of a ConfigMap or a Secret.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SourceData {
    data: Option<BTreeMap<String, Option<String>>>,
    binary_data: Option<BTreeMap<String, Option<String>>>,
}

pub fn target(source: &Source, namespace: &str) -> ResourceRef {
    let plural = if source.secret.is_some() { "secrets" } else { "configmaps" };
    ResourceRef::new("v1", plural)
        .within(namespace)
        .named(source.secret.as_ref().or(source.config_map.as_ref()).map_or("", String::as_str))
}

pub fn label(source: &Source) -> String {
    match (&source.secret, &source.config_map) {
        (Some(name), _) => format!("Secret {name}"),
        (None, name) => format!("ConfigMap {}", name.as_deref().unwrap_or_default()),
    }
}

/// `objects` holds the ConfigMap or Secret of each source, in order.
pub fn manifests(bundle: &Bundle, objects: &[Value]) -> Manifests {
    let mut manifests = Manifests::default();
    for (index, inline) in bundle.spec.resources.iter().enumerate() {
        manifests.add(
            SourceLocation { source: format!("spec.resources[{index}]").into(), line: 0 },
            inline.parsed(),
            &[],
        );
    }
    for (source, object) in bundle.spec.sources.iter().zip(objects) {
        let (first, errors) = (manifests.documents.len(), manifests.errors.len());
        let SourceData { data, binary_data } = SourceData::deserialize(object).unwrap_or_default();
        for (entries, is_encoded) in [(data, source.secret.is_some()), (binary_data, true)] {
            for (key, text) in entries.into_iter().flatten() {
                let text = text.unwrap_or_default();
                let bytes = if is_encoded { BASE64_STANDARD.decode(text).unwrap_or_default() } else { text.into() };
                manifests.read(&format!("{} key {key}", label(source)), &bytes);
            }
        }
        if (first, errors) == (manifests.documents.len(), manifests.errors.len()) {
            let origin = SourceLocation { source: label(source).into(), line: 0 };
            manifests.add_error(
                &origin,
                "it is empty, which would prune its objects; if that is meant, take it out of spec.sources",
            );
        }
        manifests.documents[first..].iter_mut().for_each(|document| document.confidential = source.secret.is_some());
    }
    manifests
}
