//! A Bundle's manifests: those written in it, and those in its ConfigMaps and Secrets. Pure.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::{
    api::{Bundle, bundle::Source},
    cluster::Target,
    manifest::{Manifests, Origin},
};

pub fn target(source: &Source, namespace: &str) -> Target {
    let plural = if source.secret.is_some() { "secrets" } else { "configmaps" };
    Target::new("v1", plural)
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
        manifests.add(Origin { source: format!("spec.resources[{index}]").into(), line: 0 }, inline.parsed(), &[]);
    }
    for (source, object) in bundle.spec.sources.iter().zip(objects) {
        let (first, faults) = (manifests.documents.len(), manifests.faults.len());
        for (field, is_encoded) in [("data", source.secret.is_some()), ("binaryData", true)] {
            for (key, value) in object[field].as_object().into_iter().flatten() {
                let text = value.as_str().unwrap_or_default();
                let bytes = if is_encoded { BASE64_STANDARD.decode(text).unwrap_or_default() } else { text.into() };
                manifests.read(&format!("{} key {key}", label(source)), &bytes);
            }
        }
        if (first, faults) == (manifests.documents.len(), manifests.faults.len()) {
            let origin = Origin { source: label(source).into(), line: 0 };
            manifests.fault(
                &origin,
                "it is empty, which would prune its objects; if that is meant, take it out of spec.sources",
            );
        }
        manifests.documents[first..].iter_mut().for_each(|document| document.confidential = source.secret.is_some());
    }
    manifests
}
