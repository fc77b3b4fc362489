//! Whether a step is for a request. Pure, and shared by the chain and by `keelson explain`.

use std::collections::BTreeMap;

use keelson_api::admission_step::AdmissionRule;
use kube::core::SelectorExt;
use serde_json::Value;

use super::{plan::PlannedStep, review::AdmissionRequest};
use crate::json::text;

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
pub struct MatchInput<'a> {
    pub request: &'a AdmissionRequest,
    /// `None` for a cluster-scoped object.
    pub namespace: Option<&'a LabelMap>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Match {
    Matches,
    /// It is for this resource, but not in the version in which the request came.
    OtherVersion,
    OtherRules,
    OtherNamespaces,
    OtherObjects,
}

impl Match {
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

impl MatchInput<'_> {
    fn is_covered_by(&self, rule: &AdmissionRule, resource: &str) -> bool {
        let other_scope = if self.request.object_namespace().is_some() { "Cluster" } else { "Namespaced" };
        rule.resources.iter().any(|listed| listed == resource)
            && rule.api_groups.contains(&self.request.resource.group)
            && rule.expanded_operations().contains(&self.request.operation)
            && rule.scope.as_deref() != Some(other_scope)
    }

    pub fn match_step(&self, step: &PlannedStep) -> Match {
        let (request, resource) = (self.request, self.request.resource_path());
        let mut rules = step.spec().rules.iter().filter(|rule| self.is_covered_by(rule, &resource)).peekable();
        let objects =
            || [&request.object, &request.old_object].into_iter().filter(|object| object["metadata"].is_object());
        let is_in_its_namespaces = || match self.namespace {
            Some(labels) => step.namespaces.selector.matches(labels),
            None => {
                !request.is_about_a_namespace()
                    || objects().take(1).all(|namespace| step.namespaces.selector.matches(&labels_of(namespace)))
            }
        };
        if rules.peek().is_none() || is_exempt(&request.resource.group, &resource) {
            Match::OtherRules
        } else if !is_in_its_namespaces() {
            Match::OtherNamespaces
        } else if !step.objects.requirements.is_empty()
            && !objects().any(|object| step.objects.selector.matches(&labels_of(object)))
        {
            Match::OtherObjects
        } else if rules.any(|rule| rule.api_versions.contains(&request.resource.version)) {
            Match::Matches
        } else {
            Match::OtherVersion
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::admission::plan::example;

    #[test]
    fn rules_and_selectors_read_as_the_api_server_reads_them() {
        let selects = json!({"matchLabels": {"inject": "yes"}});
        let plan = example(&[("s", json!({"objectSelector": selects, "namespaceSelector": selects}))]);
        let (labelled, labels) =
            (json!({"metadata": {"labels": {"inject": "yes"}}}), LabelMap::from([("inject".into(), "yes".into())]));
        let request = json!({"uid": "1", "operation": "CREATE", "namespace": "n", "resource": {"group": "", "version": "v1", "resource": "pods"}, "object": labelled});
        for (change, namespace, expected) in [
            (json!({}), &labels, Match::Matches),
            (json!({"object": null, "oldObject": labelled}), &labels, Match::Matches),
            (json!({}), &LabelMap::new(), Match::OtherNamespaces),
            (json!({"object": null}), &labels, Match::OtherObjects),
            (json!({"subResource": "eviction"}), &labels, Match::OtherRules),
            (json!({"operation": "UPDATE"}), &labels, Match::OtherRules),
            (json!({"resource": {"version": "v2"}}), &labels, Match::OtherVersion),
        ] {
            let request = keelson_testbed::workloads::merged(request.clone(), change);
            assert_eq!(
                MatchInput { request: &serde_json::from_value(request.clone()).unwrap(), namespace: Some(namespace) }
                    .match_step(&plan.steps[0]),
                expected,
                "{request}"
            );
        }
    }
}
