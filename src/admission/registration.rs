//! The MutatingWebhookConfiguration, which says what the API server sends to Keelson. Pure.
//!
//! There are two entries with disjoint matches: one for what some fail-closed step matches, and one for the rest.
//! Exemptions are written here and not in the handler, so that they hold while Keelson is down.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelectorRequirement;
use keelson_api::{admission_step::AdmissionRule, marks::initializers::KUEUE_QUEUE};
use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::{
    NAME,
    matching::{LabelMap, exempt_namespaces, is_exempt},
    plan::{AdmissionPlan, PlannedStep},
};
use crate::cluster::webhook::client_config;

pub const PROBE: &str = "keelson-probe";
/// For the lists of namespaces of all steps together, well within what CEL parses.
/// A fail-closed step whose list is past its share is closed in every namespace.
const MAX_BYTES_OF_NAMES: usize = 50_000;

/// One of the two webhooks in the registration: the one that fails closed, or the one that fails open.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WebhookEntry {
    Closed,
    Open,
}

impl WebhookEntry {
    pub fn name(self) -> &'static str {
        if self == Self::Closed { "closed" } else { "open" }
    }
}

pub struct Registration<'a> {
    pub plan: &'a AdmissionPlan,
    pub namespaces: &'a [(String, LabelMap)],
    pub own_namespace: &'a str,
    /// `None`: by Service.
    pub url: Option<&'a str>,
    pub token: &'a str,
    pub ca_bundle: &'a str,
}

fn any(tests: impl Iterator<Item = String>) -> String {
    Some(tests.map(|test| format!("({test})")).collect::<Vec<_>>().join(" || "))
        .filter(|all| !all.is_empty())
        .unwrap_or("false".into())
}

/// CEL, for labels in `l`. JSON's strings are CEL's too.
fn labels_test(requirements: &[&LabelSelectorRequirement]) -> String {
    let test = |LabelSelectorRequirement { key, operator, values }: &&LabelSelectorRequirement| {
        let (key, values) = (json!(key), json!(values));
        let expression = if operator.ends_with("In") {
            format!("({key} in l && l[{key}] in {values})")
        } else {
            format!("({key} in l)")
        };
        if operator.contains("Not") { format!("!{expression}") } else { expression }
    };
    requirements.iter().map(test).collect::<Vec<_>>().join(" && ")
}

fn some_object_has(objects: &str, requirements: &[&LabelSelectorRequirement]) -> String {
    format!(
        "{objects}.exists(o, o != null && has(o.metadata) && [o.metadata.?labels.orValue({{}})].all(l, {}))",
        labels_test(requirements)
    )
}

const IS_NAMESPACE: &str = "(request.resource.resource == 'namespaces' && request.resource.?group.orValue('') == '')";
const NAMESPACE: &str = "request.?namespace.orValue('')";

const RESOURCE: &str =
    "(request.resource.resource + (request.?subResource.orValue('') == '' ? '' : '/' + request.subResource))";

/// The same objects as in [`super::initializers::exemption`]. A network plugin's Pod must start while Keelson cannot.
fn never_held_test() -> String {
    let pod = "object.spec.?nodeName.orValue('') != '' || \
               object.metadata.?ownerReferences.orValue([]).exists(o, o.kind == 'DaemonSet' && o.?controller.orValue(false) == true)";
    let job = format!("'{KUEUE_QUEUE}' in object.metadata.?labels.orValue({{}})");
    format!("request.operation == 'CREATE' && ({RESOURCE} == 'pods' ? ({pod}) : {RESOURCE} == 'jobs' && {job})")
}

fn rule_test(rule: &AdmissionRule) -> String {
    let scope = match rule.scope.as_deref() {
        Some("Cluster") => format!(" && ({NAMESPACE} == '' || {IS_NAMESPACE})"),
        Some("Namespaced") => format!(" && {NAMESPACE} != '' && !{IS_NAMESPACE}"),
        _ => String::new(),
    };
    let (operations, groups, resources) =
        (json!(rule.expanded_operations()), json!(rule.api_groups), json!(rule.resources));
    format!(
        "request.operation in {operations} && request.resource.?group.orValue('') in {groups} && {RESOURCE} in {resources}{scope}"
    )
}

