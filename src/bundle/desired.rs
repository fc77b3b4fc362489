//! From manifests to the desired objects of a set, each with its kind, namespace, ownership metadata and stage. Pure.

use std::collections::{BTreeMap, BTreeSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use keelson_api::{
    inventory::{Entry, Key},
    marks,
};
use serde_json::{Value, json};

use super::{
    redact,
    set_id::{SetId, digest},
};
use crate::{
    cluster::{
        ResourceRef,
        discovery::{Discovery, Kind},
    },
    manifest::{Document, SourceLocation},
    readiness::group_and_kind,
};

/// The API server's own limit on a request.
const LARGEST_OBJECT: usize = 3 << 20;
/// Left in a manifest by `kubectl get -o yaml`.
const SERVER_FIELDS: [&str; 7] =
    ["creationTimestamp", "deletionTimestamp", "generation", "managedFields", "resourceVersion", "selfLink", "uid"];
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// Objects of a stage are applied together, after those of the stages before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ApplyStage {
    Foundations,
    Configuration,
    Bindings,
    Workloads,
    Custom,
    /// Last, because they can refuse or break what is applied after them while their servers start.
    Interceptors,
}

#[derive(Clone, Debug)]
pub struct Desired {
    pub origin: SourceLocation,
    pub key: Key,
    pub kind: Kind,
    pub stage: ApplyStage,
    /// With the set's label and annotation.
    pub object: Value,
    pub digest: String,
    pub confidential: bool,
    /// An autoscaler of the same set scales it.
    pub autoscaled: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ApplyProblem {
    pub message: String,
    /// The manifests are wrong whatever the cluster does, so trying again is pointless.
    pub is_permanent: bool,
}

impl ApplyProblem {
    pub fn input(message: impl Into<String>) -> Self {
        Self { message: message.into(), is_permanent: true }
    }

