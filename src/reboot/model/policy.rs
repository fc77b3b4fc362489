//! Policies, parsed, and which of them governs a node. A policy with an error still governs, and keeps its nodes from being drained.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use keelson_api::{
    RebootPolicy, marks,
    reboot_gates::{self, Gate, HookStage},
    reboot_policy::RebootPolicySpec,
    silence::Silence,
    values::Amount,
};
use kube::core::Selector;

use super::{
    calendar::{Calendar, ParsedFreeze, ParsedWindow},
    field_error::FieldError,
    objects::Node,
    repair::ParsedRepair,
    spec_errors::SpecErrors,
    templates::JobTemplates,
};
use crate::{
    cluster::{cache::Unreadable, meta::selects},
    http::client::Origin,
};

#[derive(Clone, Debug)]
pub struct Policy {
    /// For the defaults, an object with no name and no UID.
    pub source: Arc<RebootPolicy>,
    /// Each names its field. While there are any, the values below are only good for ending turns.
    pub errors: Vec<String>,
    pub selector: Selector,
    pub max_concurrent: Amount,
    pub max_unavailable: Amount,
    pub calendar: Calendar,
    pub drain_timeout: Duration,
    pub retry_after: Duration,
    pub reboot_timeout: Duration,
    pub recovery_timeout: Duration,
    pub soak: Duration,
    pub recovery_namespaces: Selector,
    pub surge_timeout: Duration,
    pub balancer_delay: Duration,
    pub wait_for_pods: Option<Selector>,
    pub blocking_pods: Vec<Selector>,
    /// After how long, and in which namespaces.
    pub force: Option<(Duration, Selector)>,
    /// Each with its `for`.
    pub gates: Vec<(Gate, Duration)>,
    hooks: Vec<ParsedHook>,
    /// The names of the policies that go first, each with its `for`.
    pub after: Vec<(String, Duration)>,
    /// How many nodes, and their soak.
    pub canary: Option<(usize, Duration)>,
    pub max_uptime: Option<Duration>,
    pub notice: Option<Duration>,
    pub max_deferral: Option<Duration>,
    pub repair: Option<ParsedRepair>,
}

#[derive(Clone, Debug)]
pub struct ParsedHook {
    stage: HookStage,
    /// Empty for a Job.
    pub annotation: String,
    pub pod_template: Option<String>,
    pub timeout: Duration,
    pub fail_on: Option<String>,
}

impl ParsedHook {
    fn parse(hook: &reboot_gates::Hook) -> Result<Self, FieldError> {
        let (annotation, pod_template) = (hook.annotation.clone().unwrap_or_default(), hook.pod_template.clone());
        if pod_template.is_some() && hook.fail_on.is_some() {
            return Err(FieldError::FailOnForJob);
        }
        if marks::is_reserved(&annotation) {
            return Err(FieldError::ReservedAnnotation);
        }
        let timeout = hook.timeout.parse_positive().map_err(|why| FieldError::Value("timeout", why))?;
        if hook.fail_on.as_deref() == Some("true") {
            return Err(FieldError::FailOnTrue);
        }
        Ok(Self { stage: hook.stage, annotation, pod_template, timeout, fail_on: hook.fail_on.clone() })
    }
}

