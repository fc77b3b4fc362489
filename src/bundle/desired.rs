//! From manifests to the desired objects of a set, each with its kind, namespace, ownership metadata and order. Pure.

mod control_plane;
mod shape;

use std::collections::{BTreeMap, BTreeSet};

use keelson_api::{
    inventory::{Entry, Key},
    marks,
};
use serde_json::{Value, json};

use self::shape::InvalidObject;
use super::{
    hook::Hook,
    order::{Ordering, stage},
    pod_template,
    problem::ApplyProblem,
    redact,
    set_id::{SetId, digest},
};
use crate::{
    cluster::{
        ResourceRef,
        discovery::{Discovery, Kind},
    },
    json::{JsonText, text},
    manifest::{Document, SourceLocation},
    readiness::group_and_kind,
};

/// The API server's own limit on a request.
const LARGEST_OBJECT: usize = 3 << 20;
pub const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(Clone, Debug)]
pub struct Desired {
    pub origin: SourceLocation,
    pub key: Key,
    pub kind: Kind,
    pub ordering: Ordering,
    /// With the set's label and annotation.
    pub object: JsonText,
    pub digest: String,
    /// Of a Secret with its values.
    pub secret_digest: Option<String>,
    /// Of a ConfigMap's or a Secret's values alone.
    pub values_digest: String,
    pub confidential: bool,
    /// An autoscaler of the same set scales it.
    pub autoscaled: bool,
    /// The owner that it may be taken from.
    pub takes_over: Option<String>,
    pub may_be_replaced: bool,
    /// The kinds and names of the configuration whose change restarts it.
    pub restarts_with: BTreeSet<(&'static str, String)>,
    /// Annotations that are known only during a run. The first two go on the object, and the last on its pod template.
    pub hook_run: Option<String>,
    pub salt: Option<String>,
    pub config_digest: Option<String>,
}

#[derive(Default)]
pub struct ResolvedSet {
    pub desired: Vec<Desired>,
    /// Objects of an API group that the cluster lacks. An earlier wave may yet bring it.
    pub unserved: Vec<(Ordering, ApplyProblem)>,
    pub problems: Vec<ApplyProblem>,
    /// Of all the manifests, without the values of Secrets. It depends neither on their order nor on the cluster.
    pub digest: String,
}

impl Desired {
    pub fn target(&self) -> ResourceRef {
        self.kind.within(&self.key.namespace).named(&self.key.name)
    }

    pub fn entry(&self) -> Entry {
        let Key { kind, namespace, name, .. } = self.key.clone();
        self.described_in(Entry { api_version: self.kind.all.api_version(), kind, namespace, name, ..Entry::default() })
    }

    /// The entry, with what pruning must know once the manifest is gone.
    pub fn described_in(&self, entry: Entry) -> Entry {
        Entry {
            wave: self.ordering.wave.filter(|wave| *wave != 0),
            hook: self.ordering.hook.is_some(),
            obsolete: false,
            ..entry
        }
    }

    pub fn is(&self, group: &str, kind: &str) -> bool {
        self.key.group == group && self.key.kind == kind
    }

    /// A message about this object, worded so that it shows no secret value.
    pub fn describe(&self, message: impl std::fmt::Display) -> String {
        let message = match self.confidential || self.is("", "Secret") {
            true => {
                redact::message(&self.object.parsed(), &self.key, &self.kind.all.api_version(), &message.to_string())
            }
            false => message.to_string(),
        };
        format!("{}: {}: {message}", self.origin, self.key)
    }

