//! Whether a step is for a request. Pure, and shared by the chain and by `keelson explain`.

use std::collections::BTreeMap;

use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::plan::Step;
use crate::{api::admission_step::Rule, json::text};

pub type LabelMap = BTreeMap<String, String>;

/// Groups and resources that no step may match: locks, the checks of identity, and the way to remove a step.
pub const EXEMPT_RESOURCES: [(&str, Option<&str>); 4] = [
    ("coordination.k8s.io", None),
    ("authentication.k8s.io", None),
    ("authorization.k8s.io", None),
    ("keelson.dev", Some("admissionsteps")),
];

pub fn exempt_namespaces(own: &str) -> [&str; 2] {
    [own, "kube-system"]
}

pub fn is_exempt(group: &str, resource: &str) -> bool {
    let plural = resource.split('/').next();
    EXEMPT_RESOURCES.iter().any(|(exempt, only)| *exempt == group && (only.is_none() || *only == plural))
}

/// The `request` of an AdmissionReview, with the labels of its namespace.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub request: &'a Value,
    /// `None` for a cluster-scoped object.
    pub namespace: Option<&'a LabelMap>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fit {
    Matches,
    /// It is for this resource, but not in the version in which the request came.
    OtherVersion,
    OtherRules,
    OtherNamespaces,
    OtherObjects,
}

impl Fit {
    pub fn applies(self) -> bool {
        matches!(self, Self::Matches | Self::OtherVersion)
    }
}

pub fn labels_of(object: &Value) -> LabelMap {
    object["metadata"]["labels"]
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| (key.clone(), text(value).into()))
        .collect()
}

/// As a rule spells it: `pods/exec`.
pub fn resource_of(request: &Value) -> String {
    match (text(&request["resource"]["resource"]), text(&request["subResource"])) {
        (plural, "") => plural.into(),
        (plural, subresource) => format!("{plural}/{subresource}"),
    }
}

pub fn is_about_a_namespace(request: &Value) -> bool {
    text(&request["resource"]["group"]).is_empty() && request["resource"]["resource"] == "namespaces"
}

/// The namespace that the object is in.
pub fn namespace_of(request: &Value) -> Option<&str> {
    Some(text(&request["namespace"])).filter(|namespace| !namespace.is_empty() && !is_about_a_namespace(request))
}

impl Subject<'_> {
    fn is_covered_by(&self, rule: &Rule, resource: &str) -> bool {
        let other_scope = if namespace_of(self.request).is_some() { "Cluster" } else { "Namespaced" };
        rule.resources.iter().any(|listed| listed == resource)
            && rule.api_groups.iter().any(|listed| listed == text(&self.request["resource"]["group"]))
            && rule.operations.iter().any(|listed| json!(listed) == self.request["operation"])
            && rule.scope.as_deref() != Some(other_scope)
    }

    pub fn fit(&self, step: &Step) -> Fit {
        let (request, resource) = (self.request, resource_of(self.request));
        let mut rules = step.spec().rules.iter().filter(|rule| self.is_covered_by(rule, &resource)).peekable();
        let objects =
            || [&request["object"], &request["oldObject"]].into_iter().filter(|object| object["metadata"].is_object());
        let is_in_its_namespaces = || match self.namespace {
            Some(labels) => step.namespaces.selector.matches(labels),
            None => {
                !is_about_a_namespace(request)
                    || objects().take(1).all(|namespace| step.namespaces.selector.matches(&labels_of(namespace)))
            }
        };
        if rules.peek().is_none() || is_exempt(text(&request["resource"]["group"]), &resource) {
            Fit::OtherRules
        } else if !is_in_its_namespaces() {
            Fit::OtherNamespaces
        } else if !step.objects.requirements.is_empty()
            && !objects().any(|object| step.objects.selector.matches(&labels_of(object)))
        {
            Fit::OtherObjects
        } else if rules.any(|rule| rule.api_versions.iter().any(|listed| request["resource"]["version"] == **listed)) {
            Fit::Matches
        } else {
            Fit::OtherVersion
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{super::plan::example, *};

    #[test]
    fn rules_and_selectors_read_as_the_api_server_reads_them() {
        let selects = json!({"matchLabels": {"inject": "yes"}});
        let plan = example(&[("s", json!({"objectSelector": selects, "namespaceSelector": selects}))]);
        let (labelled, labels) =
            (json!({"metadata": {"labels": {"inject": "yes"}}}), LabelMap::from([("inject".into(), "yes".into())]));
        let request = json!({"operation": "CREATE", "namespace": "n", "resource": {"group": "", "version": "v1", "resource": "pods"}, "object": labelled});
        for (change, namespace, expected) in [
            (json!({}), &labels, Fit::Matches),
            (json!({"object": null, "oldObject": labelled}), &labels, Fit::Matches),
            (json!({}), &LabelMap::new(), Fit::OtherNamespaces),
            (json!({"object": null}), &labels, Fit::OtherObjects),
            (json!({"subResource": "eviction"}), &labels, Fit::OtherRules),
            (json!({"operation": "UPDATE"}), &labels, Fit::OtherRules),
            (json!({"resource": {"version": "v2"}}), &labels, Fit::OtherVersion),
        ] {
            let request = keelson_testbed::workloads::merged(request.clone(), change);
            assert_eq!(
                Subject { request: &request, namespace: Some(namespace) }.fit(&plan.steps[0]),
                expected,
                "{request}"
            );
        }
    }
}