impl Policy {
    pub fn parse(source: Arc<RebootPolicy>) -> Self {
        let (spec, mut errors) = (&source.spec, SpecErrors::default());
        let max_concurrent = errors.amount("maxConcurrent", &spec.max_concurrent);
        if matches!(max_concurrent, Amount::Nodes(0) | Amount::Percent(0)) {
            errors.0.push("spec.maxConcurrent: must be above zero; to stop reboots, use `keelson pause`".into());
        }
        if let Some((_, twice)) = spec
            .gates
            .iter()
            .enumerate()
            .find(|(index, gate)| spec.gates[..*index].iter().any(|other| other.name == gate.name))
        {
            errors.0.push(format!("spec.gates: two are named {}; rename one", twice.name));
        }
        let gate =
            |gate: &Gate| Ok((gate.clone(), gate.open_for.parse().map_err(|why| FieldError::Value("for", why))?));
        errors.each("silences", &spec.silences, |it: &Silence| Origin::of(&it.url).ok_or(FieldError::InvalidUrl));
        Self {
            selector: errors.selector("nodeSelector", spec.node_selector.as_ref()),
            max_concurrent,
            max_unavailable: errors.amount("maxUnavailable", &spec.max_unavailable),
            calendar: Calendar {
                windows: errors.each("windows", &spec.windows, ParsedWindow::parse),
                freezes: errors.each("freezes", &spec.freezes, ParsedFreeze::parse),
            },
            drain_timeout: errors.timeout("drain.timeout", &spec.drain.timeout),
            retry_after: errors.timeout("drain.retryAfter", &spec.drain.retry_after),
            reboot_timeout: errors.timeout("rebootTimeout", &spec.reboot_timeout),
            recovery_timeout: errors.timeout("recovery.timeout", &spec.recovery.timeout),
            soak: errors.check("recovery.soak: ", spec.recovery.soak.parse()).unwrap_or_default(),
            recovery_namespaces: errors
                .selector("recovery.namespaceSelector", spec.recovery.namespace_selector.as_ref()),
            surge_timeout: errors.timeout("drain.surgeTimeout", &spec.drain.surge_timeout),
            balancer_delay: errors
                .check("drain.loadBalancerDelay: ", spec.drain.load_balancer_delay.parse())
                .unwrap_or_default(),
            wait_for_pods: spec
                .drain
                .wait_for_pods
                .as_ref()
                .map(|pods| errors.selector("drain.waitForPods", Some(pods))),
            blocking_pods: spec.blocking_pods.iter().map(|pods| errors.selector("blockingPods", Some(pods))).collect(),
            force: spec.drain.force.as_ref().and_then(|force| {
                let (known, after) = (errors.0.len(), errors.check("drain.force.after: ", force.after.parse())?);
                let namespaces = errors.selector("drain.force.namespaceSelector", force.namespace_selector.as_ref());
                (errors.0.len() == known).then_some((after, namespaces))
            }),
            gates: errors.each("gates", &spec.gates, gate),
            hooks: errors.each("hooks", &spec.hooks, ParsedHook::parse),
            after: errors.each("after", &spec.after, |after| {
                Ok((after.policy.clone(), after.wait.parse().map_err(|why| FieldError::Value("for", why))?))
            }),
            canary: spec.canary.as_ref().map(|canary| {
                (canary.nodes.max(1) as usize, errors.check("canary.soak: ", canary.soak.parse()).unwrap_or_default())
            }),
            max_uptime: spec.max_uptime.as_ref().and_then(|text| errors.check("maxUptime: ", text.parse_positive())),
            notice: errors.optional_duration("notice", spec.notice.as_ref()),
            max_deferral: errors.optional_duration("drain.maxDeferral", spec.drain.max_deferral.as_ref()),
            repair: spec.repair.as_ref().map(|repair| ParsedRepair::parse(repair, &mut errors)),
            errors: errors.0,
            source,
        }
    }

    /// Keeps what can still be read of the selector and the priority, and otherwise claims every node.
    fn salvage(Unreadable { object, error }: &Unreadable) -> Self {
        let written = &object.data["spec"];
        let spec = RebootPolicySpec {
            node_selector: serde_json::from_value(written["nodeSelector"].clone()).unwrap_or(None),
            priority: serde_json::from_value(written["priority"].clone()).unwrap_or(i32::MAX),
            ..RebootPolicySpec::default()
        };
        let status = serde_json::from_value(object.data["status"].clone()).unwrap_or(None);
        let source = RebootPolicy { metadata: object.metadata.clone(), spec, status };
        Self { errors: vec![error.clone()], ..Self::parse(Arc::new(source)) }
    }

    pub fn spec(&self) -> &RebootPolicySpec {
        &self.source.spec
    }

    /// Those that answer in an annotation.
    pub fn hooks_at(&self, stage: HookStage) -> impl Iterator<Item = &ParsedHook> {
        self.hooks.iter().filter(move |hook| hook.stage == stage && hook.pod_template.is_none())
    }

    /// The PodTemplate and the timeout of each.
    pub fn job_hooks_at(&self, stage: HookStage) -> impl Iterator<Item = (&str, Duration)> {
        let hooks = self.hooks.iter().filter(move |hook| hook.stage == stage);
        hooks.filter_map(|hook| Some((hook.pod_template.as_deref()?, hook.timeout)))
    }

    /// `None` for the defaults.
    pub fn name(&self) -> Option<&str> {
        self.source.metadata.name.as_deref()
    }

    /// Empty for the defaults.
    pub fn uid(&self) -> &str {
        self.source.metadata.uid.as_deref().unwrap_or_default()
    }

    pub fn is_paused(&self) -> bool {
        marks::is_on(marks::annotation(&self.source.metadata, marks::PAUSED))
    }