impl Registration<'_> {
    /// What every step asks of a namespace. The API server can check that much itself.
    fn common_requirements(&self) -> Vec<&LabelSelectorRequirement> {
        let first = self.plan.steps.first().into_iter().flat_map(|step| &step.namespaces.requirements);
        first
            .filter(|requirement| self.plan.steps.iter().all(|step| step.namespaces.requirements.contains(requirement)))
            .collect()
    }

    /// A match condition cannot see a namespace's labels, so the namespaces that have them are listed by name.
    fn namespace_test(&self, step: &PlannedStep) -> Option<String> {
        let common = self.common_requirements();
        let own: Vec<_> =
            step.namespaces.requirements.iter().filter(|requirement| !common.contains(requirement)).collect();
        let matching = self.namespaces.iter().filter(|(_, labels)| step.namespaces.selector.matches(labels));
        let names = Value::from_iter(matching.map(|(name, _)| name.as_str()).chain([""])).to_string();
        let share = MAX_BYTES_OF_NAMES / self.plan.steps.iter().filter(|step| step.fails_closed()).count().max(1);
        let itself = some_object_has("[object != null ? object : oldObject]", &own);
        (!own.is_empty() && names.len() <= share).then(|| format!("{IS_NAMESPACE} ? {itself} : {NAMESPACE} in {names}"))
    }

    fn step_test(&self, step: &PlannedStep, lists_namespaces: bool) -> String {
        let objects = Vec::from_iter(&step.objects.requirements);
        let tests = [
            Some(any(step.spec().rules.iter().map(rule_test))),
            (!objects.is_empty()).then(|| some_object_has("[object, oldObject]", &objects)),
            self.namespace_test(step).filter(|_| lists_namespaces),
            step.spec().initializer.as_ref().map(|_| format!("!({})", never_held_test())),
        ];
        tests.into_iter().flatten().map(|test| format!("({test})")).collect::<Vec<_>>().join(" && ")
    }

    fn entry(&self, entry: WebhookEntry) -> Value {
        let steps = || self.plan.steps.iter().filter(move |step| entry == WebhookEntry::Open || step.fails_closed());
        let is_closed =
            any(self.plan.steps.iter().filter(|step| step.fails_closed()).map(|step| self.step_test(step, true)));
        let mut rules = rules(steps());
        let is_ours = match entry {
            WebhookEntry::Closed => is_closed,
            WebhookEntry::Open => {
                rules.push(json!({"apiGroups": [keelson_api::GROUP], "apiVersions": ["v1alpha1"], "resources": ["admissionsteps"], "operations": ["CREATE"], "scope": "*"}));
                // No list of namespaces here: one that was labelled a moment ago must still reach the chain.
                let is_matched = any(steps().map(|step| self.step_test(step, false)));
                let is_probe = format!("request.dryRun && request.name == '{PROBE}'");
                format!(
                    "request.resource.resource == 'admissionsteps' && request.resource.group == '{}' ? {is_probe} : !({is_closed}) && ({is_matched})",
                    keelson_api::GROUP
                )
            }
        };
        let account = json!(format!("system:serviceaccount:{}:{NAME}", self.own_namespace));
        let is_not_exempt = format!(
            "request.resource.?group.orValue('') != 'coordination.k8s.io' && !('system:nodes' in request.userInfo.?groups.orValue([])) && \
             !(request.resource.resource == 'nodes' && (request.userInfo.username == 'system:kube-controller-manager' || \
             'system:serviceaccounts:kube-system' in request.userInfo.?groups.orValue([]))) && \
             (request.userInfo.username != {account} || request.resource.resource == 'admissionsteps')"
        );
        let exempt = json!({"key": "kubernetes.io/metadata.name", "operator": "NotIn", "values": exempt_namespaces(self.own_namespace)});
        let webhooks = self.plan.steps.iter().filter(|step| step.spec().webhook.is_some());
        let calls: Duration = webhooks.map(|step| step.timeout * if step.is_reinvocable() { 2 } else { 1 }).sum();
        let path = format!("/{}/{}/{}", self.token, entry.name(), self.plan.revision);
        let client = client_config(NAME, self.own_namespace, self.url, &path, self.ca_bundle);
        json!({
            "name": format!("{}.admission.keelson.dev", entry.name()),
            "clientConfig": client,
            "rules": Some(rules).filter(|rules| !rules.is_empty()),
            "namespaceSelector": {"matchExpressions": Value::from_iter([exempt].into_iter().chain(self.common_requirements().iter().map(|common| json!(common))))},
            "objectSelector": {},
            "matchConditions": [{"name": "not-exempt", "expression": is_not_exempt}, {"name": "for-this-entry", "expression": is_ours}],
            "failurePolicy": if entry == WebhookEntry::Closed { "Fail" } else { "Ignore" },
            "timeoutSeconds": (calls.as_secs_f64().ceil() as u64 + 1).clamp(3, 30),
            "admissionReviewVersions": ["v1"],
            "sideEffects": "NoneOnDryRun",
            "matchPolicy": "Equivalent",
            "reinvocationPolicy": "Never",
        })
    }

    pub fn webhooks(&self) -> Value {
        json!([self.entry(WebhookEntry::Closed), self.entry(WebhookEntry::Open)])
    }
}

fn rules<'a>(steps: impl Iterator<Item = &'a PlannedStep>) -> Vec<Value> {
    let mut seen = BTreeSet::new();
    let by_group = steps
        .flat_map(|step| &step.spec().rules)
        .flat_map(|rule| rule.api_groups.iter().map(move |group| (rule, group)));
    let native = by_group.filter_map(|(rule, group)| {
        let resources: BTreeSet<_> = rule.resources.iter().filter(|resource| !is_exempt(group, resource)).collect();
        let scope = rule.scope.as_deref().unwrap_or("*");
        (!resources.is_empty()).then(|| json!({"apiGroups": [group], "apiVersions": rule.api_versions, "resources": resources, "operations": rule.expanded_operations(), "scope": scope}))
    });
    native.filter(|rule| seen.insert(rule.to_string())).collect()
}
