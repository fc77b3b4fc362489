//! All steps, parsed and in order. Pure. A step with a problem keeps its place, and gets its failure policy.

use std::{sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use keelson_api::{
    AdmissionStep,
    admission_step::{AdmissionOperation, AdmissionStepSpec, FailurePolicy, KeyReference, ReinvocationPolicy, Webhook},
};
use kube::core::Selector;

use super::{
    error::{StepProblem, StepSelectorError},
    initializers,
    match_conditions::MatchConditions,
    ordering::{self, OrderConstraints},
};
use crate::{
    cluster::meta::Meta,
    http::{client::Origin, trust::Authorities},
    text::digest,
};

const WEBHOOK_TIMEOUT: Duration = Duration::from_secs(5);
const INITIALIZER_TIMEOUT: Duration = Duration::from_secs(30);
/// The API server gives the whole chain 30 s.
const LONGEST_CALL: Duration = Duration::from_secs(29);

/// A label selector, as the requirements that it is made of.
#[derive(Clone, Debug, Default)]
pub struct StepSelector {
    pub requirements: Vec<LabelSelectorRequirement>,
    pub selector: Selector,
}

/// The authorities that a step trusts.
pub struct CaBundle {
    pub pem: Vec<u8>,
    pub authorities: Authorities,
}

impl CaBundle {
    /// `None` if it holds no usable certificate.
    pub fn parse(pem: Vec<u8>) -> Option<Self> {
        Authorities::from_pem(&pem).map(|authorities| Self { pem, authorities })
    }
}

impl PartialEq for CaBundle {
    fn eq(&self, other: &Self) -> bool {
        self.pem == other.pem
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CaBundleKind {
    Secret,
    ConfigMap,
}

impl CaBundleKind {
    pub fn plural(self) -> &'static str {
        if self == Self::Secret { "secrets" } else { "configmaps" }
    }
}

pub struct PlannedStep {
    pub source: Arc<AdmissionStep>,
    pub timeout: Duration,
    pub namespaces: StepSelector,
    pub objects: StepSelector,
    pub conditions: Arc<MatchConditions>,
    /// The one that is written in the step.
    pub ca_bundle: Option<Arc<CaBundle>>,
    pub problem: Option<StepProblem>,
    pub is_in_cycle: bool,
}

#[derive(Default)]
pub struct AdmissionPlan {
    pub steps: Vec<PlannedStep>,
    /// Differs whenever any step's spec does.
    pub revision: String,
}

fn is_label_part(text: &str) -> bool {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(is_edge)
        && text.ends_with(is_edge)
        && text.chars().all(|c| is_edge(c) || "-_.".contains(c))
}

fn is_label_key(key: &str) -> bool {
    let is_domain = |domain: &str| {
        domain.len() <= 253
            && domain.split('.').all(is_label_part)
            && !domain.contains(|c: char| c == '_' || c.is_ascii_uppercase())
    };
    key.split_once('/').map_or_else(|| is_label_part(key), |(domain, name)| is_domain(domain) && is_label_part(name))
}

impl StepSelector {
    /// As strict as the API server, which would refuse the whole registration for one bad key.
    fn parse(written: Option<&LabelSelector>) -> Result<Self, StepSelectorError> {
        let written = written.cloned().unwrap_or_default();
        let equal = |(key, value): (&String, &String)| LabelSelectorRequirement {
            key: key.clone(),
            operator: "In".into(),
            values: Some(vec![value.clone()]),
        };
        let requirements: Vec<_> = written
            .match_labels
            .iter()
            .flatten()
            .map(equal)
            .chain(written.match_expressions.iter().flatten().cloned())
            .collect();
        for LabelSelectorRequirement { key, operator, values } in &requirements {
            let values = values.as_deref().unwrap_or_default();
            if !is_label_key(key) || !values.iter().all(|value| value.is_empty() || is_label_part(value)) {
                return Err(StepSelectorError::Label(key.clone()));
            }
            if !matches!(
                (operator.as_str(), values.is_empty()),
                ("In" | "NotIn", false) | ("Exists" | "DoesNotExist", true)
            ) {
                return Err(StepSelectorError::Operator(key.clone()));
            }
        }
        let selector = Selector::try_from(written).map_err(|error| StepSelectorError::Expression(error.to_string()))?;
        Ok(Self { requirements, selector })
    }
}

fn ca_bundle(webhook: &Webhook) -> Result<Option<Arc<CaBundle>>, StepProblem> {
    let Some(bundle) = webhook.ca_bundle.as_deref().filter(|bundle| !bundle.trim().is_empty()) else { return Ok(None) };
    let pem = BASE64_STANDARD.decode(bundle.split_whitespace().collect::<String>());
    let pem = pem.map_err(|_| StepProblem::CaBundleNotBase64)?;
    CaBundle::parse(pem).map(Arc::new).map(Some).ok_or(StepProblem::CaBundleEmpty)
}

fn default_timeout(spec: &AdmissionStepSpec) -> Duration {
    if spec.webhook.is_some() { WEBHOOK_TIMEOUT } else { INITIALIZER_TIMEOUT }
}

fn timeout(spec: &AdmissionStepSpec) -> Result<Duration, StepProblem> {
    let timeout = spec.timeout.as_ref().map_or(Ok(default_timeout(spec)), |text| text.parse_positive());
    let timeout = timeout.map_err(StepProblem::Timeout)?;
    if spec.webhook.is_some() && timeout > LONGEST_CALL {
        return Err(StepProblem::TimeoutTooLong);
    }
    Ok(timeout)
}

fn check_target(spec: &AdmissionStepSpec) -> Result<(), StepProblem> {
    let is_usable = |url: &str| Origin::of(url).is_some_and(|origin| origin.is_private()) && !url.contains(['?', '#']);
    if spec.webhook.as_ref().and_then(|webhook| webhook.url.as_deref()).is_some_and(|url| !is_usable(url)) {
        return Err(StepProblem::Url);
    }
    let can_be_held = spec.rules.iter().all(|rule| {
        rule.operations == [AdmissionOperation::Create]
            && rule
                .resources
                .iter()
                .all(|resource| rule.api_groups.iter().any(|group| initializers::can_hold(group, resource)))
    });
    match spec.initializer.is_some() && !can_be_held {
        true => Err(StepProblem::InitializerRules),
        false => Ok(()),
    }
}

impl PlannedStep {
    fn parse(source: Arc<AdmissionStep>, cycle: &[&str]) -> Self {
        let spec = &source.spec;
        let labels = |field: &'static str, written: &Option<LabelSelector>| {
            StepSelector::parse(written.as_ref()).map_err(|source| StepProblem::Selector { field, source })
        };
        let (namespaces, objects) =
            (labels("namespaceSelector", &spec.namespace_selector), labels("objectSelector", &spec.object_selector));
        let (timeout, ca_bundle) = (timeout(spec), spec.webhook.as_ref().map_or(Ok(None), ca_bundle));
        let conditions = MatchConditions::compile(&spec.match_conditions).map_err(StepProblem::Condition);
        let in_cycle =
            (!cycle.is_empty()).then(|| StepProblem::Cycle(cycle.iter().copied().map(String::from).collect()));
        let problems = [
            namespaces.as_ref().err(),
            objects.as_ref().err(),
            timeout.as_ref().err(),
            ca_bundle.as_ref().err(),
            conditions.as_ref().err(),
        ];
        let problem = in_cycle.or(problems.into_iter().flatten().next().cloned()).or(check_target(spec).err());
        Self {
            is_in_cycle: !cycle.is_empty(),
            problem,
            timeout: timeout.unwrap_or(default_timeout(spec)),
            // A selector that cannot be read selects everything, so that a fail-closed step stays closed.
            namespaces: namespaces.unwrap_or_default(),
            objects: objects.unwrap_or_default(),
            conditions: Arc::new(conditions.unwrap_or_default()),
            ca_bundle: ca_bundle.unwrap_or_default(),
            source,
        }
    }

    pub fn name(&self) -> &str {
        self.source.name()
    }

    pub fn spec(&self) -> &AdmissionStepSpec {
        &self.source.spec
    }

    pub fn fails_closed(&self) -> bool {
        self.spec().failure_policy == FailurePolicy::Fail
    }

    pub fn is_reinvocable(&self) -> bool {
        self.spec().webhook.is_some() && self.spec().reinvocation_policy == Some(ReinvocationPolicy::IfNeeded)
    }

    pub fn ca_bundle_source(&self) -> Option<(CaBundleKind, &KeyReference)> {
        let source = self.spec().webhook.as_ref()?.ca_bundle_from.as_ref()?;
        let secret = source.secret.as_ref().map(|secret| (CaBundleKind::Secret, secret));
        secret.or(source.config_map.as_ref().map(|map| (CaBundleKind::ConfigMap, map)))
    }
}

impl AdmissionPlan {
    pub fn revision_of(steps: &[Arc<AdmissionStep>]) -> String {
        let mut versions: Vec<_> = steps.iter().map(|step| (step.uid(), step.metadata.generation)).collect();
        versions.sort_unstable();
        digest(&format!("{versions:?}"), 16)
    }

    pub fn new(steps: &[Arc<AdmissionStep>]) -> Self {
        let constraints: Vec<_> = steps
            .iter()
            .map(|step| OrderConstraints { name: step.name(), after: &step.spec.after, before: &step.spec.before })
            .collect();
        let parse = |position: ordering::StepPosition| {
            Some(PlannedStep::parse(steps.iter().find(|step| step.name() == position.name)?.clone(), &position.cycle))
        };
        Self {
            steps: ordering::sort(&constraints).into_iter().filter_map(parse).collect(),
            revision: Self::revision_of(steps),
        }
    }

    pub fn step(&self, name: &str) -> Option<&PlannedStep> {
        self.steps.iter().find(|step| step.name() == name)
    }
}

#[cfg(test)]
pub fn example(specs: &[(&str, serde_json::Value)]) -> AdmissionPlan {
    let step = |(name, extra): &(&str, serde_json::Value)| {
        let rules = [
            serde_json::json!({"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}),
        ];
        let spec =
            serde_json::json!({"rules": rules, "failurePolicy": "Fail", "webhook": {"url": "https://a.example"}});
        let spec = keelson_testbed::workloads::merged(spec, extra.clone());
        serde_json::from_value(serde_json::json!({"metadata": {"name": name}, "spec": spec})).unwrap()
    };
    AdmissionPlan::new(&Vec::from_iter(specs.iter().map(step)))
}

#[test]
fn each_problem_names_its_field() {
    use serde_json::json;
    for (extra, named) in [
        (json!({"timeout": "30s"}), "timeout"),
        (json!({"objectSelector": {"matchLabels": {"a b": "c"}}}), "objectSelector"),
        (json!({"namespaceSelector": {"matchExpressions": [{"key": "a", "operator": "In"}]}}), "namespaceSelector"),
        (json!({"webhook": {"url": "http://a.example"}}), "webhook.url"),
        (json!({"webhook": {"caBundle": "-----BEGIN CERTIFICATE-----"}}), "not base64"),
        (json!({"webhook": {"caBundle": "aGk="}}), "no usable certificate"),
        (json!({"matchConditions": [{"name": "odd", "expression": "1 +"}]}), "match condition odd"),
        (json!({"before": ["s"]}), "cycle among s"),
    ] {
        let problem = example(&[("s", extra)]).steps.remove(0).problem.unwrap();
        assert!(problem.to_string().contains(named), "{problem:?}");
    }
}