    /// For the middle of a sentence.
    pub fn label(&self) -> String {
        self.name().map_or_else(|| "the default policy".into(), |name| format!("policy {name}"))
    }

    pub fn resume_command(&self) -> String {
        format!("`keelson resume {}`", self.name().unwrap_or("--defaults"))
    }

    /// maxConcurrent and maxUnavailable, for this many governed nodes.
    pub fn limits(&self, nodes: usize) -> (usize, usize) {
        let concurrent = self.max_concurrent.rounded_down(nodes).max(1);
        (concurrent, self.max_unavailable.rounded_up(nodes).max(concurrent))
    }
}

#[derive(Clone, Debug)]
pub struct Policies {
    /// Highest priority first, then by name.
    pub declared: Arc<[Policy]>,
    defaults: Arc<Policy>,
}

#[derive(Clone, Copy)]
pub struct PolicyMatch<'a> {
    pub policy: &'a Policy,
    pub tied_with: Option<&'a Policy>,
}

impl Policies {
    pub fn parse(readable: Vec<Arc<RebootPolicy>>, unreadable: &[Unreadable]) -> Self {
        let mut declared: Vec<_> =
            readable.into_iter().map(Policy::parse).chain(unreadable.iter().map(Policy::salvage)).collect();
        declared.sort_by(|a, b| b.spec().priority.cmp(&a.spec().priority).then(a.name().cmp(&b.name())));
        let faults = Vec::from_iter(declared.iter().map(|policy| order_fault(policy, &declared)));
        declared.iter_mut().zip(faults).for_each(|(policy, fault)| policy.errors.extend(fault));
        let defaults =
            RebootPolicy { metadata: ObjectMeta::default(), spec: RebootPolicySpec::default(), status: None };
        Self { declared: declared.into(), defaults: Policy::parse(Arc::new(defaults)).into() }
    }

    fn have_job_hooks(&self) -> bool {
        self.declared.iter().flat_map(|policy| &policy.hooks).any(|hook| hook.pod_template.is_some())
    }

    /// Stalls those whose hooks name a PodTemplate that is not there.
    pub fn checked_against(mut self, templates: &JobTemplates) -> Self {
        if self.have_job_hooks() {
            for policy in Arc::make_mut(&mut self.declared) {
                let fault = |(index, hook): (usize, &reboot_gates::Hook)| {
                    Some(format!(
                        "spec.hooks[{index}].podTemplate: {}",
                        templates.problem(hook.pod_template.as_ref()?)?
                    ))
                };
                policy.errors.extend(policy.source.spec.hooks.iter().enumerate().filter_map(fault));
            }
        }
        self
    }

    pub fn named(&self, name: &str) -> Option<&Policy> {
        self.declared.iter().find(|policy| policy.name() == Some(name))
    }

    /// A node that is gone falls to the defaults.
    pub fn governing(&self, node: Option<&Node>) -> PolicyMatch<'_> {
        let mut selecting =
            self.declared.iter().filter(|policy| node.is_some_and(|node| selects(&policy.selector, &node.metadata)));
        let policy = selecting.next().unwrap_or(&self.defaults);
        PolicyMatch {
            policy,
            tied_with: selecting.next().filter(|next| next.spec().priority == policy.spec().priority),
        }
    }

    pub fn next_change(&self, now: jiff::Timestamp) -> Option<jiff::Timestamp> {
        self.declared.iter().filter_map(|policy| policy.calendar.next_change(now)).min()
    }
}