    pub fn problem(&self, message: impl std::fmt::Display) -> ApplyProblem {
        ApplyProblem::cluster(self.describe(message))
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

pub fn resolve(set: &SetId, documents: Vec<Document>, discovery: &Discovery) -> ResolvedSet {
    let definitions = documents.iter().filter(|document| document.kind == "CustomResourceDefinition");
    let new_kinds: Vec<_> =
        definitions.flat_map(|crd| Vec::from_iter(Discovery::kinds_of_definition(&crd.object.parsed()))).collect();
    let (mut resolved, mut digests, mut seen) = (ResolvedSet::default(), BTreeSet::new(), BTreeMap::new());
    for document in documents {
        let mut object = document.object.parsed();
        let name = text(&object["metadata"]["name"]);
        let place = format!("{}: {}{}{name}", document.origin, document.kind, if name.is_empty() { "" } else { " " });
        let invalid = |error: InvalidObject| ApplyProblem::input(format_args!("{place}: {error}"));
        let ordering = match check(&mut object) {
            Ok(Some(ordering)) => ordering,
            Ok(None) => continue,
            Err(error) => {
                resolved.problems.push(invalid(error));
                continue;
            }
        };
        digests.insert(public_digest(&object));
        let in_set = new_kinds
            .iter()
            .find(|known| known.name == document.kind && known.all.api_version() == document.api_version);
        let kind = match in_set.map_or_else(|| discovery.find(&document.api_version, &document.kind), Ok) {
            Ok(kind) => kind,
            Err(why) => {
                let (problem, (group, _)) =
                    (ApplyProblem::cluster(format_args!("{place}: {why}")), group_and_kind(&object));
                match group.contains('.') && !discovery.has_group(group) {
                    true => resolved.unserved.push((ordering, problem)),
                    false => resolved.problems.push(problem),
                }
                continue;
            }
        };
        match desired(set, document, object, kind, ordering) {
            Ok(one) => match seen.get(&one.key) {
                Some(first) => resolved.problems.push(ApplyProblem::input(format_args!(
                    "{}: {}: it is a duplicate of the one at {first}; keep one",
                    one.origin, one.key
                ))),
                None => {
                    seen.insert(one.key.clone(), one.origin.clone());
                    resolved.desired.push(one);
                }
            },
            Err(error) => resolved.problems.push(invalid(error)),
        }
    }
    let autoscalers = resolved.desired.iter().filter(|one| one.is("autoscaling", "HorizontalPodAutoscaler"));
    let scaled: BTreeSet<_> = autoscalers.filter_map(|autoscaler| scale_target(&autoscaler.object.parsed())).collect();
    for one in resolved.desired.iter_mut().filter(|one| scaled.contains(&one.key)) {
        (one.autoscaled, one.digest) = (true, digest(&one.digest));
    }
    ResolvedSet { digest: digest(&String::from_iter(digests)), ..resolved }
}

/// Does what needs no cluster. `None` for a hook that never runs.
fn check(object: &mut Value) -> Result<Option<Ordering>, InvalidObject> {
    let hook = Hook::of(object)?;
    if hook.as_ref().is_some_and(|hook| hook.moments.is_empty()) {
        return Ok(None);
    }
    shape::check_shape(object)?;
    if group_and_kind(object) == ("", "Secret") {
        shape::fold_string_data(object)?;
    }
    control_plane::leave_its_fields(object);
    let (group, kind) = group_and_kind(object);
    Ok(Some(Ordering {
        stage: stage(group, kind),
        wave: shape::wave(object)?,
        hook,
        directs_traffic: matches!(kind, "Service" | "Endpoints" | "EndpointSlice"),
        name: text(&object["metadata"]["name"]).into(),
    }))
}

/// It may be stored where those can see it who may not read Secrets.
fn public_digest(object: &Value) -> String {
    if group_and_kind(object) != ("", "Secret") {
        return digest(&object.to_string());
    }
    let mut without_values = object.clone();
    without_values["data"].as_object_mut().into_iter().flatten().for_each(|(_, value)| *value = Value::Null);
    digest(&without_values.to_string())
}

fn desired(
    set: &SetId,
    document: Document,
    mut object: Value,
    kind: &Kind,
    ordering: Ordering,
) -> Result<Desired, InvalidObject> {
    let namespace = match object["metadata"]["namespace"].as_str().filter(|namespace| !namespace.is_empty()) {
        _ if !kind.namespaced => String::new(),
        written => written.unwrap_or(&set.namespace).to_owned(),
    };
    let key = Key { group: kind.all.group.clone(), kind: kind.name.clone(), namespace, name: ordering.name.clone() };
    set_metadata(&mut object, set, &key, kind);
    let mut json = JsonText::of(&object);
    if json.as_str().len() > LARGEST_OBJECT {
        return Err(InvalidObject::TooLarge);
    }
    let (mut object_digest, mut secret_digest) = (digest(json.as_str()), None);
    if key.group.is_empty() && key.kind == "Secret" {
        secret_digest = Some(std::mem::replace(&mut object_digest, public_digest(&object)));
        object["metadata"]["annotations"][marks::DIGEST] = json!(secret_digest);
        json = JsonText::of(&object);
    }
    let restarts_with = match shape::switch(&object, marks::RESTART_ON_CHANGE)? {
        true => pod_template::path(&object)
            .and_then(|path| object.pointer(path))
            .map(pod_template::configuration_used)
            .ok_or(InvalidObject::NoPodTemplate)?,
        false => BTreeSet::new(),
    };
    Ok(Desired {
        origin: document.origin,
        key,
        kind: kind.clone(),
        object: json,
        digest: object_digest,
        secret_digest,
        values_digest: digest(&format!("{}{}", object["data"], object["binaryData"])),
        confidential: document.confidential,
        autoscaled: false,
        takes_over: object["metadata"]["annotations"][marks::TAKE_OVER].as_str().map(String::from),
        may_be_replaced: shape::switch(&object, marks::REPLACE)? || ordering.hook.is_some(),
        restarts_with,
        ordering,
        hook_run: None,
        salt: None,
        config_digest: None,
    })
}

fn set_metadata(object: &mut Value, set: &SetId, key: &Key, kind: &Kind) {
    if let Some(fields) = object.as_object_mut().filter(|_| kind.has_status) {
        fields.remove("status");
    }
    let is_suspended = crate::readiness::is_suspended(object);
    let metadata = &mut object["metadata"];
    if let Some(fields) = metadata.as_object_mut() {
        fields.remove("namespace");
    }
    if kind.namespaced {
        metadata["namespace"] = json!(key.namespace);
    }
    metadata["labels"][marks::SET] = json!(set.label());
    metadata["annotations"][marks::OWNER] = json!(set.to_string());
    if let Some(annotations) = metadata["annotations"].as_object_mut() {
        let written_by_tools = [LAST_APPLIED, marks::DIGEST, marks::SUSPENDED, marks::HOOK_RUN, marks::SALT];
        annotations.retain(|key, _| !written_by_tools.contains(&key.as_str()));
        annotations.extend(is_suspended.then(|| (marks::SUSPENDED.into(), "true".into())));
    }
}
