//! A Bundle's manifests: those written in it, and those in its ConfigMaps and Secrets.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::{Bundle, bundle::Source};
use serde::Deserialize;

use super::set_id::digest;
use crate::{
    cluster::{Cluster, ResourceRef},
    json::JsonText,
    manifest::{Manifests, ParseError, SourceLocation},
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

/// Names a generation of a Bundle together with these resource versions of its sources.
pub fn revision<'a>(generation: Option<i64>, versions: impl Iterator<Item = &'a str>) -> String {
    format!(
        "{}-{}",
        generation.unwrap_or_default(),
        digest(&String::from_iter(versions.flat_map(|version| ["/", version])))
    )
}

/// Whether a source has changed or gone since the Bundle's conditions were written. Not if the caller cannot tell.
pub async fn are_newer_than_status(cluster: &Cluster, bundle: &Bundle) -> bool {
    let Some(status) = bundle.status.as_ref().filter(|_| !bundle.spec.sources.is_empty()) else { return false };
    let is_ready = status.conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True");
    // The controller of an earlier release names only what it has applied.
    let spoken_of = if status.observed_revision.is_empty() && is_ready {
        &status.applied_revision
    } else {
        &status.observed_revision
    };
    if spoken_of.is_empty() {
        return false;
    }
    let mut versions = Vec::new();
    for source in &bundle.spec.sources {
        let target = target(source, bundle.metadata.namespace.as_deref().unwrap_or_default());
        let Ok(found) = cluster.get::<kube::core::PartialObjectMeta>(&target).await else { return false };
        versions.push(found.and_then(|source| source.metadata.resource_version).unwrap_or_default());
    }
    *spoken_of != revision(bundle.metadata.generation, versions.iter().map(String::as_str))
}

/// `objects` holds the ConfigMap or Secret of each source, in order.
pub fn manifests(bundle: &Bundle, objects: &[JsonText], most_bytes: usize) -> Manifests {
    let mut manifests = Manifests::with_limit(most_bytes);
    for (index, inline) in bundle.spec.resources.iter().enumerate() {
        let origin = SourceLocation { source: format!("spec.resources[{index}]").into(), line: 0 };
        if inline.is_too_deep() {
            manifests.add_error(&origin, ParseError::TooDeep);
        } else {
            manifests.add(origin, inline.parsed(), &[]);
        }
    }
    for (source, object) in bundle.spec.sources.iter().zip(objects) {
        if manifests.is_full() {
            break;
        }
        let (first, errors) = (manifests.documents.len(), manifests.errors.len());
        let SourceData { data, binary_data } = serde_json::from_str(object.as_str()).unwrap_or_default();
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