/// An unknown name in the policy's `after`, or a cycle that leads back to it.
fn order_fault(policy: &Policy, all: &[Policy]) -> Option<String> {
    let named = |name: &str| all.iter().find(|policy| policy.name() == Some(name));
    if let Some((unknown, _)) = policy.after.iter().find(|(name, _)| named(name).is_none()) {
        return Some(format!("spec.after: there is no RebootPolicy {unknown:?}; see `kubectl get rebootpolicies`"));
    }
    let (own, mut seen) = (policy.name()?, BTreeSet::new());
    let mut paths = vec![vec![own]];
    while let Some(path) = paths.pop() {
        for (next, _) in path.last().and_then(|last| named(last)).into_iter().flat_map(|last| &last.after) {
            let longer = [&path[..], &[next.as_str()]].concat();
            if next == own {
                return Some(format!("spec.after: {} is a cycle; remove one of its entries", longer.join(" after ")));
            }
            paths.extend(seen.insert(next).then_some(longer));
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::reboot::fixtures::{node, policy};

    #[test]
    fn every_fault_names_its_field() {
        let parsed = Policy::parse(policy(
            "p",
            json!({
                "maxConcurrent": 0,
                "maxUnavailable": "150%",
                "nodeSelector": {"matchExpressions": [{"key": "a", "operator": "Near"}]},
                "windows": [{"start": "25:00", "duration": "1h"}, {"start": "1:00", "duration": "1h", "timeZone": "Mars/Base"}],
                "freezes": [{"from": "2027-02-01T00:00:00Z", "until": "2027-01-01T00:00:00Z"}],
                "drain": {"timeout": "0s"},
            }),
        ));
        let fields: Vec<_> = parsed.errors.iter().map(|error| error.split(':').next().unwrap()).collect();
        let expected = [
            "spec.maxConcurrent",
            "spec.nodeSelector",
            "spec.maxUnavailable",
            "spec.windows[0].start",
            "spec.windows[1].timeZone",
            "spec.freezes[0].until",
            "spec.drain.timeout",
        ];
        assert_eq!(fields, expected);
    }

    #[test]
    fn the_highest_priority_governs_and_only_its_equal_ties() {
        let governing = |priorities: &[i32]| {
            let named =
                priorities.iter().zip(["a", "b", "c"]).map(|(rank, name)| policy(name, json!({"priority": rank})));
            let policies = Policies::parse(named.collect(), &[]);
            let policy_match = policies.governing(Some(&node("n")));
            (policy_match.policy.label(), policy_match.tied_with.map(Policy::label))
        };
        assert_eq!(governing(&[]), ("the default policy".into(), None));
        assert_eq!(governing(&[0, 5, 0]), ("policy b".into(), None));
        assert_eq!(governing(&[5, 0, 5]), ("policy a".into(), Some("policy c".into())));
    }

    #[test]
    fn a_cycle_or_an_unknown_name_stalls_only_the_policies_that_have_it() {
        let orders = [("a", "b"), ("b", "a"), ("c", "a"), ("d", "d"), ("e", "z")];
        let named = orders.map(|(name, first)| policy(name, json!({"after": [{"policy": first}]})));
        let policies = Policies::parse(named.into(), &[]);
        let errors = Vec::from_iter(policies.declared.iter().map(|policy| policy.errors.join("")));
        let expected = ["a after b after a", "b after a after b", "", "d after d", "no RebootPolicy \"z\""];
        assert!(errors.iter().zip(expected).all(|(error, part)| error.contains(part)), "{errors:?}");
        assert_eq!(errors[2], "");
    }

    #[test]
    fn max_unavailable_is_never_below_max_concurrent() {
        let limits = |spec, nodes| Policy::parse(policy("p", spec)).limits(nodes);
        assert_eq!(limits(json!({}), 25), (1, 3));
        assert_eq!(limits(json!({"maxConcurrent": 4}), 25), (4, 4));
        assert_eq!(limits(json!({"maxConcurrent": "10%", "maxUnavailable": 0}), 3), (1, 1));
    }

    #[test]
    fn fuzz_durations_and_windows() {
        let sample = json!({
            "maxConcurrent": "10%", "rebootTimeout": "1h30m", "drain": {"retryAfter": "1.5h"},
            "windows": [{"days": ["Sat"], "weeks": [-1], "start": "22:00", "duration": "6h", "timeZone": "Pacific/Apia"}],
            "freezes": [{"from": "2027-01-01T00:00:00Z", "until": "2027-02-01T00:00:00+01:00"}],
        });
        crate::testing::fuzz::Fuzzer::run(
            &[include_str!("calendar.rs"), include_str!("../../../api/src/values.rs")],
            |fuzzer| {
                let Ok(spec) = serde_json::from_value(fuzzer.json(&sample)) else { return };
                let policy = Policy::parse(Arc::new(RebootPolicy::new("p", spec)));
                let now = crate::testing::NOW + Duration::from_secs(fuzzer.rng.u64(..40_000_000));
                let (calendar, (concurrent, unavailable)) = (&policy.calendar, policy.limits(5000));
                assert!(
                    policy.errors.iter().all(|error| error.starts_with("spec."))
                        && (1..=unavailable).contains(&concurrent)
                );
                assert!(calendar.next_change(now).is_none_or(|change| change > now));
                let is_open = |time| time >= now && calendar.in_window(time) && calendar.freeze_at(time).is_none();
                assert!(calendar.next_open(now).is_none_or(is_open));
            },
        );
    }
}