    pub fn cluster(message: impl std::fmt::Display) -> Self {
        Self { message: message.to_string(), is_permanent: false }
    }
}

/// Why a manifest cannot be applied in any cluster. No variant holds a value of the manifest.
#[derive(Debug, thiserror::Error)]
enum InvalidObject {
    #[error("this is an input of kustomize; pipe `kubectl kustomize DIR` into `-f -`")]
    KustomizeInput,
    #[error("it is larger than the API server's limit of 3 MiB")]
    TooLarge,
    #[error("it has no apiVersion")]
    NoApiVersion,
    #[error("generateName cannot be applied twice; give it a name")]
    GenerateName,
    #[error("it has no metadata.name, or one that is not text; add it, in quotes if it looks like a number")]
    NoName,
    #[error("no object can have this name")]
    InvalidName,
    #[error("its namespace must be text; put it in quotes")]
    NamespaceNotText,
    #[error("labels and annotations must be maps of text; put values such as yes, true or 1 in quotes")]
    LabelsNotText,
    #[error("{0} must be a map")]
    SecretDataNotMap(&'static str),
    #[error("a key under {0} has a character other than letters, digits, -, _ and .")]
    InvalidSecretKey(&'static str),
    #[error("{field}.{key} must be text; put it in quotes")]
    SecretValueNotText { field: &'static str, key: String },
    #[error("data.{0} is not base64; plain text goes under stringData")]
    SecretValueNotBase64(String),
}

impl Desired {
    pub fn target(&self) -> ResourceRef {
        self.kind.within(&self.key.namespace).named(&self.key.name)
    }

    pub fn entry(&self) -> Entry {
        let Key { kind, namespace, name, .. } = self.key.clone();
        Entry { api_version: self.kind.all.api_version(), kind, namespace, name, ..Entry::default() }
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.key.group == group && self.key.kind == kind
    }

    /// A problem with this object, worded so that it shows no secret value.
    pub fn problem(&self, message: impl std::fmt::Display) -> ApplyProblem {
        let message = match self.confidential || self.is("", "Secret") {
            true => redact::message(&self.object, &self.key, &self.kind.all.api_version(), &message.to_string()),
            false => message.to_string(),
        };
        ApplyProblem::cluster(format_args!("{}: {}: {message}", self.origin, self.key))
    }
}

pub fn stage(group: &str, kind: &str) -> ApplyStage {
    match (group, kind) {
        ("", "Namespace") | ("apiextensions.k8s.io", _) => ApplyStage::Foundations,
        ("rbac.authorization.k8s.io", "RoleBinding" | "ClusterRoleBinding") => ApplyStage::Bindings,
        ("", "Pod" | "ReplicationController") | ("apps" | "batch", _) | (_, "Ingress") => ApplyStage::Workloads,
        ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => ApplyStage::Interceptors,
        ("" | "policy" | "networking.k8s.io", _) => ApplyStage::Configuration,
        _ if crate::readiness::never_has_status(group, kind) => ApplyStage::Configuration,
        _ => ApplyStage::Custom,
    }
}

/// What an autoscaler scales.
pub fn scale_target(autoscaler: &Value) -> Option<Key> {
    let target = &autoscaler["spec"]["scaleTargetRef"];
    let (group, kind) = group_and_kind(target);
    Some(Key {
        group: group.into(),
        kind: kind.into(),
        namespace: autoscaler["metadata"]["namespace"].as_str()?.into(),
        name: target["name"].as_str()?.into(),
    })
}

pub fn resolve(set: &SetId, documents: Vec<Document>, discovery: &Discovery) -> (Vec<Desired>, Vec<ApplyProblem>) {
    let is_definition = |document: &&Document| document.kind == "CustomResourceDefinition";
    let new_kinds: Vec<_> = documents
        .iter()
        .filter(is_definition)
        .flat_map(|crd| Vec::from_iter(Discovery::kinds_of_definition(&crd.object.parsed())))
        .collect();
    let (mut desired, mut problems, mut seen) =
        (Vec::<Desired>::new(), Vec::new(), BTreeMap::<Key, SourceLocation>::new());
    for document in documents {
        match resolve_one(set, document, &new_kinds, discovery) {
            Ok(one) => match seen.get(&one.key) {
                Some(first) => problems.push(ApplyProblem::input(format!(
                    "{}: {}: it is a duplicate of the one at {first}; keep one",
                    one.origin, one.key
                ))),
                None => {
                    seen.insert(one.key.clone(), one.origin.clone());
                    desired.push(one);
                }
            },
            Err(problem) => problems.push(problem),
        }
    }
    let autoscalers = desired.iter().filter(|one| one.is("autoscaling", "HorizontalPodAutoscaler"));
    let scaled: BTreeSet<_> = autoscalers.filter_map(|autoscaler| scale_target(&autoscaler.object)).collect();
    for one in desired.iter_mut().filter(|one| scaled.contains(&one.key)) {
        (one.autoscaled, one.digest) = (true, digest(&one.digest));
    }
    (desired, problems)
}

fn resolve_one(
    set: &SetId,
    document: Document,
    new_kinds: &[Kind],
    discovery: &Discovery,
) -> Result<Desired, ApplyProblem> {
    let Document { origin, object, confidential, .. } = document;
    let mut object = object.parsed();
    let text = |value: &Value| crate::json::text(value).to_owned();
    let (api_version, kind, name) =
        (text(&object["apiVersion"]), text(&object["kind"]), text(&object["metadata"]["name"]));
    let place = format!("{origin}: {kind}{}{name}", if name.is_empty() { "" } else { " " });
    let invalid = |error: InvalidObject| ApplyProblem::input(format!("{place}: {error}"));

    if api_version.starts_with("kustomize.config.k8s.io/") {
        return Err(invalid(InvalidObject::KustomizeInput));
    }
    check_shape(&object).map_err(invalid)?;
    let in_set = new_kinds.iter().find(|known| known.name == kind && known.all.api_version() == api_version);
    let kind = in_set
        .map_or_else(|| discovery.find(&api_version, &kind), Ok)
        .map_err(|why| ApplyProblem::cluster(format_args!("{place}: {why}")))?;
    let namespace = match object["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty()) {
        _ if !kind.namespaced => String::new(),
        written => written.unwrap_or(&set.namespace).to_owned(),
    };
    let key = Key { group: kind.all.group.clone(), kind: kind.name.clone(), namespace, name };

    set_metadata(&mut object, set, &key, kind);
    let is_secret = key.group.is_empty() && key.kind == "Secret";
    if is_secret {
        fold_string_data(&mut object).map_err(invalid)?;
    }
    let mut json = object.to_string();
    if json.len() > LARGEST_OBJECT {
        return Err(invalid(InvalidObject::TooLarge));
    }
    if is_secret {
        let mut without_values = object.clone();
        without_values["data"].as_object_mut().into_iter().flatten().for_each(|(_, value)| *value = Value::Null);
        object["metadata"]["annotations"][marks::DIGEST] = digest(&json).into();
        json = without_values.to_string();
    }
    Ok(Desired {
        origin,
        stage: stage(&key.group, &key.kind),
        key,
        kind: kind.clone(),
        object,
        digest: digest(&json),
        confidential,
        autoscaled: false,
    })
}

fn check_shape(object: &Value) -> Result<(), InvalidObject> {
    let metadata = &object["metadata"];
    let name = metadata["name"].as_str().unwrap_or_default();
    let is_map_of_text = |value: &Value| {
        value.is_null() || value.as_object().is_some_and(|map| map.values().all(|v| v.is_string() || v.is_null()))
    };
    match () {
        () if object["apiVersion"].as_str().is_none_or(str::is_empty) => Err(InvalidObject::NoApiVersion),
        () if name.is_empty() && metadata["generateName"].is_string() => Err(InvalidObject::GenerateName),
        () if name.is_empty() => Err(InvalidObject::NoName),
        () if name.contains(['/', '%']) || name == "." || name == ".." => Err(InvalidObject::InvalidName),
        () if !(metadata["namespace"].is_null() || metadata["namespace"].is_string()) => {
            Err(InvalidObject::NamespaceNotText)
        }
        () if !is_map_of_text(&metadata["labels"]) || !is_map_of_text(&metadata["annotations"]) => {
            Err(InvalidObject::LabelsNotText)
        }
        () => Ok(()),
    }
}

fn set_metadata(object: &mut Value, set: &SetId, key: &Key, kind: &Kind) {
    if let Some(fields) = object.as_object_mut().filter(|_| kind.has_status) {
        fields.remove("status");
    }
    let is_suspended = crate::readiness::is_suspended(object);
    let metadata = &mut object["metadata"];
    if let Some(fields) = metadata.as_object_mut() {
        fields.retain(|field, _| !SERVER_FIELDS.contains(&field.as_str()) && field != "namespace");
    }
    if kind.namespaced {
        metadata["namespace"] = json!(key.namespace);
    }
    metadata["labels"][marks::SET] = json!(set.label());
    metadata["annotations"][marks::OWNER] = json!(set.to_string());
    if let Some(annotations) = metadata["annotations"].as_object_mut() {
        annotations.retain(|key, _| ![LAST_APPLIED, marks::DIGEST, marks::SUSPENDED].contains(&key.as_str()));
        annotations.extend(is_suspended.then(|| (marks::SUSPENDED.into(), "true".into())));
    }
}

/// The server would record ownership of `stringData`, which it does not store, and so never notice a change to `data`.
fn fold_string_data(secret: &mut Value) -> Result<(), InvalidObject> {
    let mut data = serde_json::Map::new();
    for field in ["data", "stringData"] {
        let entries = match secret.as_object_mut().and_then(|secret| secret.remove(field)) {
            Some(Value::Object(entries)) => entries,
            None | Some(Value::Null) => continue,
            Some(_) => return Err(InvalidObject::SecretDataNotMap(field)),
        };
        for (key, value) in entries {
            // With the space after the colon missing, a value becomes part of its key.
            if !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(&byte)) {
                return Err(InvalidObject::InvalidSecretKey(field));
            }
            let text = value
                .as_str()
                .or(value.is_null().then_some(""))
                .ok_or_else(|| InvalidObject::SecretValueNotText { field, key: key.clone() })?;
            let bytes = match field {
                "data" => BASE64_STANDARD
                    .decode(text.replace(['\r', '\n'], ""))
                    .map_err(|_| InvalidObject::SecretValueNotBase64(key.clone()))?,
                _ => text.into(),
            };
            data.insert(key, BASE64_STANDARD.encode(bytes).into());
        }
    }
    if !data.is_empty() {
        secret["data"] = data.into();
    }
    Ok(())
}
